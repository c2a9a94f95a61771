"""Separates strokes from the background: estimates the polarity, the sheet's extent and the illumination."""

from dataclasses import dataclass

import cv2
import numpy as np

from so2net.preprocessing.geometry import (
    compute_median,
    compute_quantile,
    create_square_kernel,
    downscale_image,
    extract_border,
    find_outer_contours,
    subsample_image,
)
from so2net.types import Array

THUMBNAIL_SIZE = 80
# Up to this size, strokes fill the image and leave no room for shadows or margins.
MAX_LOW_RESOLUTION_SIZE = 20
# A background is plain if this fraction of the border has one level, within this fraction of the image's contrast.
MIN_PLAIN_FRACTION, PLAIN_TOLERANCE = 0.6, 0.04
# Even the widest strokes leave this fraction of background. A border whose level covers less is a frame.
MIN_BACKGROUND_FRACTION = 0.25
# Contrast is relative to the illumination, clamped to this fraction of its maximum because deep shadow is only noise.
MIN_ILLUMINATION = 0.2
# The clamp is higher for a page, so that the noise of a dark desk beside it is not amplified into foreground.
MIN_PAGE_ILLUMINATION = 0.35
# Kernel size of the morphological closing that estimates a page's background in a downscaled copy.
CLOSING_SIZE = 9
# Gaussian sigma, as a fraction of the image size, that removes sensor noise and preserves a hairline.
DENOISING_SIGMA = 1 / 400
# Stronger variation is texture, such as a scribble, rather than noise.
MAX_NOISE_LEVEL = 0.05
# Variation allowed around a sheet, as a fraction of the contrast: for synthetic padding, then for a photographed desk.
SURROUND_TOLERANCES = 0.005, 0.2
# A sheet's minimum area as a fraction of the image's, and its minimum width as a fraction of the longer dimension.
MIN_SHEET_AREA, MIN_SHEET_WIDTH = 0.2, 0.4
# A shape is rectangular if it fills this fraction of its minimum-area rectangle. An ellipse fills 0.79.
MIN_RECTANGULARITY = 0.92
# Minimum solidity of a rectangular sheet. It is low because strokes may have the surround's level.
MIN_RECTANGLE_SOLIDITY = 0.7
# A sheet whose corners are out of view resembles a blot, so it needs a higher solidity and area.
MIN_SOLIDITY, MIN_CLIPPED_SHEET_AREA = 0.93, 0.6
# Prior odds of a dark foreground. Light detail must outweigh dark detail by this factor to select a light one.
DARK_FOREGROUND_ODDS = 1.5
_KERNEL_3X3 = create_square_kernel(3)


@dataclass(slots=True)
class ForegroundMap:
    foreground: Array
    """Contrast of each pixel with the background, as a fraction of the local illumination."""
    noise_level: float
    """Standard deviation of `foreground` on the background."""
    sheet_mask: Array | None
    """None if the sheet fills the image."""
    background: Array
    """A downscaled grayscale image without the strokes."""


def measure_foreground(gray: Array, adjustments: list[str]) -> ForegroundMap:
    gray = gray - min(float(gray.min()), 0)
    thumbnail = downscale_image(gray, THUMBNAIL_SIZE)
    sheet_mask = _find_sheet(thumbnail, is_downscaled=thumbnail.shape != gray.shape)
    if sheet_mask is not None:
        adjustments.append("cropped")
        thumbnail = _extend_sheet(thumbnail, sheet_mask)
    level = _find_plain_level(thumbnail)
    is_dark = _is_mostly_dark(_extract_detail(thumbnail, 6)) if level is None else _is_darker_than(thumbnail, level)
    if is_dark:
        adjustments.append("inverted")
    size, sign = max(thumbnail.shape), np.float32(1 if is_dark else -1)
    if level is None:
        adjustments.append("background")
        gray = cv2.GaussianBlur(gray, (0, 0), DENOISING_SIGMA * max(gray.shape))
        closed = _close_strokes(sign * thumbnail, size // 4 | 1)
    else:  # There are no shadows to preserve, and strokes may be very wide.
        kernel_size = (2 * size if size <= MAX_LOW_RESOLUTION_SIZE else size // 2) | 1
        closed = cv2.morphologyEx(sign * thumbnail, cv2.MORPH_CLOSE, create_square_kernel(kernel_size))
    peak = float((gray if sheet_mask is None else thumbnail).max())
    return _subtract_background(gray, sign * closed, sign, peak, sheet_mask, MIN_ILLUMINATION)


def measure_page_foreground(gray: Array, max_stroke_width: float, *, dark: bool) -> ForegroundMap:
    """Like `measure_foreground`, for a page. Detail wider than `max_stroke_width`, such as a shadow, is background."""
    gray = cv2.GaussianBlur(gray, (3, 3), 0.6)
    if (minimum := float(gray.min())) < 0:
        gray = gray - minimum
    sign, factor = np.float32(1 if dark else -1), max(round(max_stroke_width / CLOSING_SIZE), 1)
    downscaled = downscale_image(gray, max(max(gray.shape) // factor, 1))
    background = sign * _close_strokes(sign * downscaled, CLOSING_SIZE)
    return _subtract_background(gray, background, sign, float(gray.max()), None, MIN_PAGE_ILLUMINATION)


def has_dark_foreground(gray: Array) -> bool:
    """Whether a page has dark strokes on a light background. The sheet's edges are ignored."""
    downscaled = downscale_image(subsample_image(gray, 6 * THUMBNAIL_SIZE), 3 * THUMBNAIL_SIZE)
    thumbnail = downscale_image(downscaled, THUMBNAIL_SIZE)
    if min(thumbnail.shape) > MAX_LOW_RESOLUTION_SIZE:  # Screenshots often have a line along an edge.
        thumbnail = thumbnail[1:-1, 1:-1]
    if (level := _find_plain_level(thumbnail)) is not None:
        differs = (abs(thumbnail - level) > 3 * PLAIN_TOLERANCE * np.ptp(thumbnail)).view(np.uint8)
        if not _has_sheet(differs):
            return _is_darker_than(gray, level)
    # At the coarse scale a sunlit sheet resembles a light stroke, but wide strokes appear only at that scale.
    # It therefore contributes evidence only for a dark foreground.
    coarse = np.minimum(_extract_detail(thumbnail, 6, suppress_edges=True), 0)
    return _is_mostly_dark(coarse, _extract_detail(downscaled, 20, suppress_edges=True))


def _has_sheet(mask: Array) -> bool:
    """Whether `mask` has a component that is too wide, or too large and solid, to be a stroke."""
    if cv2.erode(mask, create_square_kernel(max(mask.shape) // 5 | 1), borderValue=0).any():
        return True
    contour = max(find_outer_contours(mask), key=cv2.contourArea, default=np.zeros((1, 1, 2), np.int32))
    is_wide = min(cv2.minAreaRect(contour)[1]) > max(mask.shape) / 5
    hull = cv2.fillPoly(np.zeros_like(mask), [cv2.convexHull(contour)], 1)
    return is_wide and cv2.countNonZero(mask & hull) > MIN_SOLIDITY * cv2.countNonZero(hull)


def _is_darker_than(gray: Array, level: float) -> bool:
    return bool(gray.min() + gray.max() < 2 * level)


def _subtract_background(
    gray: Array, background: Array, sign: np.float32, peak: float, sheet_mask: Array | None, min_illumination: float
) -> ForegroundMap:
    """`background` may have any resolution. `sign` is 1 for a dark foreground, and -1 for a light one."""
    resized = background
    if background.shape != gray.shape:
        # Upscaling blurs a shadow's edge. Eroding the background first keeps that edge out of the foreground.
        resized = cv2.resize(sign * cv2.erode(sign * background, _KERNEL_3X3), gray.shape[::-1])
    foreground: Array = resized - gray
    if sign > 0:
        foreground /= np.maximum(resized, np.float32(min_illumination * float(background.max()) + 1e-20))
    else:
        foreground /= -peak - 1e-20
    if sheet_mask is not None:
        sheet_mask = cv2.resize(sheet_mask.astype(np.float32), gray.shape[::-1]) > 0.5
    mean, noise_level = _estimate_noise(foreground, sheet_mask)
    foreground -= mean
    foreground = foreground if sheet_mask is None else foreground * sheet_mask
    return ForegroundMap(foreground, noise_level, sheet_mask, background)


def _close_strokes(values: Array, size: int) -> Array:
    """Estimate the background by a morphological closing, which fills strokes and preserves the wider shadows."""
    # Replicating the border makes a shadow or a desk wide enough to survive, even if it is barely in view.
    padded = cv2.copyMakeBorder(values, size, size, size, size, cv2.BORDER_REPLICATE)
    return cv2.morphologyEx(padded, cv2.MORPH_CLOSE, create_square_kernel(size))[size:-size, size:-size]


def _estimate_noise(foreground: Array, sheet_mask: Array | None) -> tuple[float, float]:
    """Return the background's mean and standard deviation, from low quantiles that strokes do not affect."""
    step = max(1, min(foreground.shape) // 48)
    # A sparse grid, built from both ends so that a 90° rotation samples the same pixels.
    halves = [np.arange(0, (length + 1) // 2, step) for length in foreground.shape]
    rows, columns = (np.concatenate([half, -1 - half[::-1]]) for half in halves)
    sample = foreground[rows][:, columns]
    on_sheet = np.ones(sample.shape, bool) if sheet_mask is None else sheet_mask[rows][:, columns]
    differences = np.concatenate([np.diff(sample, axis=0)[on_sheet[1:]], np.diff(sample, axis=1)[on_sheet[:, 1:]]])
    # In Gaussian noise, a third of the differences between neighbors are below 0.6 standard deviations,
    noise_level = min(compute_quantile(abs(differences), 1 / 3) / 0.6, MAX_NOISE_LEVEL) if differences.size else 0
    # and 35% of the values are more than 0.4 standard deviations below the mean.
    return compute_quantile(sample[on_sheet], 0.35) + 0.4 * noise_level, noise_level


def _extend_sheet(thumbnail: Array, sheet_mask: Array) -> Array:
    """Replace each pixel outside the sheet with the nearest pixel on it."""
    outside = (~sheet_mask).view(np.uint8)
    _, nearest = cv2.distanceTransformWithLabels(outside, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
    extended: Array = thumbnail[sheet_mask].take(nearest.astype(np.intp) - 1)
    return extended


def _find_plain_level(thumbnail: Array) -> float | None:
    """Return the background level if most of the border is uniform, as on a canvas or a scan."""
    border = extract_border(thumbnail)
    level = compute_median(border)
    if max(thumbnail.shape) <= MAX_LOW_RESOLUTION_SIZE:
        return compute_median(np.append(thumbnail[[0, 0, -1, -1], [0, -1, 0, -1]], [level]))
    tolerance = PLAIN_TOLERANCE * np.ptp(thumbnail)
    on_border, overall = ((abs(values - level) <= tolerance).mean() for values in (border, thumbnail))
    return level if on_border > MIN_PLAIN_FRACTION and overall > MIN_BACKGROUND_FRACTION else None


def _find_sheet(thumbnail: Array, is_downscaled: bool) -> Array | None:
    """Return the sheet's mask if it has a uniform surround: a frame, padding, or the corner fill of a rotation."""
    border = extract_border(thumbnail)
    level, contrast = compute_median(border), float(np.ptp(thumbnail))
    if min(thumbnail.shape) <= MAX_LOW_RESOLUTION_SIZE or contrast == 0:
        return None
    for tolerance in np.multiply(SURROUND_TOLERANCES, contrast):
        differs: Array = (abs(thumbnail - level) > tolerance).view(np.uint8)
        if (abs(border - level) <= tolerance).mean() < 0.5 or differs.mean() < MIN_SHEET_AREA:
            continue
        if is_downscaled:
            differs = cv2.medianBlur(differs, 3)
        if not differs.any():
            continue
        hull = cv2.convexHull(cv2.findNonZero(differs))
        mask = cv2.fillConvexPoly(np.zeros_like(differs), hull, 1)
        width, height = cv2.minAreaRect(hull)[1]
        solidity = differs.sum() / mask.sum()
        # A wide stroke can be as solid as a sheet, but is then round, narrow or small.
        if cv2.contourArea(hull) > MIN_RECTANGULARITY * width * height:
            is_solid = solidity > MIN_RECTANGLE_SOLIDITY
        else:
            is_solid = solidity > MIN_SOLIDITY and mask.mean() >= MIN_CLIPPED_SHEET_AREA
        if is_solid and min(width, height) > MIN_SHEET_WIDTH * max(differs.shape):
            interior: Array = cv2.erode(mask, _KERNEL_3X3, iterations=2 if is_downscaled else 1) > 0
            return interior
    return None


def _extract_detail(thumbnail: Array, divisor: int, *, suppress_edges: bool = False) -> Array:
    """Subtract a median filter of radius size / `divisor`. It follows a shadow's edge, but not a stroke."""
    levels = cv2.normalize(thumbnail, thumbnail.copy(), 0, 255, cv2.NORM_MINMAX).round().astype(np.uint8)
    radius = max(1, max(levels.shape) // divisor)
    # Reflection keeps a line along the edge thin. Replication would widen it until it resembled the background.
    medians = cv2.medianBlur(np.pad(levels, radius, mode="reflect"), 2 * radius + 1)[radius:-radius, radius:-radius]
    detail: Array = levels.astype(np.float32) - medians
    if suppress_edges:
        gradient = cv2.morphologyEx(medians, cv2.MORPH_GRADIENT, create_square_kernel(radius | 1))
        detail = np.sign(detail) * np.maximum(abs(detail) - gradient, 0)
        # Chalk is close to the image's highest level, unlike a specular highlight on a black object.
        excess: Array = levels - np.float32(0.8 * compute_quantile(medians, 0.9))
        detail = np.minimum(detail, excess.clip(0))
    return detail


def _is_mostly_dark(*details: Array) -> bool:
    cubes = np.concatenate([(detail * detail * detail).ravel() / detail.size for detail in details])
    return bool(cubes[cubes > 0].sum() < -DARK_FOREGROUND_ODDS * cubes[cubes < 0].sum())
