"""Tells numbers from words. Half of all letters pass for digits, as S, O and I do, so a mark's neighbours decide."""

from collections.abc import Sequence
from typing import NamedTuple

from so2net.types import Array

# Within a word, a mark's likeness to a digit counts as at least ODD_DIGIT. Below HOPELESS it is never a digit.
ODD_DIGIT, HOPELESS = -3.2, -8.0
# The cost of reading a mark as a letter.
LETTER = 0.2
# People mostly send numbers. So the cost is higher on a page of up to FEW_MARKS that is one word, or would have no
# digit.
LETTER_IF_ALONE, FEW_MARKS = 1.2, 10
# The cost for a mark that stands by itself, as digits often do and letters seldom.
LONE_LETTER = 1.7
# The costs of starting a line with a letter, and of changing between letters and digits within a word or between words.
START, WITHIN, BETWEEN = 1.5, 4.5, 1.0
# The letter network's log odds count for this much at most, each way.
MOST_FOR_LETTER, MOST_FOR_DIGIT = 7, 2
# It leans towards a digit for an S, an O or a Z. So it speaks for a digit only beyond these log odds.
CLEARLY_A_DIGIT = 4
# For a mark that stands by itself it counts only beyond this, as no other letter can confirm it.
LONE_DOUBT = 2


class Word(NamedTuple):
    """Both have a number for each of its marks."""

    likeness: Array
    """To a digit, as the model sees it."""
    letter_log_odds: Array
    """From the letter network."""


def tell_digits(lines: Sequence[Sequence[Word]]) -> list[list[bool]]:
    """For each line, which of its marks are digits."""
    told = [_in_a_line(words, LETTER) for words in lines]
    is_alone = sum(map(len, lines)) == 1 or not any(map(any, told))
    if is_alone and sum(map(len, told)) <= FEW_MARKS:
        return [_in_a_line(words, LETTER_IF_ALONE) for words in lines]
    return told


def _in_a_line(words: Sequence[Word], letter: float) -> list[bool]:
    """Labels each mark as a digit or a letter, by the Viterbi algorithm."""
    as_digit, as_letter, changes = 0.0, -START, list[tuple[bool, bool]]()
    for word, odds in words:
        hints = (odds.clip(0, MOST_FOR_LETTER) + (odds + CLEARLY_A_DIGIT).clip(-MOST_FOR_DIGIT, 0)).tolist()
        for place, (fit, hint) in enumerate(zip(word.tolist(), hints, strict=True)):
            change = WITHIN if place else BETWEEN if changes else START
            changes.append((as_letter - change > as_digit, as_digit - change > as_letter))
            as_digit, as_letter = max(as_digit, as_letter - change), max(as_letter, as_digit - change)
            as_digit += max(fit, ODD_DIGIT) if len(word) > 1 else fit
            as_letter -= letter if len(word) > 1 else LONE_LETTER
            as_letter += hint if len(word) > 1 else min(hint, max(hint - LONE_DOUBT, 0))
    states, is_digit = [], as_digit >= as_letter
    for to_digit, to_letter in reversed(changes):
        states.append(is_digit)
        is_digit = not to_digit if is_digit else to_letter
    fits = (fit for word in words for fit in word.likeness.tolist())
    return [state and fit > HOPELESS for state, fit in zip(states[::-1], fits, strict=True)]
