"""Synthetic images of single digits. The strokes are independent of those that training synthesizes.

A mask is a float array [height, width] of foreground coverage, from 0 to 1.
"""

import io

import numpy as np
import tifffile
from PIL import Image, ImageDraw, ImageFont


def sample_arc(x, y, x_radius, y_radius, start, end):
    """Return points on an ellipse. `start` and `end` are in degrees, clockwise from the positive x axis."""
    angles = np.radians(np.linspace(start, end, 40))
    return list(zip(x + x_radius * np.cos(angles), y + y_radius * np.sin(angles), strict=True))


# Polylines in a 100×100 box.
STROKES = {
    "0": [sample_arc(50, 50, 22, 34, 0, 360)],
    "1": [[(53, 16), (47, 84)]],
    "2": [[*sample_arc(48, 34, 20, 17, 190, 400), (27, 82), (76, 82)]],
    "3": [sample_arc(47, 32, 19, 16, 200, 450) + sample_arc(47, 66, 23, 18, 270, 520)],
    "4": [[(36, 16), (26, 58), (76, 58)], [(63, 18), (60, 86)]],
    "5": [[(72, 17), (36, 17), *sample_arc(48, 63, 23, 21, 230, 510)]],
    "6": [sample_arc(66, 66, 35, 52, 260, 180) + sample_arc(50, 68, 19, 16, 180, -170)],
    "7": [[(25, 20), (74, 19), (45, 85)]],
    "8": [sample_arc(51, 32, 16, 15, 0, 360), sample_arc(49, 66, 20, 19, 0, 360)],
    "9": [sample_arc(48, 33, 19, 16, 0, 360), [(67, 26), (61, 86)]],
    "flagged 1": [[(32, 44), (58, 16), (56, 85)]],
    "footed 1": [[(37, 30), (52, 16), (52, 83)], [(32, 83), (72, 83)]],
    "crossed 7": [[(25, 20), (74, 19), (45, 85)], [(38, 52), (80, 52)]],
    "slashed 0": [sample_arc(50, 50, 22, 34, 0, 360), [(68, 20), (32, 80)]],
}
DIGITS = "0123456789"


def draw_digit_mask(
    digit, size=(200, 200), stroke_width=0.06, scale=1.0, center=(0.5, 0.5), degrees=0, supersampling=2
):
    """Return the mask of a key of `STROKES`. `stroke_width` is a fraction of the digit's box."""
    width, height = size[0] * supersampling, size[1] * supersampling
    box_size = min(width, height) * scale
    canvas = Image.new("L", (width, height))
    draw, thickness = ImageDraw.Draw(canvas), max(1, round(stroke_width * box_size))
    for stroke in STROKES[digit]:
        rotated = (np.array(stroke) - 50) @ [1, 1j] * np.exp(-1j * np.radians(degrees)) * box_size / 100
        points = [(point.real + center[0] * width, point.imag + center[1] * height) for point in rotated]
        draw.line(points, 255, thickness)
        for point in points if thickness > 2 else ():
            draw.circle(point, thickness / 2, 255)
    return np.asarray(canvas.reduce(supersampling)) / 255


def draw_printed_digit(digit, size=100, scale=0.8):
    """Return the mask of a digit at a font size of `scale * size`. The training data includes this typeface."""
    canvas = Image.new("L", (4 * size, 4 * size))
    font = ImageFont.load_default(4 * size * scale)
    ImageDraw.Draw(canvas).text((2 * size, 2 * size), digit, 255, font, anchor="mm")
    return np.asarray(canvas.reduce(4)) / 255


def render_mask(mask, color=(0, 0, 0), background=(255, 255, 255)):
    blended = mask[..., None] * np.array(color) + (1 - mask[..., None]) * np.array(background)
    return Image.fromarray(blended.round().clip(0, 255).astype(np.uint8))


def draw_small_digit(digit, degrees=0):
    """Return uint8 [28, 28] in MNIST's format: light on black, and centered on its center of mass."""
    mask = draw_digit_mask(digit, (28, 28), 0.09, degrees=degrees, supersampling=8)
    y, x = (np.indices(mask.shape) + 0.5).reshape(2, -1) @ mask.ravel() / mask.sum() / 28
    centered = draw_digit_mask(digit, (28, 28), 0.09, center=(1 - x, 1 - y), degrees=degrees, supersampling=8)
    return (centered * 255).astype(np.uint8)


def halve_image(image):
    return image.reshape(14, 2, 14, 2).mean(axis=(1, 3)).round().astype(np.uint8)


def simulate_photo(mask, color=(40, 40, 90), shadow=0.45, noise_level=4, ruling=None, seed=0):
    """Render `mask` with uneven illumination and a shadow edge. `ruling` gives the angles of ruled lines in degrees."""
    height, width = mask.shape
    y, x = np.indices(mask.shape) / max(height, width)
    background = np.ones((height, width, 3)) * (225, 218, 200)
    for degrees in () if ruling is None else np.atleast_1d(ruling):
        offset = y * np.cos(np.radians(degrees)) + x * np.sin(np.radians(degrees))
        background[offset % 0.13 < 0.004] = (140, 150, 185)
    illumination = (1 - 0.25 * y) * (1 - shadow / (1 + np.exp((0.62 - x - 0.3 * y) * 40)))
    pixels = (mask[..., None] * color + (1 - mask[..., None]) * background) * illumination[..., None]
    pixels += np.random.default_rng(seed).normal(0, noise_level, (height, width, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def render_tight_crop(mask):
    """Render `mask` in black on white, cropped to its bounding box."""
    rows, columns = np.nonzero(mask > 0.4)
    return render_mask(mask[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1])


def dump_image(image, format="PNG", **options):
    stream = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(stream, format, **options)
    return stream.getvalue()


def dump_tiff(array, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, array, **options)
    return stream.getvalue()


def dump_npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def generate_scribbles(count, seed=0):
    """Yield noise and scribbles, from generators that training does not use."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        canvas = Image.new("L", (240, 240), 255)
        draw, stroke_width = ImageDraw.Draw(canvas), int(rng.integers(2, 12))
        match index % 5:
            case 0:
                canvas = Image.fromarray(rng.normal(128, 60, (28, 28)).clip(0, 255).astype(np.uint8))
            case 1:
                canvas = Image.fromarray((rng.random((28, 28)) < rng.uniform(0.05, 0.5)).astype(np.uint8) * 255)
            case 2:  # A sum of sinusoids.
                t = np.linspace(0, 1, 300)[:, None, None]
                path = np.sin(rng.uniform(5, 30, (4, 2)) * t + rng.uniform(0, 7, (4, 2))).sum(axis=1)
                draw.line((120 + 28 * path).ravel().tolist(), 0, stroke_width)
            case 3:
                for _ in range(rng.integers(4, 9)):
                    corners = np.sort(rng.integers(20, 220, (2, 2)), axis=0).ravel().tolist()
                    draw.arc(corners, *rng.uniform(0, 360, 2), 0, stroke_width)
            case _:  # A random walk.
                draw.line((120 + np.cumsum(rng.normal(0, 18, (30, 2)), axis=0)).ravel().tolist(), 0, stroke_width)
        yield canvas


def generate_noise_images(count=200):
    """Yield uniform and Gaussian noise, in grayscale and RGB, at several sizes."""
    rng = np.random.default_rng(0)
    for index in range(count):
        shape = (*[rng.choice([32, 64, 200, 360])] * 2, 3)[: 2 + index % 2]
        values = rng.integers(256, size=shape) if index % 4 < 2 else rng.normal(128, 40, shape).clip(0, 255)
        yield Image.fromarray(values.astype(np.uint8))
