"""Proposes where to separate a row of digits: paths from its top to its bottom that cross little ink.

Unlike a straight cut at a neck, a seam can pass through two places where a pair of digits touch.
"""

from collections.abc import Iterator

import cv2
import numpy as np

from so2net.cancellation import check_cancelled
from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.geometry import get_disk_kernel
from so2net.tasks.detection.concavities import Cut
from so2net.tasks.detection.instances import Instance
from so2net.types import Array

# Seams are found in a copy where a digit has this radius. The lengths below are in its pixels.
RADIUS = 12
# What a step sideways costs, where a pixel of ink costs 1.
SIDESTEP = 0.08
# One seam is found in each band. The bands are BAND wide and start APART from each other, once for each slope in
# SLANTS.
BAND, APART, SLANTS = 9, 3, (0, 0.45)
# Ink within CREVICE of a narrow gap between strokes is cheaper to cross, by the share EASIER.
CREVICE, EASIER = 1.5, 0.6
# A seam is scored like a neck whose notches turn by this many radians.
AS_NOTCHES = 0.5


def seams(figure: Instance, direction: complex, radius: float) -> Iterator[Cut]:
    """The cheapest first, across a row that runs in this direction and has digits of about this radius."""
    weights, step = figure.region.weights, direction * max(radius / RADIUS, 1)
    charge_work(4000 + 0.1 * weights.size)
    corner = complex(figure.region.left, figure.region.top)
    upright = (figure.outline - corner) / step
    heights = np.arange(upright.imag.min() - 1, upright.imag.max() + 2)
    middles = np.arange(upright.real.min() + APART, upright.real.max() - APART + 1, APART)
    if not len(middles):
        return
    lines = np.concatenate([middles[:, None] - slant * (heights - heights.mean()) + 1j * heights for slant in SLANTS])
    bands = step * (lines[..., None] + np.arange(BAND) - BAND // 2)
    ink = np.pad(_resistance(weights, abs(step)), 1)
    x, y = (np.rint(each + 1).astype(int) for each in (bands.real, bands.imag))
    costs, columns = _cheapest(ink[y.clip(0, len(ink) - 1), x.clip(0, ink.shape[1] - 1)])
    far = 4 * figure.radius * direction
    for band in costs.argsort().tolist():
        charge_work(300 + 0.01 * weights.size)
        path = np.take_along_axis(bands[band], columns[band], axis=1).ravel()
        around = np.array(
            [path[-1] + 1j * far, path[-1] + (1j - 1) * far, path[0] - (1j + 1) * far, path[0] - 1j * far]
        )
        points = np.append(path, around)
        polygon = np.rint(np.column_stack([points.real, points.imag])).astype(np.int32)
        before = cv2.fillPoly(np.zeros(weights.shape, np.uint8), [polygon], 1)
        sides = cv2.dilate(before, get_disk_kernel(1)), cv2.dilate(1 - before, get_disk_kernel(1))
        yield Cut(sides, float(costs[band]) * abs(step), (AS_NOTCHES, AS_NOTCHES))


def _resistance(weights: Array, step: float) -> Array:
    """The cost of crossing each pixel.

    It is lower near a narrow gap, since two strokes that meet are thick, and yet the right place to cut.
    """
    ink, reach = np.minimum(weights / (0.8 * weights.max()), 1), round(CREVICE * step)
    solid = (ink > 0.5).view(np.uint8)
    crevices = cv2.morphologyEx(
        1 - _dilate_mask(1 - _dilate_mask(solid, reach), reach) - solid, cv2.MORPH_OPEN, np.ones((2, 2), np.uint8)
    )
    resistance: Array = cv2.blur(ink * (1 - np.float32(EASIER) * _dilate_mask(crevices, reach)), (int(step) | 1,) * 2)
    return resistance


def _dilate_mask(mask: Array, radius: int) -> Array:
    """Equals dilation with `get_disk_kernel(radius)`, whose cost grows with the square of `radius`."""
    check_cancelled()
    distances = cv2.distanceTransform(1 - mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    is_near: Array = distances < (int(radius * (radius + 0.8)) + 0.5) ** 0.5
    return is_near.view(np.uint8)


def _cheapest(ink: Array) -> tuple[Array, Array]:
    """For each band [rows, columns], the cost of its best path, and where that enters and leaves each row."""
    sums = np.cumsum(ink + SIDESTEP, axis=2) - ink / 2
    # [bands, rows, column left by, column entered at]
    across = abs(sums[..., None] - sums[..., None, :]) + (ink[..., None] + ink[..., None, :]) / 2
    costs, entries = np.zeros_like(ink[:, 0]), []
    for row in across.swapaxes(0, 1):
        ways = row + costs[:, None]
        entries.append(ways.argmin(axis=2))
        costs = ways.min(axis=2)
    columns, every = [costs.argmin(axis=1)], np.arange(len(ink))
    for entry in reversed(entries):
        columns.append(entry[every, columns[-1]])
    path = np.column_stack(columns[::-1])
    return costs.min(axis=1), np.stack([path[:, :-1], path[:, 1:]], axis=2)
