"""Near-duplicate detection that is invariant to rotation, mirroring and re-encoding."""

import hashlib
import math

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse, spatial
from torch import Tensor, nn

from so2net.types import Array
from so2net_training.datasets.public import Examples

# Maximum difference between aligned duplicates, as a fraction of their energy.
MAX_DIFFERENCE = 0.15
# Distinct images of simple shapes, such as rods, also pass that test. So the difference must also be below this
# fraction of the median difference to other neighbors.
MAX_NEIGHBOR_RATIO = 0.1
# The neighbors of an image with many duplicates are all duplicates, so a difference below this is sufficient.
CERTAIN_DUPLICATE_DIFFERENCE = 0.003
# Align only the neighbors within this fraction of the farthest neighbor's distance.
_MAX_RELATIVE_DISTANCE = 0.7
_IMAGE_SIZE, _RING_COUNT, _ANGLE_COUNT = 32, 14, 96
_NEIGHBOR_COUNT, _DESCRIPTOR_SIZE = 16, 16
_CHUNK_SIZE = 256


def compute_fingerprint(image: Array) -> int:
    """A hash of a uint8 or float32 image [height, width, channels], invariant to 90° rotations and mirroring."""
    # Integer sums do not depend on the order of summation, unlike float sums.
    byte_view = np.ascontiguousarray(image).view(np.uint8)
    projections = (cv2.reduce(byte_view, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S) for axis in (0, 1))
    digests = [min(sums.tobytes(), np.flip(sums, (0, 1)).tobytes()) for sums in projections]
    return int.from_bytes(hashlib.blake2b(b"".join(sorted(digests)), digest_size=8).digest())


def group_duplicates(examples: Examples, fingerprints: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Each image's group ID: the smallest fingerprint among it and its near-duplicates."""
    unique, indices, inverse = np.unique(fingerprints, return_index=True, return_inverse=True)
    first, second = _find_near_duplicates(examples, indices).T
    adjacency = sparse.coo_array((np.ones(len(first)), (first, second)), shape=(len(unique), len(unique)))
    groups = sparse.csgraph.connected_components(adjacency, directed=False)[1]
    group_ids: NDArray[np.uint64] = unique[np.unique(groups, return_index=True)[1]][groups[inverse]]
    return group_ids


def _find_near_duplicates(examples: Examples, indices: NDArray[np.intp]) -> NDArray[np.intp]:
    """[pairs, 2] of offsets into `indices`. Pairs are within a class, since only those can inflate a score."""

    def compare_images(first: NDArray[np.intp], second: NDArray[np.intp]) -> NDArray[np.float32]:
        pairs = indices[np.column_stack([first.ravel(), second.ravel()])]
        chunks = [_compute_differences(examples, chunk) for chunk in _split_chunks(pairs)]
        return np.concatenate([np.empty(0, np.float32), *chunks]).reshape(first.shape)

    if len(indices) < 2:
        return np.empty((0, 2), np.intp)
    distances, nearest = _find_neighbors(examples, indices)
    labels = examples.labels[indices]
    is_near = (distances < _MAX_RELATIVE_DISTANCE * distances[:, -1:]) | (np.arange(nearest.shape[1]) == 0)
    rows, ranks = np.nonzero(is_near & (labels[nearest] == labels[:, None]))
    pairs = np.unique(np.sort(np.column_stack([rows, nearest[rows, ranks]]), axis=1), axis=0)
    differences = compare_images(*pairs.T)
    pairs, differences = pairs[differences < MAX_DIFFERENCE], differences[differences < MAX_DIFFERENCE]
    involved, median_differences = np.unique(pairs), np.zeros(len(indices))
    farthest = nearest[involved, -3:]
    median_differences[involved] = np.median(
        compare_images(np.broadcast_to(involved[:, None], farthest.shape), farthest), axis=1
    )
    thresholds = np.maximum(MAX_NEIGHBOR_RATIO * median_differences[pairs].min(axis=1), CERTAIN_DUPLICATE_DIFFERENCE)
    return np.compress(differences < thresholds, pairs, axis=0)


def _split_chunks(indices: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    return [indices[start : start + _CHUNK_SIZE] for start in range(0, len(indices), _CHUNK_SIZE)]


def _find_neighbors(examples: Examples, indices: NDArray[np.intp]) -> tuple[Array, NDArray[np.intp]]:
    """Distances and indices [n, neighbors] of the images with the most similar ring spectrum magnitudes."""
    spectra = (_compute_ring_spectra(examples, chunk) for chunk in _split_chunks(indices))
    descriptors = torch.cat([spectrum.mean(dim=1)[..., :10].abs() for spectrum in spectra]).flatten(1)
    descriptors -= descriptors.mean(dim=0)
    projected = (descriptors @ torch.linalg.eigh(descriptors.T @ descriptors)[1][:, -_DESCRIPTOR_SIZE:]).numpy()
    ranks = list(range(2, min(_NEIGHBOR_COUNT + 1, len(indices)) + 1))  # The nearest is the image itself.
    distances, nearest = spatial.KDTree(projected).query(projected, ranks, eps=2, workers=-1)
    return np.asarray(distances), np.asarray(nearest)


def _compute_ring_spectra(examples: Examples, indices: NDArray[np.intp]) -> Tensor:
    """[n, channels, rings, frequencies]: the Fourier series of each ring, weighted by its circumference."""
    images = torch.from_numpy(examples.channels_last[indices]).permute(0, 3, 1, 2).float()
    images = nn.functional.interpolate(images, _IMAGE_SIZE, mode="bilinear", antialias=True)
    images = nn.functional.avg_pool2d(images, 2, stride=1)  # Rotation removes the highest frequencies.
    radii = (torch.arange(_RING_COUNT) + 0.5) / (_RING_COUNT + 0.5)
    points = torch.view_as_real(torch.polar(radii[:, None], torch.arange(_ANGLE_COUNT) * (math.tau / _ANGLE_COUNT)))
    rings = nn.functional.grid_sample(images, points.expand(len(images), -1, -1, -1), align_corners=True)
    spectra: Tensor = torch.fft.rfft(rings)[..., :-1] * radii[:, None].sqrt()
    return spectra


def _compute_differences(examples: Examples, pairs: NDArray[np.intp]) -> NDArray[np.float32]:
    """The relative difference of each pair, minimized over rotation and mirroring.

    The circularly symmetric component (frequency 0) does not count as similarity.
    """
    first, second = (_compute_ring_spectra(examples, indices).flatten(1, 2) for indices in pairs.T)
    mean_difference = (first[..., 0] - second[..., 0]).abs().square().sum(dim=1) / 2
    first[..., 0] = second[..., 0] = 0
    energy = (torch.view_as_real(first).square() + torch.view_as_real(second).square()).sum(dim=(1, 2, 3))
    products = torch.stack([(first * second.conj()).sum(dim=1), (first * second).sum(dim=1)])
    overlap = torch.fft.irfft(products, 4 * _ANGLE_COUNT, norm="forward").amax(dim=(0, 2))
    differences: NDArray[np.float32] = ((energy - overlap + mean_difference) / energy).nan_to_num(1, 1).numpy()
    return differences
