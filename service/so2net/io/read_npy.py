"""NumPy's `.npy` files, read in place."""

import functools
import io
import math
from typing import Any

import numpy as np
from numpy.lib import format as npy

from so2net.errors import BadInputError, UnsupportedFormatError
from so2net.io.arrays import FlatShapes, create_stack, is_stack
from so2net.io.limits import Limits
from so2net.io.pixels import MAX_CHANNELS
from so2net.io.upload import Source
from so2net.types import Array

_CORRUPT_MESSAGE = "The .npy file is damaged or cut off. Send one whole array, as numpy.save writes it."


def read_array(array: Array, flat: FlatShapes, limits: Limits) -> tuple[list[Source], bool]:
    """Returns the images, and whether they are a batch. A C-contiguous `array` is not copied."""
    is_batch = _check_shape(array.shape, flat, limits)
    array = np.ascontiguousarray(array).view()
    array.flags.writeable = False  # It belongs to the caller.
    return [create_stack(array if is_batch else array[None], flat)], is_batch


def read_npy(body: bytes, flat: FlatShapes, limits: Limits) -> tuple[list[Source], bool]:
    """Returns the images, and whether they are a batch."""
    start = body.find(b"\n", 10, 4096) + 1
    shape, fortran_order, dtype = _parse_header(bytes(body[:start]))
    if dtype.kind not in "biuf":
        raise UnsupportedFormatError("The .npy file holds objects, text or complex numbers. Save real numbers.")
    is_batch = _check_shape(shape, flat, limits)
    if len(body) - start != math.prod(shape) * dtype.itemsize:
        limits.check_body(math.prod(shape) * dtype.itemsize)
        raise BadInputError(_CORRUPT_MESSAGE)
    array = np.frombuffer(body, dtype, offset=start).reshape(shape, order="F" if fortran_order else "C")
    return [create_stack(array if is_batch else array[None], flat)], is_batch


def _check_shape(shape: tuple[int, ...], flat: FlatShapes, limits: Limits) -> bool:
    """Returns whether `shape` is that of a batch."""
    if not 1 <= len(shape) <= 4 or min(shape) < 0:
        raise BadInputError(f"An array with {len(shape)} axes is not an image or a stack. Send 1 to 4 axes.")
    is_batch = is_stack(shape, flat)
    count, *image_shape = shape if is_batch else (1, *shape)
    limits.check_count(count)
    if math.prod(image_shape) > MAX_CHANNELS * limits.image_pixels or max(image_shape) > limits.image_pixels:
        raise limits.create_size_error()
    # A broadcast scalar has the declared shape and takes no memory.
    limits.check_size(*create_stack(np.broadcast_to(0, (1, *image_shape)), flat).images.shape[1:3])
    return is_batch


@functools.lru_cache(maxsize=256)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Cached, as parsing it takes longer than classifying an image."""
    stream = io.BytesIO(header)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except Exception as error:  # The header is Python source, so parsing can raise almost any type.
        raise BadInputError(_CORRUPT_MESSAGE) from error
    return tuple(map(int, shape)), fortran_order, dtype
