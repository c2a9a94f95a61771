"""Extracts a character that was cropped without a margin.

Elsewhere, the image's border provides the background level. Here much of the border is foreground, so the foreground is
identified by its shape: it is connected, touches all four edges, and splits the background into several components.
"""

import cv2
import numpy as np

from so2net.preprocessing.geometry import (
    compute_median,
    downscale_image,
    extract_border,
    find_contour_points,
    find_outer_contours,
    get_disk_kernel,
)
from so2net.preprocessing.strokes.borders import MAX_BOX_ASPECT_RATIO, MIN_BOX_RECTANGULARITY, compute_edge_maxima
from so2net.types import Array

THUMBNAIL_SIZE = 64
# Minimum contrast as a fraction of the highest level, and maximum fraction of pixels with intermediate levels.
MIN_CONTRAST, MAX_MIDTONE_FRACTION = 0.3, 0.25
# Minimum fraction of the foreground in its largest component.
MIN_CONNECTED_FRACTION = 0.97
# The foreground covers at most this fraction of the border. The background of a character that merely touches the edge
# covers more.
MAX_BORDER_COVERAGE = 0.66
# Maximum foreground fraction of the image. It is lower for light pixels, which are more likely the background.
MAX_DARK_COVERAGE, MAX_LIGHT_COVERAGE = 0.75, 0.62
# A cell's borders also touch all four edges, but are thinner than this fraction of the image's shorter dimension.
MAX_BORDER_WIDTH = 0.095
# Up to this aspect ratio, the image is more likely a cell, whose borders may be blurred and therefore wider.
MAX_CELL_ASPECT_RATIO, MAX_SQUARE_BORDER_WIDTH = 1.2, 0.2
# A seven-segment 0 or 8 covers the entire border. Its strokes are at most this fraction of its width.
MAX_SEGMENT_WIDTH = 0.25
# Above this aspect ratio, an image that is almost entirely foreground may be a 1.
MIN_BAR_ASPECT_RATIO = 2.5


def extract_tight_crop_foreground(gray: Array, adjustments: list[str]) -> Array | None:
    """Return the foreground, with the shape of `gray`, or None if the image is not a tight crop."""
    thumbnail = downscale_image(gray, THUMBNAIL_SIZE)
    low, high = float(thumbnail.min()), float(thumbnail.max())
    if high - low <= MIN_CONTRAST * abs(high):
        return None
    levels = (thumbnail - low) / (high - low)
    if np.count_nonzero(abs(levels - 0.5) < 0.2) > MAX_MIDTONE_FRACTION * levels.size:
        return None
    for is_dark in True, False:
        foreground = 1 - levels if is_dark else levels
        if _is_tight_crop(foreground, is_dark=is_dark):
            adjustments += ["inverted"] * is_dark
            background = compute_median(thumbnail[foreground < 0.5])
            contrast: Array = background - gray if is_dark else gray - background
            return contrast / np.float32(max(abs(high), abs(low)))
    return None


def _is_tight_crop(foreground: Array, *, is_dark: bool) -> bool:
    """`foreground` is in [0, 1]."""
    if min(compute_edge_maxima(foreground)) < 0.5:
        return False
    mask = (foreground > 0.45).view(np.uint8)
    areas = cv2.connectedComponentsWithStats(mask)[2][1:, cv2.CC_STAT_AREA]
    if areas.max() < MIN_CONNECTED_FRACTION * areas.sum():
        return False
    shorter, longer = sorted(mask.shape)
    contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    width = 2 * int(areas.sum()) / max(sum(cv2.arcLength(contour, True) for contour in contours), 1) / shorter
    max_border_width = MAX_BORDER_WIDTH if longer > MAX_CELL_ASPECT_RATIO * shorter else MAX_SQUARE_BORDER_WIDTH
    if width < max_border_width and _may_be_cell(mask):
        return False
    if is_dark and longer > MIN_BAR_ASPECT_RATIO * shorter and mask.mean() > 0.5 and len(contours) == 1:
        return True
    if mask.mean() > (MAX_DARK_COVERAGE if is_dark else MAX_LIGHT_COVERAGE):
        return False
    if extract_border(mask).mean() < MAX_BORDER_COVERAGE:
        return _is_center_covered(mask) and len(find_outer_contours(1 - mask)) > 1
    return len(areas) == 1 and longer > MAX_BOX_ASPECT_RATIO * shorter and MAX_BORDER_WIDTH < width < MAX_SEGMENT_WIDTH


def _is_center_covered(mask: Array) -> bool:
    """A digit crosses the center of its crop or, like a 0, encloses it. Two borders of a cell do neither."""
    height, width = mask.shape
    filled = cv2.fillPoly(np.zeros_like(mask), find_outer_contours(mask), 1)
    return bool(filled[height // 3 : height - height // 3, width // 3 : width - width // 3].any())


def _may_be_cell(mask: Array) -> bool:
    """Whether straight lines cross the entire image along both axes, or the outline is a box at any angle."""
    dilated = cv2.dilate(mask, get_disk_kernel(max(min(mask.shape) // 24, 1)))
    if min(dilated.mean(axis=axis).max() for axis in (0, 1)) > 0.85:
        return True
    hull = cv2.convexHull(find_contour_points(mask))
    width, height = cv2.minAreaRect(hull)[1]
    is_square = max(width, height) < MAX_CELL_ASPECT_RATIO * min(width, height)
    return is_square and cv2.contourArea(hull) > MIN_BOX_RECTANGULARITY * width * height
