"""Identifies components that are not writing: fragments of printed lines, background texture, dust and smudges."""

import math

import cv2
import numpy as np

from so2net.preprocessing.geometry import compute_quantile, get_disk_kernel
from so2net.preprocessing.regions import LabelMap, Region
from so2net.types import Array

# Maximum distance of a line fragment's centroid from the sheet's edge, as a fraction of the sheet's width.
MAX_FRAGMENT_DISTANCE = 0.17
# A sliver is a thin component along that edge. All its pixels are within this fraction of the width.
MAX_SLIVER_DISTANCE = 0.22
# Most of a removed line's residue is within this many pixels of it. Most of a digit that stands on the line is not.
LINE_RESIDUE_RADIUS = 4
# Contrast is the fraction of the light that is absorbed. Among printed lines, a component below this contrast is
# bleed-through from the back of the page.
BLEED_THROUGH_CONTRAST = 0.08
# A component below this contrast may be background texture.
TEXTURE_CONTRAST = 0.25
# Below each of those two contrasts, a stroke must exceed this multiple of the background's root mean square.
MIN_BLEED_THROUGH_RATIO, MIN_TEXTURE_RATIO = 12, 8
# Maximum root-mean-square contrast of a smudge, over the entire image.
MAX_SMUDGE_RMS = 0.025
# Dust spans less than this fraction of the image, and too few pixels to be legible.
MAX_DUST_FRACTION = 0.25
# The limit is higher inside a cell or a box, which handwriting normally fills to a large extent.
MAX_DUST_PIXELS, MAX_DUST_PIXELS_IN_CELL = 9, 18


def may_be_smudge(region: Region, label_map: LabelMap) -> bool:
    """Whether `region` is small, faint and among lines. Only its shape distinguishes a smudge from a penciled digit."""
    if label_map.line_mask is None or region.weights.max() > 2 * TEXTURE_CONTRAST:
        return False
    return bool(np.square(region.weights).sum() < MAX_SMUDGE_RMS**2 * label_map.mask.size)


def find_line_fragments(label_map: LabelMap) -> Array:
    """Return whether each component is the residue of a border, or a line that barely enters the image."""
    at_edge = label_map.find_edge_contacts()
    if label_map.line_mask is None and not at_edge.any():
        return at_edge
    centroid_distances, max_distances, width = label_map.measure_edge_distances()
    lengths = label_map.boxes[:, 2:].max(axis=1)
    is_sliver = (max_distances < MAX_SLIVER_DISTANCE * width) & (lengths > 2 * max_distances)
    is_fragment: Array = is_sliver & at_edge
    if label_map.line_mask is not None:
        near_lines = cv2.dilate(label_map.line_mask.view(np.uint8), get_disk_kernel(LINE_RESIDUE_RADIUS))
        is_residue = label_map.compute_overlap_fractions(near_lines) > 0.5
        is_fragment = at_edge | is_residue | (is_sliver & (lengths > width / 2))
    is_fragment &= centroid_distances < MAX_FRAGMENT_DISTANCE * width
    return is_fragment


def is_background_texture(region: Region, label_map: LabelMap) -> bool:
    if (peak := float(region.weights.max())) > 2 * TEXTURE_CONTRAST:
        return False
    contrast = compute_quantile(region.weights[region.weights > 0.4 * peak], 0.7)
    background_rms = math.sqrt(np.mean(np.square(label_map.weights.clip(0) * (1 - label_map.mask))))
    if contrast < BLEED_THROUGH_CONTRAST:
        return label_map.line_mask is not None or contrast < MIN_BLEED_THROUGH_RATIO * background_rms
    return contrast < min(TEXTURE_CONTRAST, MIN_TEXTURE_RATIO * background_rms)


def is_dust(region: Region, label_map: LabelMap, shape: tuple[int, ...]) -> bool:
    """`shape` is the source image's, because a small digit may be illegible only after downscaling."""
    fraction = max(region.weights.shape) / max(region.map_shape)
    max_pixels = MAX_DUST_PIXELS if label_map.line_mask is None else MAX_DUST_PIXELS_IN_CELL
    return bool(fraction < min(MAX_DUST_FRACTION, max_pixels / max(shape)))
