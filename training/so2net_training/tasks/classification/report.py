"""The one-page HTML report of a training run. It is self-contained, and has no scripts."""

import base64
import math
from html import escape
from importlib.resources import files
from string import Template

import numpy as np
from matplotlib.figure import Figure

from so2net.bundle.storage import BASIS_IMAGE, Bundle
from so2net.io.atomic import write_atomically
from so2net.io.encode import to_png, to_uint8
from so2net.io.pixels import to_bands
from so2net.tasks.classification.predictions import Prediction
from so2net.types import Array
from so2net_training.datasets.preprocess import Dataset
from so2net_training.datasets.public import Examples
from so2net_training.evaluation.figures import render_plot
from so2net_training.recipe import Recipe
from so2net_training.tasks.classification.scores import Predict, create_predictor, rotate_examples

REPORT = "report.html"
_MAX_MATRIX_CLASSES = 30
_MAX_MISTAKES = 24
_ANGLES = range(0, 91, 15)
_SUSPECT_FRACTION, _MAX_SUSPECTS = 0.1, 300
_MISTAKES_TEMPLATE = (
    "<h2>Most confident errors</h2><p>Sorted by confidence. These are often labeling errors.</p>"
    '<div class="mistakes">{}</div>'
)
_BASIS_CAPTION = "Basis vectors. Column k shows type k (from 0), which has angular frequency k."
_FILTERS_CAPTION = "The first layer's filters. Each row shows one filter at each sampled angle."


def write_report(bundle: Bundle, recipe: Recipe, dataset: Dataset, label_confidence: Array) -> None:
    """`label_confidence` has a value for each training image, and then for each validation image."""
    predict, held_out, labels = create_predictor(bundle), dataset.held_out, dataset.labels
    predictions = predict(held_out, 180)
    label_indices = {label: index for index, label in enumerate(labels)}

    def to_indices(results: list[Prediction]) -> Array:
        return np.array([label_indices.get(result["label"] or "", -1) for result in results])

    predicted = to_indices(predictions)
    is_correct = predicted == held_out.labels
    recalls = [is_correct[held_out.labels == label].mean() for label in np.unique(held_out.labels)]

    sample = held_out[np.random.default_rng(0).permutation(len(held_out))[:500]]
    accuracies = []
    for degrees in _ANGLES:
        rotated = rotate_examples(sample, np.full(len(sample), degrees), bundle.manifest)
        accuracies.append(100 * float(np.mean(to_indices(predict(rotated, 180)) == sample.labels)))

    errors = sorted(np.flatnonzero(~is_correct).tolist(), key=lambda index: -predictions[index]["confidence"])
    mistakes = (_render_mistake(dataset, index, predictions[index]) for index in errors[:_MAX_MISTAKES])
    page = Template((files(__package__) / REPORT).read_text(encoding="utf-8")).substitute(
        name=escape(recipe.name),
        description=escape(recipe.description),
        accuracy=f"{100 * is_correct.mean():.1f}",
        balanced=f"{100 * np.mean(recalls):.1f}",
        rotated=f"{bundle.manifest.scores['rotated']:.1f}",
        unfamiliar=f"{100 * np.mean([prediction['status'] == 'unfamiliar' for prediction in predictions]):.1f}",
        held_out=f"{len(held_out):,} {dataset.held_out_split} images",
        preprocessing=f"{bundle.manifest.size}×{bundle.manifest.size} with {recipe.normalization.kind} normalization",
        confusion=_render_confusion_matrix(labels, held_out.labels, predicted),
        curve=_render_accuracy_curve(accuracies),
        # A bundle must not redistribute the images of a public data set.
        mistakes="" if recipe.data else _MISTAKES_TEMPLATE.format("".join(mistakes) or "<p>None.</p>"),
        duplicates_note=dataset.duplicates_note,
        suspects="" if recipe.data else _render_suspect_labels(dataset, label_confidence, predict),
        basis_caption=_BASIS_CAPTION if recipe.bases else _FILTERS_CAPTION,
        basis=_to_data_url(bundle.read(BASIS_IMAGE)),
    )
    write_atomically(bundle.directory / REPORT, page.encode(errors="replace"))


def _to_data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _render_thumbnail(examples: Examples, index: int, caption: str) -> str:
    image = examples.channels_last[index]
    if image.dtype != np.uint8:  # It may span very little of the data set's value range.
        image = to_uint8(to_bands((image - image.min()) / max(np.ptp(image), 1e-9)))
    image_tag = f'<img alt="" src="{_to_data_url(to_png(image))}">'
    return f"<figure>{image_tag}<figcaption>{caption}<br>{escape(examples.get_name(index))}</figcaption></figure>"


def _render_mistake(dataset: Dataset, index: int, prediction: Prediction) -> str:
    expected, predicted = escape(dataset.labels[dataset.held_out.labels[index]]), escape(prediction["label"] or "blank")
    caption = f"<b>{expected}</b>, predicted as <b>{predicted}</b> ({prediction['confidence']:.0%})"
    return _render_thumbnail(dataset.held_out, index, caption)


def _render_suspect_labels(dataset: Dataset, confidence: Array, predict: Predict) -> str:
    figures, training_count = [], len(dataset.training)
    count = min(math.ceil(_SUSPECT_FRACTION * len(confidence)), _MAX_SUSPECTS)
    for index in np.argsort(confidence, kind="stable")[:count].tolist():
        example = (
            dataset.training[index:][:1] if index < training_count else dataset.validation[index - training_count :][:1]
        )
        label = dataset.labels[example.labels[0]]
        alternative = next(
            (score["label"] for score in predict(example, 180)[0]["top"] if score["label"] != label), "blank"
        )
        caption = f"<b>{escape(label)}</b> ({confidence[index]:.0%}), or <b>{escape(alternative)}</b>?"
        figures.append(_render_thumbnail(example, 0, caption))
    return (
        "<h2>Training labels to check</h2><p>The labels with the lowest mean confidence during training, each with "
        f'the top other class.</p><div class="mistakes" id="suspects">{"".join(figures)}</div>'
    )


def _render_confusion_matrix(labels: list[str], expected: Array, predicted: Array) -> str:
    errors = (expected != predicted) & (predicted >= 0)
    error_counts = np.bincount(np.concatenate([expected[errors], predicted[errors]]), minlength=len(labels))
    classes = np.sort(np.argsort(-error_counts, kind="stable")[:_MAX_MATRIX_CLASSES])
    rows = ["<tr><td></td>" + "".join(f'<th scope="col">{escape(labels[i])}</th>' for i in classes)]
    for row in classes:
        row_predictions, cells = predicted[expected == row], []
        for column in classes:
            count = int((row_predictions == column).sum())
            color, fraction = "33 102 172" if row == column else "178 24 43", count / max(len(row_predictions), 1)
            cells.append(f'<td style="background: rgb({color} / {0.6 * fraction**0.4:.2f})">{count or ""}</td>')
        rows.append(f'<tr><th scope="row">{escape(labels[row])}</th>{"".join(cells)}')
    note = f"<p>The {len(classes)} most confused of {len(labels)} classes.</p>" if len(classes) < len(labels) else ""
    return f"{note}<table>{''.join(rows)}</table>"


def _render_accuracy_curve(accuracies: list[float]) -> str:
    figure = Figure(figsize=(5.5, 2.3), layout="constrained")
    axes = figure.subplots()
    axes.plot(_ANGLES, accuracies, marker="o", clip_on=False)
    axes.set(xticks=_ANGLES, xlabel="degrees", ylabel="accuracy (%)", ylim=(max(min(accuracies) - 10, 0), 100))
    axes.spines[["top", "right"]].set_visible(False)
    summary = f"Between {min(accuracies):.1f}% and {max(accuracies):.1f}%"
    return f'<img alt="{summary}" src="{_to_data_url(render_plot(figure))}">'
