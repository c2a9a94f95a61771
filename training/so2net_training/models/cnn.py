"""The baseline CNN for accuracy and speed comparisons."""

from torch import nn


def create_baseline_cnn(width: int = 16, classes: int = 10) -> nn.Sequential:
    """Three 3×3 convolutions on 28×28, each halving the size. About 29K parameters at the default width."""
    layers: list[nn.Module] = []
    for inputs, outputs in (1, width), (width, 2 * width), (2 * width, 4 * width):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * width * 3 * 3, classes))
