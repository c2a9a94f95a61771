"""Rotation by a basis: x → W act(θ) Wᵀx."""

import math

import torch
from torch import Tensor, nn

from so2net_training.datasets.rotation import rotate_batch
from so2net_training.layers.basis import Basis, project_images, synthesize_images
from so2net_training.layers.group import Group


class Rotator(nn.Module):
    """Rotates images [batch, channels, size, size] counter-clockwise by `theta` [batch] degrees.

    With `keep_residual`, the component outside the basis's span (mostly the corners) is rotated by interpolation and
    added back, which makes 0° the identity and 90° exact. A one-channel basis rotates each channel separately.
    """

    def __init__(self, basis: Basis, channels: int, *, keep_residual: bool) -> None:
        super().__init__()
        self.keep_rest, self.shape = keep_residual, (channels, *basis.shape[1:])
        self.planes = channels // basis.shape[0]
        # Treat each vector as a separate type, to skip the unused channels of the high types.
        used = basis.used[:, : basis.channels]
        self.group = Group(basis.group.frequencies[torch.nonzero(used)[:, 0]], basis.group.grid)
        self.vectors = nn.Buffer(basis.compute_vectors().detach().unflatten(1, (2, -1)).transpose(1, 2)[used])

    def forward(self, image: Tensor, theta: Tensor, background: Tensor) -> Tensor:
        """`background` [batch, channels, 1, 1] is the padding color."""
        angles, foreground = theta[:, None] * (math.pi / 180), image - background
        features = project_images(self.vectors, foreground)
        plane_angles = angles if self.planes == 1 else torch.cat([angles] * self.planes, dim=1).reshape(-1, 1)
        rotated = synthesize_images(self.vectors, self.group.act(features, plane_angles)).reshape(-1, *self.shape)
        if self.keep_rest:
            rotated = rotated + rotate_batch(
                foreground - synthesize_images(self.vectors, features).reshape(-1, *self.shape), angles
            )
        return (rotated + background).clamp(0, 1)
