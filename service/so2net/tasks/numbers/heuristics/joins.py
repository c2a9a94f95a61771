"""Proposes which marks to join into one digit, such as a 5 and its loose bar.

Each proposal has a cost, from its gaps and its size. Costs are negative log-likelihoods. Lengths are in usual radii:
the radius of the digits nearby.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from so2net.preprocessing.budget import charge_work
from so2net.tasks.detection.instances import Instance
from so2net.types import Array

# Marks further apart than this are never joined.
WIDEST_GAP = 0.75
# The cost of a gap, for each radius of its width.
GAP_COST = 3.5
MOST_PARTS = 5
# The largest radius of a joined digit.
LARGEST = 1.45
# With up to FEW marks, they may all be parts of one digit, so the limit is higher.
FEW, LARGEST_IF_ALONE = 6, 2.2
# The log of a digit's size varies by about this much in one person's writing.
USUAL_VARIATION = 0.27
# The cost for each unit of that log beyond the usual variation.
UNDERSIZE_COST, OVERSIZE_COST = 7, 4
# The highest cost for being too small. A mark that reaches it is a speck.
TOO_SMALL = 3.2
# A small mark with the curves of a digit pays only this share of the cost.
IF_CURVED = 0.4
# That discount applies only to marks with at least this radius.
SMALLEST = 0.25


class Join(NamedTuple):
    marks: tuple[int, ...]
    figure: Instance
    cost: float


def usual_radii(marks: Sequence[Instance], neighbours: Array) -> tuple[Array, Array]:
    """For each mark: the radius of the digits around it, and that of the smallest writing that it could belong to.

    Both are weighted medians that favour near marks. The first also favours heavy marks, and the second curved ones.
    """
    radii, masses = (
        np.array([each.radius / each.estimate_digit_count() for each in marks]),
        np.array([each.mass for each in marks]),
    )
    centres, own = np.array([each.center for each in marks]), np.arange(len(marks))
    around = np.hstack([own[:, None], neighbours])
    around = np.take_along_axis(around, radii[around].argsort(axis=1), axis=1)
    distances = abs(centres[around] - centres[:, None])

    def median(weights: Array) -> Array:
        sums = weights.cumsum(axis=1)
        found: Array = radii[around[own, (sums < sums[:, -1:] / 2).sum(axis=1)]]
        return found

    # No one blot or frame may outweigh its neighbours.
    usual = median(np.minimum(masses, np.quantile(masses, 0.75))[around] / (1 + (distances / radii[around] / 4) ** 2))
    is_curved = np.array([each.is_curved() for each in marks])[around] & (distances > 0)
    nearness = 1 / (1 + (distances**2 / radii[around] / radii[:, None] / 9) ** 2)
    least = median(is_curved * nearness)
    return usual, np.where((is_curved * nearness).sum(axis=1) > 0.3, np.minimum(least, usual), usual)


def undersize_cost(figure: Instance, usual: float) -> float:
    cost = min(UNDERSIZE_COST * max(math.log(usual / figure.radius) - USUAL_VARIATION, 0), TOO_SMALL)
    return cost * IF_CURVED if cost and figure.radius > SMALLEST * usual and figure.is_curved() else cost


def possible_joins(marks: Sequence[Instance], pairs: Sequence[tuple[int, int, float]], usual: Array) -> list[Join]:
    """`pairs` are neighbouring marks with their gaps.

    Each mark tries its three nearest, and each join then grows by one.
    """
    links: dict[int, dict[int, float]] = {}
    for first, second, gap in pairs:
        links.setdefault(first, {})[second] = links.setdefault(second, {})[first] = gap
    largest, tried, joins = LARGEST if len(marks) > FEW else LARGEST_IF_ALONE, set(), []
    growing = [Join((number,), marks[number], 0) for number in links]
    for part in growing:
        charge_work(1.5 * len(part.figure.outline))
        others = sorted((gap, other) for each in part.marks for other, gap in links[each].items())
        for gap, other in [each for each in others if each[1] not in part.marks][: 3 if len(part.marks) == 1 else 1]:
            together = tuple(sorted((*part.marks, other)))
            size = max(usual[each] for each in together)
            if together in tried or abs(part.figure.outline[:, None] - marks[other].outline).max() > 2 * largest * size:
                continue
            tried.add(together)
            figure = Instance.from_parts([part.figure, marks[other]])
            # Where the pen merely skipped, one digit is likelier than two.
            cost = part.cost + GAP_COST * max(gap - 1, 0) / figure.radius - 0.3
            oversize = max(math.log(figure.radius / size) - USUAL_VARIATION, 0) if len(marks) > len(together) else 0
            joins.append(Join(together, figure, cost + min(OVERSIZE_COST * oversize, 2)))
            if len(together) < MOST_PARTS:
                growing.append(Join(together, figure, cost))
    return joins
