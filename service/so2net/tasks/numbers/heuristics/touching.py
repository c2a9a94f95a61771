"""Picks the marks that may be several digits that touch.

Cutting is slow, so shape and fit rule most marks out first.
"""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from so2net.tasks.detection.instances import Instance, compute_principal_axis
from so2net.tasks.numbers.heuristics.readings import Reading

# To be worth cutting, a mark needs a radius of this many pixels.
SMALLEST = 7
# Its width must lie between these multiples of its height.
NARROWEST_PAIR, LONGEST_NUMBER = 0.75, 10
# Its outline must be this many radii long. That of a straight stroke is 4.
WINDING = 4.5
# A mark that fits a digit better than FAIR_FIT must also be LARGER times the size of the digits around it.
FAIR_FIT, LARGER = -2.5, 1.1
# Above GOOD_FIT it must be MUCH_LARGER times their size, plus up to IF_CLEAR for a clear reading.
GOOD_FIT, MUCH_LARGER, IF_CLEAR = -1, 1.15, 0.25
# Neighbours whose radii lie between these shares of the mark's height give the size of its digits.
LEAST_RADIUS, MOST_RADIUS = 0.35, 1
# With no such neighbour, its digits' radius is this share of its height.
USUAL_RADIUS = 0.47


class TouchingDigits(NamedTuple):
    radius: float
    """The expected radius of each of its digits."""
    oversize: float
    """The log of how much larger it is than a digit there could be."""


def as_touching_digits(
    reading: Reading, column: int, direction: complex | None, around: list[float], least_usual: float
) -> TouchingDigits | None:
    """`around` are the radii of the sure digits near it, and `direction` is that of the lines, if it is known."""
    mark, fit, much_larger = reading.figure, reading.fits[column], MUCH_LARGER + IF_CLEAR * reading.clarity[column]
    if fit >= GOOD_FIT and mark.radius < much_larger * min(around, default=math.inf):
        return None
    size = mark.compute_extent(direction) if direction else mark.size
    is_large = mark.radius > max(0.6 * least_usual, SMALLEST)
    is_a_row = size.real > NARROWEST_PAIR * size.imag and mark.size.real < LONGEST_NUMBER * mark.size.imag
    peers = [radius for radius in around if LEAST_RADIUS < radius / size.imag < MOST_RADIUS]
    if not (is_large and is_a_row and mark.perimeter > WINDING * mark.radius) or (fit >= GOOD_FIT and not peers):
        return None
    radius = statistics.median(peers) if peers else USUAL_RADIUS * mark.size.imag
    if fit > FAIR_FIT and mark.radius < (LARGER if fit < GOOD_FIT else much_larger) * radius:
        return None
    return TouchingDigits(radius, max(math.log(mark.radius / radius) - 0.1, 0) if peers else 0)


def run_of_row(mark: Instance, neighbours: Iterable[Instance]) -> complex:
    """A guess at the row's direction before the page's angle is known: the axis of a mark and its nearest neighbour."""
    peer = next((each for each in neighbours if each.radius > mark.size.imag / 3), mark)
    return (
        compute_principal_axis(np.append(mark.outline, peer.outline))
        if mark.compute_gap(peer) < mark.size.imag
        else mark.axis
    )
