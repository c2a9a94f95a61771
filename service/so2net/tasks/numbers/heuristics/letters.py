"""A second opinion for digit models, from a small network that has seen letters too.

A model that learned only digits is sure that an A is a 4. `so2net_training/letters.py` trains this network.
"""

import functools
import string
from pathlib import Path

import numpy as np

from so2net.preprocessing.geometry import warp_to_square
from so2net.runtime.session import Session
from so2net.tasks.classification.manifest import ClassificationManifest
from so2net.types import Array

GRAPH = Path(__file__).with_name("letters.onnx")
SIDE = 28
# Above these log odds, a mark counts as a letter even with no word around it.
SURELY_A_LETTER = 4.5


def is_a_digit_model(manifest: ClassificationManifest) -> bool:
    return manifest.normalization.kind == "strokes" and manifest.upright and manifest.labels == [*string.digits]


def digit_and_letter_poses(images: Array) -> Array:
    """[n, 2, angles]: the probability of a digit at each angle, then of a letter. images: [n, 1, side, side]."""
    if (side := images.shape[3]) != SIDE:
        images = np.stack([warp_to_square(each[0], ((side - 1) / 2,) * 2, SIDE / side, SIDE)[None] for each in images])
    session = letter_session()
    starts = range(0, len(images), session.max_batch_size)
    return np.concatenate([session.run({"image": images[i : i + session.max_batch_size]})[0] for i in starts])


def letter_log_odds(poses: Array) -> Array:
    """[n]: of a letter against a digit, at any angle."""
    digit, letter = poses.sum(axis=2).T + 1e-4
    odds: Array = np.log(letter / digit)
    return odds


@functools.cache
def letter_session() -> Session:
    """On the CPU, as it sees only a few images at a time."""
    return Session(GRAPH.read_bytes())
