"""The autoencoders that learn bases from data (the paper's §2.4 and §2.6)."""

import torch
from torch import Tensor, nn

from so2net_training.layers.basis import Basis
from so2net_training.layers.group import Group
from so2net_training.layers.linear import EquivariantLinear
from so2net_training.layers.product import TensorNonlinearity


class QuadraticMap(nn.Module):
    """The paper's ψ, applied to v ⊕ (v ⊗ v)."""

    def __init__(self, group: Group, inputs: int, products: int, outputs: int) -> None:
        super().__init__()
        self.linear = EquivariantLinear(group, inputs, outputs)
        self.quadratic = TensorNonlinearity(group, inputs, products, outputs, gain=0.01)

    def forward(self, features: Tensor) -> Tensor:
        mapped: Tensor = self.linear(features) + self.quadratic(features)
        return mapped


class Autoencoder(nn.Module):
    """Learns a basis W from pairs of images that differ by a known element of the basis's group.

    It inverts the transformation by phase shifts alone, which is possible only if W is adapted to the group.
    """

    def __init__(self, basis: Basis, products: int) -> None:
        super().__init__()
        self.basis = basis
        self.phi = EquivariantLinear(basis.group, basis.channels, basis.channels)
        self.psi = QuadraticMap(basis.group, basis.channels, products, basis.channels)
        # Initialize both as the identity, so that W has a useful gradient from the first step.
        for layer in self.phi, self.psi.linear:
            layer.real.data.copy_(torch.eye(basis.channels))
            layer.imag.data.zero_()

    def forward(self, transformed: Tensor, elements: Tensor) -> Tensor:
        return self.basis.reconstruct(self.basis.group.act(self.psi(self.phi(self.basis(transformed))), -elements))

    def loss(self, images: Tensor, transformed: Tensor, elements: Tensor, weight: float = 1) -> Tensor:
        error = compute_squared_error(self(transformed, elements), images)
        return error + weight * self.basis.compute_orthonormality_error()


class CoupledAutoencoder(nn.Module):
    """Learns a basis at full size (W28), one at half size (W14), and the maps between them: φ down and ψ up."""

    def __init__(self, full: Basis, half: Basis, products: int) -> None:
        super().__init__()
        self.full_basis, self.half_basis = full, half
        self.phi = EquivariantLinear(full.group, full.channels, half.channels)
        self.psi = QuadraticMap(full.group, half.channels, products, full.channels)

    def upsample_features(self, half_images: Tensor) -> Tensor:
        """Predict the W28 coefficients of the full-size images from `half_images`."""
        features: Tensor = self.psi(self.half_basis(half_images))
        return features

    def loss(self, images: Tensor, rotated: Tensor, angles: Tensor, weight: float = 1) -> Tensor:
        full, half = self.full_basis, self.half_basis
        upsampled = full.reconstruct(full.group.act(self.upsample_features(halve_resolution(rotated)), -angles))
        downsampled = half.reconstruct(half.group.act(self.phi(full(rotated)), -angles))
        errors = compute_squared_error(upsampled, images) + compute_squared_error(downsampled, halve_resolution(images))
        return errors + weight * (full.compute_orthonormality_error() + half.compute_orthonormality_error())

    @torch.no_grad()
    def initialize_coupling(self) -> None:
        """Initialize φ and ψ to downsampling and upsampling, expressed in the current bases."""
        full, half = self.full_basis, self.half_basis
        halved = halve_resolution(full.compute_vectors().reshape(-1, *full.shape)).reshape(*full.used.shape, -1)
        real, imag = (half.compute_vectors() @ halved.mT)[..., : full.channels].chunk(2, dim=1)
        for layer, a, b in (self.phi, real, imag), (self.psi.linear, 4 * real.mT, -4 * imag.mT):
            layer.real.copy_(a)
            layer.imag.copy_(b[layer.complex_types])


def halve_resolution(images: Tensor) -> Tensor:
    return nn.functional.avg_pool2d(images, 2)


def compute_squared_error(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual - expected).square().sum() / len(actual)
