"""Printed characters in the fonts bundled with Matplotlib and Pillow, with simulated camera blur and noise."""

import functools
from pathlib import Path

import cv2
import matplotlib as mpl
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from so2net.preprocessing.geometry import get_disk_kernel
from so2net.types import Array

# In pixels.
CANVAS_SIZE, FONT_SIZE = 128, 90
# None is Pillow's default font: the only grotesque sans-serif here, the style of most forms and puzzles.
FONT_NAMES = (
    *[None] * 5,
    *["DejaVuSans", "DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSansMono-Bold", "cmss10", "cmss10"],
    *["DejaVuSerif", "DejaVuSerif-Bold", "STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "cmr10", "cmtt10"],
)


def render_text(text: str, rng: Generator, spacing: float = 0) -> Array:
    """uint8 [CANVAS_SIZE, CANVAS_SIZE], light on black, with random width, weight and blur.

    `spacing` is added between characters, as a fraction of `FONT_SIZE`.
    """
    glyph = _rasterize_text(text, FONT_NAMES[rng.integers(len(FONT_NAMES))], spacing)
    linear = np.array([[np.exp(rng.normal(0, 0.12)), rng.normal(0, 0.05)], [0, 1]])
    size = CANVAS_SIZE, CANVAS_SIZE
    transform = np.column_stack([linear, (np.eye(2) - linear) @ (CANVAS_SIZE / 2, CANVAS_SIZE / 2)])
    foreground = cv2.dilate(cv2.warpAffine(glyph, transform, size), get_disk_kernel(rng.choice([0, 0, 1, 2, 3])))
    foreground = cv2.GaussianBlur(foreground, (0, 0), rng.uniform(0.5, 6) / len(text))
    noise = cv2.resize(rng.normal(0, rng.uniform(0, 0.05), (24, 24)), size, interpolation=cv2.INTER_CUBIC)
    image: Array = (255 * foreground * (0.85 + 2 * noise)).clip(0, 255).astype(np.uint8)
    return image


def _rasterize_text(text: str, font_name: str | None, spacing: float) -> Array:
    font, canvas = _load_font(font_name), Image.new("L", (CANVAS_SIZE * len(text),) * 2)
    widths = np.array([font.getlength(character) for character in text]) + spacing * FONT_SIZE
    for character, offset in zip(text, widths.cumsum() - widths / 2 - widths.sum() / 2, strict=True):
        position = canvas.width / 2 + offset, canvas.height / 2 + CANVAS_SIZE / 4
        ImageDraw.Draw(canvas).text(position, character, 255, font, "ms")
    return np.asarray(canvas.reduce(len(text)), np.float32) / 255


@functools.cache
def _load_font(font_name: str | None) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    if font_name is None:
        return ImageFont.load_default(FONT_SIZE)
    return ImageFont.truetype(Path(mpl.get_data_path(), "fonts", "ttf", f"{font_name}.ttf"), FONT_SIZE)
