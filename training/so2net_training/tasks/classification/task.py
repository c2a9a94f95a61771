"""The classification task's implementation of `Task`."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from so2net.bundle.manifest import FORMAT_VERSION
from so2net.bundle.storage import Bundle
from so2net.tasks.classification.manifest import ClassificationManifest
from so2net.text import format_count
from so2net.types import Array
from so2net_training.datasets.preprocess import Dataset
from so2net_training.datasets.value_range import describe_channels
from so2net_training.recipe import Recipe
from so2net_training.tasks.classification.assessment import Assessment, evaluate_bundle
from so2net_training.tasks.classification.fit import fit_encoder, fit_recognizer
from so2net_training.tasks.classification.label_confidence import LabelConfidence
from so2net_training.tasks.classification.model_card import write_model_card
from so2net_training.tasks.classification.recognizer import Recognizer, load_recognizer
from so2net_training.tasks.classification.report import write_report
from so2net_training.tasks.classification.scores import compute_scores, create_predictor
from so2net_training.tasks.classification.summary import format_assessment, format_scores
from so2net_training.tasks.classification.warm_start import WarmStart
from so2net_training.trainer.checkpoint import CheckpointFactory

_KIND_DESCRIPTIONS = {
    "strokes": "light strokes on black, centered and scaled",
    "object": "a light object on black, scaled to fill the frame",
    "centered": "an object in its original colors, centered on its uniform background",
    "frame": "the image in its original colors",
}
_INPUT_DESCRIPTIONS = {
    "image": "float32 [batch, channels, height, width], {channels}, from 0 to 1. To classify: {kind}.",
    "size": "Optional, [batch]: the log of the object's radius over the geometric mean of normalization.fit.radii.",
    "theta": "[batch]: degrees counter-clockwise.",
    "background": "Optional, [batch, channels, 1, 1]: the padding color.",
}


@dataclass
class ClassificationTask:
    recipe: Recipe
    dataset: Dataset
    warm_start: WarmStart | None = None
    _label_confidence: Array = field(init=False, repr=False)

    def create_manifest(self) -> ClassificationManifest:
        recipe, (channels, size, _) = self.recipe, self.dataset.training.shape
        return ClassificationManifest(
            format_version=FORMAT_VERSION,
            description=recipe.description,
            labels=self.dataset.labels,
            size=size,
            channels=channels,
            upright=recipe.upright,
            twins=recipe.twins,
            doubts=recipe.classifier.doubts,
            normalization=recipe.normalization,
            seed=recipe.seed,
            recipe=recipe.model_dump(mode="json"),
        )

    def train_network(self, device: torch.device, open_checkpoint: CheckpointFactory) -> Recognizer:
        recipe, training, warm_start = self.recipe, self.dataset.training, self.warm_start
        recognizer = Recognizer(recipe, training.shape, len(self.dataset.labels)).to(device)
        confidence = LabelConfidence(len(training)).to(device)
        settings = recipe.model_dump_json()
        if warm_start:
            warm_start.transfer_weights(recognizer, self.dataset.labels)
            settings += warm_start.manifest.model_dump_json()
        arrays = (np.ascontiguousarray(array).data for array in (training.images, training.labels))
        checkpoint = open_checkpoint(nn.ModuleList([recognizer, confidence]), [settings.encode(), *arrays])
        # A warm start keeps the source model's input scale, unless the intensity range has changed.
        if warm_start is None or warm_start.manifest.normalization.intensities != recipe.normalization.intensities:
            fit_encoder(recognizer, recipe, training, checkpoint)
        held_out = fit_recognizer(recognizer, recipe, training, self.dataset.validation, checkpoint, confidence)
        self._label_confidence = torch.cat([confidence.compute_means(), held_out]).cpu().numpy()
        return recognizer.cpu()

    def compute_scores(self, bundle: Bundle) -> dict[str, float]:
        return compute_scores(create_predictor(bundle), self.dataset.held_out, bundle.manifest)

    def write_reports(self, bundle: Bundle, training_cost: str) -> str:
        dataset, manifest = self.dataset, bundle.manifest
        write_report(bundle, self.recipe, dataset, self._label_confidence)
        write_model_card(bundle, self.recipe, dataset, training_cost)
        heading = f"On {format_count(len(dataset.held_out), f'{dataset.held_out_split} image')}:"
        return "\n".join([heading, *format_scores(manifest.scores, manifest), dataset.duplicates_note]).rstrip()

    @staticmethod
    def load_network(bundle: Bundle) -> Recognizer:
        return load_recognizer(bundle)

    @staticmethod
    def evaluate_bundle(bundle: Bundle, data: Path | None) -> tuple[Assessment, str]:
        assessment = evaluate_bundle(bundle, data)
        return assessment, format_assessment(assessment, bundle.manifest)

    @staticmethod
    def create_graph_metadata(manifest: ClassificationManifest, inputs: list[str]) -> dict[str, str]:
        channels, kind = describe_channels(manifest.channels), _KIND_DESCRIPTIONS[manifest.normalization.kind]
        return {
            "labels": json.dumps(manifest.labels),
            "normalization": manifest.normalization.model_dump_json(),
            **{f"input.{name}": _INPUT_DESCRIPTIONS[name].format(channels=channels, kind=kind) for name in inputs},
        }


TASK_TYPE = ClassificationTask
