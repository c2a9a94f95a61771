"""The paper's experiments. A run trains one model, and returns named metrics and arrays."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from so2net_training.datasets.rotation import rotate_batch, sample_angles
from so2net_training.datasets.tensors import to_tensors
from so2net_training.layers.basis import Basis
from so2net_training.layers.group import translations
from so2net_training.models.autoencoder import Autoencoder, halve_resolution
from so2net_training.models.cnn import create_baseline_cnn
from so2net_training.models.rotator import Rotator
from so2net_training.recipe import Bases, Recipe, Schedule
from so2net_training.reproduce.protocol import Protocol
from so2net_training.synthesis.digits import generate_drawn_digits
from so2net_training.tasks.classification.fit import fit_classifier
from so2net_training.tasks.classification.recognizer import Recognizer
from so2net_training.trainer.bases import fit_autoencoder, fit_coupled, rotate_randomly
from so2net_training.trainer.loop import optimize_network

type Results = dict[str, Any]

SAMPLE_COUNTS = (10, 50, 100, 500, 2000, 12000)
DIGIT_RECIPES = {"R": "paper/mnist-rotated", "NR": "paper/mnist-upright"}


@dataclass(frozen=True)
class Run:
    """`regime` is the training regime (R or NR), or the autoencoder (AE or CAE) in the runs for the figures."""

    name: str
    dataset: str
    basis_samples: int | None
    regime: str
    seed: int
    recipe: Recipe
    execute: Callable[[Run, Protocol], Results]

    @property
    def bases(self) -> Bases:
        assert self.recipe.bases
        return self.recipe.bases


def list_table_1_runs(protocol: Protocol) -> Iterator[Run]:
    for (regime, file), seed in itertools.product(DIGIT_RECIPES.items(), protocol.seeds):
        for samples in 12000, 500:
            yield Run("ours", "mnist", samples, regime, seed, protocol.load_recipe(file), _run_coupled)
        yield Run("cnn", "mnist", None, regime, seed, protocol.load_recipe(file), functools.partial(_run_cnn, 16))


def list_centered_runs(protocol: Protocol) -> Iterator[Run]:
    """Table 1's main row with every digit centered exactly, so that MNIST's offset cannot reveal the angle."""
    for (regime, file), seed in itertools.product(DIGIT_RECIPES.items(), protocol.seeds):
        recipe = protocol.load_recipe(file)
        centering = {"classifier": recipe.classifier.model_copy(update={"centring": True})}
        yield Run("centred", "mnist", 12000, regime, seed, recipe.model_copy(update=centering), _run_coupled)


def list_table_2_runs(protocol: Protocol) -> Iterator[Run]:
    recipe = protocol.load_recipe("paper/fashion")
    for regime, seed in itertools.product(("R", "NR"), protocol.seeds):
        yield Run("ours", "fashion", 20000, regime, seed, recipe, _run_classifier)
        yield Run("cnn", "fashion", None, regime, seed, recipe, functools.partial(_run_cnn, 32))


def list_figure_runs(protocol: Protocol) -> Iterator[Run]:
    counts = SAMPLE_COUNTS[1::2] if protocol.quick else SAMPLE_COUNTS
    for seed, kind, samples in itertools.product(protocol.seeds, ("AE", "CAE"), counts):
        yield Run("basis", "mnist", samples, kind, seed, protocol.load_recipe("paper/random-start"), _run_basis_quality)


def list_translation_runs(protocol: Protocol) -> Iterator[Run]:
    yield Run("translations", "mnist", 12000, "AE", 0, protocol.load_recipe("paper/translations"), _run_translations)


def list_shift_runs(protocol: Protocol) -> Iterator[Run]:
    rotated = protocol.load_recipe("paper/fields")
    recipes = {"shift-invariant": rotated.model_copy(update={"augmentation": None}), "shift-invariant-turned": rotated}
    for seed, (row, recipe) in itertools.product(protocol.seeds, recipes.items()):
        yield Run(row, "fashion", None, "NR", seed, recipe, _run_classifier)


def list_large_runs(protocol: Protocol) -> Iterator[Run]:
    for seed in protocol.seeds:
        yield Run("large", "mnist", 12000, "R", seed, protocol.load_recipe("paper/large"), _run_coupled)


EXPERIMENTS = {
    "table1": list_table_1_runs,
    "centred": list_centered_runs,
    "table2": list_table_2_runs,
    "figures": list_figure_runs,
    "translations": list_translation_runs,
    "shifts": list_shift_runs,
    "large": list_large_runs,
}


def _train_recognizer(run: Run, protocol: Protocol, *, coupled: bool, regime: str) -> Recognizer:
    dataset, samples = run.dataset, run.basis_samples
    recognizer = Recognizer(run.recipe, (1, 28, 28), 10).to(protocol.device)
    if samples and recognizer.coupled:
        # As in the paper, the basis is learned from MNIST-rot for digits, and from Fashion-MNIST for clothing.
        images, _ = protocol.get_training_set(dataset, "R" if dataset == "mnist" else "NR")
        images = recognizer.center_images(images[torch.randperm(len(images))[:samples]])
        basis = recognizer.coupled.full_basis
        if coupled:
            fit_coupled(recognizer.coupled, images, run.bases)
        else:
            autoencoder = Autoencoder(basis, run.bases.products).to(protocol.device)
            fit_autoencoder(autoencoder, images, run.bases, rotate_randomly)
    else:
        images = protocol.get_training_set(dataset, regime)[0][:1000]
    recognizer.fit_input_scale(images / 255)
    fit_classifier(recognizer, run.recipe, *protocol.get_training_set(dataset, regime))
    return recognizer.eval()


@torch.no_grad()
def _measure_accuracy(run: Run, protocol: Protocol, row: str, classify: Callable[[Tensor], Tensor]) -> Results:
    results = {}
    for test, (images, labels) in protocol.get_test_sets(run.dataset).items():
        predicted = torch.cat([classify(batch) for batch in images.split(250)]).argmax(1)
        results[f"{row} {test}"] = 100 * (predicted == labels).sum().item() / len(labels)
    return results


def _count_parameters(network: nn.Module) -> Results:
    return {"parameters": sum(parameter.numel() for parameter in network.parameters())}


def _run_coupled(run: Run, protocol: Protocol) -> Results:
    recognizer = _train_recognizer(run, protocol, coupled=True, regime=run.regime)

    def classify_resized(mode: str, images: Tensor) -> Any:
        return recognizer(nn.functional.interpolate(halve_resolution(images), 28, mode=mode).clamp(0, 1))[0]

    rows: dict[str, Callable[[Tensor], Tensor]] = {run.name: lambda images: recognizer(images)[0]}
    if run.name == "ours":
        rows["coupled"] = lambda images: recognizer(halve_resolution(images))[0]
        rows["scaled"] = functools.partial(classify_resized, "bilinear")
        rows["scaled-bicubic"] = functools.partial(classify_resized, "bicubic")
    scores = (_measure_accuracy(run, protocol, row, classify) for row, classify in rows.items())
    return functools.reduce(dict.__or__, scores, _count_parameters(recognizer.classifier))


def _run_classifier(run: Run, protocol: Protocol) -> Results:
    recognizer = _train_recognizer(run, protocol, coupled=False, regime=run.regime)
    results = _count_parameters(recognizer.classifier) | _measure_accuracy(
        run, protocol, run.name, lambda x: recognizer(x)[0]
    )
    if run.recipe.classifier.fields:
        shifted_scores = _measure_accuracy(
            run, protocol, run.name, lambda x: recognizer(x.roll((9, -13), (2, 3)).rot90(1, (2, 3)))[0]
        )
        results |= {
            f"{run.name} shifted": shifted_scores[f"{run.name} NR"],
            f"{run.name} R-shifted": shifted_scores[f"{run.name} R"],
        }
    return results


def _run_cnn(width: int, run: Run, protocol: Protocol) -> Results:
    network = create_baseline_cnn(width).to(protocol.device)
    images, labels = protocol.get_training_set(run.dataset, run.regime)
    network.to(memory_format=torch.channels_last)  # Several times faster on a CPU.
    schedule = Schedule(steps=min(run.recipe.classifier.steps, 4000), batch=64, learning_rate=4e-3, weight_decay=0.1)

    def compute_loss(indices: Tensor) -> Tensor:
        return nn.functional.cross_entropy(network(images[indices] / 255), labels[indices], label_smoothing=0.1)

    optimize_network(network, compute_loss, len(images), schedule, "CNN")
    return _count_parameters(network) | _measure_accuracy(run, protocol, "cnn", network)


def _run_basis_quality(run: Run, protocol: Protocol) -> Results:
    recognizer = _train_recognizer(run, protocol, coupled=run.regime == "CAE", regime="R")
    assert recognizer.coupled
    basis, (images, _) = recognizer.coupled.full_basis, protocol.get_test_sets("mnist")["R"]
    with torch.no_grad():
        rotator, angles = Rotator(basis, 1, keep_residual=False).to(protocol.device), sample_angles(images)
        rotated = rotator(images, angles[:, 0].rad2deg(), images.new_zeros(1, 1, 1, 1))
        # Synthetic digits, as the published figure must not redistribute MNIST's.
        drawn = generate_drawn_digits(4, run.recipe.normalization, np.random.default_rng(3))
        examples, steps = to_tensors(drawn, protocol.device)[0] / 255, torch.arange(0, 360, 30, device=protocol.device)
        series = rotator(examples.repeat_interleave(12, dim=0), steps.repeat(4).float(), images.new_zeros(1, 1, 1, 1))
        return {
            "reconstruction": (basis.reconstruct(basis(images)) - images).square().mean().item(),
            "rotation": (rotated - rotate_batch(images, angles)).square().mean().item(),
            "accuracy": _measure_accuracy(run, protocol, "ours", lambda x: recognizer(x)[0])["ours R"],
            "gallery": basis.compute_vectors()[:, : basis.channels].unflatten(2, (28, 28)).cpu().numpy(),
            "series": series.reshape(4, 12, 28, 28).cpu().numpy(),
        }


def _run_translations(run: Run, protocol: Protocol) -> Results:
    group = translations(16)
    basis = Basis(group, [1] * group.types, (1, 16, 16))
    autoencoder = Autoencoder(basis, run.bases.products).to(protocol.device)
    # Digits have almost no energy at the highest frequencies, so learning those needs added noise.
    crops = protocol.get_training_set("mnist", "R")[0][..., 6:22, 6:22]
    images = crops // 2 + torch.randint_like(crops, 128)

    def shift_randomly(batch: Tensor) -> tuple[Tensor, Tensor]:
        shifts = torch.randint(16, (len(batch), 2, 1), device=batch.device)
        rows, columns = ((torch.arange(16, device=batch.device) - shifts) % 16).unbind(1)
        shifted = batch.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None], 3)
        return shifted, shifts[..., 0] * (torch.pi / 8)

    fit_autoencoder(autoencoder, images, run.bases, shift_randomly)
    vectors = basis.compute_vectors().detach().unflatten(2, (16, 16)).cpu()
    # A type's vector should be the plane wave of its frequency. Its phase is arbitrary, so compare energies.
    energy = torch.fft.fft2(torch.complex(vectors[:, 0], -vectors[:, 1])).abs().square()
    down, right = group.frequencies.long().cpu().T
    fractions = energy[torch.arange(group.types), down, right] / energy.sum(dim=(1, 2))
    return {
        "shares": fractions.numpy(),
        "gallery": vectors[:, 0].numpy(),
        "frequencies": group.frequencies.cpu().numpy(),
    }
