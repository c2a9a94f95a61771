"""Synthetic training images that extend MNIST: other handwriting styles, stroke widths, and outliers."""

import itertools
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from so2net.preprocessing.geometry import downscale_image, measure_centroid_and_radius, warp_to_square
from so2net.preprocessing.normalization import normalize_images
from so2net.preprocessing.settings import Normalization
from so2net.progress import track_progress
from so2net.types import Array
from so2net_training.datasets.public import Examples
from so2net_training.synthesis.digit_forms import DIGIT_FORMS
from so2net_training.synthesis.printing import render_text

type Draw[Name] = Callable[[Name, Generator], Array]

IMAGE_SIZE = 28
CANVAS_SIZE = 96
# Sampling weights. Flagged 1s and curled 9s are oversampled, to balance MNIST's many similar 7s and 6s.
DIGIT_WEIGHTS = 2, 7, 2, 2, 2, 2, 2, 2, 2, 5


def generate_drawn_digits(count: int, settings: Normalization, rng: Generator) -> Examples:
    labels = rng.choice(10, count, p=np.divide(DIGIT_WEIGHTS, sum(DIGIT_WEIGHTS)))
    return generate_examples("Drawn digits", labels, lambda i: draw_digit(int(labels[i]), rng), settings, rng)


def generate_printed_digits(count: int, settings: Normalization, rng: Generator) -> Examples:
    labels = rng.integers(10, size=count)
    return generate_examples("Printed digits", labels, lambda i: render_text(str(labels[i]), rng), settings, rng)


def generate_restyled_digits(originals: Examples, count: int, settings: Normalization, rng: Generator) -> Examples:
    """Real digits with a random aspect ratio and stroke width."""
    selected = originals[rng.integers(len(originals), size=count)]

    def restyle_digit(i: int) -> Array:
        size = round(CANVAS_SIZE * np.exp(rng.normal(0.05, 0.15))), CANVAS_SIZE
        enlarged = cv2.resize(selected.images[i], size, interpolation=cv2.INTER_CUBIC)
        return np.where(enlarged > rng.uniform(30, 170), np.uint8(255), np.uint8(0))

    return generate_examples("Restyled digits", selected.labels, restyle_digit, settings, rng)


def generate_outliers(count: int, settings: Normalization, rng: Generator) -> Examples:
    generators = [_draw_scribble] * 5 + [_draw_blobs, _draw_noise, _draw_noise]
    return generate_examples(
        "Outliers", np.full(count, -1), lambda i: generators[i % len(generators)](rng), settings, rng
    )


def draw_digit(digit: int, rng: Generator) -> Array:
    return draw_form(DIGIT_FORMS[digit], rng)


def draw_form(forms: tuple[str, ...], rng: Generator) -> Array:
    """Render one of `forms` with random distortion, as [CANVAS_SIZE, CANVAS_SIZE], light on black."""
    form = forms[rng.integers(len(forms))]
    jitter = rng.uniform(1, 4)
    positions = {point: np.array(point.split(","), float) for point in form.replace("|", " ").split()}
    # A low-frequency displacement changes proportions, such as the size of a loop, and keeps strokes connected.
    frequencies, phases, amplitudes = rng.normal(0, 0.03, (2, 3)), rng.uniform(0, 7, 3), rng.normal(0, 4, (3, 2))
    for position in positions.values():
        position += np.sin(position @ frequencies + phases) @ amplitudes + rng.normal(0, jitter, 2)
    transform = np.array([[np.exp(rng.normal(0.1, 0.2)), rng.normal(0, 0.03)], [rng.normal(-0.12, 0.11), 1]])
    steps = 8 if rng.random() < 0.88 else 2  # Mouse input has straight segments.
    strokes = [np.array([positions[point] for point in stroke.split()]) @ transform for stroke in form.split("|")]
    return _render_strokes([_interpolate_spline(points, steps) for points in strokes], rng)


def _interpolate_spline(points: Array, steps: int) -> Array:
    """A Catmull–Rom curve through the points."""
    tangents = np.gradient(points, axis=0)
    t = np.linspace(0, 1, steps, endpoint=False)[:, None, None]
    start, end = (1 - t) ** 2, t**2
    curve = start * ((1 + 2 * t) * points[:-1] + t * tangents[:-1])
    curve += end * ((3 - 2 * t) * points[1:] + (t - 1) * tangents[1:])
    return np.concatenate([*curve.transpose(1, 0, 2), points[-1:]])


def _render_strokes(strokes: list[Array], rng: Generator) -> Array:
    points = np.concatenate(strokes)
    center, scale = (points.max(axis=0) + points.min(axis=0)) / 2, 0.75 * CANVAS_SIZE / np.ptp(points, axis=0).max()
    paths = [(((stroke - center) * scale + CANVAS_SIZE / 2) * 16).astype(np.int32) for stroke in strokes]
    width = round(rng.triangular(1, 3, 14))
    return cv2.polylines(np.zeros((CANVAS_SIZE, CANVAS_SIZE), np.uint8), paths, False, 255, width, cv2.LINE_AA, shift=4)


def _draw_scribble(rng: Generator) -> Array:
    style = rng.integers(4)
    if style == 0:  # Tangle.
        strokes = [_interpolate_spline(rng.uniform(0, 100, (rng.integers(6, 20), 2)), int(rng.choice([1, 6])))]
    elif style == 1:  # Random walk.
        heading = np.cumsum(rng.normal(rng.normal(0, 0.3), rng.uniform(0.5, 1.2), rng.integers(25, 90)))
        strokes = [np.cumsum(np.stack([np.cos(heading), np.sin(heading)], axis=1), axis=0)]
    elif style == 2:  # Crossing strokes.
        stroke_count = rng.integers(4, 9)
        strokes = [_interpolate_spline(rng.uniform(0, 100, (rng.integers(2, 4), 2)), 6) for _ in range(stroke_count)]
    else:  # Hatching and coils.
        t = np.linspace(0, 1, 120)[:, None]
        oscillation = np.sin(rng.uniform(18, 50) * t + rng.uniform(0, 7, 2)) * (1 - rng.uniform(0, 1) * t)
        strokes = [oscillation * rng.uniform(0.4, 1, 2) + t * rng.normal(0, 1.5, 2)]
    return _render_strokes(strokes, rng)


def _draw_blobs(rng: Generator) -> Array:
    canvas = np.zeros((CANVAS_SIZE, CANVAS_SIZE), np.uint8)
    for x, y in rng.integers(12, CANVAS_SIZE - 12, (rng.integers(1, 16), 2)).tolist():
        radius = int(rng.integers(3, 16))
        if rng.random() < 0.5:
            cv2.circle(canvas, (x, y), radius, 255, -1)
        else:
            cv2.rectangle(canvas, (x - radius, y - radius), (x + radius, y + radius), 255, -1)
    return canvas


def _draw_noise(rng: Generator) -> Array:
    size, cell_count = int(rng.choice([IMAGE_SIZE, IMAGE_SIZE, 56])), int(rng.integers(6, 57))
    noise: Array = cv2.resize(rng.random((cell_count, cell_count)), (size, size), interpolation=int(rng.integers(3)))
    noise = (noise > rng.uniform(0.4, 0.9)) if rng.random() < 0.4 else noise.clip(0, 1) ** rng.uniform(1, 4)
    image: Array = (noise * 255).astype(np.uint8)
    return image


def generate_examples(
    title: str, labels: Array, draw_image: Callable[[int], Array], settings: Normalization, rng: Generator
) -> Examples:
    images = np.empty((len(labels), IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    with track_progress(title, len(labels)) as report_progress:
        for index in range(len(labels)):
            attempts = (_simulate_upload(draw_image(index), settings, rng) for _ in itertools.count())
            images[index] = (next(image for image in attempts if image.any()) * 255).round()
            report_progress(index + 1, "")
    return Examples(images, labels)


def _simulate_upload(image: Array, settings: Normalization, rng: Generator) -> Array:
    """The model input that results from uploading `image` at a common resolution."""
    variant = rng.random()
    if variant < 0.35 and image.any():  # Already centered, so normalization preserves the stroke width.
        x, y, radius = measure_centroid_and_radius(image)
        scale = settings.radius * rng.uniform(0.8, 1.3) / radius
        image = downscale_image(warp_to_square(image.astype(np.float32), (x, y), 3 * scale, 3 * IMAGE_SIZE), IMAGE_SIZE)
        if variant < 0.12:
            image = (image > 0.4 * image.max()).astype(np.float32)
    elif variant < 0.5:
        image = downscale_image(image, int(rng.choice([10, 11, 12, 13, 16, 18, 20, 24, 28, 32])))
    normalized: Array = normalize_images(image[None, :, :, None], IMAGE_SIZE, settings).images[0, 0]
    return normalized
