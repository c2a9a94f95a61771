"""The output of `so2net evaluate`: overall and per-class scores, confusions and misclassified files."""

import collections
import unicodedata
from pathlib import Path
from typing import TypedDict

import numpy as np

from so2net.bundle.storage import Bundle
from so2net.errors import So2netError
from so2net.tasks.classification.predictions import Prediction
from so2net_training.datasets.preprocess import preprocess_samples
from so2net_training.datasets.public import Examples, load_public_dataset
from so2net_training.datasets.sources import list_samples
from so2net_training.datasets.splitting import exclude_duplicates
from so2net_training.tasks.classification.scores import Predict, compute_scores, create_predictor


class ClassScore(TypedDict):
    label: str
    known: bool
    images: int
    precision: float | None
    recall: float | None
    unfamiliar: int


class Confusion(TypedDict):
    label: str
    taken_for: str | None
    images: int


class Mistake(TypedDict):
    file: str
    label: str
    taken_for: str | None
    confidence: float
    status: str


class Assessment(TypedDict):
    images: int
    unknown: int
    """The number of images whose class the model lacks. They count as mistakes, but `scores` excludes them."""
    copies_left_out: int
    about_copies: str
    scores: dict[str, float]
    classes: list[ClassScore]
    confusions: list[Confusion]
    mistakes: list[Mistake]


def evaluate_bundle(bundle: Bundle, data: Path | None = None) -> Assessment:
    """Score the test split of `data`, or else its validation split, or else all of it.

    Without `data`, score the recipe's test set.
    """
    manifest = bundle.manifest
    if data is None:
        if not (public_data := manifest.recipe.get("data")):
            raise So2netError(f"{bundle.name} was trained on a custom data set. Pass the images to score with --data.")
        test_set = load_public_dataset(public_data["name"], "t10k")
        return _assess_examples(bundle, create_predictor(bundle), test_set, manifest.labels)
    samples = list_samples(data)
    scored_split = min({sample.split for sample in samples}, key=["test", "val", "train"].index)
    samples = [sample for sample in samples if sample.split in (scored_split, "train")]
    model_spellings = {unicodedata.normalize("NFC", label): label for label in manifest.labels}
    for sample in samples:
        sample.target = model_spellings.get(sample.target, sample.target)
    labels = [*manifest.labels, *sorted({sample.target for sample in samples}.difference(manifest.labels))]
    examples, groups = preprocess_samples(samples, labels, manifest.size, manifest.channels, manifest.normalization)
    is_scored = np.array([sample.split == scored_split for sample in samples])
    indices, duplicates_note = exclude_duplicates(is_scored, ~is_scored, groups)
    assessment = _assess_examples(bundle, create_predictor(bundle, preprocessed=True), examples[indices], labels)
    assessment.update({"copies_left_out": int(is_scored.sum()) - len(indices), "about_copies": duplicates_note})
    return assessment


def _assess_examples(bundle: Bundle, predict: Predict, examples: Examples, labels: list[str]) -> Assessment:
    """`labels` start with the model's own."""
    manifest, predictions = bundle.manifest, predict(examples, None)
    expected_labels = [labels[label] for label in examples.labels]
    known = np.flatnonzero(examples.labels < len(manifest.labels))
    mistakes: list[Mistake] = [
        {
            "file": examples.get_name(index),
            "label": expected,
            "taken_for": prediction["label"],
            "confidence": prediction["confidence"],
            "status": prediction["status"],
        }
        for index, (expected, prediction) in enumerate(zip(expected_labels, predictions, strict=True))
        if prediction["label"] != expected
    ]
    pairs = collections.Counter((mistake["label"], mistake["taken_for"]) for mistake in mistakes).most_common()
    return {
        "images": len(examples),
        "unknown": len(examples) - len(known),
        "copies_left_out": 0,
        "about_copies": "",
        "scores": compute_scores(predict, examples[known], manifest) if len(known) else {},
        "classes": _compute_class_scores(expected_labels, predictions, labels, len(manifest.labels)),
        "confusions": [
            {"label": label, "taken_for": predicted, "images": count} for (label, predicted), count in pairs
        ],
        "mistakes": sorted(mistakes, key=lambda mistake: -mistake["confidence"]),
    }


def _to_percent(count: int, total: int) -> float | None:
    return round(100 * count / total, 2) if total else None


def _compute_class_scores(
    expected_labels: list[str], predictions: list[Prediction], labels: list[str], known_count: int
) -> list[ClassScore]:
    pairs = list(zip(expected_labels, predictions, strict=True))
    true_counts = collections.Counter(expected_labels)
    predicted_counts = collections.Counter(prediction["label"] for prediction in predictions)
    correct_counts = collections.Counter(expected for expected, prediction in pairs if prediction["label"] == expected)
    unfamiliar = collections.Counter(expected for expected, prediction in pairs if prediction["status"] == "unfamiliar")
    return [
        {
            "label": label,
            "known": index < known_count,
            "images": true_counts[label],
            "precision": _to_percent(correct_counts[label], predicted_counts[label]),
            "recall": _to_percent(correct_counts[label], true_counts[label]),
            "unfamiliar": unfamiliar[label],
        }
        for index, label in enumerate(labels)
        if index < known_count or true_counts[label]
    ]
