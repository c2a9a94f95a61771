"""Groups instances into lines, and lines into words."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from so2net.cancellation import check_cancelled
from so2net.tasks.detection.instances import Instance, find_nearest_neighbors
from so2net.types import Array

# Handwriting is slanted, so a line's angle can differ from that of its digits by this many degrees.
MAX_SLANT = 32
# An instance joins a line if its center is within this many radii of the line.
MAX_LINE_DISTANCE = 1.15
# A gap of more than this many radii separates two words.
MIN_WORD_GAP = 0.9
# The log heights of adjacent digits typically differ by less than this.
HEIGHT_TOLERANCE = 0.16
# The cost of a difference of twice that, or more.
MAX_HEIGHT_COST = 1.2


def compute_reading_direction(degrees: float) -> complex:
    """Returns a unit vector x + iy, for a page that is rotated counterclockwise by `degrees`."""
    return complex(np.exp(-1j * math.radians(degrees)))


def estimate_line_angle(instances: Sequence[Instance], degrees: float) -> float:
    """Returns the angle near `degrees` at which neighboring instances align best."""
    if len(instances) < 2:
        return degrees
    centers = np.array([instance.center for instance in instances])
    radii = np.array([instance.radius for instance in instances])
    neighbors, slants = find_nearest_neighbors(instances), np.arange(-MAX_SLANT, MAX_SLANT + 1)
    offsets = ((centers[neighbors] - centers[:, None]) / np.maximum(radii[neighbors], radii[:, None])).ravel()[:3000]
    residuals = (offsets[:, None] * np.exp(1j * np.radians(degrees + slants))).imag
    votes = np.exp(-0.5 * (residuals / 0.5) ** 2).sum(axis=0)
    return degrees + float(slants[(np.log(votes + 0.5) - 0.5 * (slants / 25) ** 2).argmax()])


def group_into_lines(instances: Sequence[Instance], direction: complex) -> list[list[int]]:
    """Returns each line's indices in reading order. A line's position is a running average, so it may curve."""
    positions: Array = np.array([instance.center for instance in instances]) / direction
    line_ys, radii, lines = np.empty(len(instances)), np.empty(len(instances)), list[list[int]]()
    for index in np.argsort(positions.real, kind="stable").tolist():
        check_cancelled()
        y, radius = positions[index].imag, instances[index].radius
        distances = abs(line_ys[: len(lines)] - y) / np.sqrt(radii[: len(lines)] * radius)
        if not lines or distances[line := int(distances.argmin())] > MAX_LINE_DISTANCE:
            line_ys[len(lines)], radii[len(lines)] = y, radius
            lines.append([index])
            continue
        weight = radius**2 / (radius**2 + radii[line] ** 2)  # A small instance is weak evidence of the position.
        line_ys[line] += weight * (y - line_ys[line])
        radii[line] += weight * (radius - radii[line])
        lines[line].append(index)
    return sorted(lines, key=lambda line: positions[line].imag.mean())


def group_into_words(line: list[int], instances: Sequence[Instance], direction: complex) -> list[list[int]]:
    words = [line[:1]]
    for previous, index in itertools.pairwise(line):
        check_cancelled()
        left, right = instances[previous], instances[index]
        gap = (right.outline / direction).real.min() - (left.outline / direction).real.max()
        if gap > MIN_WORD_GAP * max(left.radius, right.radius):
            words.append([])
        words[-1].append(index)
    return words


def compute_height_costs(word: Sequence[Instance], direction: complex) -> Array:
    """[instances]: a cost for differing in height from the previous one, as lowercase letters do and digits do not."""
    if len(word) == 1:
        return np.zeros(1)
    # Heights, and not positions, because digits can be offset vertically.
    heights = np.array([np.ptp((instance.outline / direction).imag) for instance in word]) + 1
    log_ratios = abs(np.log(heights[1:] / heights[:-1]))
    return np.append([0], MAX_HEIGHT_COST * np.clip(log_ratios / HEIGHT_TOLERANCE - 1, 0, 1))
