"""Color jitter for foreground and background, scaled to the dataset's within-class variation.

A color or brightness that determines the class varies little within a class, so it is preserved. Any other is
randomized, so that a network cannot memorize a small dataset by color.
"""

import torch
from torch import Tensor

from so2net_training.recipe import ColorJitter


def measure_color_jitter(images: Tensor, labels: Tensor) -> ColorJitter:
    """images: [n, channels, size, size], in [0, 1]."""
    background, mask = _separate_background(images)
    foreground = (images * mask).sum(dim=(2, 3)) / (mask.sum(dim=(2, 3)) + 1e-6)
    deviations: list[float] = []
    for colors in foreground, background.flatten(1):
        residuals = _subtract_class_means(colors, labels)
        brightness = residuals.mean(dim=1, keepdim=True)
        deviations += [
            round(component.square().mean().sqrt().item(), 3) for component in (brightness, residuals - brightness)
        ]
    return ColorJitter(figure=(deviations[0], deviations[1]), background=(deviations[2], deviations[3]))


def measure_contrast(images: Tensor, labels: Tensor) -> float:
    """The within-class standard deviation of log contrast, capped at 0.2, beyond which jitter does not help."""
    contrasts = (images.std(dim=(2, 3)).mean(dim=1) + 1e-3).log()
    return round(min(_subtract_class_means(contrasts, labels).square().mean().sqrt().item(), 0.2), 3)


def _subtract_class_means(values: Tensor, labels: Tensor) -> Tensor:
    differences = values.clone()
    for label in labels.unique():
        differences[labels == label] -= values[labels == label].mean(dim=0)
    return differences


def apply_color_jitter(images: Tensor, jitter: ColorJitter) -> Tensor:
    def sample_offsets(brightness: float, hue: float) -> Tensor:
        noise = torch.randn(len(images), images.shape[1] + 1, 1, 1, device=images.device)
        return brightness * noise[:, :1] + hue * (noise[:, 1:] - noise[:, 1:].mean(dim=1, keepdim=True))

    _, mask = _separate_background(images)
    return (images + torch.lerp(sample_offsets(*jitter.background), sample_offsets(*jitter.figure), mask)).clamp(0, 1)


def _separate_background(images: Tensor) -> tuple[Tensor, Tensor]:
    """The mean border color [n, channels, 1, 1], and a soft foreground mask [n, 1, size, size]."""
    border = torch.cat([images[:, :, 0], images[:, :, -1], images[..., 0], images[..., -1]], dim=2)
    background = border.mean(dim=2)[..., None, None]
    difference = (images - background).abs().sum(dim=1, keepdim=True)
    return background, difference / (difference.amax(dim=(2, 3), keepdim=True) + 1e-6)
