"""Equivariant normalization layers."""

import torch
from torch import Tensor, nn

from so2net_training.layers.linear import embed_at_type_zero


def mean_square(features: Tensor) -> Tensor:
    """[1, batch]: the mean square over all types and channels, an invariant, as the group changes only phases."""
    feature_count = features.shape[0] * features.shape[1]
    # A matrix product is one fast ONNX node, whereas a reduction over leading axes is slow at batch size 1.
    weights, epsilon = features.new_full((1, feature_count), 1 / feature_count), features.new_full((1, 1), 1e-6)
    return torch.addmm(epsilon, weights, (features * features).reshape(feature_count, -1))


class TypeZeroBatchNorm(nn.BatchNorm1d):
    """Batch normalization of type 0 only (the paper's §4.3): shifting any other type would break equivariance."""

    running_mean: Tensor
    running_var: Tensor

    def forward(self, input: Tensor) -> Tensor:
        invariants = super().forward(input[0, : self.num_features].T).T
        return torch.cat([torch.cat([invariants, input[0, self.num_features :]])[None], input[1:]])

    def forward_fused(self, matrix: Tensor, features: Tensor) -> Tensor:
        """`self(matrix @ features)`. In evaluation mode the normalization is affine, and is folded into `matrix`."""
        if self.training:
            return self.forward(matrix @ features)
        gain = self.weight / (self.running_var + self.eps).sqrt()
        shift = embed_at_type_zero(self.bias - gain * self.running_mean, len(matrix))
        return (embed_at_type_zero(gain, len(matrix), fill_value=1.0) * matrix) @ features + shift
