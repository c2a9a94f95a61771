"""Segments a solid object, such as a garment in a photo, and preserves its shading."""

import functools

import cv2
import numpy as np

from so2net.io.pixels import has_alpha, infer_full_scale
from so2net.preprocessing.color import convert_channels
from so2net.preprocessing.geometry import (
    compute_median,
    compute_quantile,
    downscale_image,
    extract_border,
    find_contour_points,
    get_disk_kernel,
    warp_to_square,
)
from so2net.preprocessing.grayscale import is_sheet
from so2net.preprocessing.object.clutter import segment_with_grabcut
from so2net.preprocessing.regions import LabelMap, Region
from so2net.types import Array

WORKING_SIZE = 256
# Up to this size, the object fills the image and leaves too little background to model a pattern.
MAX_LOW_RESOLUTION_SIZE = 40
# An image is blank unless some detail exceeds this fraction of the peak, and this multiple of the noise level.
MIN_OBJECT_CONTRAST, MIN_SIGNAL_TO_NOISE = 0.02, 9
# Stronger variation is texture rather than noise.
MAX_NOISE_LEVEL = 0.015
# A background is plain if this fraction of the border has one color, within this fraction of the image's contrast.
MIN_PLAIN_FRACTION, PLAIN_TOLERANCE = 0.7, 0.07
# An object may touch a plain border in a few spots. A pattern causes more transitions than this.
MAX_BORDER_TRANSITIONS = 16
# A padded photo covers this fraction of the image and, unlike any garment, fills this fraction of its rectangle.
MIN_PHOTO_AREA, MIN_PHOTO_RECTANGULARITY = 0.25, 0.97
# Foreground threshold on a plain background: a fraction of the peak, and a number of noise standard deviations.
MIN_PEAK_FRACTION, THRESHOLD_SIGMAS = 0.04, 3
# Luminance misses a foreground pixel if it has less than MIN_LUMINANCE_RESPONSE of the pixel's color distance. If it
# misses more than MAX_MISSED_FRACTION of the object, the object is segmented by color.
MIN_LUMINANCE_RESPONSE, MAX_MISSED_FRACTION = 0.3, 0.25
# Intensity of an object that was not segmented by luminance. It leaves headroom for folds.
BASE_INTENSITY = 0.8
# Components within twice this fraction of the image size are merged.
MERGE_RADIUS = 0.01
# A part below this fraction of the largest part's area is a logo or dust. The second shoe of a pair is larger.
MIN_PART_AREA = 0.1


def to_luminance(image: Array, adjustments: list[str]) -> Array:
    """Return [height, width]."""
    return convert_channels(_composite_on_white(image, adjustments), 1)[..., 0]


def find_objects(image: Array, adjustments: list[str]) -> LabelMap | None:
    """Return the objects, with their light-on-black shading as weights, or None if the image is blank."""
    image = downscale_image(image, WORKING_SIZE)
    colors = _composite_on_white(image, adjustments)
    colors = colors - min(float(colors.min()), 0)
    colors /= max(float(colors.max()), 1e-20)
    gray, gap = convert_channels(colors, 1)[..., 0], int(MERGE_RADIUS * max(colors.shape))

    def label_separated_object(mask: Array, is_reliable: bool = True) -> LabelMap:
        adjustments.append("separated")
        return LabelMap(_render_shading(gray, mask), mask, gap, is_reliable=is_reliable)

    if (opaque := _find_white_cutout(image, gray)) is not None:
        return label_separated_object(opaque)
    if is_featureless(colors):
        return None
    distance = _compute_channel_max(abs(colors - np.median(extract_border(colors), axis=0)))
    contrast = compute_quantile(distance, 0.999)
    is_large = min(gray.shape) > MAX_LOW_RESOLUTION_SIZE
    if is_large and (photo_mask := _find_cluttered_photo(colors, distance, contrast)) is not None:
        mask, is_reliable = segment_with_grabcut(colors.repeat(3 // colors.shape[2], axis=2), photo_mask)
        if is_reliable or photo_mask.all():  # Otherwise, the apparent padded photo is itself the object.
            return label_separated_object(mask, is_reliable)

    level = compute_median(extract_border(gray))
    sign = -1 if gray.mean() < level else 1
    shading = np.maximum(sign * (gray - level), 0)
    color_mask = distance > MIN_LUMINANCE_RESPONSE * contrast
    missed_count = np.count_nonzero(color_mask & (shading < MIN_LUMINANCE_RESPONSE * distance))
    if missed_count > MAX_MISSED_FRACTION * np.count_nonzero(color_mask):
        return label_separated_object(color_mask.view(np.uint8))
    if sign < 0:
        adjustments.append("inverted")
    noise_level = -compute_quantile(extract_border(sign * (gray - level)), 0.16)
    mask = shading > max(MIN_PEAK_FRACTION * float(shading.max()), THRESHOLD_SIGMAS * noise_level)
    return LabelMap(shading, mask.view(np.uint8), gap)


def find_main_parts(label_map: LabelMap) -> Array:
    """Return the indices of the components that are large enough to be part of the object."""
    return np.flatnonzero(label_map.areas > MIN_PART_AREA * label_map.areas.max())


def crop_object(region: Region, size: int, adjustments: list[str]) -> Array:
    """Return [size, size] in [0, 1], light on black, scaled so that the object's longer dimension equals `size`.

    That dimension is measured on the minimum-area rectangle, which rotates with the object.
    """
    center, dimensions, _ = cv2.minAreaRect(find_contour_points(region.weights > 0))
    oversampled = warp_to_square(region.weights, (center[0], center[1]), 3 * size / (max(dimensions) + 1), 3 * size)
    adjustments += ["centered", "scaled"]
    crop = downscale_image(oversampled, size)
    return crop / max(float(crop.max()), 1e-20)


def _composite_on_white(image: Array, adjustments: list[str]) -> Array:
    """Return float32 [height, width, 1 or 3]. Transparent areas become white, as in a product photo."""
    colors = (image[..., :-1] if has_alpha(image) else image).astype(np.float32, copy=False)
    alpha = image[..., -1:]
    if has_alpha(image) and max(alpha.min(), 0) < alpha.max():
        adjustments.append("flattened")
        white = infer_full_scale(image.max())
        colors = white + (colors - white) * (alpha / np.float32(alpha.max()))
    return colors


def _compute_channel_max(values: Array) -> Array:
    """Return the maximum over the last axis. NumPy's reduction is slow over such a short axis."""
    maximum: Array = functools.reduce(np.maximum, np.moveaxis(values, -1, 0))
    return maximum


def _find_white_cutout(image: Array, gray: Array) -> Array | None:
    """Return the opaque mask of a cutout that would be invisible on white."""
    if not has_alpha(image):
        return None
    opaque = image[..., -1] > image[..., -1].max() / 2
    is_white = opaque.any() and compute_median(gray[opaque]) > 1 - 2 * MIN_PEAK_FRACTION
    return opaque.view(np.uint8) if is_white and not is_sheet(opaque) else None


def is_featureless(colors: Array) -> bool:
    """Whether the only variation is low-frequency illumination and noise."""
    kernel_size = max(colors.shape[:2]) // 8 | 3
    detail = _compute_channel_max(abs(colors - cv2.blur(colors, (kernel_size, kernel_size)).reshape(colors.shape)))
    noise_level = min(compute_median(detail), MAX_NOISE_LEVEL)
    return bool(detail.max() <= max(MIN_OBJECT_CONTRAST, MIN_SIGNAL_TO_NOISE * noise_level))


def _find_cluttered_photo(colors: Array, distance: Array, contrast: float) -> Array | None:
    """Return the photo's mask if its background is not plain. The photo may be padded or rotated."""
    differs = distance >= PLAIN_TOLERANCE * contrast
    if not _is_plain(~extract_border(differs)):
        return np.ones(distance.shape, np.uint8)
    if differs.mean() < MIN_PHOTO_AREA:
        return None
    hull = cv2.convexHull(find_contour_points(differs))
    center, (width, height), angle = cv2.minAreaRect(hull)
    if cv2.contourArea(hull) < MIN_PHOTO_RECTANGULARITY * width * height:
        return None
    corners = cv2.boxPoints((center, (0.96 * width, 0.96 * height), angle))  # Inset to avoid the blurred edge.
    x, y = np.linspace(corners, np.roll(corners, 1, axis=0), 50, axis=1).reshape(-1, 2).round().astype(int).T
    border = colors[y.clip(0, len(colors) - 1), x.clip(0, colors.shape[1] - 1)]
    if _is_plain(_compute_channel_max(abs(border - np.median(border, axis=0))) < PLAIN_TOLERANCE * contrast):
        return None
    return cv2.fillConvexPoly(np.zeros(distance.shape, np.uint8), corners.round().astype(np.int32), 1)


def _is_plain(matches: Array) -> bool:
    """`matches` is true for the border pixels that have the border's median color."""
    return bool(matches.mean() > MIN_PLAIN_FRACTION and np.count_nonzero(np.diff(matches)) <= MAX_BORDER_TRANSITIONS)


def _render_shading(gray: Array, mask: Array) -> Array:
    """Render the object at BASE_INTENSITY, with its folds and prints inverted: darker in `gray` becomes lighter."""
    interior = cv2.erode(mask, get_disk_kernel(max(mask.shape) // 64))  # Edge pixels are mixed with the background.
    if not interior.any():
        return mask.astype(np.float32)
    detail = (compute_median(gray[interior > 0]) - gray) * interior
    shading: Array = (BASE_INTENSITY + detail).clip(1 - BASE_INTENSITY, 1) * mask
    return shading
