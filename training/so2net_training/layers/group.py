"""Commutative groups, and how they act on typed features.

Features are real tensors `[types, 2 * channels, batch]`, real parts first. A real image needs only one type of each
conjugate pair. With the batch last, every layer is a matrix product or an elementwise step, with no transposes.
"""

import itertools
import math

import torch
from torch import Tensor, nn


class Group(nn.Module):
    """A product of circles or cyclic groups, whose elements are vectors of angles in radians.

    frequencies: [types, angles], the paper's k for each type.
    grid: [points, angles], elements at which a product of two signals can be sampled without aliasing.
    """

    def __init__(self, frequencies: Tensor, grid: Tensor) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(frequencies, persistent=False)
        self.grid = nn.Buffer(grid, persistent=False)

    @property
    def types(self) -> int:
        return len(self.frequencies)

    @property
    def is_real(self) -> Tensor:
        """[types]: the types that are their own conjugate, and so have no imaginary part."""
        return (self.grid @ self.frequencies.T).sin().abs().amax(dim=0) < 1e-9

    def act(self, features: Tensor, elements: Tensor) -> Tensor:
        """Apply `elements` [batch, angles] as they act on the images: type k is multiplied by exp(-ik·θ)."""
        phase = (self.frequencies.to(features.dtype) @ elements.T)[:, None]
        channels = features.shape[1] // 2
        real, imag = features[:, :channels], features[:, channels:]  # Export folds slices, but not `chunk`.
        cos, sin = phase.cos(), phase.sin()
        return torch.cat([real * cos + imag * sin, imag * cos - real * sin], dim=1)

    def create_synthesis_matrix(self, points: Tensor) -> Tensor:
        """[points, 2 * types]: from one channel's coefficients to the values of its signal on the group."""
        conjugates = 2 - self.is_real.double()
        return (self._evaluate_harmonics(points) * conjugates[:, None]).flatten(1).to(torch.get_default_dtype())

    def create_analysis_matrix(self, points: Tensor) -> Tensor:
        """[2 * types, points]: from a signal's values at evenly spaced points back to its coefficients."""
        coefficients = self._evaluate_harmonics(points) / len(points)
        return coefficients.flatten(1).T.contiguous().to(torch.get_default_dtype())

    def _evaluate_harmonics(self, points: Tensor) -> Tensor:
        phase = points @ self.frequencies.T
        return torch.stack([phase.cos(), -phase.sin() * ~self.is_real], dim=2)  # [points, types, 2]


def create_angle_grid(count: int) -> Tensor:
    """[count, 1]: evenly spaced elements of the circle, from 0."""
    return torch.arange(count, dtype=torch.float64)[:, None] * (math.tau / count)


def rotations(max_type: int) -> Group:
    """SO(2), with types 0..K. A product reaches type 2K, and 3K+1 grid points prevent aliasing onto 0..K."""
    return Group(torch.arange(max_type + 1, dtype=torch.float64)[:, None], create_angle_grid(3 * max_type + 1))


def translations(size: int) -> Group:
    """Z_size × Z_size, the circular shifts of an image, with all of its types."""
    pairs = [(u, v) for u, v in itertools.product(range(size), repeat=2) if (u, v) <= (-u % size, -v % size)]
    steps = create_angle_grid(size)[:, 0]
    return Group(torch.tensor(pairs, dtype=torch.float64), torch.cartesian_prod(steps, steps))
