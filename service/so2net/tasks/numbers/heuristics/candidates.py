"""The candidate digits among a page's marks: each mark alone, several marks joined, or one mark cut into several.

Every candidate is scored at every angle that the page may have, as `readings.py` describes.
"""

import math
from collections.abc import Collection
from itertools import compress
from typing import NamedTuple

import numpy as np

from so2net.cancellation import check_cancelled
from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.geometry import compute_weighted_quantile
from so2net.tasks.detection.instances import Instance, find_close_pairs, find_nearest_neighbors
from so2net.tasks.numbers.heuristics.joins import TOO_SMALL, WIDEST_GAP, possible_joins, undersize_cost, usual_radii
from so2net.tasks.numbers.heuristics.readings import NO_DIGIT, SCATTERED, Reader, Reading, own_angle_costs
from so2net.tasks.numbers.heuristics.splits import Segmentation, Splitter
from so2net.tasks.numbers.heuristics.touching import as_touching_digits, run_of_row
from so2net.types import Array

# Marks are joined only if the result scores at least this.
WORST_JOIN = -3.5
# A mark is cut only if its pieces score at least this, on average.
WORST_PART = -3.7
# When digits are told from letters, each piece of a cut mark carries half of its share of the cuts' cost, up to this.
MOST_PART_COST = 0.3
# A bonus for cutting, times the gain in clarity from the whole mark to its least clear piece.
CLEARER = 1.5
# A mark beside one that was cut may belong to a piece of it, if it has under this share of a digit's radius.
LOOSE_STROKE = 0.75
# A mark that may be several digits, if left whole, scores at least this for each digit of its length.
UNREAD = -9
# It also pays this for each unit of the log by which it is larger than the digits around it.
OVERSIZE_COST = 7
# Only neighbours that fit this well are used for that comparison.
SURE_FIT = -0.5
# A straight stroke that is this many times as long as the largest curved mark is a ruled line or an edge, not a 1.
TALLEST_ONE = 1.9
# Joined-up words all look worth cutting, which would waste time. So a page has a budget of pieces that turn out not to
# be digits: PIECES_A_PAGE, plus PIECES_A_DIGIT for each mark that is surely a digit.
PIECES_A_PAGE, PIECES_A_DIGIT = 400, 12
# A mark's pieces count against the budget unless some way of cutting it scores this well for each piece.
PROMISING_PART = -1.5
# In the vote on the page's angle, no mark scores below this for each digit of its length, so a scribble cannot sway it.
NO_OPINION = -4
# The weight of a straight stroke's vote. It is low, since any dash or underline looks like a 1 on its side.
STROKE_VOTE = 0.4
# The weight also falls for a mark under this share of the usual radius.
SMALL = 0.5
# Log odds of a letter. Above the first, a mark votes for the angle at which it is an upright letter. Above the
# second, it is not cut into digits.
VOTES_AS_A_LETTER, NEVER_CUT = 3, 6.5
# Digits that touch often look like a letter. So each piece of a cut mark gets only half of its log odds beyond this.
CLUMP_DOUBT = 2.5
# A stroke may be a dash if it has less than this share of the largest digit's radius.
LONGEST_DASH = 0.65


class Chosen(NamedTuple):
    reading: Reading
    cost: float
    """The cost of its size, and of the joins or cuts that made it."""
    letter_log_odds: float = 0
    parts: tuple[Instance, ...] = ()
    """The marks that were joined to make it."""


class _Joined(NamedTuple):
    marks: list[int]
    chosen: list[Chosen]
    scores: Array


class Candidates:
    def __init__(self, reader: Reader, marks: list[Instance]) -> None:
        self.marks, self._neighbours = marks, find_nearest_neighbors(marks)
        usual, self._least_usual = usual_radii(marks, self._neighbours)
        self.pairs = list(find_close_pairs(marks, self._neighbours, WIDEST_GAP * usual))
        joins = possible_joins(marks, self.pairs, usual)
        readings = reader.with_bars_as_strokes(reader.with_letters(marks) + reader([each.figure for each in joins]))
        self._tallest = max((each.radius for each in marks if each.is_curved(0.3)), default=math.inf)
        self._alone = [self._sized(reading, mark) for mark, reading in enumerate(readings[: len(marks)])]
        # A small mark is more often a stray than a large one is.
        as_strays = NO_DIGIT * np.minimum(0.35 + np.array([each.radius for each in marks]) / self._least_usual, 1)
        self._scores = np.maximum([each.reading.scores - each.cost for each in self._alone], as_strays[:, None])
        self._vote_weights, self._joins = _vote_weights(marks), list[_Joined]()
        for join, reading in zip(joins, readings[len(marks) :], strict=True):
            cost = join.cost + self._sized(reading, join.marks[0]).cost
            scores = np.where(reading.scores > WORST_JOIN, reading.scores - cost, -np.inf)
            joined = Chosen(reading, max(cost, 0) / 2, parts=tuple(marks[each] for each in join.marks))
            self._joins.append(_Joined(list(join.marks), [joined], scores))
        self._reader, self._read_in_vain = reader, 0
        self._splits: dict[int, list[Segmentation]] = {}
        self.angles: int = readings[0].poses.shape[1]

    def _sized(self, reading: Reading, mark: int) -> Chosen:
        charge_work(100)  # Includes the later votes and arrangements.
        figure = reading.figure
        is_a_rule = figure.radius > TALLEST_ONE * self._tallest and figure.estimate_digit_count() == 1
        return Chosen(reading, TOO_SMALL if is_a_rule else undersize_cost(figure, self._least_usual[mark]))

    def votes(self) -> Array:
        """[columns]: the marks' total vote.

        Each mark votes with its best candidate, even if two marks' choices conflict.
        """
        best = self._scores + [each.reading.clarity for each in self._alone]
        for marks, joined, scores in self._joins:
            check_cancelled()
            total: Array = sum((each.reading.clarity for each in joined), scores)
            share = total / len(marks)
            best[marks] = np.maximum(best[marks], share)
        for mark, splits in self._splits.items():
            for parts, scores in splits:
                total = sum((each.clarity for each in parts), scores)
                best[mark] = np.maximum(best[mark], total)
        for mark, (reading, *_) in enumerate(self._alone):
            check_cancelled()
            if reading.letter and reading.letter.log_odds[SCATTERED] > VOTES_AS_A_LETTER:
                best[mark] = reading.letter.fits
            elif not reading.figure.is_curved(0.3) and reading.figure.radius < LONGEST_DASH * self._tallest < math.inf:
                # A short stroke is a 1 at one angle, and as good a dash a quarter turn from there.
                best[mark, :-1] = np.maximum(best[mark, :-1], np.roll(best[mark, :-1], self.angles // 4))
        votes: Array = self._vote_weights @ np.maximum(
            best, [[NO_OPINION * each.estimate_digit_count()] for each in self.marks]
        )
        return votes

    def add_splits(self, column: int, direction: complex | None) -> None:
        """Tries cutting the marks that may be several digits at this angle.

        `direction` is that of the lines, if known.
        """
        sure = [self._sure_radii(number, column) for number in range(len(self.marks))]
        allowed = PIECES_A_PAGE + PIECES_A_DIGIT * sum(each.is_curved() for each in compress(self.marks, sure))
        uncut = (number for number in range(len(self.marks)) if number not in self._splits)
        for number in sorted(uncut, key=lambda each: self.marks[each].estimate_digit_count()):
            charge_work(40)
            reading, others = self._alone[number].reading, self._neighbours[number].tolist()
            around = [radius for other in others for radius in sure[other]]
            touching = as_touching_digits(reading, column, direction, around, self._least_usual[number])
            if touching is None or self._read_in_vain > allowed or self._letter_odds(number, column) > NEVER_CUT:
                continue
            row = direction or run_of_row(reading.figure, (self.marks[other] for other in others))
            self._split(number, touching.radius, row)
            self._join_loose_strokes(number, touching.radius, column)
            whole = np.maximum(reading.fits + own_angle_costs(self.angles), UNREAD)
            self._scores[number] = whole * reading.figure.estimate_digit_count() - OVERSIZE_COST * touching.oversize

    def _letter_odds(self, mark: int, column: int) -> float:
        letter = self._alone[mark].reading.letter
        return float(letter.log_odds[column]) if letter else 0

    def _sure_radii(self, number: int, column: int) -> list[float]:
        """The radii of the digits that were read with confidence in a mark, whole or cut."""
        whole, best = self._alone[number].reading, self._scores[number, column]
        parts = next((parts for parts, scores in self._splits.get(number, ()) if scores[column] > best), [whole])
        return [each.figure.radius for each in parts if max(each.fits[column], each.fits[SCATTERED]) > SURE_FIT]

    def _split(self, number: int, radius: float, direction: complex) -> None:
        splitter = Splitter(self._reader, self.marks[number], radius, direction)
        self._splits[number] = splits = splitter.splits()
        if not any(each.scores.max() > PROMISING_PART * len(each.parts) for each in splits):
            self._read_in_vain += splitter.pieces_read

    def _join_loose_strokes(self, number: int, radius: float, column: int) -> None:
        """Tries joining each loose stroke to the nearest piece of a cut mark, which may be a 5 without its bar."""
        for other in self._neighbours[number].tolist():
            stroke = self.marks[other]
            if (
                stroke.radius > LOOSE_STROKE * radius
                or stroke.compute_gap(self.marks[number]) > WIDEST_GAP * radius / 2
            ):
                continue
            for parts, scores in (each for each in self._splits[number] if np.isfinite(each.scores[column])):
                host = min(parts, key=lambda part: abs(part.figure.center - stroke.center))
                [joined] = self._reader([Instance.from_parts([host.figure, stroke])])
                chosen = [Chosen(joined if part is host else part, MOST_PART_COST) for part in parts]
                if joined.scores[column] > WORST_JOIN and scores[column] > WORST_PART * len(parts):
                    self._joins.append(_Joined([number, other], chosen, scores - host.scores + joined.scores))

    def best(self, column: int, left_out: Collection[Instance] = ()) -> list[Chosen]:
        """The best candidates at this angle, without specks and without the marks in `left_out`."""
        scores, odds = self._scores[:, column].copy(), [self._letter_odds(i, column) for i in range(len(self.marks))]
        chosen = [[Chosen(each.reading, each.cost, odds[mark])] for mark, each in enumerate(self._alone)]
        for mark, splits in self._splits.items():
            for parts, split in splits:
                clearer = min(part.clarity[column] for part in parts) - self._alone[mark].reading.clarity[column]
                if split[column] > max(scores[mark] - CLEARER * clearer, WORST_PART * len(parts)):
                    share = (sum(part.scores[column] for part in parts) - split[column]) / len(parts)
                    piece_odds = min(odds[mark], max(odds[mark] - CLUMP_DOUBT, 0)) / 2
                    chosen[mark] = [Chosen(part, min(share / 2, MOST_PART_COST), piece_odds) for part in parts]
                    scores[mark] = split[column]
        taken = {mark for mark, figure in enumerate(self.marks) if figure in left_out}
        for mark in taken:
            chosen[mark] = []
        for join in sorted(self._joins, key=lambda each: scores[each.marks].sum() - each.scores[column]):
            check_cancelled()
            if join.scores[column] > scores[join.marks].sum() and taken.isdisjoint(join.marks):
                taken.update(join.marks)
                # Half a digit may look like a letter. Two letters make no digit.
                least = min(odds[mark] for mark in join.marks)
                for mark in join.marks:
                    chosen[mark] = []
                chosen[join.marks[0]] = [each._replace(letter_log_odds=least) for each in join.chosen]
        return [each for of_a_mark in chosen for each in of_a_mark if each.cost < TOO_SMALL]


def _vote_weights(marks: list[Instance]) -> Array:
    """[marks]: how much each counts in the vote on the page's angle."""
    radii = np.array([each.radius / each.estimate_digit_count() for each in marks])
    kinds = np.where([each.is_curved(0.3) for each in marks], 1, STROKE_VOTE)
    vote_weights: Array = kinds * np.minimum(radii / (SMALL * compute_weighted_quantile(radii, radii * kinds, 0.5)), 1)
    return vote_weights
