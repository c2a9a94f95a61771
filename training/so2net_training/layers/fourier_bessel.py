"""Closed-form rotation-adapted bases: the autoencoders' initialization, and the full basis for image rotation."""

import functools
import itertools
import math

import numpy as np
import torch
from scipy import special
from torch import Tensor

from so2net_training.layers.basis import Basis, RotationBasis, project_images

# A full basis grows with the fourth power of the size, so larger images are limited to the vector count of this size.
_MAX_BANDWIDTH_SIZE = 36


@functools.cache
def compute_radial_frequencies(size: int) -> list[list[float]]:
    """For each type, the frequencies (radians per pixel) of the modes on an image's disc, up to the Nyquist limit."""
    radius = (size + 1) / 2
    limit = math.pi * min(1, _MAX_BANDWIDTH_SIZE / size)
    by_type = (special.jn_zeros(k, size) / radius for k in itertools.count())
    return list(itertools.takewhile(len, ([float(f) for f in zeros if f <= limit] for zeros in by_type)))


def fourier_bessel(size: int) -> RotationBasis:
    """An orthonormal basis of one-channel images: every J_k(f·r) exp(-ikφ) that a disc of this size can represent."""
    frequencies = compute_radial_frequencies(size)
    with torch.random.fork_rng(devices=[]):
        basis = RotationBasis([len(type_frequencies) for type_frequencies in frequencies], (1, size, size))
    basis.weight.data.copy_(_compute_orthonormal_modes(size))
    return basis.requires_grad_(False)


@functools.cache
def _compute_orthonormal_modes(size: int) -> Tensor:
    frequencies = compute_radial_frequencies(size)
    down, right = (np.indices((size, size)) - (size - 1) / 2).reshape(2, -1)
    radius, angle = np.hypot(right, down), np.arctan2(-down, right)
    radii, ring = np.unique(radius, return_inverse=True)
    modes = np.zeros((len(frequencies), len(frequencies[0]), size * size), complex)
    for k, type_frequencies in enumerate(frequencies):
        for j, frequency in enumerate(type_frequencies):
            mode = special.jv(k, frequency * radii)[ring] * np.exp(-1j * k * angle) * (radius <= (size + 1) / 2)
            # Sampled modes are only nearly orthogonal. This weight makes orthogonalization alter the high frequencies
            # most.
            weight = math.exp(-4 * (frequency / math.pi * max(1, size / _MAX_BANDWIDTH_SIZE)) ** 2)
            modes[k, j] = mode / np.linalg.norm(mode) * weight
    vectors = torch.from_numpy(np.concatenate([modes.real, modes.imag], axis=1))
    # The polar decomposition gives the nearest orthonormal set, and preserves its 90° symmetry.
    used = vectors.any(dim=2)
    left, _, right_vectors = torch.linalg.svd(vectors[used], full_matrices=False)
    vectors[used] = left @ right_vectors
    return vectors


def clip_multiplicities(multiplicities: list[int], shape: tuple[int, int, int]) -> list[int]:
    """Limit `multiplicities` to the number of modes of each type in an image of `shape`."""
    limits = [shape[0] * len(type_frequencies) for type_frequencies in compute_radial_frequencies(shape[1])] + [
        0
    ] * len(multiplicities)
    return [min(requested, limit) for requested, limit in zip(multiplicities, limits, strict=False)]


@torch.no_grad()
def start_from_principal_components(basis: Basis, images: Tensor) -> None:
    """Set each type's vectors to the principal components of the images' Fourier–Bessel coefficients of that type."""
    channels, size, _ = basis.shape
    modes = fourier_bessel(size).compute_vectors().to(images)
    coefficients = torch.complex(*project_images(modes, images).unflatten(2, (-1, channels)).chunk(2, dim=1))
    for k, type_frequencies in enumerate(compute_radial_frequencies(size)[: basis.group.types]):
        samples = coefficients[k, : len(type_frequencies)].permute(2, 0, 1).flatten(0, 1)  # [channels * modes, images]
        covariance = samples @ samples.mH
        components = torch.linalg.eigh(covariance.real if k == 0 else covariance)[1].to(samples).flip(1)
        complex_modes = torch.complex(*modes[k].chunk(2))[: len(type_frequencies)]
        vectors = components.mH[: basis.channels] @ torch.block_diag(*[complex_modes] * channels)
        basis.weight[k, : len(vectors)] = vectors.real
        basis.weight[k, basis.channels : basis.channels + len(vectors)] = vectors.imag
