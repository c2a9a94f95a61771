"""The two detectors that run a classifier on connected components: one for objects, and one for characters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from so2net.io.original import SourceImage
from so2net.tasks.classification.poses import estimate_angles
from so2net.tasks.classification.predictions import MAX_UNFAMILIAR_CONFIDENCE
from so2net.tasks.detection.detections import NO_LINE, Detections
from so2net.tasks.detection.instance_selection import InstanceSelector
from so2net.tasks.detection.instances import Instance
from so2net.tasks.detection.lines import group_into_lines
from so2net.tasks.numbers.heuristics.page import Character, Page, read_page
from so2net.tasks.numbers.heuristics.readings import Reader, leaning
from so2net.tasks.numbers.heuristics.writing import Writing, on_white
from so2net.tasks.queries import Layout
from so2net.types import Array

# A digit is distinct, and so counts toward `several`, above this fit.
MIN_DISTINCT_FIT = -2
# An object is distinct above this fraction of the largest mass.
MIN_DISTINCT_MASS = 0.5
# The fraction is lower beyond MIN_DISTANT_RADII from the object of that mass. Detached spines and tails are closer.
MIN_DISTANT_MASS, MIN_DISTANT_RADII = 0.1, 1.9


@dataclass(frozen=True)
class SearchResult:
    """Detections, and for each of them what only a connected-component detector knows."""

    detections: Detections
    instances: list[Instance]
    is_distinct: list[bool]
    """Whether it is clearly a separate object, and not a stray stroke or a fragment of a neighbor."""
    crop_instance: Callable[[Instance], Array]
    fits: Sequence[float] = ()
    """For characters: the log likelihood of being a digit."""

    @property
    def is_text(self) -> bool:
        return self.detections.signs is not None


def find_objects(selector: InstanceSelector, source: SourceImage) -> SearchResult:
    selected = selector.select_instances()
    lines = group_into_lines([candidate.instance for candidate in selected], 1)
    candidates = [selected[index] for line in lines for index in line]
    instances = [candidate.instance for candidate in candidates]
    largest = max((candidate.instance for candidate in selected), key=lambda instance: instance.mass, default=None)
    detections = _create_detections(
        instances,
        source,
        labels=selector.model.manifest.labels,
        confidence=np.array([candidate.prediction["confidence"] for candidate in candidates]),
        class_ids=np.array([candidate.class_id for candidate in candidates], int),
        angles=np.array([candidate.prediction["angle"] for candidate in candidates], float),
        is_familiar=np.array([candidate.prediction["status"] == "ok" for candidate in candidates], bool),
        lines=np.full(len(candidates), NO_LINE),
    )
    is_distinct = [_is_distinct_object(instance, largest or instance) for instance in instances]
    return SearchResult(detections, instances, is_distinct, selector.segmentation.crop_instance)


def _is_distinct_object(instance: Instance, largest: Instance) -> bool:
    is_distant = abs(instance.center - largest.center) > MIN_DISTANT_RADII * largest.radius
    min_mass = (MIN_DISTANT_MASS if is_distant else MIN_DISTINCT_MASS) * largest.mass
    return instance.mass > min_mass and not instance.is_truncated()


def find_characters(reader: Reader, writing: Writing, layout: Layout, source: SourceImage) -> SearchResult:
    page, manifest = read_page(reader, writing, layout), reader.model.manifest
    characters = [character for line in page.lines for character in line]
    instances = [character.reading.figure for character in characters]
    is_digit = np.array([character.is_digit for character in characters], bool)
    class_ids, confidence, angles = _classify_characters(characters, page.angle, reader)
    has_digits = np.array([any(character.is_digit for character in line) for line in page.lines], bool)
    detections = _create_detections(
        instances,
        source,
        labels=manifest.labels,
        confidence=np.where(is_digit, confidence, confidence.clip(max=MAX_UNFAMILIAR_CONFIDENCE)),
        class_ids=class_ids,
        angles=angles if manifest.upright else np.full(len(characters), np.nan),
        is_familiar=is_digit,
        lines=np.where(has_digits, has_digits.cumsum() - 1, NO_LINE).repeat([len(line) for line in page.lines]),
        signs=np.array([character.sign for character in characters], str),
        page_angle=page.angle,
    )
    is_distinct = [_is_distinct_digit(character, page) for character in characters]
    return SearchResult(detections, instances, is_distinct, on_white, [character.fit for character in characters])


def _classify_characters(characters: list[Character], angle: float | None, reader: Reader) -> tuple[Array, ...]:
    """Returns class ids, confidences and angles. Conditioning on the page's `angle` distinguishes 6 from 9."""
    if not characters:
        return np.empty(0, int), np.empty(0), np.empty(0)
    poses = np.stack([character.reading.poses for character in characters])
    prior = reader.own_angles(poses.shape[2]) if angle is None else leaning((angle,), poses.shape[2])[:, 0]
    poses = poses * prior + np.float32(1e-30)
    probabilities = poses.sum(axis=2) / poses.sum(axis=(1, 2))[:, None]
    class_ids = probabilities.argmax(axis=1)
    return class_ids, probabilities.max(axis=1), estimate_angles(poses[np.arange(len(poses)), class_ids], 180)


def _is_distinct_digit(character: Character, page: Page) -> bool:
    """A straight stroke counts as stray if the page has no angle, or if the image's edge truncates it."""
    instance = character.reading.figure
    is_stray = (page.angle is None or instance.is_truncated()) and not instance.is_curved()
    is_plausible = character.is_digit and character.fit > MIN_DISTINCT_FIT
    return bool(is_plausible and not is_stray and instance.count_touched_edges() <= 2)


def _create_detections(instances: list[Instance], source: SourceImage, **fields: Any) -> Detections:
    """Adds the boxes and centers of `instances`, scaled to `source`, to the other `fields` of `Detections`."""
    height, width = source.size
    boxes = np.array([instance.region.get_box(height, width) for instance in instances], int).reshape(-1, 4)
    centroids = [instance.region.measure_centroid_and_radius(height, width)[:2] for instance in instances]
    centers = np.array(centroids, float).reshape(-1, 2) + 0.5
    return Detections(image_size=(height, width), boxes=boxes.clip(max=(width, height) * 2), centers=centers, **fields)
