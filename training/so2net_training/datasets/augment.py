"""Random augmentation of training batches, on the training device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from so2net_training.datasets.color_jitter import apply_color_jitter
from so2net_training.datasets.rotation import (
    compute_pixel_centers,
    create_rotation_matrices,
    resample_images,
    sample_angles,
)
from so2net_training.recipe import Augmentation


class AugmentedBatch(NamedTuple):
    images: Tensor
    angles: Tensor
    """[batch, 1]: the rotation, in radians."""
    mirrored: Tensor | None = None
    """[batch], or None if mirroring is disabled."""


def augment_batch(images: Tensor, settings: Augmentation, padding_mode: str) -> AugmentedBatch:
    """Distort and rotate images [batch, channels, size, size]."""
    count, _, size, _ = images.shape

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(count, *shape, device=images.device)

    def sample_mask(probability: float, *shape: int) -> Tensor:
        return torch.rand(count, *shape, device=images.device) < probability

    if settings.tints:
        images = apply_color_jitter(images, settings.tints)
    if settings.contrast:
        background = images[..., 0].mean(dim=2)[..., None, None]
        images = background + (images - background) * (settings.contrast * sample_normal(1, 1, 1)).exp()
    mirrored = sample_mask(0.5) if settings.mirror else None
    if mirrored is not None:
        images = torch.where(mirrored[:, None, None, None], images.flip(3), images)
    # Some images skip interpolation, so that training also sees inputs as sharp as upright test images.
    is_untouched = sample_mask(settings.untouched, 1, 1)
    angles = sample_angles(images) * ~is_untouched[:, 0]
    shear = settings.shear / 2 * sample_normal(2, 2)  # Symmetrized below, so that it adds no rotation.
    stretch = torch.eye(2, device=images.device) * (settings.scale * sample_normal(1, 1)).exp() + shear + shear.mT
    knots = sample_normal(2, 5, 5)
    shift = settings.shift * sample_normal(1, 2) * sample_mask(settings.shifted, 1, 1)
    stroke_jitter = [settings.stroke * sample_normal(1, 1, 1) for _ in range(2 if settings.stroke else 0)]
    centers, rotations = compute_pixel_centers(images), create_rotation_matrices(angles)
    matrices, pixel_size = rotations @ stretch, 2 / size

    def warp_images(grid: Tensor) -> Tensor:
        masked_grid, modes = torch.where(is_untouched, centers, grid), settings.interpolations
        chunks = zip(images.chunk(len(modes)), masked_grid.chunk(len(modes)), modes, strict=False)
        warped = torch.cat([resample_images(*chunk, padding_mode) for chunk in chunks]).clamp(0, 1)
        return _jitter_strokes(warped, *stroke_jitter) if stroke_jitter else warped

    grid = centers @ matrices
    if settings.elastic:
        knots -= knots[..., 1:4, 1:4].mean(dim=(2, 3), keepdim=True)  # Remove the net translation.
        displacement = nn.functional.interpolate(knots, size=size, mode="bilinear", align_corners=True)
        grid += settings.elastic * pixel_size * displacement.flatten(2).mT
    if settings.keep_centre:
        target = _compute_centroids(images) @ rotations.mT * ~sample_mask(settings.centred, 1, 1)
        grid = grid + (_compute_centroids(warp_images(grid)) - target) @ matrices
    return AugmentedBatch(warp_images(grid + pixel_size * shift), angles, mirrored)


def _compute_centroids(images: Tensor) -> Tensor:
    """[batch, 1, 2], in the coordinates of `compute_pixel_centers`."""
    mass = images.sum(dim=1).flatten(1)[:, None]
    return mass @ compute_pixel_centers(images) / mass.sum(dim=2, keepdim=True).clamp(min=1e-3)


def _jitter_strokes(images: Tensor, softness: Tensor, weight: Tensor) -> Tensor:
    """Blur or sharpen, then shift the gray levels at stroke edges, which changes the stroke width."""
    steps = torch.arange(images.shape[-1], device=images.device)
    blur = torch.exp(-0.5 * (steps[:, None] - steps) ** 2) / math.sqrt(math.tau)
    images = torch.lerp(images, blur @ images @ blur, softness.clamp(-1, 1)).clamp(0, 1)
    odds = (2 * weight).exp()
    images = images * odds / (images * (odds - 1) + 1)
    return images / images.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-3)
