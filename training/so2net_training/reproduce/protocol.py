"""The experiments' training and test sets: NR is unmodified, and R is randomly rotated."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from so2net.errors import So2netError
from so2net_training.datasets.public import Examples, load_public_dataset
from so2net_training.datasets.rotation import TEST_SEED, rotate_with_scipy, sample_degrees
from so2net_training.datasets.tensors import to_tensors
from so2net_training.recipe import SHIPPED_RECIPES, Recipe, read_recipe

_DATASET_NAMES = {"mnist": "mnist", "fashion": "fashion-mnist"}
_MNIST_ROT_TRAINING_SIZE = 12_000


@dataclass
class Protocol:
    """`quick` is a smoke test on a few images and steps. `amat` is a directory with the original MNIST-rot files."""

    device: torch.device
    quick: bool = False
    amat: Path | None = None
    _sets: dict[tuple[str, ...], tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def seeds(self) -> range:
        return range(1 if self.quick else 3)

    def load_recipe(self, name: str) -> Recipe:
        recipe = read_recipe(str(SHIPPED_RECIPES / f"{name}.toml"))
        if not self.quick:
            return recipe
        short_schedule = {"steps": 3, "batch": 16}
        schedules = {
            "bases": recipe.bases and recipe.bases.model_copy(update=short_schedule),
            "classifier": recipe.classifier.model_copy(update=short_schedule),
        }
        return recipe.model_copy(update=schedules)

    def get_training_set(self, dataset: str, regime: str) -> tuple[Tensor, Tensor]:
        """uint8 images, and labels."""
        return self._get_set(dataset, "train", regime)

    def get_test_sets(self, dataset: str) -> dict[str, tuple[Tensor, Tensor]]:
        """Images from 0 to 1, and labels. A network can overfit to one interpolation's blur, so a second is tested."""
        sets = {regime: self._get_set(dataset, "test", regime) for regime in ("R", "NR", "R-spline")}
        return {regime: (images / 255, labels) for regime, (images, labels) in sets.items()}

    def _get_set(self, *key: str) -> tuple[Tensor, Tensor]:
        if key not in self._sets:
            self._sets[key] = to_tensors(self._load_examples(*key), self.device)[:2]
        return self._sets[key]

    def _load_examples(self, dataset: str, split: str, regime: str) -> Examples:
        subset = slice(60 if self.quick else None)
        if self.amat and (dataset, regime) == ("mnist", "R"):
            return read_amat(self.amat, split)[subset]
        examples = load_public_dataset(_DATASET_NAMES[dataset], "train" if split == "train" else "t10k")[subset]
        if regime == "NR":
            return examples
        if (dataset, split) == ("mnist", "train"):
            examples = examples[:_MNIST_ROT_TRAINING_SIZE]
        degrees = sample_degrees(len(examples), 0 if split == "train" else TEST_SEED)
        return Examples(rotate_with_scipy(examples.images, degrees, 1 if regime == "R" else 3), examples.labels)


def read_amat(directory: Path, split: str) -> Examples:
    """Larochelle et al.'s text files: on each line, 784 values of 0–1 in column order, then the label."""
    paths = sorted(directory.glob(f"*{split}*.amat"))
    if len(paths) != 1:
        raise So2netError(f"{directory} must contain one *{split}*.amat file, but contains {len(paths)}.")
    try:
        table = np.loadtxt(paths[0], np.float32, ndmin=2).reshape(-1, 785)
    except ValueError as error:
        raise So2netError(f"{paths[0]} does not have 785 numbers on each line.") from error
    images = (table[:, :784].reshape(-1, 28, 28).transpose(0, 2, 1).clip(0, 1) * 255).round().astype(np.uint8)
    return Examples(np.ascontiguousarray(images), table[:, 784].astype(np.int64))
