"""Bases of images on which a group acts by phases: the paper's CW-bases, W."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from so2net_training.layers.group import Group, rotations


class Basis(nn.Module):
    """Maps images [batch, *shape] to typed features [types, 2 * channels, batch], and back.

    Type k has `multiplicities[k]` complex vectors, each stored as two real ones. Its other channels are zero.
    """

    def __init__(self, group: Group, multiplicities: Sequence[int], shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.group, self.shape, self.channels = group, shape, max(multiplicities)
        real = torch.arange(self.channels) < torch.tensor(multiplicities)[:, None]
        self.used = nn.Buffer(torch.cat([real, real & ~group.is_real[:, None]], dim=1), persistent=False)
        self.weight = nn.Parameter(torch.randn(*self.used.shape, math.prod(shape)) / math.prod(shape) ** 0.5)

    def compute_vectors(self) -> Tensor:
        """[types, 2 * channels, pixels]."""
        return self.weight * self.used[..., None]

    def forward(self, images: Tensor) -> Tensor:
        return project_images(self.compute_vectors(), images)

    def reconstruct(self, features: Tensor) -> Tensor:
        return synthesize_images(self.compute_vectors(), features).reshape(-1, *self.shape)

    def compute_orthonormality_error(self) -> Tensor:
        """The paper's regularizer, |WᵀW − I|², squared so that it is smooth at its minimum."""
        vectors = self.compute_vectors().flatten(0, 1)
        return (vectors @ vectors.T - torch.diag(self.used.flatten().to(vectors))).square().sum()


class RotationBasis(Basis):
    """A basis for SO(2), constrained to the subspace on which a 90° rotation acts exactly."""

    def __init__(self, multiplicities: Sequence[int], shape: tuple[int, int, int], *, disc: bool = False) -> None:
        """With `disc`, the vectors are zero in the corners, which rotation moves out of the frame."""
        super().__init__(rotations(len(multiplicities) - 1), multiplicities, shape)
        steps = torch.arange(shape[1]) - (shape[1] - 1) / 2
        inside = torch.hypot(steps[:, None], steps) <= (shape[1] + 1) / 2
        self.window = nn.Buffer((inside | (not disc)).expand(shape).to(self.weight), persistent=False)

    def compute_vectors(self) -> Tensor:
        return symmetrize_vectors(self.group, super().compute_vectors() * self.window.flatten(), self.shape)


def symmetrize_vectors(group: Group, vectors: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """Project onto the vectors whose coefficients gain exactly their type's phase under a 90° image rotation."""
    for quarters in (2, 1):  # Averaging over 180° and then over 90° averages over all four rotations.
        rotated = vectors.unflatten(2, shape).rot90(quarters, dims=(3, 4)).flatten(2)
        vectors = (vectors + group.act(rotated, vectors.new_full((1, 1), quarters * math.pi / 2))) / 2
    return vectors


def project_images(vectors: Tensor, images: Tensor) -> Tensor:
    """Wᵀx: the coefficients [types, 2 * channels, batch] of images [batch, ...]."""
    types, width, pixels = vectors.shape
    return (images.reshape(-1, pixels) @ vectors.reshape(-1, pixels).T).T.reshape(types, width, -1)


def synthesize_images(vectors: Tensor, features: Tensor) -> Tensor:
    """Wf: the images [batch, pixels] that have these coefficients."""
    types, width, pixels = vectors.shape
    # Uses the same matrix as `project_images`, so that a graph with both stores it once.
    return nn.functional.linear(features.reshape(types * width, -1).T, vectors.reshape(-1, pixels).T)
