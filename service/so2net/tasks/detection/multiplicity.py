"""Decides whether a search found several objects, or the parts of one."""

import itertools

import numpy as np

from so2net.tasks.detection.finders import SearchResult
from so2net.tasks.detection.instances import Instance
from so2net.tasks.numbers.heuristics.page import SAMPLE

# Parts of a scribble are easily classified as objects, so this fraction of an unfamiliar image's mass must be familiar.
MIN_FAMILIAR_MASS = 0.8
# With at least LARGE_OBJECT_COUNT objects, this fraction is sufficient.
MIN_FAMILIAR_MASS_OF_MANY, LARGE_OBJECT_COUNT = 0.5, 4
# Above this fraction of truncated objects, the image shows a pattern, such as the dots of a fabric.
MAX_TRUNCATED_FRACTION = 0.15
# The boxes of two digits intersect in at most this fraction of the smaller one.
MAX_BOX_OVERLAP = 0.7
# Instances touch if their gap is below this many radii.
MAX_CONTACT_GAP = 0.1
# Touching parts are one digit if the whole image is classified with more than this confidence.
SINGLE_DIGIT_CONFIDENCE = 0.6
# If the whole image is unfamiliar, touching parts are a scribble unless each has this fit.
MIN_PART_FIT = -1
# The largest gap between the 1s of a number, in radii.
MAX_DIGIT_GAP = 3


def has_multiple_objects(result: SearchResult, *, is_familiar: bool) -> bool:
    """`is_familiar` is the status of the whole image, classified as one object."""
    distinct_count = sum(result.is_distinct)
    if distinct_count == 2 and result.is_text and _is_split_digit(result, is_familiar=is_familiar):
        return False
    if distinct_count < 2 or is_familiar:
        return distinct_count > 1
    pairs = zip(result.instances, result.is_distinct, strict=True)
    truncated_count = sum(instance.is_truncated() and not is_distinct for instance, is_distinct in pairs)
    if truncated_count > max(MAX_TRUNCATED_FRACTION * len(result.instances), LARGE_OBJECT_COUNT):
        return False
    masses = np.array([instance.mass for instance in result.instances])
    familiar_mass = float(masses @ result.detections.is_familiar / masses.sum())
    if distinct_count < LARGE_OBJECT_COUNT:
        return familiar_mass > MIN_FAMILIAR_MASS
    return familiar_mass > MIN_FAMILIAR_MASS_OF_MANY or result.is_text  # A page may be mostly words.


def has_many_components(components: list[Instance], *, is_blank: bool) -> bool:
    """Whether they form a page or a pattern. A blank image may have ruling, so lines do not count there."""
    if is_blank:
        return sum(component.is_curved(min_width=0) for component in components) > SAMPLE
    masses = [component.mass for component in components]
    return sum(masses) > SAMPLE * max(masses, default=0)


def is_single_character(result: SearchResult, confidence: float, *, is_familiar: bool) -> bool:
    """Whether the detected digits are probably parts of one shape. The other arguments describe the whole image."""
    distinct = list(itertools.compress(result.instances, result.is_distinct))
    gaps = itertools.starmap(_compute_relative_gap, itertools.pairwise(distinct))
    if not is_familiar and not any(instance.is_curved() for instance in distinct):  # A blot's edges resemble 1s.
        is_one_line = all(result.is_distinct) and len(set(result.detections.lines.tolist())) == 1
        return not is_one_line or any(gap > MAX_DIGIT_GAP for gap in gaps)
    min_fit = min(itertools.compress(result.fits, result.is_distinct))
    prefers_whole = confidence > SINGLE_DIGIT_CONFIDENCE if is_familiar else min_fit < MIN_PART_FIT
    return prefers_whole and all(gap < MAX_CONTACT_GAP for gap in gaps)


def _is_split_digit(result: SearchResult, *, is_familiar: bool) -> bool:
    """An 8 can be detected as two stacked loops that touch, or as two strokes whose boxes overlap."""
    first, second = itertools.compress(result.instances, result.is_distinct)
    first_line, second_line = result.detections.lines[result.is_distinct]
    offset = first.center - second.center
    is_stacked = first_line != second_line or (is_familiar and abs(offset.imag) > abs(offset.real))
    if is_stacked and _compute_relative_gap(first, second) < 0.3:
        return True
    boxes = np.array([region.get_box(*region.map_shape) for region in (first.region, second.region)])
    intersection = (boxes[:, 2:].min(axis=0) - boxes[:, :2].max(axis=0)).clip(0).prod()
    return bool(intersection > MAX_BOX_OVERLAP * (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).min())


def _compute_relative_gap(first: Instance, second: Instance) -> float:
    return first.compute_gap(second) / max(first.radius, second.radius)
