"""Trains the small network that tells letters from digits: `python -m so2net_training.letters`.

A digit model gives a digit for almost any letter. This network has seen both, so the engine asks it for a second
opinion. It belongs to the service and not to a bundle, so this command replaces its `letters.onnx`.
"""

import string

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from so2net.io.atomic import write_atomically
from so2net.preprocessing.settings import Normalization
from so2net.tasks.numbers.heuristics.letters import GRAPH
from so2net.types import Array
from so2net_training.datasets.public import Examples, load_public_dataset
from so2net_training.datasets.tensors import select_device
from so2net_training.export.onnx_graph import Graph, export_graph
from so2net_training.models.classifier import POSE_ANGLES
from so2net_training.recipe import SHIPPED_RECIPES, Recipe, read_recipe
from so2net_training.synthesis import digits as synthetic
from so2net_training.synthesis.letter_forms import LETTER_FORMS
from so2net_training.synthesis.printing import render_text
from so2net_training.tasks.classification.fit import fit_encoder, fit_recognizer
from so2net_training.tasks.classification.recognizer import Recognizer

# Each character is a class of its own in training, which is easier to learn than two classes of many shapes.
# Characters that touch make one mark, so there is also a class for such digits, and one for such letters.
DIGIT_CLASSES = [*string.digits, "digits"]
PRINTED_LETTERS = [*string.ascii_uppercase, *"abdefghkmnpqrtuy+?#&"]
CLASSES = [*DIGIT_CLASSES, *PRINTED_LETTERS, "letters"]
# The last so many of MNIST's training digits are left out, so that the engine's thresholds can be set on them.
HELD_OUT = 6000
RECIPE, IMAGES = SHIPPED_RECIPES / "engine" / "letters.toml", 120_000


class DigitOrLetter(nn.Module):
    """Images to probabilities [batch, 2, angles]: of a digit at each angle, and then of a letter."""

    kinds: Tensor

    def __init__(self, recognizer: Recognizer) -> None:
        super().__init__()
        self.classifier = recognizer.classifier
        is_digit = torch.arange(len(CLASSES)) < len(DIGIT_CLASSES)
        self.register_buffer("kinds", torch.stack([is_digit, ~is_digit]).float())

    def forward(self, image: Tensor) -> Tensor:
        poses: Tensor = self.classifier(image).reshape(-1, len(CLASSES) * POSE_ANGLES).softmax(dim=1)
        return self.kinds @ poses.reshape(-1, len(CLASSES), POSE_ANGLES)


def characters(digits: Examples, count: int, settings: Normalization, rng: Generator) -> Examples:
    """About `count` images, half of them digits. Digits and letters are made in the same ways, except for MNIST's."""

    def made(title: str, share: float, names: list[str], draw: synthetic.Draw[str]) -> Examples:
        chosen = rng.choice(names, round(share * count)).tolist()
        labels = np.array([CLASSES.index(name) for name in chosen])
        return synthetic.generate_examples(title, labels, lambda index: draw(chosen[index], rng), settings, rng)

    def touching(name: str, rng: Generator) -> Array:
        length, alphabet = rng.choice([2, 2, 2, 3]), string.digits if name == "digits" else string.ascii_letters
        if rng.random() < 0.4:
            return render_text("".join(rng.choice([*alphabet], length)), rng, spacing=rng.uniform(-0.16, -0.04))
        if name == "digits" and rng.random() < 0.7:
            return _side_by_side(
                [cv2.resize(each, None, fx=3, fy=3) for each in rng.choice(digits.images, length)], rng
            )
        if name == "digits":
            return _side_by_side([synthetic.draw_digit(each, rng) for each in rng.integers(10, size=length)], rng)
        return _side_by_side([_draw_letter(each, rng) for each in rng.choice([*LETTER_FORMS], length)], rng)

    return (
        synthetic.generate_restyled_digits(digits, round(0.24 * count), settings, rng)
        + synthetic.generate_drawn_digits(round(0.12 * count), settings, rng)
        + synthetic.generate_printed_digits(round(0.08 * count), settings, rng)
        + made("Drawn letters", 0.25, [*LETTER_FORMS], _draw_letter)
        + made("Printed letters", 0.19, PRINTED_LETTERS, render_text)
        + made("Touching", 0.12, ["digits", "digits", "letters"], touching)
    )


def _draw_letter(letter: str, rng: Generator) -> Array:
    return synthetic.draw_form(LETTER_FORMS[letter], rng)


def _side_by_side(pictures: list[Array], rng: Generator) -> Array:
    """Light-on-black pictures of one height, each pushed against the one before it until their ink overlaps."""
    height = len(pictures[0])
    row, left = np.zeros((height, height * (len(pictures) + 1)), np.uint8), 0
    for picture in pictures:
        both = (row > 127).any(axis=1) & (picture > 127).any(axis=1)
        ends, starts = row.shape[1] - (row[both, ::-1] > 127).argmax(axis=1), (picture[both] > 127).argmax(axis=1)
        left = max(int((ends - starts).max(initial=0) - rng.integers(1, 5)), left)
        np.maximum(row[:, left : left + height], picture, out=row[:, left : left + height])
    return np.pad(row[:, : left + height], height // 4)


def train_letters(recipe: Recipe, count: int) -> bytes:
    """The ONNX graph, trained on about `count` images."""
    rng, digits = np.random.default_rng(recipe.seed), load_public_dataset("mnist", "train")
    digits = digits[: -min(HELD_OUT, len(digits) // 2)]
    training, validation = (characters(digits, each, recipe.normalization, rng) for each in (count, count // 20))
    torch.manual_seed(recipe.seed)
    recognizer = Recognizer(recipe, training.shape, len(CLASSES)).to(select_device())
    fit_encoder(recognizer, recipe, training)
    fit_recognizer(recognizer, recipe, training, validation)
    graph = Graph(DigitOrLetter(recognizer).cpu().eval(), training.shape, ["poses"])
    content: bytes = export_graph("letters", graph).SerializeToString()
    return content


if __name__ == "__main__":
    write_atomically(GRAPH, train_letters(read_recipe(str(RECIPE)), IMAGES))
