"""The in-memory representation of images.

An image is `[height, width, channels]`, of any numeric type: gray, gray and alpha, RGB, RGBA, or `Bands`.
"""

from typing import Any

import numpy as np

from so2net.types import Array

MAX_CHANNELS = 8
GRAY_OR_RGB = (1, 3)
# Resampling and arithmetic overshoot, so values up to this many times white are still on that scale.
OVERSHOOT = 1.5


class Bands(np.ndarray[Any, Any]):
    """Tags images whose channels are all measurements, such as fluorescence channels, and are not gray or RGB."""


def to_bands(images: Array) -> Array:
    """`images` must have no alpha channel."""
    return images if images.shape[-1] in GRAY_OR_RGB else images.view(Bands)


def has_alpha(images: Array) -> bool:
    return images.shape[-1] in (2, 4) and not isinstance(images, Bands)


def infer_full_scale(peak: Any) -> Any:
    """Returns the white level for `peak`, which is the maximum of one image or an array of maxima."""
    return np.where(peak > OVERSHOOT, np.where(peak > 255 * OVERSHOOT, 65535, 255), 1).astype(np.float32)
