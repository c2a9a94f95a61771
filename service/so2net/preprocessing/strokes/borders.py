"""Detects the lines that enclose a character: the borders of a cell cropped from a grid, or a box drawn around it.

A digit's strokes may be equally straight and equally near the edge. A border is distinguished by its ends, which lie at
the image's edge or at another border, and by not being attached to the character, as a 7's bar is to its stem.
"""

from typing import NamedTuple

import cv2
import numpy as np

from so2net.preprocessing.geometry import compute_quantile, find_outer_contours, get_disk_kernel
from so2net.types import Array

# Lines are detected in a rectangle that is warped to a square of this size. All lengths below are in its pixels.
PATCH_SIZE = 64
# A border's maximum distance from an edge, and its minimum straight length. Both allow for a misaligned crop.
MAX_BORDER_INSET, MIN_BORDER_LENGTH = 21, 47
# A line reaches an edge, or another line, if it ends within this distance.
END_TOLERANCE = 2
# A border within OUTER_BORDER_INSET of the image's edge may end OUTER_END_TOLERANCE before a corner. The border that it
# would meet there lies on the edge itself, and has already been removed as a shadow.
OUTER_BORDER_INSET, OUTER_END_TOLERANCE = 12, 9
# A component belongs to the character if MIN_CHARACTER_PIXELS of it are at least CHARACTER_MARGIN from every edge.
MIN_CHARACTER_PIXELS, CHARACTER_MARGIN = 12, 17
# A cell is mostly background. An image with more foreground is a bold, tightly cropped character.
MAX_FOREGROUND_FRACTION = 0.4
# A pixel on a line is removed unless its contrast exceeds this multiple of the line's.
MIN_STROKE_TO_LINE_RATIO = 2
# Where a line's cross-section exceeds this multiple of its lower quartile, a stroke crosses or overlaps it.
MIN_OVERLAP_RATIO = 1.25
# A box fills this fraction of its minimum-area rectangle, even with rounded corners. An ellipse fills 0.79.
MIN_BOX_RECTANGULARITY = 0.9
# An empty box is distinguished from an angular 0 or 8 by its aspect ratio, and by its sharp corners.
MAX_BOX_ASPECT_RATIO, MIN_EMPTY_BOX_RECTANGULARITY = 1.55, 0.95


def find_cell_borders(
    foreground: Array, sheet_mask: Array | None, min_contrast: float, threshold: float
) -> Array | None:
    """Return an image of the lines of at least `min_contrast` along the sheet's edges, or None."""
    height, width = foreground.shape
    corners: Array
    if sheet_mask is None:
        if max(foreground[:: height - 1].max(), foreground[:, :: width - 1].max()) < min_contrast:
            return None  # Most drawings have no foreground at the edge, and skip the search.
        corners = np.array([[0, 0], [width, 0], [width, height]], np.float32) - 0.5
    else:
        corners = cv2.boxPoints(cv2.minAreaRect(cv2.findNonZero(sheet_mask.view(np.uint8))))[:3]
    patch, transform = _warp_to_patch(foreground, corners)
    if (patch > patch.max() / 2).mean() > MAX_FOREGROUND_FRACTION:
        return None
    borders = _detect_borders(patch, min_contrast, threshold, OUTER_END_TOLERANCE)
    if borders and borders.attached.any():  # A 7's bar also ends before the corner.
        borders = _detect_borders(patch, min_contrast, threshold)
    # A tightly cropped character touches every edge, including those along which it has no straight stroke.
    if borders is None or (compute_edge_maxima(borders.attached) & ~borders.edges).any():
        return None
    return _warp_from_patch(borders.lines, transform, foreground.shape)


def find_box(foreground: Array, threshold: float, *, is_single_component: bool = False) -> Array | None:
    """Return an image of the largest component's outline if it is a box, at any angle and possibly lacking one edge.

    With `is_single_component`, the foreground is known to be connected, so a box could only be empty.
    """
    contours = find_outer_contours(foreground > threshold)
    if not contours:
        return None
    hull = max(map(cv2.convexHull, contours), key=cv2.contourArea)
    center, (width, height), angle = cv2.minAreaRect(hull)
    shorter, longer = sorted((width, height))
    rectangularity = cv2.contourArea(hull) / max(width * height, 1)
    may_be_empty = rectangularity > MIN_EMPTY_BOX_RECTANGULARITY and longer < MAX_BOX_ASPECT_RATIO * shorter
    if (
        shorter < PATCH_SIZE / 4
        or rectangularity < MIN_BOX_RECTANGULARITY
        or (is_single_component and not may_be_empty)
    ):
        return None
    patch, transform = _warp_to_patch(foreground, cv2.boxPoints((center, (width + 1, height + 1), angle))[:3])
    borders = _detect_borders(patch, threshold, threshold)
    if borders is None:
        return None
    is_box = (borders.edges.all() and may_be_empty) or (borders.edges.sum() >= 3 and borders.detached.any())
    return _warp_from_patch(borders.lines, transform, foreground.shape) if is_box else None


def subtract_lines(foreground: Array, lines: Array) -> Array:
    return np.where(foreground > MIN_STROKE_TO_LINE_RATIO * lines, foreground - lines, 0)


def compute_edge_maxima(image: Array) -> Array:
    """Return the maximum within END_TOLERANCE of the top, bottom, left and right edge."""
    strips = image[:END_TOLERANCE], image[-END_TOLERANCE:], image[:, :END_TOLERANCE], image[:, -END_TOLERANCE:]
    return np.array([strip.max() for strip in strips])


def _warp_to_patch(foreground: Array, corners: Array) -> tuple[Array, Array]:
    """Warp the rectangle given by three `corners` to a square of PATCH_SIZE. Returns the patch and the transform."""
    patch_corners = np.array([[0, 0], [PATCH_SIZE, 0], [PATCH_SIZE, PATCH_SIZE]], np.float32) - 0.5
    transform = cv2.getAffineTransform(corners, patch_corners)
    step = np.linalg.norm(np.diff(corners, axis=0), axis=1).max() / PATCH_SIZE
    dilated = cv2.dilate(foreground, get_disk_kernel(int(step / 2 + 0.4)))  # Resampling could skip a hairline.
    return cv2.warpAffine(dilated, transform, (PATCH_SIZE, PATCH_SIZE), borderMode=cv2.BORDER_REPLICATE), transform


def _warp_from_patch(lines: Array, transform: Array, shape: tuple[int, ...]) -> Array:
    """Invert `_warp_to_patch`. A line on the rectangle's edge is extended outward by END_TOLERANCE."""
    transform = transform + np.array([[0, 0, END_TOLERANCE], [0, 0, END_TOLERANCE]])
    padded = np.pad(lines, END_TOLERANCE, mode="edge")
    return cv2.warpAffine(padded, transform, shape[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


class _Borders(NamedTuple):
    lines: Array
    """An image of the borders, with gaps where the character overlaps them."""
    edges: Array
    """Whether there is a border at the top, bottom, left and right."""
    attached: Array
    """A mask of the character's components that touch a border."""
    detached: Array
    """A mask of its other components."""


def _detect_borders(
    patch: Array, min_contrast: float, threshold: float, outer_tolerance: int = END_TOLERANCE
) -> _Borders | None:
    # Vertical lines are processed as the horizontal lines of the transposed patch.
    horizontal, vertical = _find_horizontal_lines(patch), _find_horizontal_lines(np.ascontiguousarray(patch.T))
    pairs = (horizontal, vertical.T), (vertical, horizontal.T)
    horizontal, vertical = (_filter_by_ends(runs, crossing, min_contrast, outer_tolerance) for runs, crossing in pairs)
    edges = np.array([half.any() for lines in (horizontal, vertical) for half in np.split(lines, 2)])
    if not edges.any():
        return None
    lines = np.maximum(horizontal, vertical.T)
    attached, detached = _find_character_masks(patch, lines, threshold)
    if attached.any():
        lines = np.maximum(
            _exclude_character(attached, horizontal, patch, vertical.T),
            _exclude_character(attached.T, vertical, patch.T, horizontal.T).T,
        )
    return _Borders(lines, edges, attached, detached)


def _find_horizontal_lines(patch: Array) -> Array:
    """Return the long horizontal runs near the top or bottom. They may be inclined by a few degrees."""
    dilated = cv2.dilate(patch, np.ones((3, 1), np.uint8))
    runs = cv2.morphologyEx(dilated, cv2.MORPH_OPEN, np.ones((1, MIN_BORDER_LENGTH), np.uint8))
    runs[MAX_BORDER_INSET:-MAX_BORDER_INSET] = 0
    return runs


def _filter_by_ends(runs: Array, crossing: Array, min_contrast: float, outer_tolerance: int) -> Array:
    """Keep the runs whose ends both lie at the patch's edge or at a crossing line."""
    count, labels, boxes, _ = cv2.connectedComponentsWithStats((runs > min_contrast).view(np.uint8))
    is_border = np.zeros(count, bool)
    for label, (left, top, width, height, _) in enumerate(boxes[1:].tolist(), 1):
        rows = crossing[max(top - END_TOLERANCE, 0) : top + height + END_TOLERANCE] > min_contrast
        is_outer = min(top + height / 2, PATCH_SIZE - top - height / 2) < OUTER_BORDER_INSET
        tolerance, right = outer_tolerance if is_outer else END_TOLERANCE, left + width
        starts = left <= tolerance or rows[:, left - END_TOLERANCE : left + END_TOLERANCE].any()
        ends = right >= PATCH_SIZE - tolerance or rows[:, right - END_TOLERANCE : right + END_TOLERANCE].any()
        is_border[label] = starts and ends
    lines: Array = runs * is_border.take(labels.astype(np.intp))
    return lines


def _find_character_masks(patch: Array, lines: Array, threshold: float) -> tuple[Array, Array]:
    """Return masks of the non-line components that reach the center: those that touch a line, and the others."""
    count, components = cv2.connectedComponents((subtract_lines(patch, lines) > threshold).view(np.uint8))
    labels = components.astype(np.intp)
    central_labels = labels[CHARACTER_MARGIN:-CHARACTER_MARGIN, CHARACTER_MARGIN:-CHARACTER_MARGIN]
    is_character = np.bincount(central_labels.ravel(), minlength=count) >= MIN_CHARACTER_PIXELS
    is_character[0] = False
    line_mask = ((patch > threshold) & (lines > threshold)).view(np.uint8)
    is_attached = np.bincount(labels[cv2.dilate(line_mask, get_disk_kernel(1)).view(bool)], minlength=count) > 0
    return (is_character & is_attached)[labels], (is_character & ~is_attached)[labels]


def _exclude_character(character: Array, horizontal: Array, patch: Array, crossing: Array) -> Array:
    """Return the `horizontal` lines without the segments that the character's strokes overlap."""
    character, lines = character.astype(np.uint8), horizontal.copy()
    # A stroke may follow a line slightly beyond the rest of the character, but not into a corner.
    is_near = cv2.dilate(character, get_disk_kernel(2 * END_TOLERANCE)).any(axis=0) & (crossing[PATCH_SIZE // 2] == 0)
    for half in np.s_[: PATCH_SIZE // 2], np.s_[PATCH_SIZE // 2 :]:
        band = horizontal[half] > horizontal[half].max() / 2
        if (cv2.dilate(character[half], get_disk_kernel(END_TOLERANCE)) & band).any():
            column_sums = (patch[half] * band).sum(axis=0)
            is_overlapped = column_sums > MIN_OVERLAP_RATIO * compute_quantile(column_sums[band.any(axis=0)], 0.25)
            lines[half, is_overlapped & is_near] = 0
    return lines
