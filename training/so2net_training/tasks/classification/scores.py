"""Scores a bundle with the serving code, so that the metrics match what clients receive."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np

from so2net.bundle.storage import Bundle
from so2net.preprocessing.normalization import wrap_normalized_images
from so2net.tasks.classification.classify import Classify
from so2net.tasks.classification.manifest import ClassificationManifest
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.classification.predictions import Prediction
from so2net.types import Array
from so2net_training.datasets.public import Examples
from so2net_training.datasets.rotation import TEST_SEED, rotate_with_scipy, sample_degrees
from so2net_training.evaluation.metrics import compute_calibration_error

# Takes examples and a `max_tilt`.
type Predict = Callable[[Examples, float | None], list[Prediction]]


def create_predictor(bundle: Bundle, *, preprocessed: bool = False) -> Predict:
    """A public data set's images go through preprocessing. A custom data set's are already preprocessed."""
    model, manifest = ClassificationModel(bundle), bundle.manifest

    def predict(examples: Examples, max_tilt: float | None) -> list[Prediction]:
        operation, predictions = Classify(model, 2, max_tilt), []
        for start in range(0, len(examples), 500):
            chunk = examples[start : start + 500]
            if preprocessed or not manifest.recipe.get("data"):
                images = np.ascontiguousarray(chunk.channels_last.transpose(0, 3, 1, 2), np.float32) / 255
                batch = replace(wrap_normalized_images(images, manifest.normalization), sizes=chunk.sizes)
            else:
                _, batch = operation.preprocess_images(chunk.channels_last)
            predictions += operation.classify_batch(batch)
        return predictions

    return predict


def compute_scores(predict: Predict, examples: Examples, manifest: ClassificationManifest) -> dict[str, float]:
    """Accuracies and the calibration error are in percent, and the angle error is in degrees.

    Predictions use `max_tilt=180` (a uniform prior over angles), unless the score's name says otherwise.
    """
    expected, degrees = np.array(manifest.labels)[examples.labels], sample_degrees(len(examples), TEST_SEED)
    variants = {
        "upright": examples,
        "rotated": rotate_examples(examples, degrees, manifest),
        "rotated_spline": rotate_examples(examples, degrees, manifest, order=3),
    }
    if "classify_coupled" in manifest.graphs:
        variants |= {f"{name}_coupled": _halve_examples(variant) for name, variant in variants.items()}
    predictions = {name: predict(variant, 180) for name, variant in variants.items()}
    if manifest.upright:
        predictions |= {f"{name}_by_default": predict(variants[name], None) for name in ("upright", "rotated")}
        predictions["upright_max_tilt_30"] = predict(examples, 30)
    predicted = {name: _extract_labels(results) for name, results in predictions.items()}
    scores = {name: 100 * float(np.mean(labels == expected)) for name, labels in predicted.items()}

    if manifest.upright:
        angles = np.array([prediction["angle"] or 0 for prediction in predictions["rotated"]])
        scores["median_angle_error"] = float(np.median(abs((angles - degrees + 180) % 360 - 180)))
    confidences = np.array([prediction["confidence"] for prediction in predictions["rotated"]])
    scores["calibration_error"] = 100 * compute_calibration_error(confidences, predicted["rotated"] == expected)
    changed_count = 0
    for name, quarters in itertools.product(["upright", "upright_coupled"], [1, 2, 3]):
        if name in variants:
            rotated = replace(variants[name], images=np.rot90(variants[name].images, quarters, (1, 2)))
            changed_count += int((_extract_labels(predict(rotated, 180)) != predicted[name]).sum())
    scores["labels_changed_by_quarter_turns"] = changed_count
    return {name: round(value, 2) for name, value in scores.items()}


def rotate_examples(
    examples: Examples, degrees: Array, manifest: ClassificationManifest, order: Literal[1, 3] = 1
) -> Examples:
    keep_background = manifest.normalization.keeps_brightness
    return replace(examples, images=rotate_with_scipy(examples.images, degrees, order, keep_background=keep_background))


def _extract_labels(predictions: list[Prediction]) -> Array:
    return np.array([prediction["label"] for prediction in predictions], object)


def _halve_examples(examples: Examples) -> Examples:
    image_count, size, _, *channels = examples.images.shape
    blocks = examples.images.reshape(image_count, size // 2, 2, size // 2, 2, *channels)
    return replace(examples, images=blocks.mean(axis=(2, 4), dtype=np.float32))
