"""Detects whether cluttered images each have one central subject, and fits its colors and crop size."""

import numpy as np

from so2net.preprocessing.frame import CENTER_DISTANCES, COLOR_LEVELS, compute_color_indices, find_subject
from so2net.types import Array

# The center and rim regions, as distances from the image center in fractions of the image size.
CENTER_RADIUS, RIM_RADII = 0.12, (0.3, 0.5)
# Minimum frequency of a subject color in the center, relative to the rim.
MIN_COLOR_RATIO = 8
# Minimum fraction of images in whose center a subject is detected.
MIN_DETECTION_RATE = 0.9
# The crop spans `CROP_RADII` radii of a large subject. Above `MAX_VIEW` of the image, cropping has no benefit.
CROP_RADII, MAX_VIEW = 2.4, 0.75
# Maximum variance that the class explains in the rim, relative to the center. Not 0, since slide backgrounds differ.
MAX_RIM_VARIANCE_RATIO = 0.35


def fit_subject_crop(thumbnails: Array, labels: Array) -> tuple[tuple[int, ...], float] | None:
    """The subject colors, and the fraction of the image size that contains a whole subject."""
    color_indices = compute_color_indices(thumbnails)
    center, rim = (
        CENTER_DISTANCES < CENTER_RADIUS,
        (RIM_RADII[0] < CENTER_DISTANCES) & (RIM_RADII[1] > CENTER_DISTANCES),
    )
    center_histogram, rim_histogram = (
        np.bincount(color_indices[:, region].ravel(), minlength=COLOR_LEVELS**3) / color_indices[:, region].size
        for region in (center, rim)
    )
    colors = tuple(np.flatnonzero(center_histogram > MIN_COLOR_RATIO * rim_histogram + 1e-5).tolist())
    masks = np.isin(color_indices, colors)
    offsets = np.hypot(*np.transpose([find_subject(thumbnail, colors) for thumbnail in thumbnails]))
    if np.mean(masks[:, center].any(axis=1) & (offsets < CENTER_RADIUS)) < MIN_DETECTION_RATE:
        return None
    radii = np.sqrt(masks[:, RIM_RADII[0] > CENTER_DISTANCES].sum(axis=1) / CENTER_DISTANCES.size / np.pi)
    view = round(CROP_RADII * float(np.quantile(radii, 0.98)), 2)
    if view > MAX_VIEW:
        return None
    # A detectable subject does not necessarily determine the class.
    center_score, rim_score = (
        _compute_max_explained_variance(thumbnails[:, region], labels)
        for region in (center, (view / 2 + 0.05 < CENTER_DISTANCES) & (CENTER_DISTANCES < 0.5))
    )
    return (colors, max(view, 2 * CENTER_RADIUS)) if rim_score < MAX_RIM_VARIANCE_RATIO * center_score else None


def _compute_max_explained_variance(pixels: Array, labels: Array) -> float:
    """pixels: [images, pixels, channels]."""
    statistics = np.hstack([pixels.mean(axis=1), pixels.std(axis=1)])
    return max(compute_explained_variance(values, labels) for values in statistics.T)


def compute_explained_variance(values: Array, labels: Array) -> float:
    """The fraction of the variance of `values` that `labels` explain, adjusted for chance."""
    classes = np.unique(labels)
    within_class = sum(values[labels == label].var() * np.sum(labels == label) for label in classes)
    return float(1 - (within_class / max(len(values) - len(classes), 1) + 1e-6) / (values.var() + 1e-6))
