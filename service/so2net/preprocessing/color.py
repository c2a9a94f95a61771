"""Channel conversion and color distance, for images with values in [0, 1]."""

from typing import Any

import cv2
import numpy as np

from so2net.io.pixels import has_alpha
from so2net.preprocessing.geometry import downscale_image
from so2net.types import Array

# Three times the largest model input size. Smaller images are resampled only once.
WORKING_SIZE = 384
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def convert_channels(images: Array, channels: int) -> Array:
    """Convert the last axis to `channels`. Alpha is composited on mid-gray, which contrasts with light and dark."""
    if images.shape[-1] == channels:
        return images
    if has_alpha(images):
        images = 0.5 + (images[..., :-1] - 0.5) * images[..., -1:]
    if images.shape[-1] > channels:
        return np.expand_dims(images @ LUMA_WEIGHTS, -1)
    return images.repeat(channels, axis=-1) if images.shape[-1] < channels else images


def to_unit_range(image: Array, source_dtype: np.dtype[Any]) -> Array:
    """Scale to [0, 1]. `source_dtype` is the dtype of the array that `image` was computed from."""
    return image / np.float32(255) if source_dtype == np.uint8 else image


def create_working_copy(image: Array, channels: int) -> Array:
    """Return a copy of at most WORKING_SIZE pixels, with values in [0, 1]."""
    return convert_channels(to_unit_range(downscale_image(image, WORKING_SIZE), image.dtype), channels)


def compute_color_distance(image: Array, background: Array) -> Array:
    """Return each pixel's L1 distance from `background`, averaged over 3×3 pixels, as [height, width]."""
    distance: Array = cv2.blur(abs(image - background) @ np.ones(image.shape[2], np.float32), (3, 3))
    return distance
