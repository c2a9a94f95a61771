"""Learned filters that can be rotated exactly, as they are linear combinations of Fourier–Bessel functions."""

import torch
from torch import Tensor, nn

from so2net_training.layers.fourier_bessel import fourier_bessel
from so2net_training.layers.group import create_angle_grid, rotations
from so2net_training.layers.linear import EquivariantLinear


def select_smooth_modes(size: int, max_type: int, modes: int) -> Tensor:
    """[types, 2 * modes, pixels]: the lowest Fourier–Bessel functions of each type, or zeros where there are fewer."""
    by_part = torch.unflatten(fourier_bessel(size).compute_vectors()[: max_type + 1], 1, (2, -1))
    return by_part[:, :, :modes].flatten(1, 2)


class SteerableFilters(nn.Module):
    """`forward` returns [angles, filters, pixels]: each filter rotated to each of `angles` evenly spaced angles."""

    def __init__(self, modes: Tensor, filters: int, angles: int) -> None:
        """modes: [types, 2 * channels, pixels], the vectors of a rotation-adapted basis."""
        super().__init__()
        group = rotations(len(modes) - 1)
        self.modes = nn.Buffer(modes, persistent=False)
        self.synthesis = nn.Buffer(group.create_synthesis_matrix(create_angle_grid(angles)), persistent=False)
        self.mix = EquivariantLinear(group, modes.shape[1] // 2, filters, gain=(2 * group.types) ** -0.5)

    def forward(self) -> Tensor:
        typed: Tensor = self.mix(self.modes)
        return (self.synthesis @ typed.reshape(2 * len(typed), -1)).reshape(len(self.synthesis), -1, typed.shape[2])
