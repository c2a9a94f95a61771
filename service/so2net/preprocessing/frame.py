"""The kind `frame`: crops and resizes an image, preserving its color, brightness and object scale.

With `subject_colours`, the crop is centered on an object located by color, such as one stained cell among others.
"""

import functools

import numpy as np

from so2net.preprocessing.color import (
    WORKING_SIZE,
    create_working_copy,
    to_unit_range,
)
from so2net.preprocessing.geometry import estimate_backgrounds
from so2net.preprocessing.resampling import resample_square
from so2net.preprocessing.settings import Normalization
from so2net.types import Array

# Size of the thumbnail that is searched, and the number of quantization levels per channel.
THUMBNAIL_SIZE, COLOR_LEVELS = 64, 12
# Standard deviation of the blur that groups pixels into one subject, as a fraction of the image size.
BLUR_SIGMA = 0.07
# Subjects tend to be centered. The prior falls to 1/e at this distance from the center, as a fraction of the size.
CENTER_PRIOR_SCALE = 0.17
# Offset of each row or column from the center, and distance of each pixel, as fractions of THUMBNAIL_SIZE.
_OFFSETS = (np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE - 0.5
CENTER_DISTANCES = np.hypot(_OFFSETS[:, None], _OFFSETS)
_DISK_MASK = (CENTER_DISTANCES < 0.5).astype(float)  # Excludes the corners, which a rotation fills with another color.
_CENTER_PRIOR = np.exp(-((CENTER_DISTANCES / CENTER_PRIOR_SCALE) ** 2))
_BLUR_MATRIX = np.exp(-0.5 * ((_OFFSETS[:, None] - _OFFSETS) / BLUR_SIGMA) ** 2)


def crop_frame(image: Array, size: int, channels: int, settings: Normalization) -> Array:
    """Return [size, size, channels], at a scale that does not depend on the image's content."""
    is_usable = image.shape[2] == channels and max(image.shape) <= WORKING_SIZE
    source = image if is_usable else create_working_copy(image, channels)  # uint8 is faster to resample.
    height, width, _ = source.shape
    background = to_unit_range(estimate_backgrounds(source[None])[0], source.dtype)
    x, y, longer = (width - 1) / 2, (height - 1) / 2, max(height, width)
    if settings.subject_colours:
        x_offset, y_offset = find_subject(create_thumbnail(source, background), settings.subject_colours)
        x, y = x + x_offset * longer, y + y_offset * longer
    return resample_square(source, background, (x, y), settings.get_crop_fraction(image.shape) * longer, size)


def create_thumbnail(image: Array, background: Array) -> Array:
    height, width, _ = image.shape
    return resample_square(image, background, ((width - 1) / 2, (height - 1) / 2), max(height, width), THUMBNAIL_SIZE)


def compute_color_indices(thumbnails: Array) -> Array:
    """Quantize [..., channels] in [0, 1] to [...]: each pixel's index in a grid of COLOR_LEVELS per channel."""
    levels = np.minimum(thumbnails * COLOR_LEVELS, COLOR_LEVELS - 1).astype(np.int32)
    indices: Array = sum((levels[..., i] * COLOR_LEVELS**i for i in range(1, levels.shape[-1])), levels[..., 0])
    return indices


def find_subject(thumbnail: Array, color_indices: tuple[int, ...]) -> tuple[float, float]:
    """Return the subject's (x, y) offset from the center, as fractions of the size, or (0, 0) if no color matches."""
    mask = _get_lookup_table(color_indices).take(compute_color_indices(thumbnail), mode="clip") * _DISK_MASK
    if not mask.any():
        return 0, 0
    # The centroid of a high power approximates the argmax, without ties that a 90° rotation could break differently.
    density = np.square(np.square(np.square(_BLUR_MATRIX @ mask @ _BLUR_MATRIX * _CENTER_PRIOR)))
    offset = _compute_centroid(density.sum(axis=0), density.sum(axis=1))
    for _ in range(3):  # Refine by mean shift without the center prior, which would bias the crop.
        x_kernel, y_kernel = np.exp(-np.square((_OFFSETS - offset[:, None]) / (2 * BLUR_SIGMA)))
        offset = _compute_centroid(y_kernel @ mask * x_kernel, mask @ x_kernel * y_kernel)
    return float(offset[0]), float(offset[1])


@functools.lru_cache(maxsize=16)
def _get_lookup_table(color_indices: tuple[int, ...]) -> Array:
    """Return a table that is true at `color_indices`. Its last entry covers all higher indices."""
    return np.isin(np.arange(max(color_indices, default=0) + 2), color_indices)


def _compute_centroid(column_sums: Array, row_sums: Array) -> Array:
    centroid: Array = np.array([column_sums, row_sums]) @ _OFFSETS / row_sums.sum()
    return centroid
