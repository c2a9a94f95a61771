"""Reduces color and alpha to the single channel with the highest foreground contrast."""

import functools

import cv2
import numpy as np

from so2net.io.pixels import has_alpha
from so2net.preprocessing.geometry import compute_median, create_square_kernel, downscale_image, subsample_image
from so2net.types import Array

# Channels are merged if more than MAX_MISSED_FRACTION of the foreground has less than MIN_CHANNEL_RESPONSE of its
# contrast in the best channel. That indicates strokes of several colors.
MAX_MISSED_FRACTION, MIN_CHANNEL_RESPONSE = 0.03, 0.4


def to_contrast_grayscale(image: Array, adjustments: list[str], *, is_multicolor: bool = False) -> Array:
    """Return [height, width]. Luminance would lose yellow on white and red on green, but some channel retains them.

    Set `is_multicolor` for pages, where no single channel may contain every stroke color.
    """
    if not has_alpha(image):
        return _select_channel(image, is_multicolor)
    alpha = np.ascontiguousarray(image[..., -1])
    min_alpha, max_alpha = float(alpha.min()), float(alpha.max())
    if min_alpha == max_alpha:
        return _select_channel(image, is_multicolor) if max_alpha > 0 else alpha
    adjustments.append("flattened")
    opaque = alpha >= (min_alpha + max_alpha) / 2
    if not is_sheet(opaque):
        return alpha  # Only the strokes are opaque, so their color is irrelevant.
    gray = _select_channel(image, is_multicolor)
    return np.where(opaque, gray, gray.dtype.type(compute_median(gray[opaque])))


def _select_channel(image: Array, is_multicolor: bool) -> Array:
    if image.shape[2] <= 2:
        return image[..., 0]
    thumbnail = downscale_image(subsample_image(image, 128), 64)[..., :3]
    # Rank by high-frequency energy, because shadows would dominate the variance.
    detail = np.square(thumbnail - cv2.blur(thumbnail, (9, 9))).reshape(-1, 3)
    best_channel = int(np.einsum("pc,pc->c", detail, detail, dtype=np.float64).argmax())
    if is_multicolor and (merged := _merge_channels(image, subsample_image(image, 256), best_channel)) is not None:
        return merged
    # OpenCV copies a uint8 channel several times faster than NumPy would in the next step.
    is_contiguous_uint8 = image.dtype == np.uint8 and image.flags.c_contiguous
    return cv2.extractChannel(image, best_channel) if is_contiguous_uint8 else image[..., best_channel]


def _merge_channels(image: Array, sample: Array, best_channel: int) -> Array | None:
    """Take each pixel's channel farthest from the background. Returns None if `best_channel` misses little."""
    planes, kernel = cv2.split(sample)[:3], create_square_kernel(max(sample.shape) // 12 | 1)
    levels = [compute_median(plane[::4, ::4]) for plane in planes]
    is_light = max(levels) < float(sample[..., :3].max()) / 3
    operation = cv2.MORPH_TOPHAT if is_light else cv2.MORPH_BLACKHAT
    responses = [cv2.morphologyEx(plane, operation, kernel) for plane in planes]
    strongest = functools.reduce(cv2.max, responses)
    mask = strongest > strongest.max() / 2
    missed_count = np.count_nonzero(responses[best_channel][mask] < MIN_CHANNEL_RESPONSE * strongest[mask])
    if missed_count <= MAX_MISSED_FRACTION * np.count_nonzero(mask):
        return None
    channels = cv2.split(image)[:3]
    if is_light:
        return functools.reduce(cv2.max, map(cv2.add, channels, [max(levels) - level for level in levels], strict=True))
    gains = [max(levels) / max(level, abs(max(levels)) / 4, 1e-20) for level in levels]
    return functools.reduce(cv2.min, map(cv2.multiply, channels, gains, strict=True))


def is_sheet(opaque: Array) -> bool:
    """Whether the opaque area is a sheet with a transparent margin: large and convex, unlike a stroke."""
    mask = downscale_image(opaque.view(np.uint8) * np.uint8(255), 128) > 127
    if mask.mean() < 0.3:
        return False
    return bool(mask.sum() > 0.95 * cv2.contourArea(cv2.convexHull(cv2.findNonZero(mask.view(np.uint8)))))
