"""Crops a character, and renders it centered at a standard size and stroke width."""

import functools

import cv2
import numpy as np

from so2net.preprocessing.geometry import (
    compute_median,
    compute_quantile,
    get_disk_kernel,
    measure_centroid_and_radius,
    warp_to_square,
)
from so2net.preprocessing.regions import Region
from so2net.preprocessing.settings import Normalization
from so2net.preprocessing.strokes.foreground import WORKING_SIZE, segment_strokes
from so2net.types import Array

# A character below MIN_REGION_SIZE in the downscaled copy is segmented again in the source image, if that has more than
# MIN_RESOLUTION_GAIN times the resolution.
MIN_REGION_SIZE, MIN_RESOLUTION_GAIN = WORKING_SIZE / 6, 1.5
# A region up to this size, in pixels, is too small to be a digit.
MAX_DOT_SIZE = 3
# Characters are rendered at this multiple of the model's size, which allows subpixel stroke widths.
OVERSAMPLING = 3
# Fractions of the stroke contrast that map to 0 and 1. Values below BLACK_LEVEL are a stroke's blurred edge.
BLACK_LEVEL, WHITE_LEVEL = 0.15, 0.9
# Maximum erosion radius, in oversampled pixels. More would erase the thin strokes of a character with mixed widths.
MAX_EROSION = 2


def crop_strokes(
    gray: Array, region: Region, size: int, settings: Normalization, adjustments: list[str]
) -> Array | None:
    """Return [size, size] in [0, 1], or None if `region` is only a dot."""
    is_small = max(region.weights.shape) < MIN_REGION_SIZE
    needs_refinement = is_small and max(gray.shape) > MIN_RESOLUTION_GAIN * max(region.map_shape)
    foreground = _refine_region(gray, region) if needs_refinement else region.weights
    if foreground is None or max(foreground.shape) <= MAX_DOT_SIZE:
        return None
    return render_strokes(foreground, size, settings, adjustments)


def _refine_region(gray: Array, region: Region) -> Array | None:
    """Segment `region` again at source resolution, with enough margin to estimate the illumination."""
    left, top, right, bottom = region.get_box(*gray.shape)
    margin = max(right - left, bottom - top) + 4 * max(gray.shape) // max(region.map_shape)
    origin = np.maximum([left - margin, top - margin], 0)
    window = gray[origin[1] : bottom + margin, origin[0] : right + margin]
    label_map = segment_strokes(window, [])
    if label_map is None:
        return None
    centroids = origin + (label_map.centroids + 0.5) * max(window.shape) / max(label_map.mask.shape)
    indices = np.flatnonzero(((centroids >= (left, top)) & (centroids <= (right, bottom))).all(axis=1))
    return label_map.extract_region(indices).weights if len(indices) else None


def render_strokes(
    foreground: Array, size: int, settings: Normalization, adjustments: list[str], max_erosion: int = MAX_EROSION
) -> Array:
    # Clip to the median stroke contrast, so that a blot does not bias the centroid.
    foreground = np.minimum(foreground, compute_median(foreground[foreground > 0.4 * foreground.max()]))
    x, y, radius = measure_centroid_and_radius(foreground)
    canvas = warp_to_square(foreground, (x, y), OVERSAMPLING * settings.radius / radius, OVERSAMPLING * size)
    adjustments += ["centered", "scaled"]
    if (peak := canvas.max()) <= 0:
        return _downsample_canvas(canvas)
    contrast = compute_quantile(canvas[canvas > 0.3 * peak], 0.7)  # The level along the strokes' centerlines.
    canvas = np.clip((canvas / contrast - BLACK_LEVEL) / (WHITE_LEVEL - BLACK_LEVEL), 0, 1)
    canvas = _adjust_stroke_width(canvas, settings.pen, max_erosion, adjustments)
    # Changing the stroke width moves the centroid, and a model may treat any offset as evidence of the angle.
    if cv2.hasNonZero(canvas):
        canvas = warp_to_square(canvas, measure_centroid_and_radius(canvas)[:2], 1, len(canvas))
    return _downsample_canvas(canvas)


def _downsample_canvas(canvas: Array) -> Array:
    """Average each block of oversampled pixels. At this size, matrix products are faster than `cv2.resize`."""
    pooling = _get_pooling_matrix(len(canvas) // OVERSAMPLING)
    downsampled: Array = pooling @ canvas @ pooling.T
    return downsampled


@functools.cache
def _get_pooling_matrix(size: int) -> Array:
    return np.eye(size, dtype=np.float32).repeat(OVERSAMPLING, axis=1) / np.float32(OVERSAMPLING)


def _adjust_stroke_width(canvas: Array, bounds: tuple[float, float], max_erosion: int, adjustments: list[str]) -> Array:
    # A stroke's area is its width times half its perimeter. The Sobel kernel has a gain of 8.
    perimeter = cv2.magnitude(cv2.Sobel(canvas, -1, 1, 0), cv2.Sobel(canvas, -1, 0, 1)).sum() / 8
    width = 2 * float(canvas.sum() / max(perimeter, 1))
    if (dilation := round((OVERSAMPLING * bounds[0] - width) / 2)) > 0:
        adjustments.append("thickened")
        return cv2.dilate(canvas, get_disk_kernel(dilation))
    if (erosion := min(max_erosion, round((width - OVERSAMPLING * bounds[1]) / 2))) > 0:
        adjustments.append("thinned")
        return cv2.erode(canvas, get_disk_kernel(erosion))
    return canvas
