"""Segments an object from a cluttered background, such as a patterned cloth or an unevenly lit floor, with GrabCut."""

import cv2
import numpy as np

from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.geometry import downscale_image, find_outer_contours, get_disk_kernel
from so2net.types import Array

# GrabCut's cost grows with the pixel count. This is four times the garment model's input size.
WORKING_SIZE = 112
# Width in pixels of the border that initializes the background model.
BORDER_WIDTH = 2
ITERATIONS = 3
# Histogram bins per RGB channel.
COLOR_LEVELS = 12
# A color starts as foreground if its frequency on the border, over that in the interior, is below this ratio.
MAX_BORDER_RATIO = 0.5
# A color remains foreground if its frequency outside the mask, over that inside, is below this ratio.
MAX_OUTSIDE_RATIO = 1.5
# Minimum fraction of the image that the object covers.
MIN_OBJECT_AREA = 0.02
# A mask is unreliable if the foreground and background histograms intersect by more than this,
MAX_HISTOGRAM_OVERLAP = 0.4
# or if its perimeter exceeds this multiple of that of a disk with the same area.
MAX_PERIMETER_RATIO = 2.6


def segment_with_grabcut(colors: Array, photo_mask: Array) -> tuple[Array, bool]:
    """Return the object's mask, and whether it is reliable. `colors` is RGB in [0, 1]; `photo_mask` is 0 on padding."""
    image = np.rint(downscale_image(colors, WORKING_SIZE) * 255).astype(np.uint8)
    # GrabCut depends on pixel order. Rotating the brightest quadrant to the top left makes it rotation-equivariant.
    height, width = (image.shape[0] + 1) // 2, (image.shape[1] + 1) // 2
    quadrants = image[:height, :width], image[:height, -width:], image[-height:, -width:], image[-height:, :width]
    quarter_turns = int(np.argmax([quadrant.sum() for quadrant in quadrants]))
    valid = (downscale_image(photo_mask.astype(np.float32), WORKING_SIZE) > 0.5).view(np.uint8)
    mask = _run_grabcut(_rotate_image(image, quarter_turns), _rotate_image(valid, quarter_turns))
    mask = _rotate_image(mask, -quarter_turns)
    contours = find_outer_contours(mask)
    cv2.drawContours(mask, contours, -1, 1, cv2.FILLED)  # A print on a garment may have the background's colors.
    if mask.mean() < MIN_OBJECT_AREA:
        return np.ones(colors.shape[:2], np.uint8), False
    perimeter_ratio = sum(cv2.arcLength(contour, True) for contour in contours) / np.sqrt(4 * np.pi * mask.sum())
    is_reliable = perimeter_ratio < MAX_PERIMETER_RATIO and _intersect_histograms(image, mask) < MAX_HISTOGRAM_OVERLAP
    return (cv2.resize(mask.astype(np.float32), colors.shape[1::-1]) > 0.5).view(np.uint8), bool(is_reliable)


def _rotate_image(image: Array, quarter_turns: int) -> Array:
    return np.ascontiguousarray(np.rot90(image, quarter_turns))


def _run_grabcut(image: Array, photo_mask: Array) -> Array:
    classes = np.full(image.shape[:2], cv2.GC_BGD, np.uint8)
    interior = cv2.erode(photo_mask, get_disk_kernel(BORDER_WIDTH), borderType=cv2.BORDER_CONSTANT, borderValue=0)
    if not interior.any():
        return interior
    # Initialize with the colors that are rarer on the border than in the interior. Initialized with a rectangle,
    # GrabCut would retain patches of a high-contrast pattern.
    bins = _quantize_colors(image)
    is_rare = _compute_histogram(bins, photo_mask - interior) < MAX_BORDER_RATIO * _compute_histogram(bins, interior)
    classes[interior > 0] = np.where(is_rare[bins], cv2.GC_PR_FGD, cv2.GC_PR_BGD)[interior > 0]
    if np.count_nonzero(classes == cv2.GC_PR_FGD) < MIN_OBJECT_AREA * classes.size:
        return np.zeros_like(classes)
    charge_work(5 * classes.size)
    cv2.setRNGSeed(0)  # GrabCut starts from random clusters. The generator is thread-local.
    cv2.grabCut(image, classes, (0, 0, 0, 0), np.zeros((1, 65)), np.zeros((1, 65)), ITERATIONS, cv2.GC_INIT_WITH_MASK)
    mask = classes == cv2.GC_PR_FGD
    if mask.any():  # GrabCut favors short boundaries, so it bridges gaps such as that between trouser legs.
        mask &= (_compute_histogram(bins, ~mask) < MAX_OUTSIDE_RATIO * _compute_histogram(bins, mask))[bins]
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, get_disk_kernel(1))


def _intersect_histograms(image: Array, mask: Array) -> float:
    bins = _quantize_colors(image)
    return float(np.minimum(_compute_histogram(bins, mask), _compute_histogram(bins, 1 - mask)).sum())


def _quantize_colors(image: Array) -> Array:
    bins: Array = (image.astype(np.intp) * COLOR_LEVELS // 256) @ (COLOR_LEVELS**2, COLOR_LEVELS, 1)
    return bins


def _compute_histogram(bins: Array, mask: Array) -> Array:
    """Return the fraction of the pixels on `mask` in each color bin."""
    return np.bincount(bins[mask > 0], minlength=COLOR_LEVELS**3) / np.count_nonzero(mask)
