"""Finds the signs within a number: points, commas, colons, dashes, slashes and pluses.

They have too little shape for a classifier. What tells them is their size and place beside the digits. Lengths are in
heights of those digits, and a level runs from 0 at their top to 1 at their foot.
"""

import cmath
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from so2net.preprocessing.budget import charge_work
from so2net.tasks.detection.instances import Instance
from so2net.types import Array

# Digits further apart than this belong to different numbers.
WIDEST_GAP = 1.8
# A minus or a point may start a number from this far away.
LEADING_GAP = 0.5
# Such a sign must be the only mark within this distance before the number.
CLEAR_BEFORE = 2.0
# A sign may reach this far under a digit's overhang, as a point does after a 7.
TUCKED = 0.15
# A sign has at least these shares of the digits' darkness and of their pen's width. Dust has less.
FAINTEST, THINNEST = 0.5, 0.58
LARGEST_DOT = 0.3
# A mark that is thicker than this is a small or flat digit.
THICKEST = 0.27
# A slash leans by at least this many degrees. So does many a 1, so it must also be taller than the digits beside it.
SLASH_LEAN, SLASH_HEIGHT = 12, 1.18
# Except in type, where digits line up to within this, and a 1 is never a bare, leaning stroke.
TYPESET = 0.035
# Neat handwriting can line up as well. So a line's only slash must also be thinner than this share of the digits' pen.
SLASH_PEN = 0.95
# All of a plus lies within this share of its width of its two axes.
PLUS_ARM = 0.2


class Sign(NamedTuple):
    text: str
    left: Instance | None
    """The character before it. None if it starts a number."""
    right: Instance
    marks: list[Instance]


class _Upright(NamedTuple):
    """A figure with its bounds on the page, once that is turned upright."""

    figure: Instance
    outline: Array
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def of(cls, figure: Instance, direction: complex) -> _Upright:
        charge_work(30)
        points = figure.outline / direction
        x, y = points.real.tolist(), points.imag.tolist()
        return cls(figure, points, min(x), min(y), max(x), max(y))

    @property
    def height(self) -> float:
        return self.bottom - self.top + 1

    @property
    def middle(self) -> float:
        return (self.left + self.right) / 2


def find_signs(lines: Sequence[Sequence[Instance]], marks: Sequence[Instance], direction: complex) -> Iterator[Sign]:
    """`lines` hold the digits and letters, in reading order. `marks` are all that the page has."""
    places = np.array([each.center for each in marks], complex) / direction
    radii = np.array([each.radius for each in marks])
    for line in lines:
        digits = _full_sized([_Upright.of(each, direction) for each in line])
        height, in_line = float(np.median([each.height for each in digits])), {each.figure for each in digits}
        top, bottom = min(each.top for each in digits), max(each.bottom for each in digits)
        near = np.flatnonzero((places.imag > top) & (places.imag < bottom + height / 2) & (radii < 2 * height))
        near = np.array([i for i in near[places[near].real.argsort()] if marks[i] not in in_line], int)
        along_line = places[near].real
        for previous, digit in zip([None, *digits], digits, strict=False) if len(near) else ():
            beside = (
                [digit] if previous is None or digit.left - previous.right > WIDEST_GAP * height else [previous, digit]
            )
            start = digit.left - CLEAR_BEFORE * height if len(beside) == 1 else beside[0].middle
            first, last = along_line.searchsorted([start, digit.middle])
            between = [_Upright.of(marks[i], direction) for i in near[first:last]]
            yield from _sign_among(between, beside)
        yield from _tall_signs(digits, direction)


def _full_sized(line: list[_Upright]) -> list[_Upright]:
    """Without any comma that was read as a small 1 or 9."""
    return [
        each for i, each in enumerate(line) if each.height > 0.62 * max(o.height for o in line[max(i - 1, 0) : i + 2])
    ]


def _sign_among(marks: list[_Upright], digits: list[_Upright]) -> Iterator[Sign]:
    """`digits` are the two on either side of the marks, or only the one after them."""
    top, height = np.mean([(each.top, each.height) for each in digits], axis=0).tolist() if marks else (0, 1)
    start = digits[0].right - TUCKED * height if len(digits) == 2 else -math.inf
    marks = [each for each in marks if start < each.middle < digits[-1].left + TUCKED * height]
    marks = [each for each in marks if each.bottom > top and each.top < top + 1.15 * height]
    marks = [each for each in marks if not any(_hangs_under(each, digit) for digit in digits)]
    marks = [each for each in marks if _is_of_the_same_pen(each.figure, digits[-1].figure)]
    text = "".join(_shape_of(each, top, height) for each in marks)
    if len(digits) == 1:
        is_close = bool(marks) and digits[0].left - marks[-1].right < LEADING_GAP * height
        text = text if is_close and text in ("-", "+", ".", "-.") else ""
    elif sorted(text) == [".", "·"] or text == "··":
        text = ":" if abs(marks[0].middle - marks[1].middle) < LARGEST_DOT * height else ""
    elif text not in (".", ",", "-", "+"):
        text = ""
    if text:
        yield Sign(
            text, digits[0].figure if len(digits) == 2 else None, digits[-1].figure, [each.figure for each in marks]
        )


def _hangs_under(mark: _Upright, digit: _Upright) -> bool:
    """As the end of a stroke does, or a scrap of the line that the digit stands on."""
    return mark.top > digit.bottom - 1 and digit.left - 1 < mark.middle < digit.right + 1


def _is_of_the_same_pen(mark: Instance, digit: Instance) -> bool:
    is_dark = mark.region.weights.max() > FAINTEST * digit.region.weights.max()
    return bool(is_dark and mark.size.imag > THINNEST * digit.estimate_stroke_width())


def _shape_of(mark: _Upright, top: float, height: float) -> str:
    """`.`, `,`, `-` or `+`; `·` for a dot above the line, and `?` for anything else."""
    width, tall = (mark.right - mark.left + 1) / height, mark.height / height
    upper, lower = (mark.top - top) / height, (mark.bottom - top) / height
    level, elongation = (upper + lower) / 2, mark.figure.size.real / mark.figure.size.imag
    if 0.2 < level < 0.8 and tall > LARGEST_DOT and _is_a_plus(mark):
        return "+"
    if mark.figure.size.imag > THICKEST * height + 2:
        return "?"
    if 0.2 < width < 1.3 and width > 1.5 * tall and elongation > 1.5 and 0.22 < level < 0.75:
        return "-"
    if 0.2 < tall < 0.65 and tall > width and elongation > 1.35 and upper > 0.55 and lower > 1:
        return ","
    if max(width, tall) < LARGEST_DOT + 2 / height and elongation < 2 and 0.1 < level < 1.2:
        return "." if level > 0.72 else "·"
    return "?"


def _tall_signs(line: list[_Upright], direction: complex) -> Iterator[Sign]:
    strokes = {each.figure for each in line[1:-1] if _is_a_leaning_stroke(each.figure, direction)}
    type_pen = _pen_if_typeset([each for each in line if each.figure not in strokes]) if strokes else 0
    for before, mark, after in zip(line, line[1:], line[2:], strict=False):
        if after.left - before.right > WIDEST_GAP * max(each.height for each in (before, mark, after)):
            continue
        sticks_out = mark.top < min(before.top, after.top) and mark.bottom > max(before.bottom, after.bottom)
        is_taller = sticks_out and mark.height > SLASH_HEIGHT * max(before.height, after.height)
        is_typed = type_pen > 0 and (len(strokes) > 1 or mark.figure.estimate_stroke_width() < SLASH_PEN * type_pen)
        is_lone_stroke = mark.figure in strokes and strokes.isdisjoint((before.figure, after.figure))
        if is_lone_stroke and (is_taller or is_typed):
            yield Sign("/", before.figure, after.figure, [mark.figure])
        elif _is_a_plus(mark):
            yield Sign("+", before.figure, after.figure, [mark.figure])


def _is_a_plus(mark: _Upright) -> bool:
    width = mark.right - mark.left + 1
    if not 0.7 < width / mark.height < 1.4:
        return False
    offsets = mark.outline - complex(mark.middle, (mark.top + mark.bottom) / 2)
    return bool(np.minimum(abs(offsets.real), abs(offsets.imag)).max() < PLUS_ARM * width)


def _is_a_leaning_stroke(figure: Instance, direction: complex) -> bool:
    lean = math.degrees(cmath.phase(-((figure.axis / direction) ** 2))) / 2
    return SLASH_LEAN < lean < 45 and not figure.is_curved(0.25) and figure.compute_solidity() > 0.8


def _pen_if_typeset(line: list[_Upright]) -> float:
    """The width of the thinnest strokes, if the characters are as even as type. Otherwise 0."""
    if len(line) < 3:
        return 0
    steps = np.diff([(each.top, each.bottom) for each in line], axis=0)
    pens = [each.figure.estimate_stroke_width() for each in line]
    return min(pens) if abs(steps).max() < TYPESET * line[0].height + 1 and max(pens) < 1.25 * min(pens) else 0
