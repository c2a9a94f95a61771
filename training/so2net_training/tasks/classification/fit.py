"""The classifier's loss and training stages. Images are [n, channels, size, size], from 0 to 255."""

import torch
from torch import Tensor, nn

from so2net_training.datasets.augment import augment_batch
from so2net_training.datasets.public import Examples
from so2net_training.datasets.tensors import to_tensors
from so2net_training.layers.basis import project_images, synthesize_images
from so2net_training.models.autoencoder import halve_resolution
from so2net_training.models.classifier import POSE_ANGLES
from so2net_training.recipe import ClassifierConfig, Recipe
from so2net_training.tasks.classification.calibrate import calibrate_outputs
from so2net_training.tasks.classification.label_confidence import LabelConfidence
from so2net_training.tasks.classification.recognizer import Recognizer
from so2net_training.trainer.bases import fit_coupled
from so2net_training.trainer.checkpoint import Checkpoint
from so2net_training.trainer.loop import optimize_network

# Standard deviation of the noise on an object's log size, which prevents memorizing images by their exact size.
SIZE_NOISE = 0.05
INPUT_SCALE_SAMPLES = 500


def fit_encoder(
    recognizer: Recognizer, recipe: Recipe, training: Examples, checkpoint: Checkpoint | None = None
) -> None:
    """Learn the bases, if the recipe has any, and measure the scale of the classifier's inputs."""
    images, labels, _ = to_tensors(training, recognizer.device)
    labeled = torch.nonzero(labels >= 0)[:, 0]
    sample_count = recipe.bases.samples if recipe.bases else INPUT_SCALE_SAMPLES
    samples = recognizer.center_images(images[labeled[torch.randperm(len(labeled))[:sample_count]]])
    if recognizer.coupled and recipe.bases:
        fit_coupled(recognizer.coupled, samples, recipe.bases, checkpoint)
    recognizer.fit_input_scale(samples / 255)


def fit_recognizer(
    recognizer: Recognizer,
    recipe: Recipe,
    training: Examples,
    validation: Examples,
    checkpoint: Checkpoint | None = None,
    confidence: LabelConfidence | None = None,
) -> Tensor:
    """Train and calibrate the classifier, after `fit_encoder`. Returns its confidence in each validation label."""
    images, labels, sizes = to_tensors(training, recognizer.device)
    fit_classifier(recognizer, recipe, images, labels, sizes, checkpoint, confidence=confidence)
    if finishing := recipe.to_finishing_recipe():
        fit_classifier(recognizer, finishing, images, labels, sizes, checkpoint, "Finishing")
    return calibrate_outputs(recognizer.eval(), training, validation, recipe.padding_mode)


def fit_classifier(
    recognizer: Recognizer,
    recipe: Recipe,
    images: Tensor,
    labels: Tensor,
    sizes: Tensor | None = None,
    checkpoint: Checkpoint | None = None,
    title: str = "Classifier",
    confidence: LabelConfidence | None = None,
) -> None:
    """`images` must be upright, unless the recipe's `angle_weight` is 0."""
    config, augmentation, coupled = recipe.classifier, recipe.augmentation, recognizer.coupled
    with torch.no_grad():  # Computed once, as the bases are frozen.
        bases = [basis.compute_vectors() for basis in (coupled.full_basis, coupled.half_basis)] if coupled else []
    # Oversample rare classes.
    class_sizes = torch.bincount(labels + 1)[labels + 1]
    repeats = ((class_sizes.max() / class_sizes) ** config.balance).round().long()
    oversampled = torch.repeat_interleave(repeats)
    # Logit adjustment compensates for the oversampling, so that the probabilities reflect the true class priors.
    adjustment = torch.zeros(recognizer.classifier.head.classes, 1, device=labels.device)
    adjustment[labels[labels >= 0], 0] = repeats[labels >= 0].log()

    def compute_loss(oversampled_indices: Tensor) -> Tensor:
        indices = oversampled[oversampled_indices]
        batch = images[indices] / 255
        angles, mirrored = batch.new_zeros(len(batch), 1), None
        if augmentation:
            batch, angles, mirrored = augment_batch(batch, augmentation, recipe.padding_mode)
        if coupled and augmentation and augmentation.halved:
            with torch.no_grad():
                subset = batch[:: round(1 / augmentation.halved)]
                features = project_images(bases[1], recognizer.center_images(halve_resolution(subset)))
                subset.copy_(synthesize_images(bases[0], coupled.psi(features)).view_as(subset).clamp(0, 1))
        noisy_sizes = None if sizes is None else _perturb_sizes(sizes[indices], config.wrong_sizes)
        logits = recognizer.classifier(recognizer.center_images(batch), noisy_sizes, mirrored) + adjustment
        if confidence:
            confidence.record_batch(indices, logits, labels[indices])
        return compute_pose_loss(logits, labels[indices], angles, config)

    optimize_network(recognizer.classifier, compute_loss, len(oversampled), config, title, checkpoint)


def compute_pose_loss(logits: Tensor, labels: Tensor, angles: Tensor, config: ClassifierConfig) -> Tensor:
    """Cross-entropy on the class, and on the angle against a narrow von Mises distribution at the true angle.

    A label of -1 marks an outlier. Its target is the reject class with `config.doubts`, and uniform otherwise.
    """
    outputs, smoothing = logits.shape[1], config.label_smoothing
    is_labeled = (labels >= 0)[:, None].to(logits)
    target_indices = labels % outputs if config.doubts else labels
    one_hot = (target_indices[:, None] == torch.arange(outputs, device=labels.device)).to(logits)
    target = (1 - smoothing) * one_hot + (1 - (1 - smoothing) * one_hot.sum(dim=1, keepdim=True)) / outputs
    class_loss = nn.functional.cross_entropy(logits.logsumexp(dim=2), target)
    grid = torch.arange(POSE_ANGLES, device=logits.device) * (torch.pi * 2 / POSE_ANGLES)
    angle_target = (30 * (grid - angles).cos()).softmax(dim=1)  # About 10° wide: one step of the grid.
    angle_loss = nn.functional.cross_entropy((logits * one_hot[..., None]).sum(dim=1), angle_target * is_labeled)
    return class_loss + config.angle_weight * angle_loss


def _perturb_sizes(sizes: Tensor, swap_probability: float) -> Tensor:
    swapped = torch.where(torch.rand_like(sizes) < swap_probability, sizes.roll(1), sizes)
    return swapped + SIZE_NOISE * torch.randn_like(sizes)
