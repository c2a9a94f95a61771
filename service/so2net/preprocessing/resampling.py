"""Crops and resizes a square by separable matrix products, which commute exactly with 90° rotations."""

import functools
import math
from typing import NamedTuple

import numpy as np

from so2net.preprocessing.color import to_unit_range
from so2net.types import Array

# Number of image rows that fit in a core's cache as float32.
_BLOCK_ROWS = 64


def resample_square(image: Array, background: Array, center: tuple[float, float], span: float, size: int) -> Array:
    """Resample the square of `span` pixels around `center` (x, y) to [size, size, channels], in [0, 1].

    Downscaling averages and upscaling interpolates. The area outside the image is filled with `background`.
    """
    height, width, channels = image.shape
    rows, columns = _compute_weights(center[1], span, size, height), _compute_weights(center[0], span, size, width)
    window = image[rows.source, columns.source]
    strip = rows.resample_axis(window.reshape(len(window), -1))
    by_column = strip.reshape(size, -1, channels).transpose(2, 0, 1).reshape(channels * size, -1).T
    planes = to_unit_range(columns.resample_axis(by_column), image.dtype).T.reshape(channels, size, size)
    square: Array = (planes + background[:, None, None] * (1 - rows.coverage[:, None] * columns.coverage)).clip(0, 1)
    return square.transpose(1, 2, 0)


class _AxisWeights(NamedTuple):
    """The resampling matrix of one axis."""

    source: slice
    """The source pixels that contribute."""
    coverage: Array
    """[output pixels]: the fraction of each that lies inside the image."""
    blocks: list[tuple[slice, Array]]
    """For consecutive groups of output pixels: their source pixels, and the weights [outputs, sources]."""

    def resample_axis(self, values: Array) -> Array:
        """Resample [source pixels, n] to [output pixels, n]."""
        return np.concatenate([weights @ values[rows].astype(np.float32, copy=False) for rows, weights in self.blocks])


@functools.lru_cache(maxsize=16)  # Images from one camera share their weights.
def _compute_weights(center: float, span: float, size: int, length: int) -> _AxisWeights:
    positions, support = center + (np.arange(size) - (size - 1) / 2) * (span / size), max(span / size, 1)

    def find_source_range(outputs: Array) -> slice:
        start = min(max(int(outputs[0] - support / 2) - 1, 0), length - 1)
        return slice(start, min(max(int(outputs[-1] + support / 2) + 3, start + 1), length))

    source, block_size, blocks = find_source_range(positions), math.ceil(_BLOCK_ROWS / support), []
    distances = abs((positions[:, None] - np.arange(source.start, source.stop)).astype(np.float32))
    weights = ((1 + support) / 2 - distances).clip(0, 1) / np.float32(support)
    for first in range(0, size, block_size):
        rows = find_source_range(positions[first : first + block_size])
        rows = slice(rows.start - source.start, rows.stop - source.start)
        blocks.append((rows, weights[first : first + block_size, rows]))
    return _AxisWeights(source, weights.sum(axis=1), blocks)
