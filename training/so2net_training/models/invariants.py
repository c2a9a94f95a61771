"""Rotation-invariant statistics [batch, width] of an image or of a network's activations."""

import torch
from torch import Tensor, nn

from so2net_training.layers.fields import compute_spatial_mean

# The number of concentric rings over which brightness and detail are averaged.
RINGS, DETAIL_RINGS = 6, 3


def compute_magnitudes(features: Tensor) -> Tensor:
    """[batch, types * channels]: the values of type 0, and the magnitudes of the other types."""
    channels = features.shape[1] // 2
    real, imag = features[1:, :channels], features[1:, channels:]
    magnitudes = (real * real + imag * imag + 1e-6).sqrt()
    return torch.cat([features[:1, :channels], magnitudes]).flatten(0, 1).T


def compute_field_statistics(layers: list[Tensor], angles: int) -> Tensor:
    """[batch, 3 * all fields]: each field's mean, log mean square and log spatial variance."""

    def average_fields(feature_maps: list[Tensor]) -> Tensor:
        by_angle = [compute_spatial_mean(fields).unflatten(1, (angles, -1)) for fields in feature_maps]
        return torch.cat(by_angle, dim=2).mean(dim=1)

    def average_invariant_square(fields: Tensor) -> Tensor:
        field_count = fields.shape[1] // angles
        # Average over angles by a convolution, for which onnxruntime keeps its optimized channel layout.
        kernel = torch.eye(field_count).to(fields).repeat(1, angles)[..., None, None] / angles
        invariant = nn.functional.conv2d(fields, kernel)
        return compute_spatial_mean(invariant * invariant)

    means, squares = average_fields(layers), average_fields([fields * fields for fields in layers])
    variances = torch.cat([average_invariant_square(fields) for fields in layers], dim=1) - means * means
    return torch.cat([means, (torch.cat([squares, variances], dim=1) + 1e-3).log()], dim=1)


def compute_image_statistics(images: Tensor) -> Tensor:
    """Layout and texture statistics, which a network discards if its classes do not depend on them."""
    pixels, rings = images.flatten(2), _create_ring_weights(images, RINGS)
    means = pixels @ rings
    statistics = [means.flatten(1), ((pixels * pixels) @ rings - means * means + 1e-3).log().flatten(1)]
    gray = images.mean(dim=1, keepdim=True)
    laplacian = images.new_tensor([[[[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]]]]) / 9
    while gray.shape[3] >= 7:
        band = nn.functional.conv2d(gray, laplacian)
        detail, rings, disc = band.flatten(1), _create_ring_weights(band, DETAIL_RINGS), _create_ring_weights(band, 1)
        energy = detail * detail + 1e-6
        # The mean log is low where detail is sparse, and the clipped mean indicates the polarity (light on dark).
        signs = (detail / (energy @ disc).sqrt()).clamp(-1, 1)
        statistics += [(energy @ rings).log(), energy.log() @ disc, signs @ disc]
        gray = nn.functional.avg_pool2d(gray, 2 + gray.shape[3] % 2, stride=2)
    return torch.cat(statistics, dim=1)


def _create_ring_weights(images: Tensor, ring_count: int) -> Tensor:
    """[pixels, ring_count]: the weights of means over overlapping rings inside the inscribed disc."""
    steps = (torch.arange(images.shape[3]).to(images) * 2 + 1) / images.shape[3] - 1
    radii = (steps[:, None] ** 2 + steps**2).sqrt().reshape(-1, 1)
    weights = (1 - (radii * ring_count - torch.arange(ring_count).to(images)).abs()).clamp(min=0)
    return weights / weights.sum(dim=0)
