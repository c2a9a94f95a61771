"""Selects the training, validation and test images. `groups` comes from `group_duplicates`."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from so2net.errors import So2netError

HOLDOUT_FRACTION = 0.1
MAX_HOLDOUT_COUNT = 5000


def select_holdout(
    groups: NDArray[np.uint64], labels: NDArray[np.int64], fraction: float, seed: int
) -> NDArray[np.bool_]:
    """Select by a hash of the pixels, so that the result is independent of names, labels and other images.

    Two exceptions apply to very small datasets: each class keeps a training image, and at least one is held out.
    """
    group_hashes = np.array([_hash_to_unit_interval(group, seed) for group in groups.tolist()])
    fraction = min(fraction, MAX_HOLDOUT_COUNT / len(group_hashes))
    for hashes in group_hashes, np.array([_hash_to_unit_interval(index, seed) for index in range(len(group_hashes))]):
        class_maxima = np.zeros(labels.max() + 1)
        np.maximum.at(class_maxima, labels, hashes)
        is_eligible = ~np.isin(hashes, class_maxima)
        if is_eligible.any():  # Otherwise each class is one duplicate group, which the second iteration splits.
            is_held_out: NDArray[np.bool_] = is_eligible & (hashes <= max(fraction, hashes[is_eligible].min()))
            return is_held_out
    raise So2netError("Every class has only one image, which leaves none for validation. Add more images.")


def _hash_to_unit_interval(number: int, seed: int) -> float:
    return int.from_bytes(hashlib.blake2b(f"{number} {seed}".encode(), digest_size=6).digest()) / 2**48


def exclude_duplicates(
    is_selected: NDArray[np.bool_], is_seen: NDArray[np.bool_], groups: NDArray[np.uint64]
) -> tuple[NDArray[np.intp], str]:
    """Indices of selected images without a seen duplicate (of all, if none would remain), and a note for the user."""
    is_duplicate = is_selected & np.isin(groups, groups[is_seen])
    indices = np.flatnonzero(is_selected & ~is_duplicate)
    if not is_duplicate.any():
        return indices, ""
    if not len(indices):
        return np.flatnonzero(is_selected), "All are duplicates of training images, so generalization is not measured."
    return indices, f"Duplicates of training images, excluded from the scores: {is_duplicate.sum():,}."
