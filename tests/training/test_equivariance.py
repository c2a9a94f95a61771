"""Equivariance of the layers on typed features."""

import functools

import pytest
import torch

from so2net_training.layers.block import TensorBlock
from so2net_training.layers.fourier_bessel import fourier_bessel
from so2net_training.layers.group import rotations, translations
from so2net_training.layers.linear import EquivariantLinear
from so2net_training.layers.normalization import TypeZeroBatchNorm, mean_square
from so2net_training.layers.product import ChannelSquare, TensorNonlinearity, tensor_product
from so2net_training.models.autoencoder import QuadraticMap
from so2net_training.models.centering import Centering
from so2net_training.models.classifier import POSE_ANGLES, PoseHead
from tests.training.commuting import assert_commutes, randomize_parameters

BATCH = 7


pytestmark = pytest.mark.usefixtures("float64")


def sample_features(group, channels):
    features = torch.randn(group.types, 2 * channels, BATCH)
    features[group.is_real, channels:] = 0
    return features


def assert_equivariant(layer, group, channels, elements):
    transform = functools.partial(group.act, elements=elements)
    assert_commutes(layer, sample_features(group, channels), transform, transform)


LAYERS = {
    "linear": lambda group, channels: randomize_parameters(EquivariantLinear(group, channels, 4, bias=True)),
    "square": lambda group, channels: ChannelSquare(group),
    "nonlinearity": lambda group, channels: randomize_parameters(TensorNonlinearity(group, channels, 5, 3)),
    "invariant normalization": lambda group, channels: lambda features: features / mean_square(features).sqrt(),
    "batch normalization": lambda group, channels: randomize_parameters(TypeZeroBatchNorm(channels)),
    "block": lambda group, channels: randomize_parameters(TensorBlock(group, channels, 6)),
    "coupling map": lambda group, channels: randomize_parameters(QuadraticMap(group, channels, 4, 5)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("seed", range(5))
def test_layers_commute_with_rotation(name, seed):
    torch.manual_seed(seed)
    max_type, channels = torch.randint(1, 10, (2,)).tolist()
    group = rotations(max_type)
    assert_equivariant(LAYERS[name](group, channels), group, channels, 7 * torch.randn(BATCH, 1))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("size", [4, 5])
def test_layers_commute_with_shifts(name, size):
    group = translations(size)
    assert_equivariant(LAYERS[name](group, 3), group, 3, group.grid[torch.randint(size * size, (BATCH,))])


def test_assert_equivariant_rejects_relu():
    with pytest.raises(AssertionError):
        assert_equivariant(torch.relu, rotations(3), 2, torch.randn(BATCH, 1))


def test_factored_square_equals_tensor_product():
    group = rotations(5)
    features = sample_features(group, 3)
    diagonal = tensor_product(features, features).unflatten(1, (2, 3, 3)).diagonal(dim1=2, dim2=3)
    torch.testing.assert_close(ChannelSquare(group)(features), diagonal.permute(0, 1, 3, 2).flatten(1, 2))


def test_squares_span_the_products_of_different_channels():
    group = rotations(4)
    v, w, square = sample_features(group, 1), sample_features(group, 1), ChannelSquare(group)
    torch.testing.assert_close((square(v + w) - square(v - w)) / 4, tensor_product(v, w))


def test_batch_norm_folds_into_matrix():
    group, norm = rotations(3), randomize_parameters(TypeZeroBatchNorm(4))
    linear, features = EquivariantLinear(group, 2, 4), sample_features(group, 2)
    norm(linear(features))
    torch.testing.assert_close(norm.eval().forward_fused(linear.compute_matrix(), features), norm(linear(features)))


def test_pose_logits_shift_with_rotation():
    group = rotations(6)
    head, features = PoseHead(group, 3, 4), sample_features(group, 3)
    rotated = group.act(features, torch.full((BATCH, 1), 5 * 2 * torch.pi / POSE_ANGLES))
    torch.testing.assert_close(head(rotated), head(features).roll(5, dims=2))


def test_the_closed_form_basis_is_orthonormal():
    assert fourier_bessel(14).compute_orthonormality_error() < 1e-20


@pytest.mark.parametrize("size", [14, 28])
def test_centering_is_rot90_equivariant_and_shift_invariant(size):
    centering, images = Centering(size), torch.nn.functional.pad(torch.rand(BATCH, 1, size - 6, size - 6), [3] * 4)
    centered = centering(images)
    torch.testing.assert_close(centering(images.rot90(1, dims=(2, 3))), centered.rot90(1, dims=(2, 3)))
    torch.testing.assert_close(centering(images.roll((2, -3), dims=(2, 3))), centered)


def test_centering_applies_subpixel_shifts_without_blur():
    y, x = torch.meshgrid(*[torch.arange(28) - 13.5] * 2, indexing="ij")
    off_center, centered = (
        torch.exp(-((y - down) ** 2 + (x - right) ** 2) / 8) for down, right in [(0.5, -1.3), (0, 0)]
    )
    torch.testing.assert_close(Centering(28)(off_center[None, None])[0, 0], centered, atol=1e-4, rtol=0)
