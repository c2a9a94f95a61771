"""Finds the marks on a page of writing, where they are small beside the shadows, the desk and whatever lies on it."""

import itertools
from typing import NamedTuple

import cv2
import numpy as np

from so2net.cancellation import check_cancelled
from so2net.io.original import SourceImage
from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.geometry import (
    compute_median,
    compute_weighted_quantile,
    downscale_image_fast,
    get_disk_kernel,
)
from so2net.preprocessing.grayscale import to_contrast_grayscale
from so2net.preprocessing.regions import LabelMap
from so2net.preprocessing.strokes.background import ForegroundMap, has_dark_foreground, measure_page_foreground
from so2net.preprocessing.strokes.foreground import (
    DETECTION_SIGMAS,
    MIN_FOREGROUND_CONTRAST,
    MIN_STROKE_FRACTION,
    THRESHOLD_SIGMAS,
    segment_strokes,
)
from so2net.preprocessing.strokes.ruling import erase_ruling_bands
from so2net.preprocessing.strokes.selection import MAX_CELL_SIZE, may_have_multiple_characters, select_main_character
from so2net.tasks.detection.instances import (
    Instance,
    extract_instances,
    find_nearest_neighbors,
    segment_with_refinement,
)
from so2net.tasks.numbers.heuristics.boxes import without_boxes
from so2net.tasks.numbers.heuristics.page_ruling import Ruling, find_page_ruling
from so2net.types import Array

WORKING_SIDE = 640
# A smaller picture is enlarged towards this side, so that the lengths in pixels below still suit it.
LEAST_SIDE = 256
# At first, anything wider than this share of the picture's longer side is background.
WIDEST_STROKE = 1 / 7
# Once the pen has been measured, the limit is this many pen widths.
WIDEST_IN_PENS = 6
# The page may also have a thick marker on it, so the limit never falls below this share of the side.
NARROWEST_SHADOW = 1 / 40
# Something black beside the page must not hide pencil. So no pen is taken to be stronger than this.
STRONGEST_PEN = 0.6
# A stroke may fade to this share of the pen where nothing stronger is near.
FAINTEST_PART = 0.2
# A mark's peak must be this many times the threshold for ink.
CORE = 1.8
# Wood and cloth show faint ink nearly everywhere. A mark must be this many times as strong as that around it.
ABOVE_TEXTURE = 6
# No shadow leaves paper less than this share of its light.
DARKEST_PAPER = 0.2
# A mark that lies mostly within this many pixels of the picture's edge is the border of a scan.
EDGE = 3
# Marks fainter than these shares of the usual writing are dropped: one limit for curved marks, and one for straight
# strokes.
FAINTEST_DIGIT, FAINTEST_ONE = 0.33, 0.55
# A mark of fewer pixels across is a speck.
SPECK = 5
# A picture is noise if neighbouring pixels everywhere differ by this share of its contrast.
NOISE = 0.07


class Writing(NamedTuple):
    marks: list[Instance]
    specks: list[Instance]
    """Too small to be part of a digit, but perhaps a decimal point."""


def find_writing(original: SourceImage) -> Writing:
    found = segment_with_refinement(_find, original, WORKING_SIDE)
    if not found or not found[1].any():
        return Writing([], [])
    (scene, is_written), peaks = found, found[0].compute_peaks()
    is_speck = (scene.boxes[:, 2:].max(axis=1) < SPECK) & (peaks > compute_median(peaks[is_written]) / 2)
    # Where specks outnumber the writing, any one between two digits is more likely dirt than a point.
    specks = extract_instances(scene, is_speck) if is_speck.sum() <= is_written.sum() else []
    return Writing(_without_rings(_without_faint_marks(extract_instances(scene, is_written))), specks)


def find_lone_figure(original: SourceImage) -> list[Instance] | None:
    """The figure as `/classify` finds it, which copes better with boxes and fat pens.

    None if it is small, or may not be alone.
    """
    tone = to_contrast_grayscale(original.decode_to_min_size(WORKING_SIDE), [])
    scene = segment_strokes(tone, [])
    region = select_main_character(scene, tone.shape, []) if scene else None
    if region is None:
        return [] if max(tone.shape) <= MAX_CELL_SIZE else None
    is_large = max(region.weights.shape) > max(region.map_shape) / 5
    return [Instance.from_region(region)] if is_large and not may_have_multiple_characters(scene, tone.shape) else None


def on_white(figure: Instance) -> Array:
    """Its ink alone, as a picture: [height, width, 1], 0 to 1."""
    ink = figure.region.weights / figure.region.weights.max()
    picture: Array = 1 - np.pad(ink, round(figure.radius / 2) + 2)[..., None]
    return picture


def _find(picture: Array, side: int) -> tuple[LabelMap, Array] | None:
    tone = downscale_image_fast(to_contrast_grayscale(picture, [], is_multicolor=True), side)
    if _is_noise(tone):
        return None
    if (zoom := LEAST_SIDE // max(tone.shape)) > 1:
        tone = cv2.resize(tone, None, fx=zoom, fy=zoom)
    dark, scale = has_dark_foreground(tone), min(max(tone.shape), 1.5 * WORKING_SIDE)
    page = _read(tone, WIDEST_STROKE * scale, dark=dark)
    ruling = find_page_ruling(page)
    scene = _marks(page, ruling)
    if not scene:
        return None
    check_cancelled()
    lengths, widths = scene.measure_strokes()
    pen = compute_weighted_quantile(widths, lengths * scene.compute_peaks() ** 2, 0.5)
    widest = max(WIDEST_IN_PENS * pen, NARROWEST_SHADOW * scale)
    if widths.max() > 3 * pen and widest < WIDEST_STROKE * scale / 2:
        page = _read(tone, widest, dark=dark)
        scene = _marks(page, ruling)
    return (scene, _are_written(scene, page, ruling)) if scene else None


def _is_noise(tone: Array) -> bool:
    """Whether neighbouring pixels differ widely in every part of the picture, and even between its marks."""
    if min(tone.shape) < 32:
        return False
    rows = tone[:: len(tone) // 32]
    parts = (part for band in np.array_split(abs(np.diff(rows)), 4) for part in np.array_split(band, 4, axis=1))
    least = NOISE * float(np.ptp(rows))
    return all(compute_median(part) > least for part in parts)


def _marks(page: ForegroundMap, ruling: Ruling | None) -> LabelMap | None:
    ink = page.foreground
    charge_work((0.06 if ruling else 0.03) * ink.size)
    if ruling and ruling.lines is not None:
        # Pen and line each take a share of the light. The blur dims the hairlines that an inexact line leaves.
        ink = cv2.GaussianBlur((ink - ruling.lines) / (1 - ruling.lines.clip(0, 0.6)), (0, 0), 0.8 * ruling.width).clip(
            0
        )
    elif ruling:
        left, top, width, height = cv2.boundingRect((ruling.bands > 0).view(np.uint8))
        ink, window = ink.copy(), np.s_[max(top - 20, 0) : top + height + 20, max(left - 20, 0) : left + width + 20]
        ink[window] = erase_ruling_bands(ink[window], ruling.bands[window], ruling.width)
    nearby: Array = cv2.dilate(ink, np.ones((5, 5), np.uint8))
    inked = np.flatnonzero(ink > max(MIN_FOREGROUND_CONTRAST, DETECTION_SIGMAS * page.noise_level))
    ridges = ink.take(inked[ink.take(inked) >= nearby.take(inked)])
    if not len(ridges):
        return None
    charge_work(0.5 * len(ridges))
    pen = compute_weighted_quantile(ridges, ridges**3, 0.5)
    level = max(FAINTEST_PART * min(pen, STRONGEST_PEN), THRESHOLD_SIGMAS * page.noise_level)
    # Raise the threshold above any lines that were missed, if the pen is dark enough.
    if ruling and ruling.parallels > 3:
        level = max(level, min(1.15 * ruling.darkness, (0.5 if ruling.lines is None else 0.33) * pen))
    nearby *= MIN_STROKE_FRACTION  # In place, as allocating a page-sized array takes longer than the arithmetic.
    marks = ink > np.maximum(nearby, level, out=nearby)
    return LabelMap(ink, marks.view(np.uint8), halo=1)


def _are_written(scene: LabelMap, page: ForegroundMap, ruling: Ruling | None) -> Array:
    """[marks]: false for specks, print from the back, the grain of a desk, and what is left of lines and edges."""
    check_cancelled()
    peaks, sizes = scene.compute_peaks(), scene.boxes[:, 2:].max(axis=1)
    faintest = max(
        CORE * float(scene.gather_foreground(scene.weights).min()),
        MIN_FOREGROUND_CONTRAST,
        DETECTION_SIGMAS * page.noise_level,
    )
    written: Array = (peaks > np.maximum(faintest, ABOVE_TEXTURE * _texture(scene))) & (sizes >= SPECK)
    edge = np.ones(scene.mask.shape, bool)
    edge[EDGE:-EDGE, EDGE:-EDGE] = False
    written &= scene.compute_overlap_fractions(edge) < 0.6
    if ruling:
        is_on_a_line = scene.compute_overlap_fractions(cv2.dilate(ruling.bands, get_disk_kernel(1)) > 0) >= 0.9
        written &= ~is_on_a_line | (peaks > (1.8 if ruling.lines is None else 0.8) * ruling.darkness)
    return written


def _read(tone: Array, widest: float, *, dark: bool) -> ForegroundMap:
    """Measures the ink, without a form's boxes, and without black objects such as a phone."""
    charge_work(0.03 * tone.size)
    page = measure_page_foreground(tone, widest, dark=dark)
    check_cancelled()
    is_black = page.background < DARKEST_PAPER * page.background.max()
    if dark and is_black.any():
        near_black = cv2.resize(cv2.dilate(is_black.view(np.uint8), get_disk_kernel(1)), tone.shape[::-1])
        # Its corners are narrow, and so were read as ink.
        corners = cv2.dilate((tone < DARKEST_PAPER * page.background.max()).view(np.uint8), get_disk_kernel(2))
        labels = cv2.connectedComponents(np.maximum(near_black, corners))[1]
        page.foreground[np.isin(labels, np.unique(labels[near_black > 0]), kind="table")] = 0
    faintest = max(
        MIN_FOREGROUND_CONTRAST,
        DETECTION_SIGMAS * page.noise_level,
        FAINTEST_PART * min(page.foreground.max(), STRONGEST_PEN),
    )
    check_cancelled()
    page.foreground = without_boxes(page.foreground, (page.foreground > faintest).view(np.uint8))
    return page


def _texture(scene: LabelMap) -> Array:
    """[marks]: the median ink around each, which on paper is none. A large mark would measure only itself."""
    step = max(min(max(scene.mask.shape), 2 * WORKING_SIDE) // 100, 1)
    sample = (255 * scene.weights[::step, ::step].clip(0, 1)).astype(np.uint8)
    x, y = (scene.centroids // step).astype(int).T
    around = cv2.medianBlur(np.pad(sample, 6, mode="reflect"), 13)[6:, 6:]
    medians: Array = around[y, x] / 255 * (scene.boxes[:, 2:].max(axis=1) < 10 * step)
    return medians


def _without_faint_marks(figures: list[Instance]) -> list[Instance]:
    """Drops marks that are much fainter than the writing, such as bits of ruling, which would be read as 1s."""
    peaks = np.array([each.region.weights.max() for each in figures])
    is_curved = np.array([each.is_curved(0.3) for each in figures])
    if not is_curved.any():
        return figures
    usual = compute_weighted_quantile(peaks[is_curved], peaks[is_curved] ** 2, 0.5)
    return list(itertools.compress(figures, peaks > usual * np.where(is_curved, FAINTEST_DIGIT, FAINTEST_ONE)))


def _without_rings(figures: list[Instance]) -> list[Instance]:
    """Without any box or ring that is drawn round another figure."""

    def encloses(outer: Instance, inner: Instance) -> bool:
        check_cancelled()
        if not 0.25 < inner.radius / outer.radius < 0.9 - abs(inner.center - outer.center) / outer.radius:
            return False
        sectors = np.angle(outer.outline - inner.center) // (np.pi / 8)
        return len(np.unique(sectors)) == 16

    around = find_nearest_neighbors(figures)[:, :2].tolist() if figures else []
    return [each for each, row in zip(figures, around, strict=True) if not any(encloses(each, figures[i]) for i in row)]
