"""The kind `centered`: crops and scales an object on a plain background, removing its position and margins."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from so2net.preprocessing.color import WORKING_SIZE, compute_color_distance, create_working_copy
from so2net.preprocessing.frame import crop_frame
from so2net.preprocessing.geometry import estimate_backgrounds, extract_border, find_contour_points, get_disk_kernel
from so2net.preprocessing.object.segmentation import is_featureless
from so2net.preprocessing.regions import LabelMap, Region
from so2net.preprocessing.resampling import resample_square
from so2net.preprocessing.settings import Fit, Normalization
from so2net.types import Array

# Foreground threshold, as a fraction of the peak color distance. Antennae and spines are only slightly above it.
MIN_PEAK_FRACTION = 0.1
# Components within twice this distance, in pixels, are merged into one part.
MERGE_RADIUS = 2
# A part below this fraction of the strongest part's energy is dust, or a fragment of a neighboring object.
MIN_ENERGY_FRACTION = 0.1
# Crop radius as a multiple of the object's radius. The excess contains its blurred edge.
CROP_RADIUS_FACTOR = 1.12
# Tolerance when a color is compared with the range of the training backgrounds.
BACKGROUND_TOLERANCE = 0.03
# Minimum fraction of background pixels in an image that is surrounded by padding.
MIN_BACKGROUND_FRACTION = 0.4


class LocatedObject(NamedTuple):
    """An object in a working copy of the image region that contains it."""

    pixels: Array
    background: Array
    center: tuple[float, float]
    radius: float
    """Radius of the minimum enclosing circle. Unlike a bounding box, it is rotation-invariant."""
    downscale_factor: float
    """Source pixels per pixel of the working copy."""
    part_count: int


class ObjectCrop(NamedTuple):
    image: Array
    """[size, size, channels]. All zeros if the source image is blank."""
    size: float = 0
    """The object's size, encoded for the network's `size` input."""
    part_count: int = 0


def locate_object(image: Array, channels: int, settings: Normalization) -> LocatedObject | None:
    def create_search_copy(source: Array) -> Array:
        copy = create_working_copy(source, channels)
        return _remove_padding(copy, settings.fit) if settings.fit else copy

    pixels = create_search_copy(image)
    background = estimate_backgrounds(pixels[None])[0]
    region, part_count = _find_main_parts(pixels, background, settings.reference_contrast)
    if region and max(image.shape[:2]) > WORKING_SIZE:  # Search the object's neighborhood again, at higher resolution.
        left, top, right, bottom = region.get_box(*image.shape[:2])
        margin = max(right - left, bottom - top) // 4 + 8
        image = image[max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin]
        pixels = create_search_copy(image)
        region, part_count = _find_main_parts(pixels, background, settings.reference_contrast)
    if region is None:
        return None
    (x, y), radius = cv2.minEnclosingCircle(find_contour_points(region.weights > 0))
    factor = max(image.shape[:2]) / max(pixels.shape[:2])
    return LocatedObject(pixels, background, (region.left + x, region.top + y), radius + 1, factor, part_count)


def crop_centered_object(image: Array, size: int, channels: int, settings: Normalization) -> ObjectCrop:
    if settings.fit is None:
        return ObjectCrop(_crop_at_centroid(image, size, channels, settings))
    located = locate_object(image, channels, settings)
    if located is None:  # Noise has no object either. It is passed uncropped, and the network reports `unfamiliar`.
        if is_featureless(create_working_copy(image, channels) / np.float32(settings.reference_contrast)):
            return ObjectCrop(np.zeros((size, size, channels), np.float32))
        return ObjectCrop(crop_frame(image, size, channels, Normalization(kind="frame")))
    radius = located.radius * located.downscale_factor / (1 if settings.fit.in_pixels else max(image.shape[:2]))
    span = 2 * CROP_RADIUS_FACTOR * located.radius
    crop = resample_square(located.pixels, located.background, located.center, span, size)
    return ObjectCrop(crop, settings.fit.encode_size(radius), located.part_count)


def _remove_padding(image: Array, fit: Fit) -> Array:
    """Replace a margin of another color, or the fill in the corners of a rotated image, with the background color."""
    if fit.backgrounds is None:
        return image
    tolerance = np.array([[-BACKGROUND_TOLERANCE], [BACKGROUND_TOLERANCE]], np.float32)
    low, high = np.array(fit.backgrounds, np.float32) + tolerance
    corners = image[[0, 0, -1, -1], [0, -1, 0, -1]]
    # Padding or rotation changes all four corners or an entire edge. Any smaller change is a tightly cropped object.
    probes = corners, image[0], image[-1], image[:, 0], image[:, -1]
    if all(((probe >= low) & (probe <= high)).all(axis=1).any() for probe in probes):
        return image
    matches = ((image >= low) & (image <= high)).all(axis=2)
    mask = cv2.morphologyEx(matches.view(np.uint8), cv2.MORPH_OPEN, get_disk_kernel(1))  # Removes blurred edges.
    if not mask.any():
        return image
    # OpenCV's polygon rasterization is asymmetric. The intersection over four 90° rotations is equivariant.
    hull = np.minimum.reduce([np.rot90(_fill_convex_hull(np.rot90(mask, k).copy()), -k) for k in range(4)])
    if mask.sum() < MIN_BACKGROUND_FRACTION * hull.sum():
        return image
    interior = cv2.erode(hull, get_disk_kernel(2)).view(bool)[..., None]
    background: Array = np.median(image[mask.view(bool)], axis=0)
    return np.where(interior, image, background)


def _fill_convex_hull(mask: Array) -> Array:
    return cv2.fillConvexPoly(np.zeros_like(mask), cv2.convexHull(find_contour_points(mask)), 1)


def _find_main_parts(image: Array, background: Array, contrast: float) -> tuple[Region | None, int]:
    """Return the object's main parts as one region, and their count."""
    distance = compute_color_distance(image, background)
    mask = distance > max(_estimate_noise_threshold(distance, contrast), MIN_PEAK_FRACTION * float(distance.max()))
    label_map = LabelMap(np.sqrt(distance), mask.view(np.uint8), MERGE_RADIUS)
    if not label_map:
        return None, 0
    energies = label_map.compute_energies()
    indices = np.flatnonzero(energies > MIN_ENERGY_FRACTION * energies.max())
    return label_map.extract_region(indices), len(indices)


def _estimate_noise_threshold(distance: Array, contrast: float = 1) -> float:
    """Return a color distance above the background's noise and shading."""
    return max(2.5 * float(np.median(extract_border(distance))), 0.01 * contrast)


def _crop_at_centroid(image: Array, size: int, channels: int, settings: Normalization) -> Array:
    """Center the object without scaling it, for bundles of format 1, which have no `fit`."""
    pixels = create_working_copy(image, channels)
    height, width, _ = pixels.shape
    background, center = estimate_backgrounds(pixels[None])[0], ((width - 1) / 2, (height - 1) / 2)
    distance = compute_color_distance(pixels, background)
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    distance *= x * x + y * y < 1.3  # Excludes the corners, which a rotation fills with another color.
    threshold = max(_estimate_noise_threshold(distance), 0.2 * float(distance.max()))
    weights = np.clip(distance / threshold - 1, 0, 0.5)  # Clipped, so that a bright part does not bias the centroid.
    if label_map := LabelMap(weights, (weights > 0).view(np.uint8)):
        centroid = label_map.extract_region().measure_centroid_and_radius(height, width)[:2]
        if math.dist(centroid, center) > settings.slack * max(height, width):
            center = centroid
    span = settings.get_crop_fraction(image.shape) * max(height, width)
    return resample_square(pixels, background, center, span, size)
