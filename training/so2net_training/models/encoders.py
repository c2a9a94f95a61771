"""Encoders, which map images to typed features [types, 2 * channels, batch].

`BasisEncoder` is the paper's projection onto a learned basis, and `FieldEncoder` is a stack of field layers.
"""

import torch
from torch import Tensor, nn

from so2net.errors import So2netError
from so2net_training.layers.basis import Basis, project_images
from so2net_training.layers.field_norm import FieldNorm
from so2net_training.layers.fields import (
    FieldConvolution,
    FieldPool,
    FieldProduct,
    Lift,
    MeanOverPositions,
    PositionFilters,
    WrappingPool,
)
from so2net_training.recipe import Fields


class BasisEncoder(nn.Module):
    """The paper's Wᵀx with partial whitening. It holds a frozen copy of the learned basis."""

    def __init__(self, basis: Basis) -> None:
        super().__init__()
        self.group, self.channels = basis.group, basis.channels
        self.vectors = nn.Buffer(torch.zeros_like(basis.weight), persistent=False)
        self.gain = nn.Buffer(torch.ones(*basis.used.shape, 1))

    @torch.no_grad()
    def fit_input_scale(self, basis: Basis, images: Tensor) -> None:
        """Copy the learned basis, and divide each coefficient by the fourth root of its power.

        Full whitening would amplify noise. The real and imaginary parts share a gain, as rotation mixes them.
        """
        self.vectors.copy_(basis.compute_vectors())
        real, imag = basis(images).square().mean(dim=2, keepdim=True).chunk(2, dim=1)
        power = real + imag
        self.gain.copy_((power + 1e-4 * power.mean()).pow(-0.25).repeat(1, 2, 1))

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        return project_images(self.gain * self.vectors, images)

    def scale_coefficients(self, coefficients: Tensor) -> Tensor:
        """For half-size images, whose coefficients come from the coupling map."""
        return self.gain * coefficients


class FieldLayer(nn.Module):
    """Convolution, normalization and the tensor product, with an optional residual connection."""

    def __init__(self, filters: nn.Module, fields: int, *, residual: bool = False) -> None:
        super().__init__()
        self.filters, self.norm, self.product = filters, FieldNorm(fields), FieldProduct()
        self.residual = residual

    def forward(self, fields: Tensor) -> Tensor:
        products: Tensor = self.product(self.norm(self.filters(fields)))
        return fields + products if self.residual else products


class FieldEncoder(nn.Module):
    """The lifting convolution, the configured stages, and then global pooling or position filters."""

    def __init__(self, config: Fields, shape: tuple[int, int, int], *, takes_sizes: bool = False) -> None:
        super().__init__()
        (channels, size, _), self.angles, lift = shape, config.angles, config.lift
        self.usual_colour = nn.Buffer(torch.zeros(channels, 1, 1))  # The mean; the name is a key of stored weights.
        self.contrast = nn.Buffer(torch.ones((channels, 1, 1) if config.contrast_by_channel else ()))
        steps = torch.arange(size) - (size - 1) / 2
        disc = ((size + 1) / 2 - torch.hypot(steps[:, None], steps)).clamp(0, 1)
        self.window = nn.Buffer(disc if config.disc else torch.ones_like(disc), persistent=False)

        lift_filters = Lift(channels, lift.fields, lift.size, lift.stride, config.angles, wrap=config.wrap)
        self.layers = nn.ModuleList([FieldLayer(lift_filters, lift.fields)])
        self.widths = [lift.fields]
        """The number of fields after each `FieldLayer`."""
        map_size = size // lift.stride
        for stage in config.stages:
            # The object's size is added before the last stage, which can then combine it with the shape.
            self._size_layer_index, size_field_count = len(self.layers), self.widths[-1]
            if stage.pool:
                self.layers.append(WrappingPool() if config.wrap else FieldPool())
                map_size //= 2
            for _ in range(stage.layers):
                inputs = self.widths[-1]
                filters = FieldConvolution(inputs, stage.fields, config.angles, wrap=config.wrap)
                self.layers.append(FieldLayer(filters, stage.fields, residual=inputs == stage.fields))
                self.widths.append(stage.fields)
        if map_size < 1 or size % lift.stride:
            raise So2netError(f"The image size {size} is incompatible with the lift's stride and the stages' pooling.")
        self.size_weights = nn.Parameter(0.5 * torch.randn(size_field_count)) if takes_sizes else None
        self.finish = (
            PositionFilters(self.widths[-1], config.positions, map_size, config.angles)
            if config.positions
            else MeanOverPositions(self.widths[-1], config.angles, peaks=config.peaks)
        )
        self.group, self.channels = self.finish.group, self.finish.channels

    @torch.no_grad()
    def fit_input_scale(self, images: Tensor) -> None:
        """Measure the mean color and the contrast of the training images."""
        self.usual_colour.copy_(images.mean(dim=(0, 2, 3))[:, None, None])
        if self.contrast.ndim:
            deviations = images.std(dim=(0, 2, 3))[:, None, None]
            self.contrast.copy_(torch.where(deviations > 0, deviations + 1e-6, 1))
        else:
            self.contrast.copy_((images - self.usual_colour).std() + 1e-3)

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        """sizes: [batch], the log of each object's size over the average."""
        features: Tensor = self.finish(self.compute_feature_maps(images, sizes)[-1].to(images.dtype))
        return features

    def compute_feature_maps(self, images: Tensor, sizes: Tensor | None = None) -> list[Tensor]:
        """The output of each `FieldLayer`."""
        fields, outputs = (images - self.usual_colour) * (self.window / self.contrast), []
        if self.training:  # Torch's convolution and pooling are faster in this layout.
            fields = fields.contiguous(memory_format=torch.channels_last)
        use_bfloat16 = self.training and _has_bfloat16(images.device)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=use_bfloat16, cache_enabled=False):
            for index, layer in enumerate(self.layers):
                if index == self._size_layer_index and self.size_weights is not None and sizes is not None:
                    bias = sizes[:, None] * self.size_weights.repeat(self.angles)
                    fields = fields + bias[..., None, None].to(fields)
                fields = layer(fields)
                outputs += [fields] if isinstance(layer, FieldLayer) else []
        return outputs


def _has_bfloat16(device: torch.device) -> bool:
    """With hardware support, convolutions train about twice as fast in bfloat16."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
