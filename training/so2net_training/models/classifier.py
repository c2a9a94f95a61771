"""The classifier (the paper's §2.3), with a head that predicts the class and the angle jointly."""

import torch
from torch import Tensor, nn

from so2net_training.layers.block import TensorBlock
from so2net_training.layers.group import Group, create_angle_grid
from so2net_training.layers.linear import EquivariantLinear
from so2net_training.layers.normalization import TypeZeroBatchNorm
from so2net_training.models.encoders import BasisEncoder, FieldEncoder
from so2net_training.recipe import ClassifierConfig

# A multiple of 4, so that a 90° rotation only permutes the poses.
POSE_ANGLES = 36


class PoseHead(nn.Module):
    """Samples a function on the circle for each class: logits [batch, classes, angles].

    Rotating the image shifts the function, so its log-sum-exp is an invariant score and its argmax is the angle.
    """

    synthesis: Tensor

    def __init__(self, group: Group, channels: int, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.linear = EquivariantLinear(group, channels, classes, gain=0.1)
        self.register_buffer(
            "synthesis", group.create_synthesis_matrix(create_angle_grid(POSE_ANGLES)), persistent=False
        )
        self.temperature = nn.Buffer(torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        coefficients: Tensor = self.linear(features).reshape(2 * len(features), -1)  # [.., classes * batch]
        logits = coefficients.T @ (self.synthesis.T / self.temperature)
        return logits.reshape(self.classes, -1, POSE_ANGLES).transpose(0, 1)


class Classifier(nn.Module):
    """An encoder, tensor blocks and a head. Maps images to pose logits [batch, outputs, angles]."""

    def __init__(self, encoder: BasisEncoder | FieldEncoder, config: ClassifierConfig, outputs: int) -> None:
        super().__init__()
        self.encoder, group = encoder, encoder.group
        self.channels = config.channels if config.blocks else encoder.channels
        if config.blocks:
            self.stem = EquivariantLinear(group, encoder.channels, self.channels)
            self.stem_norm = TypeZeroBatchNorm(self.channels)
        self.blocks = nn.Sequential(*(TensorBlock(group, self.channels, config.products) for _ in range(config.blocks)))
        self.head = PoseHead(group, self.channels, outputs)
        self.mirror_head = PoseHead(group, self.channels, outputs) if config.handed else None

    def forward(self, images: Tensor, sizes: Tensor | None = None, mirrored: Tensor | None = None) -> Tensor:
        """`mirrored` [batch] flags the images that augmentation has mirrored."""
        features = self.refine_features(self.encoder(images, sizes))
        logits: Tensor = self.head(features)
        if self.mirror_head and mirrored is not None:
            logits = logits + mirrored[:, None, None] * self.mirror_head(features)
        return logits

    def refine_features(self, features: Tensor) -> Tensor:
        """Map the encoder's output to the head's input."""
        refined: Tensor = (
            self.blocks(self.stem_norm.forward_fused(self.stem.compute_matrix(), features)) if self.blocks else features
        )
        return refined
