"""The result type of classification, built from class probabilities."""

from typing import Annotated, Literal, NotRequired, TypedDict

import numpy as np
from pydantic import Field

from so2net.preprocessing.normalization import PreprocessedBatch
from so2net.tasks.angles import round_angle
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.classification.poses import Recognition
from so2net.tasks.detection.detections import DetectedObject
from so2net.types import Array

# The cap on the confidence of a prediction whose status is `unfamiliar`.
MAX_UNFAMILIAR_CONFIDENCE = 0.5


# Plain dictionaries at run time, because creating 50,000 pydantic objects would take longer than inference.
class Score(TypedDict):
    label: str
    probability: float


Status = Literal["ok", "blank", "several", "unfamiliar"]


class Prediction(TypedDict):
    status: Annotated[
        Status,
        Field(description="`blank`: no object. `several`: see `objects`. `unfamiliar`: unlike what the model learned."),
    ]
    label: Annotated[str | None, Field(description="The most probable class; null if `blank` or `several`.")]
    confidence: Annotated[float, Field(description="The calibrated probability that `label` is correct.")]
    angle: Annotated[float | None, Field(description="Degrees counterclockwise from upright, in (-180, 180]; or null.")]
    top: list[Score]
    route: Annotated[Literal["direct", "coupled"], Field(description="Half-size images take the coupled route.")]
    adjustments: Annotated[list[str], Field(description="The preprocessing steps that were applied.")]
    input: NotRequired[
        Annotated[list[list[int]] | list[list[list[int]]], Field(description="The model's input pixels, 0–255.")]
    ]
    embedding: NotRequired[
        Annotated[list[float] | None, Field(description="A unit vector, close to those of similar images; or null.")]
    ]
    objects: NotRequired[Annotated[list[DetectedObject], Field(description="If `several`: as `/detect` returns them.")]]
    text: NotRequired[Annotated[str | None, Field(description="If `several`: as `/detect` returns it.")]]


def build_predictions(
    model: ClassificationModel, batch: PreprocessedBatch, recognition: Recognition, top_k: int
) -> tuple[list[Prediction], list[int]]:
    """Returns the predictions, and the id of each one's most probable class."""
    manifest, (probabilities, angles, extras) = model.manifest, recognition
    ranks = (-probabilities).argsort(axis=1, kind="stable")[:, :top_k]
    unfamiliar = [*batch.unreliable, *(_find_rejected(probabilities) if manifest.doubts else ())]
    if "unfamiliarity" in extras:
        unfamiliar += np.flatnonzero(extras["unfamiliarity"] > 1).tolist()
    blank = batch.blank
    if unfamiliar:
        probabilities[unfamiliar] = cap_confidence(probabilities[unfamiliar])
        blank = [*blank, *set(batch.possible_smudges).intersection(unfamiliar)]
    is_direct = batch.images.shape[3] == manifest.size or not model.is_coupled
    predictions = _create_ok_predictions(
        manifest.labels, probabilities, ranks, angles, "direct" if is_direct else "coupled"
    )
    for index, adjustments in batch.adjustments.items():
        predictions[index]["adjustments"] = adjustments
    for prediction in () if manifest.upright else predictions:
        prediction["angle"] = None
    for index in unfamiliar:
        predictions[index]["status"] = "unfamiliar"
    for index in blank:
        clear_label(predictions[index], "blank")
    return predictions, ranks[:, 0].tolist()


def estimate_inference_work(model: ClassificationModel) -> int:
    """Returns the work units of one image. A convolutional encoder, which a recipe calls `fields`, dominates them."""
    return 800 if model.manifest.recipe.get("classifier", {}).get("fields") else 50


def clear_label(prediction: Prediction, status: Literal["blank", "several"]) -> None:
    prediction.update({"status": status, "label": None, "confidence": 0.0, "angle": None, "top": []})
    if "embedding" in prediction:
        prediction["embedding"] = None


def _create_ok_predictions(
    labels: list[str], probabilities: Array, ranks: Array, angles: Array, route: Literal["direct", "coupled"]
) -> list[Prediction]:
    count, top_k = ranks.shape
    ranked = probabilities[np.arange(count)[:, None], ranks]
    scores: list[Score] = [
        {"label": labels[rank], "probability": round(probability * 10_000) / 10_000}
        for rank, probability in zip(ranks.ravel().tolist(), ranked.ravel().tolist(), strict=True)
    ]
    return [
        {
            "status": "ok",
            "label": scores[first]["label"],
            "confidence": scores[first]["probability"],
            "angle": round_angle(angle),
            "top": scores[first : first + top_k],
            "route": route,
            "adjustments": [],
        }
        for first, angle in zip(range(0, len(scores), top_k), angles.tolist(), strict=True)
    ]


def _find_rejected(probabilities: Array) -> list[int]:
    """Returns the indices of the images that probably belong to the reject class.

    The network spreads its probability uniformly, so it is the minimum probability times the number of classes.
    """
    threshold, minima = 0.5 / probabilities.shape[1], np.minimum.reduce(probabilities, axis=1).tolist()
    return [index for index, minimum in enumerate(minima) if minimum > threshold]


def cap_confidence(probabilities: Array) -> Array:
    """Mixes `probabilities` [n, classes] with a uniform distribution until none exceeds the cap. Order is kept.

    Two classes would tie at 0.5, so the second is lowered by one unit of the last reported decimal.
    """
    class_count = probabilities.shape[1]
    if class_count == 2:
        is_top = np.arange(2) == probabilities.argmax(axis=1, keepdims=True)
        return np.where(is_top, MAX_UNFAMILIAR_CONFIDENCE, MAX_UNFAMILIAR_CONFIDENCE - 0.0001)
    uniform = 1 / class_count
    excess = np.maximum(probabilities.max(axis=1, keepdims=True) - uniform, 1e-9)
    mixed: Array = uniform + (probabilities - uniform) * np.minimum((MAX_UNFAMILIAR_CONFIDENCE - uniform) / excess, 1)
    return mixed
