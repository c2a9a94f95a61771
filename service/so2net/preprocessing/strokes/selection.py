"""Selects the main character among the connected components of an image."""

import numpy as np

from so2net.preprocessing.regions import LabelMap, Region
from so2net.preprocessing.strokes.artifacts import find_line_fragments, is_background_texture, is_dust
from so2net.preprocessing.strokes.foreground import WORKING_SIZE
from so2net.types import Array

# Characters tend to be centered. The prior falls to 1/e at this distance from the center, as a fraction of the size.
CENTER_PRIOR_SCALE = 0.35
# Weight of a component that touches the image's edge, and so is more likely part of a neighboring character.
EDGE_WEIGHT = 0.5
# Components within MERGE_RADII radii of the main one are merged with it. The limit grows with their relative energy,
# by up to EXTRA_MERGE_RADII.
MERGE_RADII, EXTRA_MERGE_RADII = 2.2, 3
# Components below this fraction of the main one's energy are dropped. The limit is higher at the image's edge.
MIN_ENERGY, MIN_ENERGY_AT_EDGE = 0.02, 0.1
# An image with a higher aspect ratio may contain a row of digits.
MAX_ASPECT_RATIO = 1.8
# An image with more components may be a page.
MAX_COMPONENT_COUNT = 8
# A second digit, even a small 1, has at least this fraction of the first one's energy.
MIN_DIGIT_ENERGY = 0.04
# Up to this size, an image that appears blank is blank. A larger one may contain text that downscaling removes.
MAX_CELL_SIZE = 128


def select_main_character(label_map: LabelMap, shape: tuple[int, ...], adjustments: list[str]) -> Region | None:
    """Return the character in an image of this `shape`, or None if there are only dust, texture and line fragments."""
    is_fragment = find_line_fragments(label_map)
    if is_fragment.all():
        return None
    indices = None if len(label_map) == 1 else _select_components(label_map, is_fragment, adjustments)
    region = label_map.extract_region(indices)
    return None if is_background_texture(region, label_map) or is_dust(region, label_map, shape) else region


def _select_components(label_map: LabelMap, is_fragment: Array, adjustments: list[str]) -> Array:
    """Return the indices of the strongest component and of those that belong to it, such as the detached bar of a 5."""
    energies, at_edge = label_map.compute_energies() * ~is_fragment, label_map.find_edge_contacts()
    size = np.array(label_map.mask.shape[::-1])
    offsets = np.linalg.norm(label_map.centroids - (size - 1) / 2, axis=1) / size.max()
    scores = energies * np.exp(-((offsets / CENTER_PRIOR_SCALE) ** 2)) * np.where(at_edge, EDGE_WEIGHT, 1)
    main_index = scores.argmax(keepdims=True)
    x, y, radius = label_map.extract_region(main_index).measure_centroid_and_radius(*label_map.mask.shape)
    fractions = np.minimum(energies / energies[main_index], 1)
    distances = np.linalg.norm(label_map.centroids - (x, y), axis=1)
    is_near = distances < radius * (MERGE_RADII + EXTRA_MERGE_RADII * fractions * ~at_edge)
    selected = is_near & (fractions > np.where(at_edge, MIN_ENERGY_AT_EDGE, MIN_ENERGY))
    selected[main_index] = True
    if not selected.all():
        adjustments.append("despeckled")
    return np.flatnonzero(selected)


def is_pattern(label_map: LabelMap) -> bool:
    """Whether even the strongest component has only a small fraction of the energy, as in a field of dots."""
    if len(label_map) <= MAX_COMPONENT_COUNT:
        return False
    energies = label_map.compute_energies()
    return bool(energies.sum() > MAX_COMPONENT_COUNT * energies.max())


def may_have_multiple_characters(label_map: LabelMap | None, shape: tuple[int, ...]) -> bool:
    """Whether an image of this `shape` should be searched for more than one character."""
    # Downscaling a large image removes small digits, and closely spaced 1s resemble the edges of a box.
    if max(shape) > MAX_ASPECT_RATIO * min(shape) or (not label_map and max(shape) >= 2 * WORKING_SIZE):
        return True
    if not label_map or len(label_map) == 1:
        return False
    energies = label_map.compute_energies() * ~find_line_fragments(label_map)
    is_page = len(label_map) > MAX_COMPONENT_COUNT and max(shape) > WORKING_SIZE / 2
    return is_page or bool((energies > MIN_DIGIT_ENERGY * energies.max()).sum() > 1)
