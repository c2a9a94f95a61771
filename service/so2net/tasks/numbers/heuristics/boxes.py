"""Removes the printed boxes of a form from a page, and keeps the digits in them, also those that touch a line.

A box, a row of boxes and a table all have an outline of straight lines at right angles. Each such mark is turned
upright, where its lines are the runs of ink that cross it from side to side.
"""

import cmath
import math
from typing import NamedTuple

import cv2
import numpy as np

from so2net.cancellation import check_cancelled
from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.geometry import (
    compute_bounded_rotation,
    compute_quantile,
    compute_weighted_quantile,
    find_horizontal_runs,
    find_outer_contours,
    get_disk_kernel,
)
from so2net.tasks.detection.instances import MAX_COMPONENTS
from so2net.types import Array

# In pixels. A smaller box has no room for a digit that could be read.
SMALLEST_BOX = 16
# Pixels of paper around the upright copy of a box.
MARGIN = 4
# A box's outline encloses this share of its bounding rectangle, even if a digit sticks out. Few digits do.
FULL = 0.72
# This share of a box's outline must run along its sides, to within so many radians. Digits may stick out of the rest.
STRAIGHT_OUTLINE, MOST_SKEW = 0.7, 0.1
# A line crosses this share of the box. A digit's own strokes are shorter, even if they touch one side.
CROSSING = 0.93
# A long line need be straight only for this many times the box's shorter side, as lines converge in a photo.
LONGEST_RUN = 1.1
# A stroke that lies along a line is put back between two contacts, if they are within this share of a digit's height.
LONGEST_CONTACT = 0.35
# A line may run past a corner by this share of the box's shorter side.
OVERSHOOT = 0.1
# Ink that is this many times as dark as the lines is the pen's, even where it lies on one.
DARKER_THAN_A_LINE = 1.4
# What is left in a box counts as writing if it covers this share of it.
LEAST_WRITING = 0.005


class _Box(NamedTuple):
    window: tuple[slice, slice]
    lines: Array
    """A mask of the pixels to erase, in that window."""
    sides: tuple[float, float]
    """The shorter one first."""
    is_filled_in: bool


def without_boxes(ink: Array, marks: Array) -> Array:
    """`marks` is 1 where there is ink. If there is no box, the result is `ink` itself."""
    if (
        len(all_outlines := find_outer_contours(marks)) > MAX_COMPONENTS
    ):  # The page will be refused, and that should be quick.
        return ink
    charge_work(5 * len(all_outlines))
    boxes = [box for outline in all_outlines if (box := _box_of(outline, ink, marks))]
    if not len(filled_in := np.array(list({box.sides for box in boxes if box.is_filled_in}))):
        return ink
    cleaned = ink.copy()
    for box in boxes:
        check_cancelled()
        # An angular 0 or 8 looks like an empty box. A real one has the size of those that were filled in.
        if box.is_filled_in or np.isclose(box.sides, filled_in, rtol=0.1).all(axis=1).any():
            cleaned[box.window][box.lines] = 0
    return cleaned


def _box_of(outline: Array, ink: Array, marks: Array) -> _Box | None:
    left, top, width, height = cv2.boundingRect(outline)
    if min(width, height) < SMALLEST_BOX or cv2.contourArea(outline) < FULL * math.prod(cv2.minAreaRect(outline)[1]):
        return None
    charge_work(800 + 0.03 * width * height)
    if (degrees := _angle_of_sides(outline)) is None:
        return None
    window = np.s_[max(top - 3, 0) : top + height + 3, max(left - 3, 0) : left + width + 3]
    turn, size = compute_bounded_rotation(outline[:, 0] - (window[1].start, window[0].start), degrees, MARGIN)
    if min(size) < SMALLEST_BOX + 2 * MARGIN:
        return None
    upright = (cv2.warpAffine(marks[window] * np.uint8(255), turn, size) > 100).view(np.uint8)
    if (lines := _lines_of(upright)) is None:
        return None
    charge_work(0.05 * upright.size)
    darkness = cv2.warpAffine(ink[window], turn, size)
    off_the_lines = cv2.subtract(upright, cv2.dilate(lines, get_disk_kernel(1)))
    writing = cv2.morphologyEx(off_the_lines, cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
    is_filled_in = cv2.countNonZero(writing) > LEAST_WRITING * min(size) ** 2
    kept = np.maximum(_strokes_on(lines, writing, upright), cv2.dilate(writing, get_disk_kernel(1)))
    kept[darkness > DARKER_THAN_A_LINE * compute_quantile(darkness[lines > 0], 0.8)] = 1
    check_cancelled()
    erased = cv2.subtract(cv2.dilate(lines, get_disk_kernel(2)), kept)
    back = cv2.warpAffine(erased, turn, marks[window].shape[::-1], flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP)
    shorter, longer = sorted(cv2.boundingRect(lines)[2:])
    return _Box(window, back > 0, (shorter, longer), is_filled_in)


def _angle_of_sides(outline: Array) -> float | None:
    """Degrees, if most of the outline is straight and runs in two directions at right angles."""
    corners = cv2.approxPolyDP(outline, 2.5, closed=True)[:, 0] @ [1, 1j]
    edges = corners - np.roll(corners, 1)
    lengths = abs(edges)
    # Four times the angle is the same for all four sides.
    fourfold = np.exp(4j * np.angle(edges))
    is_aligned = abs(np.angle(fourfold / (lengths**3 @ fourfold + 1e-9))) < 4 * MOST_SKEW
    if lengths @ is_aligned <= STRAIGHT_OUTLINE * lengths.sum():
        return None
    return float(np.degrees(cmath.phase((lengths**2 * is_aligned) @ fourfold) / 4))


def _lines_of(marks: Array) -> Array | None:
    """A mask of the lines of an upright box. None unless it has all four sides, and room between them."""
    height, width = marks.shape
    longest = LONGEST_RUN * min(height, width)

    def runs(share: float, rows: float, columns: float) -> tuple[Array, Array]:
        check_cancelled()
        across = find_horizontal_runs(marks, min(share * columns, longest))
        check_cancelled()
        return across, find_horizontal_runs(marks.T, min(share * rows, longest))

    # A first, lenient search measures the box without whatever sticks out of it.
    rows, columns = (np.flatnonzero(each.any(axis=1)) for each in runs(0.7, height - 2 * MARGIN, width - 2 * MARGIN))
    if min(np.diff(each).max(initial=0) for each in (rows, columns)) < SMALLEST_BOX / 2:
        return None
    across, down = runs(CROSSING, int(np.ptp(rows)), int(np.ptp(columns)))
    # The lines of a box end at its sides. Those of squared paper run on, and `page_ruling.py` deals with them.
    boxes = np.array([cv2.boundingRect(np.ascontiguousarray(each)) for each in (across, down.T)])
    if not boxes[:, 2:].all() or abs(boxes[0] - boxes[1]).max() > OVERSHOOT * min(height, width) + 3:
        return None
    lines: Array = marks & (across | down.T)
    return lines if cv2.countNonZero(lines) < 0.4 * lines.size else None


def _strokes_on(lines: Array, writing: Array, marks: Array) -> Array:
    """A mask of the stretches of line that are also part of a digit: where it touches them, and between such places."""
    thickness = 2 * cv2.countNonZero(lines) / max(cv2.countNonZero(lines - cv2.erode(lines, get_disk_kernel(1))), 1)
    sizes = np.array([max(cv2.boundingRect(each)[2:]) for each in find_outer_contours(writing)] or [1])
    reach, gap = 2 * round(thickness) + 3, int(LONGEST_CONTACT * compute_weighted_quantile(sizes, sizes**2, 0.5)) | 3
    band, strokes = cv2.dilate(lines, get_disk_kernel(1)), np.zeros_like(lines)
    touching = writing & cv2.dilate(band & marks & ~lines, get_disk_kernel(1))
    for across, along in ((reach, 1), (1, gap)), ((1, reach), (gap, 1)):
        line = cv2.morphologyEx(band, cv2.MORPH_OPEN, np.ones(along, np.uint8))
        contacts = cv2.dilate(touching, np.ones(across, np.uint8)) & line
        strokes |= cv2.morphologyEx(contacts, cv2.MORPH_CLOSE, np.ones(along, np.uint8)) & line
    # A digit that only comes near a line has no share in it.
    labels = cv2.connectedComponents(np.maximum(strokes * marks, writing))[1]
    return strokes & np.isin(labels, np.unique(labels[writing > 0]), kind="table")
