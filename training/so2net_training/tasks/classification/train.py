"""Entry points that train a classifier: on a custom data set with a derived recipe, or from a given recipe."""

import os
from pathlib import Path

import numpy as np

from so2net.bundle.storage import Bundle, find_bundle
from so2net.errors import So2netError
from so2net_training.datasets.preprocess import Dataset, build_dataset, list_classes, survey_samples
from so2net_training.datasets.public import PUBLIC_DATASETS, Examples, load_public_dataset
from so2net_training.datasets.sources import list_samples
from so2net_training.datasets.survey import Kind
from so2net_training.recipe import Recipe
from so2net_training.synthesis import digits
from so2net_training.tasks.classification.defaults import derive_recipe, describe_recipe
from so2net_training.tasks.classification.task import ClassificationTask
from so2net_training.tasks.classification.warm_start import WarmStart
from so2net_training.trainer.pipeline import build_bundle, check_destination

# Synthetic validation images as a fraction of the synthetic training images, so that calibration covers them too.
SYNTHETIC_VALIDATION_FRACTION = 0.1


def train(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    size: int | None = None,
    normalize: Kind = "auto",
    mirror: bool = False,
    upright: bool = False,
    steps: int | None = None,
    seed: int | None = None,
    start_from: str | os.PathLike[str] | None = None,
    resume: bool = False,
    force: bool = False,
) -> Bundle:
    """Train on the labeled images at `data` and write a bundle to the directory `out`, like `so2net train --data`."""
    if size is not None and size not in range(16, 129, 2):
        raise So2netError(f"The size must be even, from 16 to 128, and is {size}.")
    check_destination(Path(out), resume=resume, force=force)
    warm_start = WarmStart.from_bundle(find_bundle(Path(start_from))) if start_from else None
    if seed is None:  # Another seed would hold out images that the source model was trained on.
        seed = warm_start.manifest.seed if warm_start else 0
    samples = list_samples(Path(data))
    labels = list_classes(samples)
    survey = warm_start.survey_samples if warm_start else survey_samples
    size, channels, normalization = survey(samples, size, normalize, seed)
    dataset = build_dataset(samples, labels, size, channels, normalization, seed)
    del samples  # Samples from an array file keep all of its pixels in memory.
    if warm_start:
        mirror, upright = mirror or warm_start.mirror, upright or warm_start.manifest.upright
    recipe = derive_recipe(dataset, normalization, mirror=mirror, upright=upright, steps=steps)
    recipe = warm_start.adapt_recipe(recipe, steps) if warm_start else recipe
    print(describe_recipe(recipe, dataset.training.shape), flush=True)
    description = f"{len(labels)} classes at any rotation, trained on {len(dataset.training):,} images."
    recipe = recipe.model_copy(update={"name": Path(out).resolve().name, "description": description, "seed": seed})
    return build_bundle(ClassificationTask(recipe, dataset, warm_start), Path(out), resume=resume, force=force)


def train_recipe(recipe: Recipe, out: Path, *, resume: bool = False, force: bool = False) -> Bundle:
    """Train on the public data set that the recipe names."""
    check_destination(out, resume=resume, force=force)
    data, settings, rng = recipe.data, recipe.normalization, np.random.default_rng(recipe.seed)
    if data is None:
        raise So2netError("The recipe has no [data]. To train on your own images, use --data and no recipe.")
    examples, test = load_public_dataset(data.name, "train"), load_public_dataset(data.name, "t10k")
    if data.validation >= len(examples):
        raise So2netError(f"data.validation must be less than the {len(examples)} training images.")

    def add_synthetic_digits(originals: Examples, fraction: float) -> Examples:
        return (
            originals
            + digits.generate_restyled_digits(originals, round(fraction * data.restyled), settings, rng)
            + digits.generate_drawn_digits(round(fraction * data.synthetic), settings, rng)
            + digits.generate_printed_digits(round(fraction * data.printed), settings, rng)
        )

    training = add_synthetic_digits(examples[: -data.validation], 1)
    training += digits.generate_outliers(data.outliers, settings, rng)
    validation = add_synthetic_digits(examples[-data.validation :], SYNTHETIC_VALIDATION_FRACTION)
    dataset = Dataset(list(PUBLIC_DATASETS[data.name].labels), training, validation, test, "test")
    return build_bundle(ClassificationTask(recipe, dataset), out, resume=resume, force=force)
