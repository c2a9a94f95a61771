"""Converts images to the channel count and value range that the rest of this package expects."""

from typing import NamedTuple

import numpy as np

from so2net.errors import BadInputError
from so2net.io.arrays import to_compute_dtype
from so2net.io.pixels import GRAY_OR_RGB, Bands, to_bands
from so2net.preprocessing.intensities import rescale_intensities
from so2net.preprocessing.settings import Normalization
from so2net.types import Array


class ConvertedImages(NamedTuple):
    images: Array
    out_of_range: list[int]


def convert_images(images: Array, settings: Normalization, channels: int) -> ConvertedImages:
    """Convert [n, height, width, channels] to uint8 or float32. With `keeps_brightness`, floats are in [0, 1]."""
    images = match_model_channels(images, settings, channels)
    if not settings.keeps_brightness:
        return ConvertedImages(images, [])
    scaled, out_of_range = rescale_intensities(images, settings)
    return ConvertedImages(np.asarray(scaled), out_of_range)


def match_model_channels(images: Array, settings: Normalization, channels: int) -> Array:
    """Convert the channels without rescaling the values."""
    images, actual = to_compute_dtype(images), images.shape[3]
    if channels in GRAY_OR_RGB and not isinstance(images, Bands):
        return images
    if actual == channels:
        return to_bands(images)
    if settings.keeps_brightness:
        expected = "gray or RGB images" if channels in GRAY_OR_RGB else f"images of {channels} channels"
        raise BadInputError(
            f"The image has {actual} channel{'s' * (actual > 1)}, and the model learned from {expected}."
        )
    # These models use only shape, so sum the signal of all bands.
    values = np.asarray(images, np.float32)
    minima = values.min(axis=(1, 2), keepdims=True)
    merged: Array = (values - minima).sum(axis=3, keepdims=True) + minima.min(axis=3, keepdims=True)
    return merged
