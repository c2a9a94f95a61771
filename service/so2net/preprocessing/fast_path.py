"""Detects images that have the model's size and are already normalized, so that they skip segmentation."""

import functools
import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from so2net.preprocessing.settings import Normalization
from so2net.preprocessing.strokes.foreground import MIN_FOREGROUND_CONTRAST
from so2net.types import Array

# Images with a lower peak are contrast-stretched. Halving the resolution may halve a thin stroke's peak.
MIN_PEAK = 0.7
# Radius at which the corners begin, as a fraction of the size: just outside the disk that is visible at every angle.
CORNER_RADIUS = 0.555
# Bound on the negative mass in the corners, as a fraction of the total. Standardized images far exceed it.
MAX_NEGATIVE_CORNER_MASS = 0.012
# Fractions of the size. A foreground with a larger offset or extent may be a cell border, and takes the slow path.
MAX_OFFSET, MAX_EXTENT = 0.25, 0.85
# A row or column counts toward that extent if its values sum to more than this.
MIN_PROFILE_SUM = 0.1


def normalize_model_size_images(
    pixels: Array, input_size: int, model_size: int, settings: Normalization, adjustments: dict[int, list[str]]
) -> tuple[Array, list[int]]:
    """Scale grayscale [n, pixels] to [0, 1], and invert, stretch or center the images for which that suffices.

    Returns the images, and the indices of those that need segmentation. This is the hot path: a normalized batch costs
    a few array operations. Per-image scalars stay in lists: for one image, NumPy's call overhead would dominate.
    """
    constraints = _build_constraints(input_size, input_size / model_size, settings, 0, 0)
    peaks = np.maximum.reduce(pixels, axis=1).tolist()
    scales = [255 if peak > 1 else 1 for peak in peaks]
    images = np.divide(pixels, np.array(scales, np.float32)[:, None], dtype=np.float32)
    excesses, min_peak = np.maximum.reduce(images @ constraints, axis=1).tolist(), MIN_PEAK * input_size / model_size
    statistics = enumerate(zip(peaks, scales, excesses, strict=True))
    failing = [i for i, (peak, scale, excess) in statistics if not (excess < 0 and min_peak < peak / scale <= 1)]
    if not failing:
        return images, []

    indices = np.array(failing)
    candidates = images[indices]
    low, high = candidates.min(axis=1, keepdims=True), candidates.max(axis=1, keepdims=True)
    stretched = (candidates - low) / np.maximum(high - low, np.float32(1e-30))
    inverted = stretched[:, [0, input_size - 1, -input_size, -1]].mean(axis=1) > 0.5
    stretched[inverted] = 1 - stretched[inverted]
    is_bright = ~inverted & ((min_peak < high) & (high <= 1))[:, 0]
    only_shifted = is_bright.copy()
    only_shifted[is_bright] = _is_valid_after_shift(candidates[is_bright], input_size, model_size, settings)
    pending = ~only_shifted & (high - low > MIN_FOREGROUND_CONTRAST * high)[:, 0]
    corrected = pending & ((stretched @ constraints).max(axis=1) < 0)
    pending &= ~corrected
    corrected[pending] = _is_valid_after_shift(stretched[pending], input_size, model_size, settings)
    moved = pending & ~corrected
    if moved.any():
        centered, is_intact = _center_images(stretched[moved].reshape(-1, input_size, input_size), settings)
        stretched[moved] = centered
        moved[moved.copy()] = is_intact & ((centered @ constraints).max(axis=1) < 0)
    accepted = corrected | moved
    images[indices[accepted]] = stretched[accepted]
    was_stretched = ~inverted & (corrected | ~is_bright | (low[:, 0] != 0))
    for name, applies in ("inverted", inverted), ("contrast", was_stretched), ("centered", moved):
        for i in indices[accepted & applies].tolist():
            adjustments.setdefault(i, []).append(name)
    return images, indices[~accepted & ~only_shifted].tolist()


def _center_images(images: Array, settings: Normalization) -> tuple[Array, Array]:
    """Shift each image by whole pixels. Returns [n, pixels], and whether each foreground is a character left intact."""
    count, size, _ = images.shape
    limit, ones = int(MAX_OFFSET * size), np.ones(size, np.float32)
    profiles = np.stack([images @ ones, ones @ images])  # Row sums and column sums.
    masses = np.maximum(profiles[0] @ ones, 1e-30)
    shifts = np.rint(profiles @ (np.arange(size) - (size - 1) / 2) / masses).astype(np.intp)
    windows = sliding_window_view(np.pad(images, [(0, 0), (limit, limit), (limit, limit)]), (size, size), (1, 2))
    top, left = shifts.clip(-limit, limit) + limit
    centered = windows[np.arange(count), top, left].reshape(count, -1)
    is_character = (abs(shifts) <= limit) & ((profiles > MIN_PROFILE_SUM).mean(axis=2) < MAX_EXTENT)
    return centered, is_character.all(axis=0) & (centered.sum(axis=1) > (1 - settings.max_corner_ink) * masses)


def _is_valid_after_shift(images: Array, input_size: int, model_size: int, settings: Normalization) -> Array:
    constraints = _build_shifted_constraints(input_size, input_size / model_size, settings)
    excesses = (images @ constraints.reshape(len(constraints), -1)).reshape(len(images), *constraints.shape[1:])
    is_valid: Array = excesses.max(axis=1).min(axis=1) < 0
    return is_valid


@functools.cache
def _build_shifted_constraints(size: int, scale: float, settings: Normalization) -> Array:
    """Return [pixels, constraints, shifts]."""
    shifts = itertools.product(range(-settings.max_shift, settings.max_shift + 1), repeat=2)
    return np.stack([_build_constraints(size, scale, settings, *shift) for shift in shifts], axis=2)


@functools.cache
def _build_constraints(size: int, scale: float, settings: Normalization, y_shift: int, x_shift: int) -> Array:
    """Return [pixels, constraints]. An image is normalized if its dot product with every column is negative.

    Each constraint bounds an intensity-weighted mean, such as the distance from the center. Such bounds are linear in
    the intensities, so one matrix product checks them all.
    """
    y, x = (np.indices((size, size)).reshape(2, -1) - (size - 1) / 2) / scale - [[y_shift], [x_shift]]
    distance = np.hypot(x, y)
    offset_bounds = [x * np.cos(angle) + y * np.sin(angle) - settings.max_offset for angle in np.arange(8) * np.pi / 4]
    radius_bounds = [settings.radii[0] ** 2 - distance**2, distance**2 - settings.radii[1] ** 2]
    corners = (distance > CORNER_RADIUS * size / scale).astype(float)
    corner_bounds = [corners - settings.max_corner_ink, -corners - MAX_NEGATIVE_CORNER_MASS]
    return np.stack([*offset_bounds, *radius_bounds, *corner_bounds], axis=1).astype(np.float32)
