"""Equivariant linear maps (the paper's §2.2)."""

import torch
from torch import Tensor, nn

from so2net_training.layers.group import Group


def to_real_matrix(real: Tensor, imag: Tensor) -> Tensor:
    """The real form `[[A, -B], [B, A]]` of the complex matrices A + iB, each [types, outputs, inputs]."""
    return torch.cat([torch.cat([real, -imag], dim=2), torch.cat([imag, real], dim=2)], dim=1)


class EquivariantLinear(nn.Module):
    """The paper's φ: one complex matrix for each type, [types, 2 * inputs, batch] to [types, 2 * outputs, batch].

    The matrices must be complex. Real ones would be as equivariant, but could not distinguish mirror images.
    Only type 0 can have a bias, as a constant of any other type would break equivariance.
    """

    def __init__(self, group: Group, inputs: int, outputs: int, *, bias: bool = False, gain: float = 1.0) -> None:
        super().__init__()
        self.complex_types = nn.Buffer(torch.nonzero(~group.is_real)[:, 0], persistent=False)
        std = gain / (2 * inputs) ** 0.5
        self.real = nn.Parameter(std * torch.randn(group.types, outputs, inputs))
        self.imag = nn.Parameter(std * torch.randn(len(self.complex_types), outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def compute_matrix(self) -> Tensor:
        """[types, 2 * outputs, 2 * inputs]. It depends on the weights alone, so export folds it to a constant."""
        return to_real_matrix(self.real, torch.zeros_like(self.real).index_copy(0, self.complex_types, self.imag))

    def forward(self, features: Tensor) -> Tensor:
        mapped = self.compute_matrix() @ features
        return mapped if self.bias is None else mapped + embed_at_type_zero(self.bias, len(features))


def embed_at_type_zero(values: Tensor, types: int, fill_value: float = 0.0) -> Tensor:
    """[types, 2 * channels, 1]: `values` [channels] in the real part of type 0."""
    return nn.functional.pad(values[None, :, None], (0, 0, 0, len(values), 0, types - 1), value=fill_value)
