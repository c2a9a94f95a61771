"""The bare network, with no normalization, as the Open Inference Protocol offers it."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from so2net.errors import So2netError
from so2net.execution.operation import Files
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.classification.poses import recognize_images
from so2net.types import Array


@dataclass(frozen=True)
class Infer:
    model: ClassificationModel

    needs_full_resolution: ClassVar[bool] = False

    @property
    def graph_seconds(self) -> float:
        return self.model.graph_seconds.get("classify", 0)

    def __call__(self, images: Array, files: Files = ()) -> list[Array]:
        """`images` are uint8 0–255 or float32 0–1. Returns each image's probabilities followed by its angle."""
        if images.dtype == np.uint8:
            images = images / np.float32(255)
        elif not -0.001 <= images.min() <= images.max() <= 1.001:
            is_valid = (abs(images - 0.5) <= 0.501).all(axis=(1, 2, 3))
            error = So2netError("FP32 pixels must be between 0 and 1. Divide by 255, or send UINT8.")
            raise error.with_image_index(int(is_valid.argmin()))
        probabilities, angles, _ = recognize_images(self.model, images.transpose(0, 3, 1, 2), max_tilt=180)
        self.model.on_classified(probabilities.argmax(axis=1).tolist())
        return list(np.column_stack([probabilities, np.where(angles == -180, -angles, angles)]))
