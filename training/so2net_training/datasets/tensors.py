"""Moves `Examples` to the training device."""

import torch
from torch import Tensor

from so2net_training.datasets.public import Examples


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def to_tensors(examples: Examples, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
    """Images [n, channels, size, size] in [0, 255], labels [n] and optional sizes [n]. Zero-copy on the CPU."""
    images = torch.from_numpy(examples.channels_last).permute(0, 3, 1, 2)
    sizes = None if examples.sizes is None else torch.from_numpy(examples.sizes).to(device)
    return images.to(device), torch.from_numpy(examples.labels).to(device), sizes
