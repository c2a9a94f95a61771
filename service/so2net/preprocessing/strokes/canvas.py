"""Fast path for a drawing canvas: one connected component on a background of exactly one color.

It needs no illumination correction, line removal or component selection, so only the bounding box is processed.
Every other image falls back to `foreground.segment_strokes`.
"""

from typing import Any

import cv2
import numpy as np

from so2net.io.pixels import has_alpha
from so2net.preprocessing.geometry import downscale_image, get_disk_kernel
from so2net.preprocessing.regions import Region
from so2net.preprocessing.strokes.artifacts import MAX_DUST_PIXELS, TEXTURE_CONTRAST
from so2net.preprocessing.strokes.background import MAX_LOW_RESOLUTION_SIZE, MIN_SHEET_AREA
from so2net.preprocessing.strokes.borders import find_box
from so2net.preprocessing.strokes.foreground import (
    MERGE_RADIUS,
    MIN_STROKE_FRACTION,
    WORKING_SIZE,
    estimate_stroke_contrast,
)
from so2net.preprocessing.strokes.ruling import MIN_RULING_EXTENT
from so2net.types import Array

# Background pixels retained around the bounding box.
MARGIN = 2


def extract_canvas_foreground(image: Array, adjustments: list[str]) -> Array | None:
    """Return the cropped foreground of `image` [height, width, channels], or None if the fast path does not apply."""
    if image.dtype != np.uint8 or min(image.shape[:2]) <= MAX_LOW_RESOLUTION_SIZE:
        return None
    is_transparent = has_alpha(image) and image[0, 0, -1] == 0
    if is_transparent:
        image = image[..., -1:]
    if (image[0] != image[0, 0]).any():
        return None
    image, background = np.ascontiguousarray(image), image[0, 0].tolist()
    scalar: Any = (*background, 0, 0, 0)[:4]  # OpenCV accepts a 4-tuple as a scalar, though its type stubs do not.
    differences = cv2.absdiff(image, scalar).reshape(image.shape)
    window = _find_foreground_window(differences)
    if window is None:
        return None
    sums = cv2.sumElems(differences[window])[: len(background)]
    if has_alpha(image) and sums[-1]:
        return None
    best_channel = sums.index(max(sums))
    level, contrast = background[best_channel], cv2.extractChannel(differences[window], best_channel)
    low, high, _, _ = cv2.minMaxLoc(cv2.extractChannel(image[window], best_channel))
    is_sparse = cv2.countNonZero(contrast) < MIN_SHEET_AREA * image.shape[0] * image.shape[1]
    if low < level < high or high - low <= 2 * TEXTURE_CONTRAST * high or not is_sparse:
        return None
    size = WORKING_SIZE if max(contrast.shape) <= WORKING_SIZE else WORKING_SIZE // 2
    foreground = _extract_single_component(downscale_image(contrast, size) / np.float32(high))
    if foreground is not None:
        adjustments += ["flattened"] * bool(is_transparent) + ["inverted"] * (low < level)
    return foreground


def _find_foreground_window(differences: Array) -> tuple[slice, slice] | None:
    """Return the foreground's bounding box, or None if it is near an edge, may be ruling, or may be dust."""
    height, width, channels = differences.shape
    left, top, row_length, box_height = cv2.boundingRect(differences.reshape(height, -1))
    left, right, bottom = left // channels, -(-(left + row_length) // channels), top + box_height
    is_near_edge = min(left, top, width - right, height - bottom) < MARGIN + int(MERGE_RADIUS * max(height, width))
    may_be_ruling = max((right - left) / width, box_height / height) >= MIN_RULING_EXTENT
    if is_near_edge or may_be_ruling or max(right - left, box_height) < 2 * MAX_DUST_PIXELS:
        return None
    return np.s_[top - MARGIN : bottom + MARGIN, left - MARGIN : right + MARGIN]


def _extract_single_component(foreground: Array) -> Array | None:
    threshold = MIN_STROKE_FRACTION * estimate_stroke_contrast(foreground)
    mask = (foreground > threshold).view(np.uint8)
    component_count = cv2.connectedComponents(mask)[0] - 1  # OpenCV counts the background too.
    if component_count != 1 or find_box(foreground, threshold, is_single_component=True) is not None:
        return None
    weights = Region(foreground * cv2.dilate(mask, get_disk_kernel(1)), 0, 0, foreground.shape).trim_box().weights
    return weights if max(weights.shape) >= MAX_DUST_PIXELS else None
