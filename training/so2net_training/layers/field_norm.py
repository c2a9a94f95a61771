"""Batch normalization of fields, with statistics shared across angles."""

from typing import Any

import torch
from torch import Tensor, nn

_EPSILON = 1e-5
# The weight of each batch in the running statistics.
_MOMENTUM = 0.05


class FieldNorm(nn.Module):
    """Takes [batch, angles * fields, height, width]. Export folds it into the convolution before it."""

    def __init__(self, fields: int) -> None:
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(fields)), nn.Parameter(torch.zeros(fields))
        self.mean = nn.Buffer(torch.zeros(fields))
        self.variance = nn.Buffer(torch.ones(fields))

    def forward(self, fields: Tensor) -> Tensor:
        if not self.training:
            return _normalize_fields(fields, self.mean, self.variance, self.gain, self.shift)
        with torch.no_grad():
            by_channel = torch.batch_norm_update_stats(fields, None, None, 0)
            means, variances = (tensor.to(self.mean).view(-1, len(self.mean)) for tensor in by_channel)
            mean, variance = means.mean(dim=0), variances.mean(dim=0) + means.var(dim=0, correction=0)
            self.mean.lerp_(mean, _MOMENTUM)
            self.variance.lerp_(variance, _MOMENTUM)
        normalized: Tensor = _FieldNormFunction.apply(fields, mean, variance, self.gain, self.shift)
        return normalized


def _normalize_fields(fields: Tensor, mean: Tensor, variance: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    angles = fields.shape[1] // len(mean)
    mean, variance, gain, shift = (tensor.repeat(angles) for tensor in (mean, variance, gain, shift))
    return nn.functional.batch_norm(fields, mean, variance, gain, shift, eps=_EPSILON)


class _FieldNormFunction(torch.autograd.Function):
    """`_normalize_fields`, with the gradient that also flows through the batch statistics.

    Torch's batch norm is equivalent if the angles are folded into the batch axis. But it vectorizes over channels, and
    with so few channels it is six times slower.
    """

    @staticmethod
    def forward(ctx: Any, fields: Tensor, mean: Tensor, variance: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        ctx.save_for_backward(fields, mean, variance, gain)
        return _normalize_fields(fields, mean, variance, gain, shift)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None, None, Tensor, Tensor]:
        fields, mean, variance, gain = ctx.saved_tensors
        angles, samples = fields.shape[1] // len(mean), fields.numel() // len(mean)
        inverse_std = (variance + _EPSILON).rsqrt()
        # The CPU's kernel reads the first pair of statistics, and CUDA's the second.
        constants = [tensor.repeat(angles) for tensor in (gain, mean, variance, mean, inverse_std)]
        direct_grad, *by_channel = torch.ops.aten.native_batch_norm_backward(
            output_grad, fields, *constants, False, _EPSILON, [True] * 3
        )
        gain_grad, shift_grad = (tensor.view(angles, -1).sum(dim=0) for tensor in by_channel)
        scale = gain * inverse_std / samples
        statistics_grad = _normalize_fields(fields, mean, variance, scale * gain_grad, scale * shift_grad)
        return direct_grad.sub_(statistics_grad), None, None, gain_grad, shift_grad
