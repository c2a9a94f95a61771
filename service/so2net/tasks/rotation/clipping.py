"""Whether rotating an image within its frame would lose anything but background."""

import math

import cv2
import numpy as np

from so2net.preprocessing.geometry import (
    compute_median,
    compute_quantile,
    downscale_image_fast,
    estimate_backgrounds,
    extract_border,
    subsample_image,
)
from so2net.types import Array

WORKING_SIZE = 768
# The high-pass filter's size, as a fraction of the image's. Shadows vary too slowly to pass it.
FILTER_FRACTION = 1 / 24
# The foreground threshold is this multiple of the noise level, clamped to these fractions of the maximum contrast.
NOISE_FACTOR, MIN_THRESHOLD, MAX_THRESHOLD = 8, 0.01, 0.05
# Uneven lighting may change the background by this multiple of the median deviation along the border, up to this
# fraction of the maximum contrast.
SHADING_FACTOR, MAX_SHADING = 6, 0.8


def is_clipped(image: Array, degrees: float, pixel_aspect: float = 1) -> bool:
    """image: [height, width, channels], uint8 or float32."""
    downscaled = downscale_image_fast(np.asarray(image), WORKING_SIZE)
    clipped = _find_clipped_pixels(downscaled.shape[0], downscaled.shape[1], degrees, pixel_aspect)
    if not clipped.any():
        return False
    kernel_size = int(FILTER_FRACTION * max(clipped.shape)) | 3
    difference, detail = np.zeros((2, *clipped.shape), np.float32)
    for channel, level in enumerate(estimate_backgrounds(downscaled[None])[0].tolist()):
        plane = cv2.blur(np.ascontiguousarray(downscaled[..., channel]), (3, 3))
        np.maximum(difference, abs(plane - level), out=difference)
        np.maximum(detail, abs(plane - cv2.blur(plane, (kernel_size, kernel_size))), out=detail)
    contrast = float(difference.max())
    threshold = min(
        max(NOISE_FACTOR * compute_median(subsample_image(detail, 128)), MIN_THRESHOLD * contrast),
        MAX_THRESHOLD * contrast,
    )
    shading = min(SHADING_FACTOR * compute_quantile(extract_border(difference), 0.5), MAX_SHADING * contrast)
    is_foreground = (difference > max(shading, threshold)) | ((detail > threshold) & (shading > threshold))
    return bool((is_foreground & clipped).any())


def _find_clipped_pixels(height: int, width: int, degrees: float, pixel_aspect: float) -> Array:
    """A mask of the pixels whose centers a counter-clockwise rotation takes out of the frame."""
    y, x = (np.arange(length, dtype=np.float32) - (length - 1) / 2 for length in (height, width))
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    rotated_x = cos * x + sin * pixel_aspect * y[:, None]
    rotated_y = cos * y[:, None] - sin / pixel_aspect * x
    clipped: Array = (abs(rotated_x) > width / 2) | (abs(rotated_y) > height / 2)
    return clipped
