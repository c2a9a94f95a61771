"""Reads a page: which way is up, how its lines run, and which of its marks are digits."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from so2net.cancellation import check_cancelled
from so2net.preprocessing.budget import charge_work
from so2net.tasks.classification.poses import compute_angle_prior, get_pose_degrees
from so2net.tasks.detection.instances import Instance
from so2net.tasks.detection.lines import (
    compute_height_costs,
    compute_reading_direction,
    estimate_line_angle,
    group_into_lines,
    group_into_words,
)
from so2net.tasks.numbers.heuristics.candidates import Candidates, Chosen
from so2net.tasks.numbers.heuristics.letters import SURELY_A_LETTER
from so2net.tasks.numbers.heuristics.punctuation import Sign, find_signs
from so2net.tasks.numbers.heuristics.readings import NO_DIGIT, OWN_ANGLE, SCATTERED, Reader, Reading, leaning
from so2net.tasks.numbers.heuristics.words import Word, tell_digits
from so2net.tasks.numbers.heuristics.writing import Writing
from so2net.tasks.queries import Layout
from so2net.types import Array

# The prior odds that the digits are scattered, each at its own angle, against their forming a page.
SCATTERED_ODDS = 0.15
# A page's prior is divided among about this many angles that can be told apart.
DISTINCT_ANGLES = 7
# The spread of a page's angle, in degrees. People hold a page straighter than they write one digit.
USUAL_TILT = 10
# Two neighbouring marks add SIDE_BY_SIDE to the log odds of the angles at which they stand side by side, and
# CLOSE_BY_CHANCE to those of scattered digits.
SIDE_BY_SIDE, CLOSE_BY_CHANCE = 2, 0.4
# A mark as long as several digits adds this much to the angles at which it lies level, for each digit after the first.
ALONG_A_CLUMP = 5
# With fewer marks than this, the vote on the angle is unreliable until touching digits have been cut apart.
FEW_MARKS = 6
# The cost of touching the picture's edge. It is low for a digit, as all do in a tight crop, and higher for a straight
# stroke.
CUT_OFF, STROKE_CUT_OFF = 0.5, 1.8
# A mark at the edge pays STRANGER more if the log of its size or pen width exceeds the others' by UNLIKE. It is then
# probably a shadow, or a corner of the desk.
STRANGER, UNLIKE = 8, 0.55
# A scattered mark has no word around it to help. It counts as a digit if it fits this well.
FITS_ALONE = -2.6
# What a clarity of 1 adds to the log odds of a digit against a letter.
CLARITY = 2
# Above these log odds, a letter counts as evidence for the angle at which it is upright.
PLAIN_LETTER = 1
# The most marks in a number whose minus could outvote its digits.
SHORT_NUMBER = 4
# A picture with many marks counts as writing if, of a SAMPLE of them, more than CLEAR_SHARE fit as well as CLEAR_FIT.
SAMPLE, CLEAR_SHARE, CLEAR_FIT = 24, 0.25, -0.5


class Character(NamedTuple):
    reading: Reading
    fit: float
    is_digit: bool
    parts: tuple[Instance, ...]
    """The marks that were joined to make it."""
    sign: str = ""
    """The point, minus or the like that stands before it."""

    def body(self, direction: complex) -> Instance:
        """Without a flat mark that was joined to it, which may really be a point or a dash."""
        whole = self.reading.figure
        tall = [
            each
            for each in self.parts
            if each.compute_extent(direction).imag > 0.4 * whole.compute_extent(direction).imag
        ]
        return tall[0] if len(tall) == 1 else whole


@dataclass
class Page:
    lines: list[list[Character]]
    angle: float | None
    """Degrees counter-clockwise. None if each digit has its own."""
    column: int = SCATTERED

    def evidence(self) -> float:
        """For this angle: from the digits, and from the marks that are plainly letters when seen at it."""
        characters = [each for line in self.lines for each in line]
        letters = [each.reading.letter for each in characters if each.reading.letter and not each.is_digit]
        fits = [each.fit for each in characters if each.is_digit]
        fits += [float(each.fits[self.column]) for each in letters if each.log_odds[self.column] > PLAIN_LETTER]
        return sum(max(fit - OWN_ANGLE, 0) for fit in fits)


def may_hold_digits(reader: Reader, marks: list[Instance]) -> bool:
    """A quick test on a sample of the marks. In a texture or a scene, few marks are curved and clearly a digit."""
    curved = [each for each in marks if each.is_curved()]
    if len(marks) < SAMPLE:
        return True
    sample = reader(curved[:: len(curved) // SAMPLE + 1])
    return sum(each.fits[SCATTERED] > CLEAR_FIT for each in sample) > CLEAR_SHARE * len(sample)


def read_page(reader: Reader, writing: Writing, layout: Layout) -> Page:
    if not writing.marks:
        return Page([], None)
    candidates = Candidates(reader, writing.marks)
    page = _at_its_likeliest_angle(reader, candidates, layout)
    if not reader.model.reads_digits:
        return page
    if layout != "scattered" and (negative := _as_a_short_negative_number(candidates)):
        return negative
    signs = _signs_on(page, writing)
    return _with_signs(candidates, page.column, signs) if signs else page


def _as_a_short_negative_number(candidates: Candidates) -> Page | None:
    """Beside so few digits, a minus can sway the vote as a 1 on its side. So the page is also tried upright."""
    if not 1 < len(marks := candidates.marks) <= SHORT_NUMBER:
        return None
    signs = list(find_signs([sorted(marks, key=lambda each: each.center.real)], marks, direction=1))
    if not (signs and signs[0].left is None and signs[0].text == "-"):
        return None
    page = _with_signs(candidates, 0, signs)
    return page if all(each.is_digit and each.fit > OWN_ANGLE for line in page.lines for each in line) else None


def _signs_on(page: Page, writing: Writing) -> list[Sign]:
    if page.angle is None:
        return []
    direction = compute_reading_direction(page.angle)
    lines = [[each.body(direction) for each in line] for line in page.lines]
    # A 4 with a small top has the shape of a plus. Only the letter network can tell them apart.
    readings = (each.reading for line in page.lines for each in line)
    likely_digits = {each.figure for each in readings if each.letter and each.letter.log_odds[page.column] < 0}
    found = find_signs(lines, writing.marks + writing.specks, direction)
    return [sign for sign in found if sign.text != "+" or likely_digits.isdisjoint(sign.marks)]


def _with_signs(candidates: Candidates, column: int, signs: list[Sign]) -> Page:
    """A sign may have been read as a digit, or as a part of one. So the digits are chosen again without the signs."""
    chosen = candidates.best(column, {mark for sign in signs for mark in sign.marks})
    page = _arranged(chosen, column, get_pose_degrees(candidates.angles))
    direction = compute_reading_direction(page.angle or 0)
    digits = {None, *(each.body(direction) for line in page.lines for each in line if each.is_digit)}
    texts = {sign.right: sign.text for sign in signs if sign.left in digits}
    page.lines = [[each._replace(sign=texts.get(each.body(direction), "")) for each in line] for line in page.lines]
    return page


def _at_its_likeliest_angle(reader: Reader, candidates: Candidates, layout: Layout) -> Page:
    marks = candidates.marks
    count, degrees = candidates.angles, get_pose_degrees(candidates.angles)
    prior = _log_prior(count, layout if reader.model.manifest.upright else "scattered", reader.max_tilt)
    closeness = _closeness([(marks[one], marks[other]) for one, other, _ in candidates.pairs], degrees)
    closeness += _along_clumps(marks, degrees)

    def likeliest() -> int:
        best = int((candidates.votes() + prior + closeness).argmax())
        return SCATTERED if best == count else best

    for _ in range(2):  # Parting digits may change the angle, and at the new one others may need parting.
        column = likeliest()
        candidates.add_splits(
            column,
            None if column == SCATTERED or len(marks) < FEW_MARKS else compute_reading_direction(degrees[column]),
        )
    column = likeliest()
    page = _arranged(candidates.best(column), column, degrees)
    if not page.evidence():  # With nothing read, drop the preference for upright and try again.
        prior = np.minimum(prior, np.median(prior[np.isfinite(prior)]))
        if (other := likeliest()) != column:
            column, page = other, _arranged(candidates.best(other), other, degrees)
    if column == SCATTERED:
        return page
    opposite = (column + count // 2) % count
    if all(each.is_digit for line in page.lines for each in line):
        is_upside_down = _odds_upside_down(page, prior[:-1]) > 0
        return _arranged(candidates.best(opposite), opposite, degrees) if is_upside_down else page
    # E, L and T are better digits upside down, which sways the vote. So the two angles are compared again.
    turned = _arranged(candidates.best(opposite), opposite, degrees)
    return turned if turned.evidence() + prior[opposite] > page.evidence() + prior[column] else page


def _odds_upside_down(page: Page, log_prior: Array) -> float:
    """The log odds that the page is upside down.

    If all its digits read both ways, small hints decide, so this uses the lines' exact angle.
    """
    count, angle = len(log_prior), page.angle or 0
    here, opposite = np.interp([angle, angle + 180], get_pose_degrees(count), np.exp(log_prior), period=360)
    if not page.lines or not opposite:
        return -np.inf
    poses = np.array([each.reading.poses.sum(axis=0) for line in page.lines for each in line])
    both_ways = np.log(poses @ leaning((angle, angle + 180), count) + 0.02).sum(axis=0)
    return float(both_ways[1] - both_ways[0] + np.log(opposite / max(here, 1e-9)))


def _arranged(chosen: list[Chosen], column: int, degrees: Array) -> Page:
    charge_work(60 * len(chosen))
    figures, page = [each.reading.figure for each in chosen], Page([], None, column)
    fits = np.array([each.reading.fits[column] - each.cost for each in chosen]) - _edge_costs(figures)
    letters = np.array([each.letter_log_odds for each in chosen])
    if column != SCATTERED:
        likely = [figure for figure, fit in zip(figures, fits, strict=True) if fit > NO_DIGIT]
        page.angle = estimate_line_angle(likely, float(degrees[column]))
    direction = compute_reading_direction(page.angle or 0)
    lines = group_into_lines(figures, direction)
    if column == SCATTERED:
        are_digits = [((fits[line] > FITS_ALONE) & (letters[line] < SURELY_A_LETTER)).tolist() for line in lines]
    else:
        clarities: Array = np.array([each.reading.clarity[column] for each in chosen])
        likeness = fits + CLARITY * clarities
        words = [group_into_words(line, figures, direction) for line in lines]
        for word in itertools.chain.from_iterable(words):
            check_cancelled()
            likeness[word] -= compute_height_costs([figures[i] for i in word], direction)
        are_digits = tell_digits([[Word(likeness[word], letters[word]) for word in line] for line in words])
    for line, told in zip(lines, are_digits, strict=True):
        page.lines.append(
            [Character(chosen[i].reading, fits[i], each, chosen[i].parts) for i, each in zip(line, told, strict=True)]
        )
    return page


def _edge_costs(figures: list[Instance]) -> Array:
    are_cut_off = np.array([each.is_truncated() for each in figures], bool)
    costs: Array = np.zeros(len(figures))
    if are_cut_off.any():
        sizes = np.log([(each.radius, each.estimate_stroke_width()) for each in figures])
        usual = np.median(sizes[~are_cut_off], axis=0) if (~are_cut_off).sum() > 1 else sizes
        costs = np.where([each.is_curved(0.3) for each in figures], CUT_OFF, STROKE_CUT_OFF)
        costs = are_cut_off * (costs + STRANGER * (sizes - usual > UNLIKE).any(axis=1))
    return costs


def _log_prior(count: int, layout: Layout, max_tilt: float | None) -> Array:
    """[columns]."""
    angles = compute_angle_prior(count, max_tilt, USUAL_TILT)
    of_pages = angles / angles.mean() / DISTINCT_ANGLES * (layout != "scattered")
    with np.errstate(divide="ignore"):
        logs: Array = np.log(np.append(of_pages, [SCATTERED_ODDS * (layout != "lines")]))
    return logs


def _closeness(pairs: list[tuple[Instance, Instance]], degrees: Array) -> Array:
    """[columns]: the log odds that neighbouring marks add to each angle.

    A single pair adds none, as it may be one digit.
    """
    offsets = [one.center - other.center for one, other in pairs if 0.5 < one.radius / other.radius < 2]
    if len(offsets) < 2:
        return np.zeros(len(degrees) + 1)
    return np.append(SIDE_BY_SIDE * _levelness(offsets, degrees).sum(axis=0), [CLOSE_BY_CHANCE * len(offsets)])


def _along_clumps(marks: list[Instance], degrees: Array) -> Array:
    """[columns]: the log odds that marks as long as several digits add to the angles at which they lie level."""
    clumps = [each for each in marks if each.estimate_digit_count() > 1]
    lengths = np.array([each.estimate_digit_count() - 1 for each in clumps])
    return np.append(ALONG_A_CLUMP * lengths @ _levelness([each.axis for each in clumps], degrees), [0])


def _levelness(directions: list[complex], degrees: Array) -> Array:
    """[directions, angles]: 1 where a direction lies level on a page at that angle, and near 0 where it lies across."""
    across = np.sin(np.angle(directions)[:, None] + np.radians(degrees))
    levelness: Array = np.exp(-0.5 * (across / 0.35) ** 2)
    return levelness
