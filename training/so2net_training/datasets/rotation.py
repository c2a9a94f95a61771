"""Image rotation by interpolation."""

import math
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor, nn

# Seed of the rotation angles of test images.
TEST_SEED = 1


def compute_pixel_centers(images: Tensor) -> Tensor:
    """[pixels, 2]: each pixel's (right, down) position, with the image's edges at ±1."""
    size = images.shape[-1]
    steps = (torch.arange(size, dtype=images.dtype, device=images.device) * 2 + 1) / size - 1
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2).reshape(-1, 2)


def create_rotation_matrices(angles: Tensor) -> Tensor:
    """[batch, 2, 2]: `position @ matrix` is the source of a pixel under rotation by `angles` [batch, 1] radians."""
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, sin, -sin, cos], dim=1).reshape(-1, 2, 2)


def resample_images(images: Tensor, grid: Tensor, mode: str, padding_mode: str) -> Tensor:
    """Sample at `grid` [batch, pixels, 2]. `padding_mode` is a mode of `grid_sample`, or "corners"."""
    size = images.shape[-1]
    # Pad with the mean corner color. A disk touches the border, so replicating the border would create streaks.
    if padding_mode == "corners":
        color = images[..., :: size - 1, :: size - 1].mean(dim=(2, 3), keepdim=True)
        return resample_images(images - color, grid, mode, "zeros") + color
    return nn.functional.grid_sample(images, grid.reshape(-1, size, size, 2), mode, padding_mode, align_corners=False)


def rotate_batch(images: Tensor, angles: Tensor, mode: str = "bilinear", padding_mode: str = "zeros") -> Tensor:
    """Rotate images [batch, channels, size, size] counterclockwise about the center by `angles` [batch, 1] radians."""
    return resample_images(images, compute_pixel_centers(images) @ create_rotation_matrices(angles), mode, padding_mode)


def sample_angles(images: Tensor) -> Tensor:
    return torch.rand(len(images), 1, device=images.device) * math.tau


def rotate_with_scipy(
    images: NDArray[Any], degrees: NDArray[Any], order: Literal[1, 3] = 1, *, keep_background: bool = False
) -> NDArray[Any]:
    """images: [n, size, size, ...]. Order 1 is bilinear, and 3 a cubic spline.

    Evaluation uses SciPy so that it does not share interpolation artifacts with training.
    """
    rotated = np.empty_like(images)
    mode: Literal["nearest", "grid-constant"] = "nearest" if keep_background else "grid-constant"
    for index, (image, angle) in enumerate(zip(images, degrees.tolist(), strict=True)):
        interpolated = ndimage.rotate(image.astype(np.float32), angle, reshape=False, order=order, mode=mode)
        rotated[index] = (interpolated.round() if images.dtype == np.uint8 else interpolated).clip(0, 255)
    return rotated


def sample_degrees(count: int, seed: int) -> NDArray[np.float64]:
    return np.random.default_rng(seed).uniform(-180, 180, count)
