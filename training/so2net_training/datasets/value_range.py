"""Infers the channel count of a user's images, and the values that map to black and white."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from so2net.io.files import ImageFile
from so2net.io.pixels import MAX_CHANNELS, Bands, has_alpha, infer_full_scale
from so2net.io.upload import decode_images
from so2net.preprocessing.intensities import compute_robust_range
from so2net.preprocessing.settings import Normalization
from so2net.types import Array
from so2net_training.datasets.samples import Sample

# 8-bit images whose values stay this low hold categories or counts, such as a wafer map's 0, 1 and 2.
MAX_CATEGORICAL_VALUE = 16
# Fraction of each class's images that may be outliers at either end of the range, such as saturated frames.
OUTLIER_FRACTION = 0.05
# In these formats, a fourth channel is never a measurement.
_RGB_SUFFIXES = ".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".avif", ".heic"


def describe_channels(channels: int) -> str:
    return {1: "grayscale", 3: "RGB"}.get(channels, f"{channels} channels")


def count_channels(samples: Iterable[Sample]) -> int:
    """The most common channel count. Grayscale and RGB, with or without alpha, count as 3."""
    return collections.Counter(map(_infer_channel_count, samples)).most_common(1)[0][0]


def _infer_channel_count(sample: Sample) -> int:
    upload = sample.read_upload(3)
    source, count = upload.sources[0], upload.count
    if count > 1:  # Pages are channels, unless the header describes a stack.
        is_stack = count > MAX_CHANNELS or (isinstance(source, ImageFile) and source.header.stack_description)
        return 3 if is_stack else count
    if sample.name.lower().endswith(_RGB_SUFFIXES):
        return 3
    image = decode_images(source, full_resolution=False)[0]
    is_multichannel = isinstance(image, Bands) or (image.shape[2] == 4 and not _is_alpha_like(image[..., 3]))
    return image.shape[2] if is_multichannel else 3


def _is_alpha_like(values: Array) -> bool:
    opaque = values == infer_full_scale(values.max())
    return bool(opaque.any() and (opaque | (values == 0)).mean() > 0.7)


def has_standard_range(images: Iterable[Array]) -> bool:
    """Whether the values are 8-bit or in [0, 1], so that no value range needs to be measured."""
    maximum, are_bytes = 0.0, True
    for image in images:
        colors = image[..., :-1] if has_alpha(image) else image
        if isinstance(image, Bands) or image.dtype == np.uint16 or colors.min() < 0:
            return False
        maximum = max(maximum, float(colors.max()))
        are_bytes &= image.dtype == np.uint8 or bool((colors % 1 == 0).all())
    return (maximum <= 1 or MAX_CATEGORICAL_VALUE < maximum <= 255) if are_bytes else 0.5 <= maximum <= 1.01


class ValueRange(NamedTuple):
    """The value range of one image. `low` and `high` exclude hot and dead pixels."""

    minimum: float
    low: float
    high: float
    maximum: float

    @classmethod
    def from_image(cls, image: Array) -> ValueRange:
        values = np.asarray(image[..., :-1] if has_alpha(image) else image, np.float32)
        low, high = compute_robust_range(values)
        low, high = min(low, -_compute_block_maximum(-values)), max(high, _compute_block_maximum(values))
        return cls(float(values.min()), low, high, float(values.max()))


def measure_range(ranges: list[ValueRange], labels: list[str]) -> Normalization:
    """The dataset's value range. It covers all values, except outliers far beyond the range of every class."""
    by_class = collections.defaultdict(list)
    for image_range, label in zip(ranges, labels, strict=True):
        by_class[label].append((image_range.low, image_range.high))
    minima, _, _, maxima = zip(*ranges, strict=True)
    minimum, maximum = min(minima), max(maxima)
    low = min(float(np.quantile(pairs, OUTLIER_FRACTION, axis=0, method="higher")[0]) for pairs in by_class.values())
    high = max(
        float(np.quantile(pairs, 1 - OUTLIER_FRACTION, axis=0, method="lower")[1]) for pairs in by_class.values()
    )
    if low < high:
        minimum, maximum = max(minimum, 2 * low - high), min(maximum, 2 * high - low)
    dimmest = min(float(np.quantile(np.abs(pairs).max(axis=1), OUTLIER_FRACTION)) for pairs in by_class.values())
    white = maximum if maximum > minimum else minimum + 1
    return Normalization(kind="frame", intensities=(minimum, white), dimmest=dimmest or None)


def _compute_block_maximum(values: Array) -> float:
    """The maximum over 2×2 blocks of the block minimum. It includes small objects, but not hot pixels."""
    rows = np.minimum(values[1:], values[:-1])
    return float(np.minimum(rows[:, 1:], rows[:, :-1]).max(initial=-np.inf))
