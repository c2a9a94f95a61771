"""Learns rotation-adapted bases and classifiers in Torch, and exports them as model bundles."""

from so2net_training.layers.basis import Basis, RotationBasis
from so2net_training.layers.block import TensorBlock
from so2net_training.layers.field_norm import FieldNorm
from so2net_training.layers.fields import (
    FieldConvolution,
    FieldPool,
    FieldProduct,
    Lift,
    MeanOverPositions,
    PositionFilters,
)
from so2net_training.layers.fourier_bessel import fourier_bessel, start_from_principal_components
from so2net_training.layers.group import Group, rotations, translations
from so2net_training.layers.linear import EquivariantLinear
from so2net_training.layers.normalization import TypeZeroBatchNorm, mean_square
from so2net_training.layers.product import TensorNonlinearity, tensor_product
from so2net_training.models.autoencoder import Autoencoder, CoupledAutoencoder
from so2net_training.models.classifier import PoseHead
from so2net_training.tasks.classification.train import train

__all__ = [
    "Autoencoder",
    "Basis",
    "CoupledAutoencoder",
    "EquivariantLinear",
    "FieldConvolution",
    "FieldNorm",
    "FieldPool",
    "FieldProduct",
    "Group",
    "Lift",
    "MeanOverPositions",
    "PoseHead",
    "PositionFilters",
    "RotationBasis",
    "TensorBlock",
    "TensorNonlinearity",
    "TypeZeroBatchNorm",
    "fourier_bessel",
    "mean_square",
    "rotations",
    "start_from_principal_components",
    "tensor_product",
    "train",
    "translations",
]
