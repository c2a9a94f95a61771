"""Centers each image's mass inside the graph, so that a network cannot exploit an offset."""

import math

import torch
from torch import Tensor, nn


class Centering(nn.Module):
    """For objects on black: preserves the shape [batch, channels, size, size], and commutes with 90° rotations.

    It applies a circular Fourier shift, which does not blur and is exact for whole pixels. Rows and columns are each
    shifted by a matrix that is linear in the sines of the offset, so it takes a few matrix products and no resampling.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        steps = torch.arange(size, dtype=torch.float64) - (size - 1) / 2
        # Each frequency occurs twice: as a sine, and with a phase of π/2 as a cosine.
        cycles = torch.arange(size // 2 + 1, dtype=torch.float64).repeat(2)
        frequencies, phases = cycles * math.tau / size, torch.arange(2).repeat_interleave(size // 2 + 1) * math.pi / 2
        weights = torch.where((cycles == 0) | (2 * cycles == size), 1, 2) / size
        distances = (steps - steps[:, None]).flatten()  # From an output pixel to an input pixel.
        waves = weights[:, None] * (frequencies[:, None] * distances + phases[:, None]).sin()
        positions = torch.cartesian_prod(steps, steps)  # [pixels, 2]: down, right
        self.positions, self.frequencies, self.phases, self.waves = (
            nn.Buffer(constant.to(torch.get_default_dtype()), persistent=False)
            for constant in (positions, frequencies[None], phases, waves)
        )

    def forward(self, images: Tensor) -> Tensor:
        size, channels = self.size, images.shape[1]
        flat, positions = images.reshape(-1, channels * size * size), self.positions.repeat(channels, 1)
        mass = torch.addmm(flat.new_full((1,), 1e-9), flat, torch.ones_like(positions[:, :1]))
        offsets = (flat @ positions / mass).reshape(-1, 1)  # [batch * 2, 1]
        sines = torch.addmm(self.phases, offsets, self.frequencies).sin()
        shifts = (sines @ self.waves).reshape(-1, 2, size, size)
        return shifts[:, :1] @ images @ shifts[:, 1:].mT
