"""Fields (features at each position of an image), and the layers that operate on them.

Fields are real tensors `[batch, angles * fields, height, width]`. Each field's signal on the circle is sampled at
evenly spaced angles, and the angle is the major index. Rotating the image rotates the positions and shifts the angles.
In this representation a linear map is an ordinary convolution, and the tensor product is elementwise.

Every layer is exactly equivariant to 90° rotations. At other angles the pixel grid limits the accuracy.
"""

import math

import torch
from torch import Tensor, nn

from so2net_training.layers.group import create_angle_grid, rotations
from so2net_training.layers.steerable import SteerableFilters, select_smooth_modes

# A 3×3 kernel's outer taps, counter-clockwise from the right.
_RING = 5, 2, 1, 0, 3, 6, 7, 8


class _EquivariantConvolution(nn.Module):
    """A convolution whose filters are linear combinations of fixed `modes` [modes, angles out, angles in, size, size].

    `wrap` selects circular padding.
    """

    def __init__(self, modes: Tensor, inputs: int, outputs: int, stride: int, wrap: bool) -> None:
        super().__init__()
        self.stride, self.wrap = stride, wrap
        self.modes = nn.Buffer(modes.to(torch.get_default_dtype()), persistent=False)
        self.weight = nn.Parameter(torch.randn(outputs, inputs * len(modes)) / (inputs * len(modes)) ** 0.5)

    def compute_kernels(self) -> Tensor:
        """[angles * outputs, channels in, size, size]. Export folds it to a constant."""
        mode_count, angles, _, size, _ = self.modes.shape
        outputs = len(self.weight)
        summed = (self.weight.reshape(-1, mode_count) @ self.modes.flatten(1)).reshape(
            outputs, -1, *self.modes.shape[1:]
        )
        # Channels-last layout, in which Torch's convolution is fastest.
        return summed.permute(2, 0, 4, 5, 3, 1).reshape(angles * outputs, size, size, -1).permute(0, 3, 1, 2)

    def forward(self, fields: Tensor) -> Tensor:
        padding = (self.modes.shape[-1] - self.stride) // 2
        if self.wrap:
            fields, padding = _pad_circular(fields, padding, padding), 0
        return nn.functional.conv2d(fields, self.compute_kernels(), None, self.stride, padding)


class Lift(_EquivariantConvolution):
    """Maps images [batch, channels, height, width] to fields: each filter's response at each angle.

    `size` and `stride` must be both even or both odd, and `stride` must divide the image size. Otherwise the output
    positions would not be symmetric about the center.
    """

    def __init__(self, channels: int, fields: int, size: int, stride: int, angles: int, *, wrap: bool = False) -> None:
        # On so few pixels a higher type would alias to a lower one, and the filter would not rotate accurately.
        waves = select_smooth_modes(size, max(size // 2, 2), size)  # [types, 2 * modes, pixels]
        group = rotations(len(waves) - 1)
        rotated = torch.stack([group.act(waves, -angle[None].to(waves)) for angle in create_angle_grid(angles)], dim=2)
        modes = rotated[waves.abs().amax(dim=2) > 1e-6]
        super().__init__(modes.reshape(-1, angles, 1, size, size), channels, fields, stride, wrap)


class FieldConvolution(_EquivariantConvolution):
    """A 3×3 convolution of fields. Rotating a filter rotates its outer taps and shifts its input angles."""

    def __init__(self, inputs: int, outputs: int, angles: int, *, wrap: bool = False) -> None:
        steps, ring = create_angle_grid(len(_RING))[:, 0], torch.tensor(_RING)
        angle_differences = steps - steps[:, None] - create_angle_grid(angles)[..., None]
        taps = torch.eye(9, dtype=torch.float64).repeat(angles, 1, 1)
        # Fourier interpolation along the ring. At multiples of 45° it is a permutation of the taps.
        taps[:, ring[:, None], ring] = sum((k * angle_differences).cos() for k in range(-3, 5)) / len(_RING)
        shifts = torch.stack([torch.eye(angles, dtype=torch.float64).roll(shift, dims=1) for shift in range(angles)])
        modes = torch.einsum("ars,apq->rpasq", shifts, taps).reshape(9 * angles, angles, angles, 3, 3)
        super().__init__(modes, inputs, outputs, 1, wrap)


class FieldProduct(nn.Hardswish):
    """The paper's v ⊕ (v ⊗ v) on samples: v · (v + 3) / 6, with the second factor clamped to [0, 1].

    Without the clamp, repeated squaring diverges on a bright pixel. Torch and ONNX call this function hard swish.
    """


class FieldPool(nn.Module):
    """Max pooling that halves the resolution."""

    def forward(self, fields: Tensor) -> Tensor:
        # An odd size needs an odd window, or one edge would be dropped.
        return nn.functional.max_pool2d(fields, 2 + fields.shape[-1] % 2, stride=2)


class WrappingPool(nn.Module):
    """`FieldPool` for circularly padded fields. The size must be even.

    A one-pixel shift would change which pixels share a window. So each image uses the one of the four window offsets
    with the highest energy, which shifts with the image (adaptive polyphase sampling, Chaman and Dokmanić, 2021).
    """

    def forward(self, fields: Tensor) -> Tensor:
        totals = fields.detach().sum(dim=1, keepdim=True, dtype=torch.promote_types(fields.dtype, torch.float32))
        windows = nn.functional.avg_pool2d(_pad_circular(totals, 0, 1), 2, stride=1)
        offset = nn.functional.pixel_unshuffle(windows * windows, 2).sum(dim=(2, 3)).argmax(dim=1)[:, None, None, None]
        shifted = fields.permute(0, 2, 3, 1)
        for axis, is_shifted in (1, offset >= 2), (2, offset % 2 == 1):
            shifted = shifted.lerp(shifted.roll(-1, axis), is_shifted.to(shifted))
        return nn.functional.max_pool2d(shifted.permute(0, 3, 1, 2), 2)


def _pad_circular(fields: Tensor, before: int, after: int) -> Tensor:
    """Unlike Torch's circular padding, this preserves the faster channels-last layout."""
    padded = fields.permute(0, 2, 3, 1)
    for axis in 1, 2:
        end = padded.narrow(axis, padded.shape[axis] - before, before)
        padded = torch.cat([end, padded, padded.narrow(axis, 0, after)][not before :], dim=axis)
    return padded.permute(0, 3, 1, 2)


class _FieldReadout(nn.Module):
    """Maps fields to typed features [types, 2 * channels, batch], with every type that `angles` can represent."""

    def __init__(self, channels: int, angles: int) -> None:
        super().__init__()
        self.channels, self.angles, self.group = channels, angles, rotations((angles - 1) // 2)
        self.analysis = nn.Buffer(self.group.create_analysis_matrix(create_angle_grid(angles)), persistent=False)

    def _to_typed_features(self, signals: Tensor) -> Tensor:
        return (self.analysis @ signals.reshape(self.angles, -1)).reshape(self.group.types, 2 * self.channels, -1)


class MeanOverPositions(_FieldReadout):
    """Averages each field over all positions, for content without a fixed position, such as a texture.

    With `peaks`, the result is the average of the mean and the maximum, which preserves very small features.
    """

    def __init__(self, channels: int, angles: int, *, peaks: bool = False) -> None:
        super().__init__(channels, angles)
        self.peaks = peaks

    def forward(self, fields: Tensor) -> Tensor:
        pooled = compute_spatial_mean(fields)
        if self.peaks:
            pooled = (pooled + nn.functional.max_pool2d(fields, fields.shape[-1]).flatten(1)) / 2
        return self._to_typed_features(pooled.T)


class PositionFilters(_FieldReadout):
    """For centered objects: weights each field by `filters` spatial patterns, which rotate about the center."""

    def __init__(self, fields: int, filters: int, size: int, angles: int) -> None:
        super().__init__(fields * filters, angles)
        self.filters = SteerableFilters(select_smooth_modes(size, 3, math.ceil(size / 3)), self.channels, angles)

    def forward(self, fields: Tensor) -> Tensor:
        by_channel = fields.flatten(2).permute(1, 2, 0)  # [angles * fields, positions, batch]
        return self._to_typed_features(self.filters().reshape(fields.shape[1], -1, by_channel.shape[1]) @ by_channel)


def compute_spatial_mean(fields: Tensor) -> Tensor:
    """[batch, angles * fields]. Uses pooling, for which onnxruntime keeps its optimized channel layout."""
    return nn.functional.avg_pool2d(fields, fields.shape[-1]).flatten(1)
