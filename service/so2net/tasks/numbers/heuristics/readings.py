"""Scores how well a figure matches one of a model's classes, at each angle that its page may have.

Scores are log-likelihoods, with 0 as the best. An array of [columns] has one for each angle of the poses, and a last
one, SCATTERED, for a figure that has an angle of its own.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.strokes.rendering import render_strokes
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.classification.poses import compute_angle_prior, get_pose_degrees, get_pose_phases, run_in_batches
from so2net.tasks.classification.predictions import estimate_inference_work
from so2net.tasks.detection.instances import Instance
from so2net.tasks.numbers.heuristics.letters import digit_and_letter_poses, letter_log_odds
from so2net.types import Array

SCATTERED = -1
# Most digits lean within about LEAN degrees of their page's angle. The share LOOSE of them lean by up to about
# LOOSE_LEAN.
LEAN, LOOSE, LOOSE_LEAN = 10, 0.15, 25
# A digit fits its page perfectly if that angle is at least this share as likely as its best.
NEAR_ITS_BEST = 0.4
# For a real digit, the other classes get less probability than this. For half a digit or two that touch, they get far
# more.
SURE = 0.01
# The cost for each unit by which the log of that probability is higher.
UNSURE_COST = 0.7
# Clarity is the mean of two parts. One rises from 0 to 1 as the other classes' probability falls from SURE to this.
CLEAR = 0.0005
# The other rises as the page's angle goes from BLURRED to SHARP times as likely as by chance.
BLURRED, SHARP = 3, 8
# The score of a mark that is no digit, and that of a perfect digit at an angle of its own.
NO_DIGIT, OWN_ANGLE = -5.0, -1.6
# The network sees a figure shrunk and thickened, and may take a whole word for a digit. So a figure pays for being more
# than this many times as wide as it is high.
WIDEST = 1.05
# It also pays OUTLINE_COST for each radius by which its outline is longer than LONGEST_OUTLINE radii.
LONGEST_OUTLINE, OUTLINE_COST = 9.5, 0.7
# A figure pays for seeming longer than this many digits. A narrow 8 reaches it, and the network reads a long row as a
# 1.
MOST_DIGITS = 2.1
# The network is less sure of fat strokes. So they are thinned to this share of the way from the model's thinnest pen to
# its fattest.
PEN = 0.4
# In oversampled pixels a side.
MOST_THINNING = 5
# A straight bar that fits no angle this well is read again, as a clean stroke.
DOUBTED = -2.5
_BATCH = 64


class Letter(NamedTuple):
    """What the letter network makes of a mark. Both are [columns]."""

    log_odds: Array
    """Of a letter against a digit."""
    fits: Array
    """How well each angle fits it as a letter."""


@dataclass(slots=True, eq=False)
class Reading:
    figure: Instance
    poses: Array
    """[classes, angles]."""
    fits: Array
    """[columns]: how well its shape matches a digit."""
    scores: Array
    """[columns]: the same, but never far below NO_DIGIT, as the figure may be something else."""
    clarity: Array
    """[columns], 0 to 1. Many letters and fragments fit perfectly, but few are as clear as most digits."""
    letter: Letter | None = None
    """Only for a whole mark, and only if the model reads digits."""


@dataclass(frozen=True)
class Reader:
    model: ClassificationModel
    max_tilt: float | None

    def __call__(self, figures: Sequence[Instance]) -> list[Reading]:
        return self._read(figures, [figure.region.weights for figure in figures])

    def with_letters(self, marks: Sequence[Instance]) -> list[Reading]:
        """Also asks the letter network."""
        inks = [mark.region.weights for mark in marks]
        return self._read(marks, inks, letters=self.model.reads_digits)

    def with_bars_as_strokes(self, readings: list[Reading]) -> list[Reading]:
        """A 1 that was gone over several times is a ragged bar, which the network takes for a blot."""
        figures, readings = [each.figure for each in readings], list(readings)
        bars = [i for i, each in enumerate(readings) if each.fits[SCATTERED] < DOUBTED and each.figure.is_bar()]
        as_strokes = self._read([figures[i] for i in bars], [figures[i].render_stroke() for i in bars])
        for index, reading in zip(bars, as_strokes, strict=True):
            readings[index] = reading
        return readings

    def _read(self, figures: Sequence[Instance], inks: list[Array], *, letters: bool = False) -> list[Reading]:
        readings: list[Reading] = []
        manifest, (thinnest, fattest) = self.model.manifest, self.model.manifest.normalization.pen
        settings = manifest.normalization.model_copy(update={"pen": (thinnest, thinnest + PEN * (fattest - thinnest))})
        charge_work(len(inks) * (320 + 150 * letters + estimate_inference_work(self.model)))
        for start in range(0, len(inks), _BATCH):
            images = []
            for ink in inks[start : start + _BATCH]:
                charge_work(0.025 * ink.size)
                images.append(render_strokes(ink, manifest.size, settings, [], MOST_THINNING))
            batch = np.stack(images)[:, None]
            for probabilities, poses, extras in run_in_batches(self.model, batch, range(len(images))):
                some, count = figures[len(readings) : len(readings) + len(poses)], poses.shape[2]
                doubts = manifest.doubts * probabilities.min(axis=1) * len(manifest.labels)
                if "unfamiliarity" in extras:
                    doubts = np.where(extras["unfamiliarity"] > 1, 0.9, 0)
                fits, clarity = self._fits_and_clarity(poses, doubts)
                fits -= _disproportion(some, count) if manifest.upright else 0
                scores = np.logaddexp(fits + own_angle_costs(count), NO_DIGIT)
                readings += map(Reading, some, poses, fits, scores, clarity * np.exp(fits), strict=True)
            if letters:
                for reading, letter in zip(readings[start:], _letters(batch), strict=True):
                    reading.letter = letter
        return readings

    def own_angles(self, count: int) -> Array:
        """The prior over the angle of a figure that shares it with no others."""
        return compute_angle_prior(count, 180 if self.max_tilt is None else self.max_tilt)

    def _fits_and_clarity(self, poses: Array, doubts: Array) -> tuple[Array, Array]:
        count = poses.shape[2]
        on_a_page = poses @ leaning(tuple(get_pose_degrees(count)), count)
        alone = (poses @ self.own_angles(count)).sum(axis=1, keepdims=True)
        ranked, total = np.sort(on_a_page, axis=1), on_a_page.sum(axis=1)
        # Hesitating between two classes, such as 1 and 7, costs half as much as hesitating among all of them.
        wavering = np.sqrt(ranked[:, :-1].sum(axis=1) * (ranked[:, :-2].sum(axis=1) + SURE * total / 3)) / (
            total + 1e-30
        )
        at_that_angle = np.hstack([total / total.max(axis=1, keepdims=True) / NEAR_ITS_BEST, alone]).clip(0.01, 1)
        # A scattered 6 could always be a 9, so in that column only the probability of no class counts against it.
        unsure = np.hstack([wavering, doubts[:, None]]).clip(SURE, 1)
        fits: Array = np.log(at_that_angle * (1.02 - doubts[:, None]) / 1.02) - UNSURE_COST * np.log(unsure / SURE)
        of_class = np.log(SURE * total / (ranked[:, :-1].sum(axis=1) + 1e-30) + 1e-30) / np.log(SURE / CLEAR)
        of_angle = (total - BLURRED) / (SHARP - BLURRED)
        return fits, np.pad((of_class.clip(0, 1) + of_angle.clip(0, 1)) / 2, ((0, 0), (0, 1)))


def _letters(images: Array) -> Iterator[Letter]:
    poses = digit_and_letter_poses(images)
    count, anywhere = poses.shape[2], letter_log_odds(poses)[:, None]
    digit, letter = (poses @ leaning(tuple(get_pose_degrees(count)), count)).swapaxes(0, 1) + np.float32(0.01)
    # A letter at some other angle is still no digit. That keeps an upside-down L from passing for a 7.
    log_odds = np.log((letter + poses[:, 1].sum(axis=1, keepdims=True)) / digit)
    fits = np.log(letter / letter.max(axis=1, keepdims=True))
    return map(
        Letter, np.hstack([log_odds, anywhere]), np.pad(fits, ((0, 0), (0, 1)), constant_values=OWN_ANGLE), strict=True
    )


def own_angle_costs(count: int) -> Array:
    """[columns], for poses of so many angles."""
    return np.append(np.zeros(count), OWN_ANGLE)


def _disproportion(figures: Sequence[Instance], count: int) -> Array:
    """[figures, columns]: the cost of being wider than a digit, or of having a longer outline."""
    turns = get_pose_phases(count)[: count // 2]
    along = (np.concatenate([each.outline for each in figures])[:, None] * turns).real
    starts = np.cumsum([0, *(len(each.outline) for each in figures[:-1])])
    widths = np.maximum.reduceat(along, starts) - np.minimum.reduceat(along, starts) + 2
    too_wide = np.maximum(widths / np.roll(widths, count // 4, axis=1) - WIDEST, 0)
    too_long = np.maximum([[each.perimeter / each.radius - LONGEST_OUTLINE] for each in figures], 0)
    as_a_row = np.maximum([[each.estimate_digit_count() - MOST_DIGITS] for each in figures], 0)
    costs: Array = 3 * np.hstack([too_wide, too_wide, np.zeros_like(too_long)]) + OUTLINE_COST * too_long + 5 * as_a_row
    return costs


@functools.lru_cache(maxsize=64)
def leaning(page_angles: tuple[float, ...], count: int) -> Array:
    """[angles of a digit, `page_angles`]: how many times as likely the first is as by chance."""
    leans = (get_pose_degrees(count)[:, None] - page_angles + 180) % 360 - 180
    tight, loose = (np.exp(-0.5 * (leans / width) ** 2) for width in (LEAN, LOOSE_LEAN))
    weights: Array = (1 - LOOSE) * tight / tight.mean(axis=0) + LOOSE * loose / loose.mean(axis=0)
    return weights.astype(np.float32)
