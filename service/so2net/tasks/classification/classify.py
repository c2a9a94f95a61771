"""The `/classify` operation."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from so2net.errors import BadInputError, TooLargeError
from so2net.execution.operation import Files, map_originals
from so2net.io.original import SourceImage
from so2net.preprocessing.budget import limit_work
from so2net.preprocessing.conversion import ConvertedImages, match_model_channels
from so2net.preprocessing.normalization import PreprocessedBatch, skip_normalization
from so2net.preprocessing.object.segmentation import WORKING_SIZE
from so2net.preprocessing.strokes.selection import MAX_ASPECT_RATIO
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.classification.poses import Recognition, recognize_images
from so2net.tasks.classification.predictions import Prediction, build_predictions, clear_label
from so2net.tasks.detection.detect import Detect
from so2net.tasks.detection.multiplicity import SINGLE_DIGIT_CONFIDENCE
from so2net.tasks.numbers.heuristics.letters import SURELY_A_LETTER, digit_and_letter_poses, letter_log_odds
from so2net.types import Array

# Below this confidence, a drawing may consist of touching digits.
MIN_UNSEARCHED_CONFIDENCE = 0.9
# Several components are one object if their union is above this confidence and below this out-of-distribution score.
MIN_MULTIPART_CONFIDENCE, MAX_MULTIPART_OOD_SCORE = 0.7, 0.5
# The letter network is slower than the model, so it runs only on drawings below this confidence.
MAX_LETTER_CHECK_CONFIDENCE = 0.98
# The work units of one search for multiple objects. Beyond BUDGETED_PIXELS, they grow in proportion to the pixels.
SEARCH_BUDGET, BUDGETED_PIXELS = 1_000_000, 3_000_000


@dataclass(frozen=True, eq=False)
class Classify:
    model: ClassificationModel
    top_k: int = 3
    max_tilt: float | None = None
    preprocess: Literal["auto", "none"] = "auto"
    include_input: bool = False
    include_embedding: bool = False

    def __post_init__(self) -> None:
        if self.max_tilt not in (None, 180):
            self.model.require_upright("max_tilt")
        if self.include_embedding and "embedding" not in self.model.manifest.graphs["classify"]:
            raise BadInputError(
                f"{self.model.name} was trained before models gave embeddings. Train it again to get them."
            )

    @property
    def needs_full_resolution(self) -> bool:
        return self.model.manifest.normalization.requires_full_resolution

    @property
    def graph_seconds(self) -> float:
        return self.model.graph_seconds.get("classify", 0)

    def __call__(self, images: Array, files: Files = ()) -> list[Prediction]:
        """images: [n, height, width, channels]."""
        (images, out_of_range), batch = self.preprocess_images(images)
        predictions, class_ids, recognition = self._predict_batch(batch)
        if ambiguous := self._select_ambiguous(images, batch, predictions, recognition).difference(out_of_range):

            def search_image(index: int, source: SourceImage) -> None:
                try:
                    self._update_if_multiple(predictions[index], source)
                    false_statuses = ["ok"] if index in batch.patterns else []
                except TooLargeError:
                    false_statuses = ["ok", "blank"]
                if predictions[index]["status"] in false_statuses:
                    predictions[index] = self._predict_unfamiliar(batch, index)

            list(map_originals(search_image, images, files, sorted(ambiguous)))
        if ambiguous or batch.blank or batch.possible_smudges:
            class_ids = [class_id for index, class_id in enumerate(class_ids) if predictions[index]["top"]]
        self.model.on_classified(class_ids)
        return predictions

    def preprocess_images(self, images: Array) -> tuple[ConvertedImages, PreprocessedBatch]:
        if self.preprocess == "auto":
            converted = self.model.convert_images(images)
            return converted, self.model.normalize_images(converted)
        manifest = self.model.manifest
        size, settings, channels = manifest.size, manifest.normalization, manifest.channels
        images = match_model_channels(images, settings, channels)
        return ConvertedImages(images, []), skip_normalization(images, size, settings, channels)

    def classify_batch(self, batch: PreprocessedBatch) -> list[Prediction]:
        """Assumes at most one object in each image."""
        return self._predict_batch(batch)[0]

    def _predict_batch(self, batch: PreprocessedBatch) -> tuple[list[Prediction], list[int], Recognition]:
        recognition = recognize_images(self.model, batch.images, self.max_tilt, batch.segmented, batch.sizes)
        if batch.segmented and self.model.reads_digits:
            batch.unreliable += _find_letters(batch, recognition)
        predictions, class_ids = build_predictions(self.model, batch, recognition, self.top_k)
        if self.include_input:
            inputs = np.rint(batch.images.clip(0, 1) * 255).astype(np.uint8)
            for prediction, image in zip(predictions, inputs, strict=True):
                prediction["input"] = (image[0] if len(image) == 1 else image.transpose(1, 2, 0)).tolist()
        if self.include_embedding:
            vectors = recognition.extras["embedding"].astype(float).round(6).tolist()
            for prediction, vector in zip(predictions, vectors, strict=True):
                prediction["embedding"] = None if prediction["status"] == "blank" else vector
        return predictions, class_ids, recognition

    def _predict_unfamiliar(self, batch: PreprocessedBatch, index: int) -> Prediction:
        sizes = None if batch.sizes is None else batch.sizes[[index]]
        single = PreprocessedBatch(batch.images[[index]], {0: batch.adjustments[index]}, [], [0], sizes=sizes)
        return self.classify_batch(replace(single, segmented=[0] if index in batch.segmented else []))[0]

    def _select_ambiguous(
        self, images: Array, batch: PreprocessedBatch, predictions: list[Prediction], recognition: Recognition
    ) -> set[int]:
        """Returns the indices to search for multiple objects: images with several components, or a low confidence."""
        kind, (height, width) = self.model.manifest.normalization.kind, images.shape[1:3]
        if self.model.is_input_size(height, width) or kind == "frame":
            return set()
        min_confidence = MIN_UNSEARCHED_CONFIDENCE if kind == "strokes" else 0
        uncertain = {
            index
            for index, prediction in enumerate(predictions)
            if prediction["status"] == "unfamiliar" or 0 < prediction["confidence"] < min_confidence
        }
        # `is_single_character` would reject any split of these, so a search cannot change the prediction.
        uncertain -= {i for i in batch.single_component if predictions[i]["confidence"] > SINGLE_DIGIT_CONFIDENCE}
        if kind != "strokes" and max(height, width) > max(MAX_ASPECT_RATIO * min(height, width), WORKING_SIZE):
            uncertain.update(batch.blank)  # Downscaling can erase everything in a strip.
        if kind != "centered":
            return uncertain.union(batch.multi_object)
        # A `centered` model has learned which of its classes have several components.
        is_typical = recognition.extras.get("unfamiliarity", np.ones(len(images))) < MAX_MULTIPART_OOD_SCORE
        is_single = is_typical & (recognition.probabilities.max(axis=1) > MIN_MULTIPART_CONFIDENCE)
        return uncertain.union(i for i in batch.multi_object if not is_single[i])

    def _update_if_multiple(self, prediction: Prediction, source: SourceImage) -> None:
        with limit_work(SEARCH_BUDGET * max(math.prod(source.size) / BUDGETED_PIXELS, 1)):
            response = Detect(self.model, max_tilt=self.max_tilt).detect_multiple(source, prediction)
        if response:
            clear_label(prediction, "several")
            prediction.update({"objects": response["objects"], "text": response["text"]})


def _find_letters(batch: PreprocessedBatch, recognition: Recognition) -> list[int]:
    confidences = recognition.probabilities.max(axis=1).tolist()
    indices = sorted({i for i in batch.segmented if confidences[i] < MAX_LETTER_CHECK_CONFIDENCE} - {*batch.blank})
    if not indices:
        return []
    log_odds = letter_log_odds(digit_and_letter_poses(batch.images[indices]))
    return [index for index, value in zip(indices, log_odds.tolist(), strict=True) if value > SURELY_A_LETTER]
