"""Interprets an array's shape: one image or a stack, channels first or last, 2D or flattened."""

import math
from dataclasses import dataclass

import numpy as np

from so2net.errors import BadInputError
from so2net.io.pixels import GRAY_OR_RGB, MAX_CHANNELS, to_bands
from so2net.types import Array

# The length of a flattened image at each of a model's sizes, and its (height, width, channels).
type FlatShapes = dict[int, tuple[int, int, int]]

STANDARD_CHANNEL_COUNTS = (1, 3, 4)
# A longer axis is an image dimension, and not the length of a stack of tiny images.
_MAX_AMBIGUOUS_LENGTH = 16
# Far above any pixel format, and low enough to be squared in float32.
MAX_PIXEL_VALUE = 1e15


@dataclass(slots=True)
class Stack:
    """images: [n, height, width, channels].  input_shape: the shape of one image in the request."""

    images: Array
    input_shape: tuple[int, ...]

    def to_input_layout(self, images: Array) -> Array:
        """Converts `images` to the layout of the request. They may be larger than this stack's."""
        if len(self.input_shape) == 3:
            return images if self.input_shape == self.images.shape[1:] else images.transpose(0, 3, 1, 2)
        if images.shape[1:] == self.images.shape[1:]:
            return images.reshape(-1, *self.input_shape)
        return images[..., 0] if images.shape[3] == 1 else images


def compute_flat_shapes(size: int, channels: int) -> FlatShapes:
    return {width * width * channels: (width, width, channels) for width in (size, size // 2)}


def get_model_channels(flat: FlatShapes) -> int:
    return next((channels for _, _, channels in flat.values()), 1)


def is_channels_last(shape: tuple[int, ...], model_channels: int) -> bool:
    """Whether three axes are an image's height, width and channels."""
    *sizes, last = shape
    return last in (*STANDARD_CHANNEL_COUNTS, model_channels) or (
        0 < last <= MAX_CHANNELS and min(sizes) > _MAX_AMBIGUOUS_LENGTH
    )


def _has_model_bands_first(shape: tuple[int, ...], model_channels: int) -> bool:
    return model_channels not in GRAY_OR_RGB and shape[0] == model_channels != shape[2]


def _tag_bands(images: Array, model_channels: int) -> Array:
    """Four channels are RGBA, unless `model_channels` is 4."""
    return images if images.shape[3] == 4 != model_channels else to_bands(images)


def create_stack(array: Array, flat: FlatShapes) -> Stack:
    """The first axis of `array` indexes images, which are flat, [H, W], [H, W, C] or [C, H, W]."""
    input_shape = array.shape[1:]
    match input_shape:
        case (length,) | (1, length) | (length, 1) if length in flat:
            return Stack(to_bands(array.reshape(-1, *flat[length])), input_shape)
        case (_, _):
            return Stack(array[..., None], input_shape)
        case (length,) if math.isqrt(length) ** 2 == length:
            return Stack(array.reshape(len(array), math.isqrt(length), math.isqrt(length), 1), input_shape)
        case (length,):
            raise BadInputError(
                f"A flat list of {length} numbers is not a square image. Send {' or '.join(map(str, flat))} numbers "
                "with no label among them, or send rows."
            )
        case (first, _, _):
            model_channels = get_model_channels(flat)
            if is_channels_last(input_shape, model_channels) and not _has_model_bands_first(
                input_shape, model_channels
            ):
                return Stack(_tag_bands(array, model_channels), input_shape)
            if first in (*STANDARD_CHANNEL_COUNTS, model_channels):
                return Stack(_tag_bands(array.transpose(0, 2, 3, 1), model_channels), input_shape)
    raise BadInputError(
        f"An array of shape {list(input_shape)} is not one image. Send it flat, or as [H,W], or as [H,W,C] with up to "
        f'{MAX_CHANNELS} channels. In JSON, several images go under "images".'
    )


def is_stack(shape: tuple[int, ...], flat: FlatShapes) -> bool:
    """Whether an array of this shape is a stack of images, if the request does not specify it."""
    if len(shape) == 2 and shape[1] in flat:
        if shape[0] == shape[1]:
            length, (height, width, _) = shape[0], flat[shape[1]]
            raise BadInputError(
                f"An array of shape [{length},{length}] could be one image or {length} flat ones. Send "
                f"[{length},{length},1] for one image, or [{length},{height},{width}] for a stack."
            )
        return True
    if len(shape) == 3:
        channels = get_model_channels(flat)
        return not (is_channels_last(shape, channels) or _has_model_bands_first(shape, channels))
    return len(shape) > 3


def to_compute_dtype(images: Array) -> Array:
    """Converts to uint8 or float32, and rejects values that are not finite or exceed `MAX_PIXEL_VALUE`."""
    if images.dtype == np.uint8:
        return images
    minimum, maximum = float(np.minimum.reduce(images, None)), float(np.maximum.reduce(images, None))
    if not -MAX_PIXEL_VALUE <= minimum <= maximum <= MAX_PIXEL_VALUE:
        error = BadInputError("A pixel is NaN, infinite or beyond ±1e15. Send finite numbers, such as 0–255 or 0–1.")
        is_valid = (abs(images) <= np.float64(MAX_PIXEL_VALUE)).reshape(len(images), -1).all(axis=1)
        raise error.with_image_index(int(is_valid.argmin()) or None)
    return images.astype(np.float32, copy=False)
