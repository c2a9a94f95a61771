"""Draws detections on their image."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from so2net.io.encode import to_uint8
from so2net.tasks.detection.detections import Detections
from so2net.types import Array

FAMILIAR_COLOR, UNFAMILIAR_COLOR = "#00875a", "#c25100"


def draw_detections(image: Array, detections: Detections) -> Array:
    """Returns RGB, or RGBA if `image` has alpha. An unfamiliar object is labeled with a question mark."""
    pixels = to_uint8(image)
    canvas = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    canvas = canvas.convert("RGBA" if canvas.has_transparency_data else "RGB")
    box_sizes = (detections.boxes[:, 2:] - detections.boxes[:, :2]).max(axis=1)
    median_size = float(np.median(box_sizes)) if detections else 0
    font_size = max(round(min(median_size / 3, max(canvas.size) / 30)), 9)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(font_size)
    for item in detections.to_objects():
        left, top, right, bottom = item["box"]
        is_familiar = item["status"] == "ok"
        color, text = (FAMILIAR_COLOR, " ".join(item["label"].split())) if is_familiar else (UNFAMILIAR_COLOR, "?")
        draw.rectangle((left, top, right - 1, bottom - 1), outline=color, width=max(font_size // 8, 1))
        text_top = max(top - font_size - 2, 0)
        draw.rectangle((left, text_top, left + font.getlength(text) + 3, text_top + font_size + 1), color)
        draw.text((left + 2, text_top), text, "white", font)
    return np.asarray(canvas)
