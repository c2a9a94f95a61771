"""Trains the autoencoders that learn bases. Images are [n, channels, size, size], from 0 to 255."""

from collections.abc import Callable

from torch import Tensor

from so2net_training.datasets.rotation import rotate_batch, sample_angles
from so2net_training.layers.fourier_bessel import start_from_principal_components
from so2net_training.models.autoencoder import Autoencoder, CoupledAutoencoder, halve_resolution
from so2net_training.recipe import Bases
from so2net_training.trainer.checkpoint import Checkpoint
from so2net_training.trainer.loop import optimize_network


def rotate_randomly(images: Tensor, padding_mode: str = "zeros") -> tuple[Tensor, Tensor]:
    angles = sample_angles(images)
    return rotate_batch(images, angles, "bicubic", padding_mode), angles


def fit_autoencoder(
    autoencoder: Autoencoder, images: Tensor, config: Bases, transform: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> None:
    """`transform` applies random elements of the basis's group to a batch, and returns the result and the elements."""
    if config.start == "closed-form":
        start_from_principal_components(autoencoder.basis, images / 255)

    def compute_loss(indices: Tensor) -> Tensor:
        batch = images[indices] / 255
        return autoencoder.loss(batch, *transform(batch), config.orthonormality)

    optimize_network(autoencoder, compute_loss, len(images), config, "Basis")


def fit_coupled(
    coupled: CoupledAutoencoder, images: Tensor, config: Bases, checkpoint: Checkpoint | None = None
) -> None:
    """Learn both bases and both coupling maps."""
    if config.start == "closed-form" and not (checkpoint and checkpoint.completed_steps):
        start_from_principal_components(coupled.full_basis, images / 255)
        start_from_principal_components(coupled.half_basis, halve_resolution(images / 255))
        coupled.initialize_coupling()

    def compute_loss(indices: Tensor) -> Tensor:
        batch = images[indices] / 255
        return coupled.loss(batch, *rotate_randomly(batch, "border" if config.disc else "zeros"), config.orthonormality)

    optimize_network(coupled, compute_loss, len(images), config, "Bases", checkpoint)
