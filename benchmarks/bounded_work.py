"""The CPU time of `/classify` on images that are slow to search, as a multiple of that of `/detect` on a page."""

import io
import time

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

import so2net
from benchmarks.common import ROOT, format_table, publish_section

MODELS = "mnist", "mnist-large", "fashion"
SIZES = 500, 1730  # The second is 3 megapixels.


def draw_text(height, width, font_size, alphabet, rng):
    image, font = Image.new("L", (width, height), 255), ImageFont.load_default(font_size)
    for top in range(4, height - font_size, round(1.4 * font_size)):
        words = ("".join(rng.choice(list(alphabet), 5)) for _ in range(width // font_size // 2))
        ImageDraw.Draw(image).text((8, top), " ".join(words), 0, font)
    return np.asarray(image)


def draw_scribble(size, rng):
    points = rng.integers(size // 20, size - size // 20, (40, 2), np.int32)
    return cv2.polylines(np.full((size, size), 255, np.uint8), [points], False, 0, size // 150)


def generate_images(size, period=12, seed=0):
    """Yields names and 8-bit images of `size` squared pixels. `period` is that of the patterns, in pixels."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:size, :size]
    yield "Small print", draw_text(size, size, period, "abcdefghijklmnopqrstuvwxyz", rng)
    yield "Large print", draw_text(size, size, 4 * period, "abcdefghijklmnopqrstuvwxyz", rng)
    yield "Numbers", draw_text(size, size, 2 * period, "0123456789", rng)
    yield "Strip of numbers", draw_text(size // 10, 10 * size, 2 * period, "0123456789", rng)
    yield "Scribble", draw_scribble(size, rng)
    yield "Noise", rng.integers(0, 256, (size, size, 3), np.uint8)
    dot_distances = np.hypot(x % period - period // 2, y % period - period // 2)
    centered = x - size / 2 + 1j * (y - size / 2)
    slopes = rng.choice([-1, 1], (size, size))[y // (2 * period), x // (2 * period)]
    masks = {
        "Squared paper": (x % period == 0) | (y % period == 0),
        "Checkerboard": (x // period + y // period) % 2 == 0,
        "Dots": dot_distances < period / 4,
        "Halftone": dot_distances < period * (0.3 + 0.25 * np.sin(9 * x / size) * np.cos(7 * y / size)),
        "Spiral": (abs(centered) / period + np.angle(centered) / np.pi) % 2 < 0.4,
        "Maze": (x + slopes * y) % (2 * period) < 3,
        "Blobs": cv2.GaussianBlur(rng.normal(size=(size, size)), (0, 0), period / 3) > 0.8 / period,
    }
    for name, mask in masks.items():
        yield name, np.where(mask, 0, 255).astype(np.uint8)


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def measure_cpu_seconds(operation, image):
    start = time.process_time()
    result = operation(image)
    return time.process_time() - start, result


def main(write):
    models, page, rows = [so2net.load(name) for name in MODELS], ROOT / "docs/page.png", []
    for size in SIZES:
        for name, pixels in generate_images(size):
            baseline = min(measure_cpu_seconds(models[0].detect, page)[0] for _ in range(3))
            content = encode_png(pixels)
            results = (measure_cpu_seconds(model.classify, content) for model in models)
            cells = [f"{seconds / baseline:.0f}× `{prediction['status']}`" for seconds, prediction in results]
            rows.append([name, f"{pixels.shape[1]}×{pixels.shape[0]}", *cells])
    header = ["Image", "Pixels", *(f"`{name}`" for name in MODELS)]
    publish_section("performance.md", "bounded", format_table(header, rows), write)
