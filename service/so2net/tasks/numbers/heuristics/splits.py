"""Reads a mark as several digits that touch. The classifier chooses among the places where it could be cut.

The cuts are put in order along the mark, and each piece between two of them that is about a digit's size is read.
The best chain of pieces from end to end is then found for each column.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.geometry import find_outer_contours
from so2net.tasks.classification.poses import get_pose_phases
from so2net.tasks.detection.concavities import Cut, propose_cuts
from so2net.tasks.detection.instances import Instance
from so2net.tasks.numbers.heuristics.readings import Reader, Reading
from so2net.tasks.numbers.heuristics.seams import seams
from so2net.types import Array

# Cuts are tried in rounds. Each adds this many necks and seams for each place where two digits may meet.
ROUNDS = (3, 0), (5, 7), (4, 2)
# The rounds end once the best result scores GOOD_ENOUGH for each cut.
GOOD_ENOUGH = -1.0
# They also end if, with seams tried too, it scores below HOPELESS for each piece. The mark is then probably no number.
HOPELESS = -2.0
# Two cuts count as the same if they differ by less than this share of a digit's ink.
SAME_CUT = 0.03
# The two sides of a cut must lie side by side: their offset across the row is at most this many times that along it.
STEEPEST = 1.5
# A piece has between these shares of a digit's ink.
LEAST_INK, MOST_INK = 0.2, 2.6
# Two cuts cross if this share of a digit's ink lies before the first and after the second.
CROSSED = 0.08
# A cut costs CUT_COST, plus LENGTH_COST for each radius of its length, plus SMOOTH_COST for an end that has no notch.
CUT_COST, LENGTH_COST, SMOOTH_COST = 0.1, 0.7, 0.4
# A piece's radius, in digit radii, must lie between SMALLEST and LARGEST. Between SMALL and LARGE it costs nothing.
SMALLEST, SMALL, LARGE, LARGEST = 0.72, 0.9, 1.12, 1.5
# What a piece costs for each unit of the log by which it is too small, or too large.
UNDERSIZE_COST, OVERSIZE_COST = 5, 8
# Neighbouring pieces pay for a vertical offset of over LEVEL radii, and for radii whose logs differ by over ALIKE.
LEVEL, ALIKE = 0.4, 0.25
# They also pay if their centres are closer than this many radii.
APART = 0.55


class Segmentation(NamedTuple):
    parts: list[Reading]
    scores: Array
    """[columns], as a reading's are."""


class _Place(NamedTuple):
    """A cut, or an end of the mark. The masks are of its box."""

    before: Array
    after: Array
    cost: float
    ink_before: int


class _Piece(NamedTuple):
    start: int
    end: int
    reading: Reading


class Splitter:
    """For one mark, whose digits have about this `radius` and stand in a row of this `direction`."""

    def __init__(self, reader: Reader, mark: Instance, radius: float, direction: complex) -> None:
        self._reader, self._mark, self._radius, self._direction = reader, mark, radius, direction
        self._ink = (mark.region.weights > 0).view(np.uint8)
        self._joints = max(round(mark.radius / (0.7 * radius)) - 1, 1)
        self._digit_ink = cv2.countNonZero(self._ink) / (self._joints + 1)
        nothing = np.zeros_like(self._ink)
        self._places = [_Place(nothing, self._ink, 0, 0), _Place(self._ink, nothing, 0, cv2.countNonZero(self._ink))]
        self._pieces: list[_Piece] = []

    def splits(self) -> list[Segmentation]:
        """The best way to cut the mark, for each column."""
        at_necks = propose_cuts(self._mark, 2 * SMALLEST * self._radius)
        at_seams = seams(self._mark, self._direction, self._radius)
        for more_necks, more_seams in ROUNDS:
            self._add(at_necks, more_necks)
            self._add(at_seams, more_seams)
            splits = self._chains()
            is_good = any(each.scores.max() > GOOD_ENOUGH * (len(each.parts) - 1) for each in splits)
            if is_good or (more_seams and all(each.scores.max() < HOPELESS * len(each.parts) for each in splits)):
                break
        return splits

    @property
    def pieces_read(self) -> int:
        return len(self._pieces)

    def _add(self, cuts: Iterable[Cut], each_joint: int) -> None:
        """Adds `each_joint` new cuts for each place where digits may meet, and reads every piece that they make."""
        known = len(self._places)
        self._places += itertools.islice(self._new_places(cuts), each_joint * self._joints)
        ends, figures = [], []
        for new in range(known, len(self._places)):
            charge_work(new * (5 + 0.0005 * self._ink.size))
            for other in range(new):
                start, end = sorted((new, other), key=lambda each: self._places[each].ink_before)
                if figure := self._between(self._places[start], self._places[end]):
                    ends.append((start, end))
                    figures.append(figure)
        self._pieces += [_Piece(*each, reading) for each, reading in zip(ends, self._reader(figures), strict=True)]

    def _new_places(self, cuts: Iterable[Cut]) -> Iterator[_Place]:
        for cut in cuts:
            sides = [side & self._ink for side in cut.masks]
            edges = [np.concatenate(edges) for side in sides if (edges := find_outer_contours(side))]
            circles = [cv2.minEnclosingCircle(each) for each in edges]
            if len(circles) < 2 or min(radius for _, radius in circles) < SMALLEST * self._radius:
                continue
            offset = (complex(*circles[1][0]) - complex(*circles[0][0])) / self._direction
            if abs(offset.imag) > STEEPEST * abs(offset.real):
                continue
            before, after = sides if offset.real > 0 else sides[::-1]
            if all(
                cv2.countNonZero(cv2.bitwise_xor(before, each.before)) > SAME_CUT * self._digit_ink
                for each in self._places
            ):
                smoothness = sum(min(max(1 - notch, 0), 1) for notch in cut.concavity_angles)
                cost = CUT_COST + LENGTH_COST * cut.length / self._radius + SMOOTH_COST * smoothness
                yield _Place(before, after, cost, cv2.countNonZero(before))

    def _between(self, start: _Place, end: _Place) -> Instance | None:
        if not LEAST_INK < (end.ink_before - start.ink_before) / self._digit_ink < MOST_INK:
            return None
        if cv2.countNonZero(cv2.bitwise_and(start.before, end.after)) > CROSSED * self._digit_ink:
            return None
        if not (mask := start.after & end.before).any():
            return None
        piece = self._mark.apply_mask(mask, drop_fragments=True)
        return piece if SMALLEST < piece.radius / self._radius < LARGEST else None

    def _chains(self) -> list[Segmentation]:
        """Finds the best chain of pieces by the Viterbi algorithm, for all columns at once."""
        totals, links, ending_at = dict[int, Array](), dict[int, Array](), dict[int, list[int]]()
        pieces = sorted(self._pieces, key=lambda each: self._places[each.start].ink_before)
        for number, piece in enumerate(pieces):
            charge_work(200)
            own, earlier = piece.reading.scores - self._size_cost(piece.reading.figure), ending_at.get(piece.start)
            if earlier:
                costs = _neighbour_costs(
                    [pieces[each].reading.figure for each in earlier], piece.reading.figure, len(own) - 1
                )
                ways = np.array([totals[each] for each in earlier]) - costs
                totals[number] = own + ways.max(axis=0) - self._places[piece.start].cost
                links[number] = np.take(earlier, ways.argmax(axis=0))
            elif piece.start == 0:
                totals[number] = own
            else:
                continue
            ending_at.setdefault(piece.end, []).append(number)
        if not (lasts := ending_at.get(1)):
            return []
        finals, chains = np.array([totals[each] for each in lasts]), dict[tuple[int, ...], Array]()
        for column, best in enumerate(finals.argmax(axis=0).tolist()):
            chain = [lasts[best]]
            while chain[-1] in links:
                chain.append(int(links[chain[-1]][column]))
            scores = chains.setdefault(tuple(chain), np.full(finals.shape[1], -np.inf))
            scores[column] = finals[best, column]
        return [Segmentation([pieces[each].reading for each in chain], scores) for chain, scores in chains.items()]

    def _size_cost(self, figure: Instance) -> float:
        size = math.log(figure.radius / self._radius)
        return UNDERSIZE_COST * max(math.log(SMALL) - size, 0) + OVERSIZE_COST * max(size - math.log(LARGE), 0)


def _neighbour_costs(others: list[Instance], figure: Instance, angles: int) -> Array:
    """[others, columns]. On a page, two pieces must stand side by side."""
    radii = np.array([[each.radius] for each in others])
    offsets = (np.array([[each.center] for each in others]) - figure.center) / np.maximum(radii, figure.radius)
    rises = abs((offsets * get_pose_phases(angles)).imag)
    uneven = np.hstack([5 * np.maximum(rises - LEVEL, 0), np.ones_like(radii)])
    unlike = np.maximum(abs(np.log(radii / figure.radius)) - ALIKE, 0)
    costs: Array = uneven + 4 * unlike + 6 * np.maximum(APART - abs(offsets), 0)
    return costs
