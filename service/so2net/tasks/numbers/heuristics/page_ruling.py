"""Finds the ruling of a whole page: many thin lines, which in a photo are not quite parallel.

`ruling.py` handles a close-up of one digit, where a few lines cross the whole picture.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from so2net.cancellation import check_cancelled
from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.geometry import (
    compute_bounded_rotation,
    compute_median,
    downscale_image,
    find_horizontal_runs,
    find_outer_contours,
    get_disk_kernel,
)
from so2net.preprocessing.strokes.background import ForegroundMap
from so2net.preprocessing.strokes.foreground import MIN_FOREGROUND_CONTRAST, THRESHOLD_SIGMAS
from so2net.types import Array

SEARCH_SIDE = 960
# A line's least length and its greatest width, as shares of the picture's longer side.
SHORTEST_LINE, WIDEST_LINE = 0.15, 1 / 110
# A row of 1s is parallel too. So ruling needs MANY_LINES, or else one line that spans LONG_LINE of the longer side and
# either runs off the picture or has a few others beside it.
MANY_LINES, LONG_LINE = 8, 0.6
# A line is sampled at SAMPLES points. Unlike a row of text, it keeps UNBROKEN of its usual darkness at nearly all.
SAMPLES, UNBROKEN = 64, 0.45
# Ruling covers less than this share of a page. Rows of small print may look like lines, and cover more.
DENSEST = 0.22
# A pen that is this many times as dark as the ruling stands out from any lines that the search has missed.
DARK_PEN = 1.9
# Only ruling paler than this is subtracted. What is left of darker lines would be as dark as pencil.
PALE_RULING = 0.3


class Ruling(NamedTuple):
    bands: Array
    """An image with a band along each line, as dark as that line."""
    width: int
    """Half the width of a line, in pixels."""
    darkness: float
    parallels: int
    lines: Array | None = None
    """An exact image of the lines, to subtract. It is made only if the pen is hardly darker than they are."""


def find_page_ruling(page: ForegroundMap) -> Ruling | None:
    ink, side = downscale_image(page.foreground, SEARCH_SIDE), max(page.foreground.shape)
    marks = _long_and_thin(ink, max(MIN_FOREGROUND_CONTRAST, THRESHOLD_SIGMAS * page.noise_level))
    if marks is None:
        return None
    scale, shortest = side / max(ink.shape), SHORTEST_LINE * max(ink.shape)
    charge_work(3 * cv2.countNonZero(marks))
    found = cv2.HoughLinesP(marks, 1, np.pi / 360, int(shortest / 2), minLineLength=shortest, maxLineGap=6)
    if found is None or not len(found):
        return None
    ends = ((found.reshape(-1, 2, 2) + 0.5) * scale - 0.5) @ [1, 1j]
    points = np.linspace(ends[:, 0], ends[:, 1], SAMPLES, axis=1)
    reach = max(round(WIDEST_LINE * side), 3)
    charge_work(0.06 * points.size * (2 * reach + 1))
    normals = 1j * np.exp(1j * np.angle(ends[:, 1] - ends[:, 0]))
    across = points[..., None] + normals[:, None, None] * np.arange(-reach, reach + 1)
    rows, columns = (np.rint(each).astype(int) for each in (across.imag, across.real))
    profiles = page.foreground[rows.clip(0, len(page.foreground) - 1), columns.clip(0, page.foreground.shape[1] - 1)]
    along = np.sort(profiles[..., reach - 2 : reach + 3].max(axis=2), axis=1)
    darkness = along[:, int(0.6 * SAMPLES)]
    beside = np.sort(profiles.reshape(len(ends), -1), axis=1)[:, profiles[0].size // 4]
    is_line = (along[:, SAMPLES // 8] > UNBROKEN * darkness) & (beside < 0.2 * darkness)
    is_line &= np.median(profiles, axis=1).max(axis=1) > 0.7 * darkness
    ends, darkness, profiles = ends[is_line], darkness[is_line], profiles[is_line]
    if not len(ends):
        return None
    width = max(round(compute_median((profiles > darkness[:, None, None] / 2).sum(axis=2)) / 2), 1)
    count = _count_parallel(ends, width)
    corner, lengths = complex(*page.foreground.shape[::-1]), abs(ends[:, 1] - ends[:, 0])
    from_the_edge = np.minimum.reduce([ends.real, ends.imag, (corner - ends).real, (corner - ends).imag]).min(axis=1)
    if count < MANY_LINES and not ((lengths > LONG_LINE * side) & ((from_the_edge < 0.03 * side) | (count > 3))).any():
        return None
    bands = np.zeros_like(page.foreground)
    for index in np.argsort(darkness):
        start, end = ((round(point.real), round(point.imag)) for point in ends[index])
        cv2.line(bands, start, end, 1.2 * float(darkness[index]), 2 * width + 3)
    # A pen's strokes add up to more pixels than the shortest line is long. Crossings and specks of dirt do not.
    has_a_dark_pen = np.count_nonzero((page.foreground > DARK_PEN * compute_median(darkness)) & (bands == 0)) > shortest
    if count < MANY_LINES or has_a_dark_pen or compute_median(darkness) > PALE_RULING:
        return Ruling(bands, width, compute_median(darkness), count)
    lines, runs = _whole_ruling(page.foreground, ends[:, 1] - ends[:, 0], 0.3 * compute_median(darkness))
    np.maximum(bands, compute_median(darkness) * runs, out=bands)
    return Ruling(bands, width, compute_median(darkness), count, lines)


def _whole_ruling(ink: Array, segments: Array, threshold: float) -> tuple[Array, Array]:
    """A picture of the lines that run as the `segments` (x + iy) do, or at right angles to them; and a mask of them.

    The Hough transform finds only some stretches of each line. This finds the rest, but is slower.
    """
    (height, width), length = ink.shape, SHORTEST_LINE * max(ink.shape)
    # Four times the angle is the same for both directions.
    degrees = np.degrees(np.angle((segments**4 / abs(segments) ** 3).sum())) / 4
    turn, size = compute_bounded_rotation(np.array([(0, 0), (width, 0), (0, height), (width, height)]), degrees)
    charge_work(0.1 * size[0] * size[1])
    upright = cv2.warpAffine(ink, turn, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    across, down = _lines_along_rows(upright, 1.5 * length), _lines_along_rows(upright.T, 1.5 * length).T
    marks = (upright > threshold).view(np.uint8)
    runs = np.maximum(find_horizontal_runs(marks, length), find_horizontal_runs(marks.T, length).T)
    check_cancelled()
    lines = cv2.warpAffine(across + down, turn, (width, height), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    return lines, cv2.warpAffine(runs, turn, (width, height), flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP)


def _lines_along_rows(ink: Array, length: float) -> Array:
    """A running quantile over about this many pixels. It follows a line, and ignores the strokes that lie on it.

    The quantile is a little below the median, as a row of digits can cover half of a line.
    """
    check_cancelled()
    samples = ink[:, :: max(round(length / 15), 1)]
    windows = sliding_window_view(np.pad(samples, ((0, 0), (7, 7)), mode="reflect"), 15, axis=1)
    return cv2.resize(np.partition(windows, 5, axis=2)[..., 5].clip(0), ink.shape[::-1])


def _long_and_thin(ink: Array, threshold: float) -> Array | None:
    """The centre lines of the marks that are long enough to be ruling. Most pages have none, and skip the search."""
    marks, side = (ink > threshold).view(np.uint8), max(ink.shape)
    long = [
        each
        for each in find_outer_contours(marks)
        if len(each) > 1 and max(cv2.boundingRect(each)[2:]) > SHORTEST_LINE * side
    ]
    if not long or np.count_nonzero(ink > 0.3 * ink.max()) > DENSEST * ink.size:
        return None
    reach = max(round(WIDEST_LINE * side), 3) | 1
    thin = ink - cv2.morphologyEx(ink, cv2.MORPH_OPEN, np.ones((reach, reach), np.uint8))
    is_ridge = (thin > threshold) & (thin > 0.6 * ink) & (thin > 0.6 * cv2.dilate(thin, get_disk_kernel(1)))
    ridges: Array = cv2.drawContours(np.zeros_like(marks), long, -1, 1, cv2.FILLED) * is_ridge
    return ridges if cv2.countNonZero(ridges) > LONG_LINE * side else None


def _count_parallel(ends: Array, width: int) -> int:
    """How many lines are parallel to the longest. A thick line is found several times, and counts once."""
    runs = ends[:, 1] - ends[:, 0]
    direction = runs[abs(runs).argmax()] / abs(runs).max()
    places = np.sort((ends.mean(axis=1) / direction).imag[abs((runs / direction).imag) < 0.15 * abs(runs)])
    return 1 + int((np.diff(places) > 4 * width + 2).sum())
