"""A bundle's model card."""

import re

from so2net.bundle.storage import Bundle
from so2net.io.atomic import write_atomically
from so2net_training.datasets.preprocess import Dataset
from so2net_training.datasets.public import PUBLIC_DATASETS
from so2net_training.recipe import Recipe


def write_model_card(bundle: Bundle, recipe: Recipe, dataset: Dataset, training_cost: str) -> None:
    manifest, half = bundle.manifest, bundle.manifest.size // 2
    coupled = f"`_coupled` scores are at {half}×{half}. " if recipe.bases else ""
    scores = "\n".join(f"| `{name}` | {value:g} |" for name, value in manifest.scores.items())
    labels = re.sub(r"[\\`*_<>\[\]&]", r"\\\g<0>", " ".join(", ".join(manifest.labels).split()))  # Escape Markdown.
    card = f"""# {recipe.name}

{manifest.description}

- Classes: {labels}.
- Input: one object per image, at {manifest.size}×{manifest.size}. The service resizes other images.
- Classes that differ only by a rotation, such as 6 and 9, can be distinguished only if the orientation is known.
- Data: {PUBLIC_DATASETS[recipe.data.name].credit if recipe.data else "a custom data set"}.
- Training, export and scoring took {training_cost}.
- `manifest.json` has the recipe and the seed.

## Scores

Measured on {len(dataset.held_out):,} {dataset.held_out_split} images with the serving code. `upright` uses them as is.
`rotated` rotates each image once by a seeded uniform angle, so it is not a published set such as MNIST-rot.
{coupled}Accuracies and the expected calibration error are in percent, and the angle error is in degrees.
All scores use `max_tilt=180`, unless their name says otherwise.

| Metric | Value |
|---|---|
{scores}
"""
    write_atomically(bundle.directory / "README.md", card.encode())
