"""Initializes training from a trained model, whose classes may differ."""

import unicodedata
from dataclasses import dataclass
from typing import Self

import torch

from so2net.bundle.storage import Bundle
from so2net.errors import So2netError
from so2net.preprocessing.settings import Normalization
from so2net.tasks.classification.manifest import ClassificationManifest
from so2net_training.datasets.preprocess import survey_samples
from so2net_training.datasets.samples import Sample
from so2net_training.datasets.survey import Kind
from so2net_training.export.bundle import has_legacy_weights
from so2net_training.recipe import Recipe
from so2net_training.tasks.classification.recognizer import Recognizer, load_recognizer

# The step count and the learning rate, relative to those of a full run.
STEP_FRACTION, LEARNING_RATE_FRACTION = 0.125, 0.6
_ARCHITECTURE_KEYS = "centring", "fields", "channels", "products", "blocks"


@dataclass(frozen=True)
class WarmStart:
    manifest: ClassificationManifest
    recipe: Recipe
    weights: dict[str, torch.Tensor]

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        manifest = bundle.manifest
        if has_legacy_weights(manifest):
            raise So2netError(f"{bundle.directory} was trained in format 1, which --from does not support.")
        return cls(manifest, Recipe.model_validate(manifest.recipe), load_recognizer(bundle).state_dict())

    @property
    def mirror(self) -> bool:
        """Whether it was trained with `--mirror`."""
        return bool(self.recipe.augmentation and self.recipe.augmentation.mirror and not self.recipe.classifier.handed)

    def survey_samples(
        self, samples: list[Sample], size: int | None, kind: Kind, seed: int
    ) -> tuple[int, int, Normalization]:
        """Keeps the normalization kind, but measures ranges and colors again to cover new classes."""
        manifest, source = self.manifest, self.manifest.normalization
        if size not in (None, manifest.size) or kind not in ("auto", source.kind):
            raise So2netError(f"--from keeps the model's --size {manifest.size} and --normalize {source.kind}.")
        if not source.keeps_brightness:
            return manifest.size, manifest.channels, source
        _, channels, settings = survey_samples(
            samples, manifest.size, "auto" if source.subject_colours else source.kind, seed
        )
        if channels != manifest.channels:
            mismatch = f"These images have {channels} channels, but the model has {manifest.channels}."
            raise So2netError(f"{mismatch} Omit --from.")
        return manifest.size, channels, settings

    def adapt_recipe(self, full: Recipe, steps: int | None) -> Recipe:
        """Shorten `full`, the recipe of a full run, and give it the source model's architecture."""
        config = full.classifier
        changes = {name: getattr(self.recipe.classifier, name) for name in _ARCHITECTURE_KEYS} | {
            "steps": steps or round(STEP_FRACTION * config.steps / 10) * 10,
            "learning_rate": LEARNING_RATE_FRACTION * config.learning_rate,
            "muon_rate": LEARNING_RATE_FRACTION * config.muon_rate,
        }
        return full.model_copy(update={"classifier": config.model_copy(update=changes), "bases": self.recipe.bases})

    @torch.no_grad()
    def transfer_weights(self, recognizer: Recognizer, labels: list[str]) -> None:
        """Copy the source weights, except the head's rows for new classes and the calibrated values."""
        source_rows = {unicodedata.normalize("NFC", label): row for row, label in enumerate(self.manifest.labels)}
        shared_rows = [row for row, label in enumerate(labels) if label in source_rows]
        for name, value in recognizer.state_dict().items():
            if name not in self.weights or name.endswith("temperature"):
                continue
            if "head.linear." in name:
                value[:, shared_rows] = self.weights[name][:, [source_rows[labels[row]] for row in shared_rows]].to(
                    value
                )
            elif value.shape == self.weights[name].shape:
                value.copy_(self.weights[name])
        recognizer.sync_encoder_basis()
