"""Segments all handwritten or printed strokes in a grayscale image."""

import numpy as np

from so2net.preprocessing.geometry import compute_quantile, downscale_image
from so2net.preprocessing.regions import LabelMap
from so2net.preprocessing.strokes.background import MAX_LOW_RESOLUTION_SIZE, ForegroundMap, measure_foreground
from so2net.preprocessing.strokes.borders import find_box, find_cell_borders, subtract_lines
from so2net.preprocessing.strokes.ruling import remove_ruling
from so2net.preprocessing.strokes.tight_crop import extract_tight_crop_foreground
from so2net.types import Array

WORKING_SIZE = 320
# A fraction of the illumination. JPEG artifacts and background texture are below it.
MIN_FOREGROUND_CONTRAST = 0.035
# A border is long and straight, so it is detectable at half that contrast.
MIN_BORDER_CONTRAST = MIN_FOREGROUND_CONTRAST / 2
# In noise standard deviations. Noise never reaches the first level, and reaches the second only in isolated pixels.
DETECTION_SIGMAS, THRESHOLD_SIGMAS = 6, 3
# Thresholds as fractions of the stroke contrast. A stroke fades at its ends, and printed ruling is fainter still.
MIN_STROKE_FRACTION, MIN_RULING_FRACTION = 0.3, 0.15
# The residue of removed ruling is below this fraction of the ruling's contrast.
MAX_RULING_RESIDUE = 0.35
# Gaps in a stroke are bridged up to twice this fraction of the image size.
MERGE_RADIUS = 0.01


def segment_strokes(gray: Array, adjustments: list[str]) -> LabelMap | None:
    """Return the stroke components, or None if the image is blank."""
    gray = downscale_image(gray, WORKING_SIZE)
    is_large = max(gray.shape) > MAX_LOW_RESOLUTION_SIZE
    if is_large and (weights := extract_tight_crop_foreground(gray, adjustments)) is not None:
        mask = weights > MIN_STROKE_FRACTION * estimate_stroke_contrast(weights)
        return LabelMap(weights, mask.view(np.uint8), halo=1)
    page = measure_foreground(gray, adjustments)
    min_peak = max(MIN_FOREGROUND_CONTRAST, DETECTION_SIGMAS * page.noise_level)
    if page.foreground.max() < min_peak:
        return None
    contrast = estimate_stroke_contrast(page.foreground)
    foreground = _remove_printed_lines(page, contrast, min_peak, adjustments)
    if foreground is None or foreground.max() < min_peak:
        return None
    removed = None if page.sheet_mask is None else ~page.sheet_mask
    if foreground is not page.foreground:
        removed = (page.foreground - foreground > min_peak) | (False if removed is None else removed)
        contrast = estimate_stroke_contrast(foreground)
    mask = foreground > _compute_threshold(page, contrast, MIN_STROKE_FRACTION)
    gap = int(MERGE_RADIUS * max(foreground.shape))
    return LabelMap(foreground, mask.view(np.uint8), gap, halo=1, sheet_mask=page.sheet_mask, line_mask=removed)


def _remove_printed_lines(
    page: ForegroundMap, contrast: float, min_peak: float, adjustments: list[str]
) -> Array | None:
    """Return the foreground without ruling, cell borders or a box, or None if the page contains only ruling."""
    if min(page.foreground.shape) <= MAX_LOW_RESOLUTION_SIZE:
        return page.foreground
    foreground, threshold = page.foreground, _compute_threshold(page, contrast, MIN_STROKE_FRACTION)
    border_threshold = max(MIN_BORDER_CONTRAST, THRESHOLD_SIGMAS * page.noise_level)
    lines = find_cell_borders(foreground, page.sheet_mask, border_threshold, threshold)
    unruled = remove_ruling(page, ruling_threshold := _compute_threshold(page, contrast, MIN_RULING_FRACTION))
    if unruled is not None and _has_interior_ruling(foreground - unruled > ruling_threshold, lines):
        adjustments.append("unruled")
        margin = min(foreground.shape) // 12  # A line that barely enters the image is not always detected.
        if unruled[margin:-margin, margin:-margin].max() < max(min_peak, MAX_RULING_RESIDUE * float(foreground.max())):
            return None
        foreground = unruled
        threshold = _compute_threshold(page, estimate_stroke_contrast(unruled), MIN_STROKE_FRACTION)
    if lines is None:
        lines = find_box(foreground, threshold)
    if lines is None:
        return foreground
    adjustments.append("unboxed")
    return subtract_lines(foreground, lines)


def _has_interior_ruling(ruling: Array, borders: Array | None) -> bool:
    """Whether there is ruling besides a cell's borders. Border removal is preferred: it keeps overlapping strokes."""
    interior = ruling if borders is None else ruling & (borders == 0)
    # One interior line between two borders is a third of the ruling.
    return bool(interior.sum() > max(min(ruling.shape) / 2, ruling.sum() / 4))


def _compute_threshold(page: ForegroundMap, contrast: float, fraction: float) -> float:
    return max(fraction * contrast, THRESHOLD_SIGMAS * page.noise_level)


def estimate_stroke_contrast(foreground: Array) -> float:
    """Return a robust peak contrast. Dust may be darker, but has fewer pixels than the shortest stroke."""
    peak, min_length = float(foreground.max()), max(foreground.shape) // 3 + 1
    values = foreground[foreground > 0.4 * peak]
    return compute_quantile(values, 1 - min_length / len(values)) if len(values) > min_length else 0.6 * peak
