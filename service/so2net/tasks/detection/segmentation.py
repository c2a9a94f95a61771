"""Segments the objects on a plain or smoothly shaded background, and crops them."""

import functools
from dataclasses import dataclass

import cv2
import numpy as np

from so2net.cancellation import check_cancelled
from so2net.io.original import SourceImage
from so2net.io.pixels import GRAY_OR_RGB, has_alpha
from so2net.preprocessing import geometry
from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.color import compute_color_distance, convert_channels, to_unit_range
from so2net.preprocessing.regions import LabelMap, Region
from so2net.tasks.detection.instances import Instance, extract_instances, segment_with_refinement
from so2net.types import Array

WORKING_SIZE, THUMBNAIL_SIZE = 1024, 48
# The foreground threshold, as a fraction of the maximum contrast.
RELATIVE_THRESHOLD = 0.04
# It is also at least this multiple of the noise level, and this fraction of full scale.
MIN_SIGNAL_TO_NOISE, MIN_THRESHOLD = 3, 0.025
# A component needs a peak of this multiple of the threshold, and a box of this many pixels.
MIN_PEAK_RATIO, MIN_COMPONENT_SIZE = 1.8, 6
# A component that covers more than this fraction of the border is the rim of a tray, or the table around it.
MAX_BORDER_COVERAGE = 0.15
# A thumbnail pixel is background within this distance of the fitted surface.
BACKGROUND_TOLERANCE = 0.04
# A plain background covers at least these fractions of the image and of its border.
MIN_BACKGROUND_AREA, MIN_BACKGROUND_BORDER = 0.12, 0.4
# An inner background, such as a tray on a table, covers at least this fraction of the image.
MIN_INNER_BACKGROUND_AREA = 0.3
# A crop's margin is this fraction of the instance's radius, plus this many pixels.
MARGIN_FRACTION, MARGIN_PIXELS = 0.35, 6
# Added to the illumination before dividing by it, because a black background gives no estimate of it.
AMBIENT_LIGHT = 0.1


@dataclass
class Segmentation:
    source: SourceImage
    components: list[Instance]
    _mask: Array
    """The foreground, at the label map's resolution."""
    _background: Array
    """The background's colors, as a thumbnail."""

    def crop_instance(self, instance: Instance) -> Array:
        """Returns a full-resolution crop of 0 to 1, flat-field corrected, with neighbors replaced by background."""
        image, region = self.source.decode_full_resolution(), instance.region
        margin, (height, width) = round(MARGIN_FRACTION * instance.radius) + MARGIN_PIXELS, region.weights.shape
        left, top = max(region.left - margin, 0), max(region.top - margin, 0)
        mask = self._mask[top : region.top + height + margin, left : region.left + width + margin]
        outside = np.ones_like(mask)
        outside[region.top - top :, region.left - left :][:height, :width] = region.weights == 0
        x, y, right, bottom = Region(mask, left, top, region.map_shape).get_box(*image.shape[:2])
        charge_work(0.08 * (right - x) * (bottom - y) * self._background.shape[2])
        colors = _to_colors(image[y:bottom, x:right], image, self._background.shape[2])
        size, scale = colors.shape[1::-1], np.divide(self._background.shape[1::-1], image.shape[1::-1])
        to_thumbnail = np.column_stack([np.diag(scale), scale * (x, y) - 0.5])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        shading = cv2.warpAffine(self._background, to_thumbnail, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        illumination = shading.reshape(colors.shape) + AMBIENT_LIGHT
        crop: Array = (colors + AMBIENT_LIGHT) * (self._fill_color + AMBIENT_LIGHT) / illumination - AMBIENT_LIGHT
        neighbors = cv2.dilate(mask * outside, geometry.get_disk_kernel(2)) * outside
        crop[cv2.resize(neighbors, size, interpolation=cv2.INTER_NEAREST_EXACT) > 0] = self._fill_color
        return crop.clip(0, 1)

    @functools.cached_property
    def _fill_color(self) -> Array:
        """The background's color where it is well lit."""
        return np.asarray(np.quantile(self._background, 0.9, axis=(0, 1)), np.float32)


def segment_objects(source: SourceImage, model_channels: int) -> Segmentation:
    """`source` is 8-bit, or has values of 0 to 1. Without a plain background, the whole image is one component."""
    image = source.decode_full_resolution()
    channels = image.shape[2] - has_alpha(image) if model_channels in GRAY_OR_RGB else model_channels
    row_step, column_step = np.maximum(np.array(image.shape[:2]) // 400, 1)
    thumbnail = _to_colors(geometry.downscale_image(image[::row_step, ::column_step], THUMBNAIL_SIZE), image, channels)
    background, (height, width, _) = _estimate_background(thumbnail), thumbnail.shape
    if background is None:
        whole = Instance.from_region(Region(np.ones((height, width), np.float32), 0, 0, (height, width)))
        return Segmentation(source, [whole], np.ones((height, width), np.uint8), np.ones_like(thumbnail))
    result = segment_with_refinement(functools.partial(_label_components, background), source, WORKING_SIZE)
    if not result or not result[1].any():
        return Segmentation(source, [], np.zeros((height, width), np.uint8), background)
    label_map, is_kept = result
    components = extract_instances(label_map, is_kept)
    return Segmentation(source, components, label_map.select_mask(is_kept | label_map.find_edge_contacts()), background)


def _to_colors(pixels: Array, image: Array, channels: int) -> Array:
    """Converts `pixels`, which were cropped or resampled from `image`, to `channels` values of 0 to 1."""
    return convert_channels(to_unit_range(pixels, image.dtype), channels)


def _estimate_background(thumbnail: Array) -> Array | None:
    """Returns the surface of the border, or that of an inner background. None if too little of either is visible."""
    indices = np.arange(thumbnail[..., 0].size).reshape(thumbnail.shape[:2])
    outer, inner = _fit_surface(thumbnail, geometry.extract_border(indices)), _fit_surface(thumbnail, indices.ravel())
    on_outer, on_inner = (abs(thumbnail - surface).max(axis=2) < BACKGROUND_TOLERANCE for surface in (outer, inner))
    if on_inner.mean() > MIN_INNER_BACKGROUND_AREA and (on_inner & on_outer).mean() < 0.1 and _is_background(on_inner):
        return inner
    covers_border = geometry.extract_border(on_outer).mean() > MIN_BACKGROUND_BORDER
    return outer if covers_border and on_outer.mean() > MIN_BACKGROUND_AREA else None


def _is_background(mask: Array) -> bool:
    """An inner background is convex and mostly empty, with objects on it. A plain garment is concave, and has folds."""
    contour = max(geometry.find_outer_contours(mask), key=cv2.contourArea)
    hull_area = cv2.contourArea(cv2.convexHull(contour))
    holes = cv2.fillPoly(np.zeros(mask.shape, np.uint8), [contour], 1) * ~mask
    is_convex = cv2.contourArea(contour) > 0.93 * hull_area
    return is_convex and int(mask.sum()) > 0.6 * hull_area and len(geometry.find_outer_contours(holes)) > 1


def _fit_surface(thumbnail: Array, samples: Array) -> Array:
    """Fits a polynomial surface to the pixels that resemble the majority of `samples`, which are flat indices."""
    pixels = thumbnail.reshape(-1, thumbnail.shape[2])
    by_brightness: Array = np.argsort(pixels.take(samples, axis=0).sum(axis=1))
    surface = median_color = pixels[int(samples[by_brightness[len(samples) // 2]])]
    for degree in 1, 2, 2, 4, 4:
        basis = _get_polynomial_basis(*thumbnail.shape[:2], degree)
        residuals = abs(pixels - surface).sum(axis=1)
        is_inlier = residuals <= 3 * geometry.compute_quantile(residuals[samples], 0.35) + 0.01
        # Ridge regression keeps the surface flat where no background is visible.
        inlier_basis = basis.T * is_inlier
        normal_matrix = inlier_basis @ basis + 0.01 * np.eye(basis.shape[1])
        surface = median_color + basis @ np.linalg.solve(normal_matrix, inlier_basis @ (pixels - median_color))
    return np.asarray(surface.clip(0, 1), np.float32).reshape(thumbnail.shape)


@functools.lru_cache(maxsize=32)
def _get_polynomial_basis(height: int, width: int, degree: int) -> Array:
    """[pixels, terms]."""
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j].reshape(2, -1)
    return np.stack([x**i * y**j for i in range(degree + 1) for j in range(degree + 1 - i)], axis=1)


def _label_components(background: Array, image: Array, size: int) -> tuple[LabelMap, Array] | None:
    colors = _to_colors(geometry.downscale_image_fast(image, size), image, background.shape[2])
    charge_work(0.03 * colors.size)
    contrast = compute_color_distance(colors, cv2.resize(background, colors.shape[1::-1]).reshape(colors.shape))
    noise_threshold = MIN_SIGNAL_TO_NOISE * geometry.compute_quantile(contrast[::7, ::7], 1 / 3)
    threshold = max(RELATIVE_THRESHOLD * float(contrast.max()), noise_threshold, MIN_THRESHOLD * colors.shape[2] ** 0.5)
    check_cancelled()
    label_map = LabelMap(contrast, (contrast > threshold).view(np.uint8))
    if not label_map:
        return None
    check_cancelled()
    areas, box_sizes = label_map.areas, label_map.boxes[:, 2:].max(axis=1)
    border = np.ones(contrast.shape, bool)
    border[1:-1, 1:-1] = False
    is_rim = label_map.compute_overlap_fractions(border) * areas > MAX_BORDER_COVERAGE * border.sum()
    is_kept = (label_map.compute_peaks() > MIN_PEAK_RATIO * threshold) & (box_sizes >= MIN_COMPONENT_SIZE)
    # A single garment can cover as much of the border, but then there are few other components.
    has_others = np.count_nonzero(is_kept & (areas > 0.002 * areas.max())) > 2
    return label_map, is_kept & ~is_rim if has_others else is_kept
