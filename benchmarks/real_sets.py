"""Scores a model trained on a real data set, by sending the files of its `test/` split as a user would."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageChops, ImageOps

from so2net_training.datasets.rotation import TEST_SEED, sample_degrees
from support.drawing import generate_noise_images
from support.pages import estimate_background_color

DOMAINS = "blood", "plankton", "steel", "wafers"


def list_split(directory, name):
    """Return the split's files and their labels."""
    files = sorted((directory / name).glob("*/*"))
    return files, np.array([file.parent.name for file in files])


def open_images(files):
    return (Image.open(io.BytesIO(file.read_bytes())) for file in files)


def rotate_images(files):
    """Rotate by random angles with Pillow. Only plankton crops are expanded, so that their objects are not clipped."""
    for file, image, degrees in zip(files, open_images(files), sample_degrees(len(files), TEST_SEED), strict=True):
        expand = file.parents[2].name.startswith("plankton")
        yield image.rotate(degrees, Image.Resampling.BICUBIC, expand, fillcolor=estimate_background_color(image))


def pad_images(files):
    return (ImageOps.expand(image, 40, "white") for image in open_images(files))


def shift_images(files):
    """Shift by a sixth of the image with wraparound, cycling through the four directions."""
    for image, (x, y) in zip(open_images(files), itertools.cycle([(1, 0), (0, 1), (-1, 0), (0, -1)]), strict=False):
        yield ImageChops.offset(image, x * image.width // 6, y * image.height // 6)


def predict_field(model, images, field="label"):
    batches = itertools.batched(images, 200, strict=False)
    return np.array([prediction[field] for batch in batches for prediction in model.classify(list(batch))], object)


def measure_accuracies(predict_labels, directory):
    """Return the test accuracy in percent: unmodified, and at random angles."""
    files, labels = list_split(directory, "test")
    return [100 * np.mean(predict_labels(images) == labels) for images in (open_images(files), rotate_images(files))]


def score_model(model, directory):
    files, labels = list_split(directory, "test")
    predictions = model.classify(files, include="embedding")
    predicted_labels = np.array([prediction["label"] for prediction in predictions], object)
    accuracy, rotated_accuracy = measure_accuracies(functools.partial(predict_field, model), directory)
    quarter_turns = (
        predict_field(model, (image.rotate(90 * k, expand=True) for image in open_images(files))) for k in (1, 2, 3)
    )
    perturb = {"plankton": pad_images, "blood": shift_images}.get(directory.name.removesuffix("-few"))
    other_sets = [
        list_split(directory.with_name(name), "test")[0] for name in DOMAINS if not directory.name.startswith(name)
    ]
    # An image of several objects has no embedding.
    dimension = max(len(prediction["embedding"] or ()) for prediction in predictions)
    vectors = np.array([prediction["embedding"] or [0] * dimension for prediction in predictions], np.float32)
    nearest = (vectors @ vectors.T - 2 * np.eye(len(files), dtype=np.float32)).argmax(axis=1)

    def measure_unfamiliar_rate(images):
        return 100 * np.mean(predict_field(model, images, "status") == "unfamiliar")

    return {
        "accuracy": accuracy,
        "rotated_accuracy": rotated_accuracy,
        "changed_labels": sum(int((rotated != predicted_labels).sum()) for rotated in quarter_turns),
        "accuracy_drop": accuracy - 100 * np.mean(predict_field(model, perturb(files)) == labels)
        if perturb
        else np.nan,
        "own_unfamiliar": 100 * np.mean([prediction["status"] == "unfamiliar" for prediction in predictions]),
        "noise_unfamiliar": measure_unfamiliar_rate(generate_noise_images()),
        "others_unfamiliar": min(
            measure_unfamiliar_rate(open_images(paths[:: -(-len(paths) // 400)])) for paths in other_sets
        ),
        "neighbor_accuracy": 100 * np.mean(labels[nearest] == labels),
    }
