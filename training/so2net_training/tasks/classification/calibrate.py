"""The last training stage: fits the temperature, the embedding and the out-of-distribution threshold."""

import math

import torch
from scipy import optimize
from torch import Tensor, nn

from so2net_training.datasets.public import Examples
from so2net_training.datasets.rotation import rotate_batch, sample_angles
from so2net_training.datasets.tensors import to_tensors
from so2net_training.tasks.classification.label_confidence import compute_label_confidence
from so2net_training.tasks.classification.recognizer import Outputs, Recognizer

# Enough to estimate the covariance of a few hundred invariants.
_MAX_TRAINING_IMAGES = 5000


@torch.no_grad()
def calibrate_outputs(recognizer: Recognizer, training: Examples, validation: Examples, padding_mode: str) -> Tensor:
    """Returns the calibrated confidence in each validation label, which the network cannot have memorized."""

    def compute_views(examples: Examples) -> tuple[Outputs, Tensor]:
        """Outputs [2, images, ...] for each image, unmodified and randomly rotated; and the labels."""
        images, labels, sizes = to_tensors(examples, recognizer.device)
        outputs = []
        for is_rotated in False, True:
            for start in range(0, len(images), 64):
                batch = images[start : start + 64] / 255
                batch = rotate_batch(batch, sample_angles(batch), "bilinear", padding_mode) if is_rotated else batch
                outputs.append(recognizer.compute_outputs(batch, None if sizes is None else sizes[start : start + 64]))
        return Outputs(*(torch.cat(batches).unflatten(0, (2, -1)) for batches in zip(*outputs, strict=True))), labels

    labeled = torch.from_numpy(training.labels >= 0).nonzero()[:, 0]
    sample = training[labeled[torch.randperm(len(labeled))[:_MAX_TRAINING_IMAGES]].numpy()]
    (train_outputs, train_labels), (held_out, labels) = compute_views(sample), compute_views(validation)
    temperature = _fit_temperature(held_out.logits.flatten(0, 1), labels.repeat(2))
    recognizer.classifier.head.temperature.mul_(temperature)
    recognizer.embedding.fit(train_outputs.head_invariants.flatten(0, 1))
    if recognizer.unfamiliarity:
        recognizer.unfamiliarity.fit(train_outputs.layer_invariants, train_labels, held_out.layer_invariants)
    return compute_label_confidence(held_out.logits[0] / temperature, labels)


def _fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The softmax temperature that maximizes the likelihood of the held-out labels."""

    def compute_loss(temperature: float) -> float:
        # Each image occurs twice. The second term is a prior, without which a few correct predictions would push the
        # confidence to 1.
        scores = (logits / temperature).logsumexp(dim=2)
        return nn.functional.cross_entropy(scores, labels, reduction="sum").item() / 2 + 5 * math.log(temperature) ** 2

    return float(optimize.minimize_scalar(compute_loss, bounds=(0.4, 4), method="bounded").x)
