"""Rotation by interpolation, and the value range that any rotation must keep."""

import cv2
import numpy as np

from so2net.io.pixels import has_alpha, infer_full_scale
from so2net.preprocessing.geometry import extract_border
from so2net.types import Array

# With other counts, OpenCV fails on a side of 32,768 pixels or more.
_OPENCV_CHANNEL_COUNTS = 1, 3, 4


def compute_value_ranges(images: Array) -> tuple[Array, Array]:
    """The lowest and highest value [n, 1, 1, 1] that each image may take: 0–1, 0–255, or else its own extremes."""
    low, high = (reduce(images, axis=(1, 2, 3), keepdims=True).astype(np.float32) for reduce in (np.min, np.max))
    is_8_bit_range = (low >= 0) & (high <= 255)
    return np.where(is_8_bit_range, 0, low), np.where(is_8_bit_range, np.maximum(infer_full_scale(high), high), high)


def find_most_common_border_pixel(image: Array) -> Array:
    """[channels]. Unlike a median of each channel, it is a value that the image has."""
    pixels, counts = np.unique(extract_border(np.asarray(image)), axis=0, return_counts=True)
    pixel: Array = pixels[counts.argmax()]
    return pixel


def rotate_nearest(image: Array, degrees: float, *, expand: bool, pixel_aspect: float = 1) -> Array:
    """[height, width, channels] of any type. It moves bytes, so no value is rounded."""
    transform, size = _make_transform(image, degrees, expand, pixel_aspect)
    fill = find_most_common_border_pixel(image).astype(image.dtype).view(np.uint8)
    rotated = _warp_channels(np.ascontiguousarray(image).view(np.uint8), transform, size, cv2.INTER_NEAREST, fill)
    return rotated.view(image.dtype).view(type(image))


def _warp_channels(image: Array, transform: Array, size: list[int], interpolation: int, fill: Array) -> Array:
    channel_count = image.shape[2]
    if channel_count in _OPENCV_CHANNEL_COUNTS:
        return np.atleast_3d(cv2.warpAffine(image, transform, size, flags=interpolation, borderValue=fill.tolist()))
    split = max(count for count in _OPENCV_CHANNEL_COUNTS if count < channel_count)
    groups = np.s_[:split], np.s_[split:]
    return np.dstack(
        [_warp_channels(image[..., group], transform, size, interpolation, fill[group]) for group in groups]
    )


def _make_transform(image: Array, degrees: float, expand: bool, pixel_aspect: float) -> tuple[Array, list[int]]:
    """The affine matrix and the output's width and height. The rotation is rigid in physical units, not in pixels."""
    size = np.array(image.shape[1::-1])
    transform = cv2.getRotationMatrix2D((0, 0), degrees, 1) * [[1, pixel_aspect, 0], [1 / pixel_aspect, 1, 0]]
    # The frame grows by the same number of pixels on opposite sides.
    growth = np.ceil(((abs(transform[:, :2]) @ size - size) / 2).round(6)).astype(int) * expand
    center = (size - 1) / 2
    transform[:, 2] = center + growth - transform[:, :2] @ center
    return transform, (size + 2 * growth).tolist()


def rotate_bicubic(image: Array, degrees: float, background: Array, *, expand: bool, pixel_aspect: float = 1) -> Array:
    """[height, width, channels], uint8 or float32, rotated counter-clockwise. With `expand`, the frame grows to fit."""
    transform, size = _make_transform(image, degrees, expand, pixel_aspect)
    # Premultiplied alpha prevents dark fringes around a stroke on a transparent canvas.
    is_premultiplied = image.dtype == np.uint8 and has_alpha(image) and image[..., -1].min() < 255
    if is_premultiplied:
        image, background = (_convert_alpha(array, cv2.COLOR_RGBA2mRGBA) for array in (image, background[None, None]))
    rotated = _warp_channels(image, transform, size, cv2.INTER_CUBIC, background.ravel())
    return _convert_alpha(rotated, cv2.COLOR_mRGBA2RGBA) if is_premultiplied else rotated


def _convert_alpha(image: Array, conversion: int) -> Array:
    """OpenCV has no gray with alpha."""
    if image.shape[2] == 4:
        return cv2.cvtColor(image, conversion)
    return cv2.cvtColor(image[..., [0, 0, 0, 1]], conversion)[..., 2:]
