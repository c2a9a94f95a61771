"""Synthetic images of several objects, composed from masks and images of single ones."""

import itertools

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from so2net.preprocessing.geometry import estimate_backgrounds
from support.drawing import draw_digit_mask, render_mask
from support.shapes import OUTLINES


def compose_row(masks, gaps, margin=0.6):
    """Concatenate masks of equal height. `gaps` are horizontal distances in pixels; at 0 or less, neighbors touch."""
    height = len(masks[0])
    row = np.zeros((height, sum(mask.shape[1] for mask in masks) + sum(max(round(gap), 0) for gap in gaps)))
    left = 0
    for mask, gap in zip(masks, [None, *gaps], strict=True):
        mask = mask[:, np.flatnonzero(mask.any(axis=0))[0] :]
        if gap is not None and gap > 0:
            left = np.flatnonzero((row > 0.3).any(axis=0))[-1] + round(gap)
        elif gap is not None:
            shared_rows = (row > 0.5).any(axis=1) & (mask > 0.5).any(axis=1)
            ends = row.shape[1] - (row[shared_rows, ::-1] > 0.5).argmax(axis=1)
            left = max((ends - (mask[shared_rows] > 0.5).argmax(axis=1)).max(initial=0) + round(gap), left)
        window = row[:, left : left + mask.shape[1]]
        np.maximum(window, mask[:, : window.shape[1]], out=window)
    return np.pad(row[:, : np.flatnonzero(row.any(axis=0))[-1] + 1], round(margin * height))


def rotate_mask(mask, degrees):
    rotated = Image.fromarray(np.float32(mask)).rotate(degrees, Image.Resampling.BICUBIC, expand=True)
    return np.asarray(rotated).clip(0, 1)


def compose_mnist_row(images, rng, touching=0.0):
    """Return the mask of `images`, upscaled 3×, in a row at a random angle. `touching` is a probability per gap."""
    masks = [cv2.resize(image / 255, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC).clip(0, 1) for image in images]
    gaps = [-2 if rng.random() < touching else rng.uniform(8, 30) for _ in masks[1:]]
    return rotate_mask(compose_row(masks, gaps), rng.uniform(0, 360))


def estimate_background_color(image):
    return tuple(estimate_backgrounds(np.atleast_3d(image)[None])[0].tolist())


def compose_sheet(images, columns=4, spacing=40):
    """Return a grid of `images` on the background color of the first, and their bounding boxes."""
    cell_size = max(max(image.size) for image in images) + spacing
    size = columns * cell_size, -(-len(images) // columns) * cell_size
    sheet, boxes = Image.new(images[0].mode, size, estimate_background_color(images[0])), []
    for index, image in enumerate(images):
        left = index % columns * cell_size + (cell_size - image.width) // 2
        top = index // columns * cell_size + (cell_size - image.height) // 2
        sheet.paste(image, (left, top))
        boxes.append((left, top, left + image.width, top + image.height))
    return sheet, boxes


def draw_number(text, height=70, gap=0.25, stroke_width=0.06):
    """Return the mask of one or more lines of digits. `gap` is a fraction of `height`; at 0, the digits touch."""
    rows = []
    for line in text.split("\n"):
        masks = [draw_digit_mask(digit, (height, height), stroke_width) for digit in line]
        rows.append(compose_row(masks, [gap * height or -1] * (len(line) - 1), 0.2))
    width = max(row.shape[1] for row in rows)
    return np.pad(np.vstack([np.pad(row, ((0, 0), (0, width - row.shape[1]))) for row in rows]), height // 2)


def draw_symbol(text, height):
    """Return the mask of a punctuation mark or sign, scaled to match digit masks of this `height`."""
    strokes = {
        ".": [[(50, 79), (51, 80)]],
        ",": [[(52, 76), (46, 95)]],
        ":": [[(50, 36), (51, 37)], [(50, 72), (51, 73)]],
        "-": [[(32, 52), (68, 51)]],
        "+": [[(28, 52), (72, 51)], [(50, 29), (49, 73)]],
        "/": [[(66, 3), (34, 97)]],
    }[text]
    canvas, stroke_width = Image.new("L", (400, 400)), 36 if text in ".:" else 28
    for points in 4 * np.array(strokes):
        ImageDraw.Draw(canvas).line(points.ravel().tolist(), 255, stroke_width)
        for point in points.tolist():
            ImageDraw.Draw(canvas).circle(point, stroke_width / 2, 255)
    return np.asarray(canvas.resize((height, height), Image.Resampling.BOX)) / 255


def compose_form(masks, gap=0, drops=()):
    """Return the mask of a row of form boxes, each containing one of `masks`.

    `drops` gives the pixels by which each mask extends past the bottom edge of its box. None centers it.
    """
    width, height = len(masks[0]), round(1.2 * len(masks[0]))
    form, corners = Image.new("L", (len(masks) * (width + gap) + 120, height + 120)), []
    for index, (mask, drop) in enumerate(itertools.zip_longest(masks, drops)):
        left, bottom = 60 + index * (width + gap), np.flatnonzero((mask > 0.5).any(axis=1))[-1]
        ImageDraw.Draw(form).rectangle((left, 60, left + width + 1, 60 + height), None, 200, 2)
        corners.append((left, 60 + (height - width) // 2 if drop is None else 60 + height - bottom + drop))
    return np.maximum(np.asarray(form) / 255, compose_page(form.size, *zip(masks, corners, strict=True)))


def add_grid_lines(mask, opacity, pitch=40):
    """Composite `mask` at `opacity` over a slightly tilted grid, whose lines have an opacity of about 0.2."""
    mask = np.pad(mask, 120)
    y, x = np.indices(mask.shape)
    lines = ((y + 0.02 * x) % pitch < 1.6) | ((x - 0.02 * y) % pitch < 1.6)
    return 1 - (1 - opacity * mask) * (1 - cv2.GaussianBlur(0.3 * lines, (0, 0), 0.6))


def draw_printed_text(text, height):
    canvas = Image.new("L", (height * len(text), 2 * height))
    ImageDraw.Draw(canvas).text((0, height // 3), text, 255, ImageFont.load_default(height))
    return np.asarray(canvas) / 255


def compose_page(size, *placements):
    """Return a mask of `size` (width, height). Each placement is a mask and its (left, top) corner."""
    page = np.zeros(size[::-1], np.float32)
    for mask, (left, top) in placements:
        window = page[top : top + mask.shape[0], left : left + mask.shape[1]]
        np.maximum(window, mask[: window.shape[0], : window.shape[1]], out=window)
    return page


def draw_garments():
    """Return a shirt and trousers, each at 0° and 70°."""
    shirt = [(60, 30), (140, 30), (185, 60), (165, 90), (142, 78), (142, 175), (58, 175), (58, 78), (35, 90), (15, 60)]
    trousers = [(70, 10), (130, 10), (138, 190), (110, 190), (100, 65), (90, 190), (62, 190)]
    images = []
    for outline in shirt, trousers:
        canvas = Image.new("L", (200, 200))
        ImageDraw.Draw(canvas).polygon(outline, 255)
        images += [render_mask(rotate_mask(np.asarray(canvas) / 255, degrees), (30, 40, 90)) for degrees in (0, 70)]
    return images


def draw_tray(objects, size=(640, 420), radius=30):
    """Draw `objects` under uneven illumination. Each is a key of `OUTLINES`, a color, a center x + iy, and degrees."""
    canvas = Image.new("RGB", (2 * size[0], 2 * size[1]), (240, 236, 230))
    for name, color, center, degrees in objects:
        outline = 2 * (center + OUTLINES[name] * np.exp(-1j * np.radians(degrees)) * radius / 10)
        ImageDraw.Draw(canvas).polygon([(point.real, point.imag) for point in outline], color)
    illumination = np.linspace(1, 0.8, size[0])[:, None] * np.linspace(1, 0.93, size[1])[:, None, None]
    noisy = np.asarray(canvas.reduce(2)) * illumination + np.random.default_rng(0).normal(0, 2.5, (*size[::-1], 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
