"""Synthetic training sets of colored shapes."""

import numpy as np
from PIL import Image, ImageDraw

_ELL = np.array([(-5, -9), (-1, -9), (-1, 5), (6, 5), (6, 9), (-5, 9)])
_CIRCLE = np.exp(1j * np.linspace(0, 2 * np.pi, 41))[:-1]
_STAR = np.exp(1j * np.pi * (np.arange(10) / 5 - 0.5)) * ([10, 4] * 5)
OUTLINES = {
    "ell": _ELL @ [1, 1j],
    "mirrored ell": _ELL @ [-1, 1j],
    "arrow": np.array([-10j, 7 - 1j, 2.5 - 1j, 2.5 + 9j, -2.5 + 9j, -2.5 - 1j, -7 - 1j]),
    "star": _STAR,
    "oval": 5 * _CIRCLE.real + 9j * _CIRCLE.imag,
}


def draw_shape(name, rng, degrees=0, scale=1, color=None, size=None):
    """Draw a jittered outline on a light, noisy background. `color` and `size` are random by default."""
    size = size or int(rng.integers(64, 128))
    outline = OUTLINES[name] + rng.normal(0, 0.2, (len(OUTLINES[name]), 2)) @ [1, 1j]
    outline *= np.exp(-1j * np.radians(degrees)) * scale * rng.uniform(0.9, 1.1) / 32
    outline = (outline + 0.5 + 0.5j + rng.uniform(-0.08, 0.08, 2) @ [1, 1j]) * 2 * size
    fill = rng.integers(0, 170, 3) if color is None else np.clip(color + rng.integers(-15, 16, 3), 0, 255)
    canvas = Image.new("RGB", (2 * size, 2 * size), tuple(rng.integers(215, 250, 3).tolist()))
    ImageDraw.Draw(canvas).polygon([(point.real, point.imag) for point in outline], tuple(fill.tolist()))
    noisy = np.asarray(canvas.reduce(2)) + rng.normal(0, 3, (size, size, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


# The arguments to `draw_shape`, by data set and label.
SHAPE_DATASETS = {
    "shapes": {name: {"name": name} for name in OUTLINES},
    "sizes": {name: {"name": "star", "scale": scale} for name, scale in {"S": 0.5, "M": 0.75, "L": 1.1}.items()},
    "colors": {
        name: {"name": "arrow", "color": color}
        for name, color in {"red": (200, 40, 40), "green": (40, 130, 40), "blue": (60, 80, 220)}.items()
    },
}


def write_shape_dataset(directory, classes, count, seed=0):
    rng = np.random.default_rng(seed)
    for label, arguments in classes.items():
        (directory / label).mkdir(parents=True)
        for index in range(count):
            draw_shape(rng=rng, **arguments).save(directory / label / f"{index}.{'png' if index % 2 else 'jpg'}")
    return directory


def measure_rotated_accuracy(model, classes, count, seed=1):
    """Return the accuracy in percent on `count` images of each class, at random angles."""
    rng = np.random.default_rng(seed)
    labels = [label for label in classes for _ in range(count)]
    images = [draw_shape(rng=rng, degrees=rng.uniform(0, 360), **classes[label]) for label in labels]
    predictions = model.classify(images)
    return 100 * np.mean([prediction["label"] == label for prediction, label in zip(predictions, labels, strict=True)])
