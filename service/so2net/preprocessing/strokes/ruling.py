"""Removes ruling and grid lines, at any angle, from a close-up of one character."""

import math

import cv2
import numpy as np

from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.geometry import compute_quantile, create_square_kernel, get_disk_kernel
from so2net.preprocessing.strokes.background import ForegroundMap
from so2net.types import Array

# Ruling spans at least this fraction of the sheet.
MIN_RULING_EXTENT = 0.9


def remove_ruling(page: ForegroundMap, threshold: float) -> Array | None:
    """Return the foreground without the thin, straight, parallel lines that cross the sheet, or None if it has none."""
    line_width = max(1, round(max(page.foreground.shape) / 110))
    bands = _find_ruling(page, threshold, line_width) if min(page.foreground.shape) >= 48 else None
    return None if bands is None else erase_ruling_bands(page.foreground, bands, line_width)


def erase_ruling_bands(foreground: Array, bands: Array, line_width: int) -> Array:
    """`bands` is an image with a band along each line, at that line's contrast. `line_width` is approximate."""
    # Keep whatever is darker or wider than a line, and reconnect the strokes that a line crossed.
    # These large kernels are several times faster on uint8.
    scale = 255 / max(float(foreground.max()), 1e-9)
    levels = cv2.convertScaleAbs(np.maximum(foreground, 0), alpha=scale)
    reconnected = _close_with_octagon(levels * (foreground > 1.3 * bands), 4 * line_width + 1)
    wide_strokes = cv2.morphologyEx(levels, cv2.MORPH_OPEN, get_disk_kernel(2 * line_width))
    strokes: Array = np.minimum(foreground, np.maximum(reconnected, wide_strokes) / np.float32(scale))
    return strokes


def _close_with_octagon(levels: Array, radius: int) -> Array:
    """Approximate closing with a disk. An octagon decomposes into a square and 3×3 crosses, which is much faster."""
    square_radius = round(0.414 * radius)
    square, cross = create_square_kernel(2 * square_radius + 1), get_disk_kernel(1)
    dilated = cv2.dilate(cv2.dilate(levels, square), cross, iterations=radius - square_radius)
    return cv2.erode(cv2.erode(dilated, square), cross, iterations=radius - square_radius)


def _find_ruling(page: ForegroundMap, threshold: float, line_width: int) -> Array | None:
    """Return an image with a band along each line, at that line's contrast."""
    mask = (page.foreground > threshold).view(np.uint8)
    sheet_mask = np.ones(mask.shape, bool) if page.sheet_mask is None else page.sheet_mask
    extent, sheet_extent = np.array([cv2.boundingRect(area)[2:] for area in (mask, sheet_mask.view(np.uint8))])
    # Ruling crosses the sheet and covers little of it. A drawing fails this test, and skips the Hough transform.
    if (extent < MIN_RULING_EXTENT * sheet_extent).all() or cv2.countNonZero(mask) > 0.4 * np.count_nonzero(sheet_mask):
        return None
    size = sheet_extent.min()
    lines = cv2.HoughLines(mask, 1, np.pi / 180, int(0.15 * size))
    dilated = cv2.dilate(page.foreground, get_disk_kernel(line_width))
    unassigned = (dilated > threshold).view(np.uint8)
    bands, angles = np.zeros_like(dilated), list[float]()
    for distance, angle in [] if lines is None else _deduplicate_lines(lines.reshape(-1, 2), line_width):
        charge_work(200)
        xs, ys = _rasterize_line(distance, angle, sheet_mask)
        # A line across a corner is short, and is accepted only if it is parallel to longer ones.
        min_length = (0.1 if _count_parallel_lines(angle, angles) > 1 else 0.6) * size
        if len(xs) < min_length or unassigned[ys, xs].mean() < 0.65 or (dilated[ys, xs] > threshold).mean() < 0.85:
            continue
        ends = (int(xs[0]), int(ys[0])), (int(xs[-1]), int(ys[-1]))
        band = cv2.line(np.zeros_like(dilated), *ends, 1.2 * compute_quantile(dilated[ys, xs], 0.6), 4 * line_width + 1)
        np.maximum(bands, band, out=bands)
        cv2.line(unassigned, *ends, 0, 4 * line_width + 1)
        angles.append(angle)
    return bands if any(_count_parallel_lines(angle, angles) > 1 for angle in angles) else None


def _deduplicate_lines(lines: Array, line_width: int) -> list[list[float]]:
    """Keep the strongest line in each bin of distance and angle. Each real line yields dozens of near-duplicates."""
    bins = (lines // (2 * line_width, 0.04)).astype(int) @ (100, 1)
    strongest: list[list[float]] = lines[np.sort(np.unique(bins, return_index=True)[1])[:300]].tolist()
    return strongest


def _count_parallel_lines(angle: float, angles: list[float]) -> int:
    return sum(abs(math.sin(angle - other)) < 0.1 for other in angles)


def _rasterize_line(distance: float, angle: float, sheet_mask: Array) -> tuple[Array, Array]:
    height, width = sheet_mask.shape
    cos, sin = math.cos(angle), math.sin(angle)
    # The image's corners, projected onto the line, bound its parameter.
    steps = np.arange(int(min(height * cos, 0) - width * sin) - 2, int(max(height * cos, 0)) + 3)
    xs, ys = np.rint(distance * cos - steps * sin).astype(int), np.rint(distance * sin + steps * cos).astype(int)
    inside = (xs >= 0) & (xs < width) & (ys >= 0) & (ys < height)
    inside[inside] = sheet_mask[ys[inside], xs[inside]]
    return xs[inside], ys[inside]
