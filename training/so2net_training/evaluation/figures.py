"""Renders image grids and plots as PNG files, for reports."""

import io

import numpy as np
from matplotlib.figure import Figure

from so2net.io.encode import to_png
from so2net.types import Array

_NEGATIVE_COLOR, _POSITIVE_COLOR = (33, 102, 172), (178, 24, 43)


def render_gallery(images: Array, *, signed: bool, zoom: int = 2) -> bytes:
    """`images` is [rows, columns, height, width]: from 0 to 1, or `signed`, which scales each to blue and red."""
    if signed:
        scaled = (images / (abs(images).max(axis=(2, 3), keepdims=True) + 1e-12))[..., None]
        colors = 255 + abs(scaled) * (np.where(scaled < 0, _NEGATIVE_COLOR, _POSITIVE_COLOR) - 255)
    else:
        colors = np.repeat(images.clip(0, 1)[..., None] * 255, 3, axis=4)
    framed = np.pad(
        colors.repeat(zoom, 2).repeat(zoom, 3), [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=200
    )
    return to_png(np.hstack(list(np.hstack(list(framed)))).round().astype(np.uint8))


def render_plot(figure: Figure) -> bytes:
    figure.savefig(stream := io.BytesIO(), format="png", dpi=100)
    return stream.getvalue()
