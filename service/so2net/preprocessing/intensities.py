"""Determines an image's black and white levels, for the kinds that preserve brightness."""

import numpy as np

from so2net.io.pixels import OVERSHOOT, has_alpha, infer_full_scale
from so2net.preprocessing.settings import Normalization
from so2net.types import Array

# Fraction of values that may be hot or dead pixels.
OUTLIER_FRACTION = 0.001
# If an image peaks below this fraction of the inferred white level, the inference is probably wrong.
MIN_PEAK_FRACTION = 1 / 12
# Sharpening and bicubic resampling produce negative values of up to this fraction of the peak.
MAX_UNDERSHOOT = 0.25
# An image is on a different scale if its peak is below this fraction of `Normalization.dimmest`.
MIN_TRAINING_PEAK_FRACTION = 1 / 32


def rescale_intensities(images: Array, settings: Normalization) -> tuple[Array, list[int]]:
    """Return the batch as uint8 or as floats in [0, 1], and the indices of the images that are out of range."""
    if images.dtype == np.uint8 and not _has_8_bit_range(settings):
        peaks = images.max(axis=(1, 2, 3), keepdims=True)
        return images if peaks.min() > 1 else images * np.where(peaks == 1, 255, 1).astype(np.uint8), []
    scaled, out_of_range = np.empty(images.shape, np.float32), []
    for index, image in enumerate(images):
        colors = image[..., :-1] if has_alpha(image) else image
        black, white, is_in_range = _check_levels(colors, settings) if settings.intensities else _infer_levels(image)
        np.subtract(image, np.float32(black), out=scaled[index])
        scaled[index] /= np.float32(max(white - black, 1e-20))
        if settings.intensities and has_alpha(image):
            scaled[index, ..., -1] = image[..., -1] / infer_full_scale(image[..., -1].max())
        if not is_in_range:
            out_of_range.append(index)
    return scaled.clip(0, 1, out=scaled), out_of_range


def to_model_units(image: Array, settings: Normalization) -> Array:
    """Map [0, 1] back to the model's input range."""
    if settings.intensities is None:
        return np.asarray(np.rint(image * 255), np.uint8)
    black, white = settings.intensities
    return (black + image * (white - black)).astype(np.float32)


def compute_robust_range(image: Array) -> tuple[float, float]:
    """Return the minimum and maximum, excluding OUTLIER_FRACTION of the values at each end."""
    outlier_count = int(OUTLIER_FRACTION * image.size) + (image.size > 100)
    ordered = np.sort(np.asarray(image), axis=None, kind="stable" if image.itemsize < 3 else None)
    return float(ordered[outlier_count]), float(ordered[-1 - outlier_count])


def _has_8_bit_range(settings: Normalization) -> bool:
    """Whether the model's range fits in 8 bits. If not, an 8-bit image is treated as an export spanning that range."""
    return bool(settings.intensities and settings.intensities[0] >= 0 and OVERSHOOT < settings.intensities[1] <= 255)


def _check_levels(image: Array, settings: Normalization) -> tuple[float, float, bool]:
    """Return the black and white levels from training, and whether `image` is consistent with them."""
    assert settings.intensities
    (black, white), low, high = settings.intensities, float(image.min()), float(image.max())
    if low < high and max(high, -low) < MIN_TRAINING_PEAK_FRACTION * (settings.dimmest or 0):
        return black, white, False
    lower_bound, upper_bound = 2 * black - white, 2 * white - black
    if low < lower_bound or high > upper_bound:
        low, high = compute_robust_range(image)
    return black, white, lower_bound <= low and high <= upper_bound


def _infer_levels(image: Array) -> tuple[float, float, bool]:
    """Like `_check_levels`, for a model trained on 8-bit images. Its inputs span 0–1, 0–255 or 0–65535."""
    low, high = float(image.min()), float(image.max())
    if high > OVERSHOOT or low < 0:
        robust_low, robust_high = compute_robust_range(image)
        # Excluding outliers may leave only the background around one small object.
        if robust_high - robust_low > MIN_PEAK_FRACTION * float(infer_full_scale(robust_high)) and _has_fractions(
            image
        ):
            low, high = robust_low, robust_high
    white = float(infer_full_scale(high))
    if low < -MAX_UNDERSHOOT * high or high > OVERSHOOT * white:
        return low, high, False
    is_dim = white > 1 and high < MIN_PEAK_FRACTION * white
    return 0, white, not is_dim or (white == 255 and not _has_fractions(image))


def _has_fractions(image: Array) -> bool:
    return bool((image != np.rint(image)).any())
