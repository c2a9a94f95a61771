"""Image statistics, resizing and morphology shared by the segmentation and cropping code."""

import functools
from collections.abc import Sequence

import cv2
import numpy as np

from so2net.types import Array


def extract_border(image: Array) -> Array:
    return np.concatenate([image[0], image[-1], image[1:-1, 0], image[1:-1, -1]])


def estimate_backgrounds(images: Array) -> Array:
    """Return the median of each image's border, as [n, channels]."""
    border = extract_border(images.transpose(1, 2, 0, 3))
    # For 8-bit values, NumPy's stable sort is a radix sort, which is the fastest.
    medians: Array = np.sort(border, axis=0, kind="stable" if images.itemsize == 1 else None)[len(border) // 2]
    return medians


def compute_median(values: Array) -> float:
    """Return the upper median. On small arrays, `np.median` spends most of its time validating arguments."""
    return compute_quantile(values, 0.5)


def compute_quantile(values: Array, fraction: float) -> float:
    rank = min(int(values.size * fraction), values.size - 1)
    if values.dtype.kind == "f":  # Partitioning is ten times slower than sorting when most floats are equal.
        return float(np.sort(values, axis=None)[rank])
    return float(np.partition(values, rank, axis=None)[rank])


def compute_weighted_quantile(values: Array, weights: Array, fraction: float) -> float:
    order = values.argsort()
    sums = weights[order].cumsum(dtype=np.float64)
    return float(values[order[sums.searchsorted(fraction * sums[-1])]])


def downscale_image(image: Array, max_size: int) -> Array:
    """Area-average until neither dimension exceeds `max_size`. The result is float32, with the same number of axes."""
    height, width = image.shape[:2]
    if (longer := max(height, width)) <= max_size:
        return image.astype(np.float32, copy=False)
    if image.dtype != np.uint8:
        image = image.astype(np.float32, copy=False)
    if image.ndim == 3 and image.shape[2] > 4:  # INTER_AREA supports at most 4 channels.
        return np.dstack([downscale_image(image[..., :4], max_size), downscale_image(image[..., 4:], max_size)])
    size = max(1, round(width * max_size / longer)), max(1, round(height * max_size / longer))
    resized = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    return resized.reshape(size[1], size[0], *image.shape[2:]).astype(np.float32, copy=False)


def downscale_image_fast(image: Array, size: int) -> Array:
    """Downscale by an integer factor, which is several times faster. The longer dimension is within 50% of `size`."""
    longer = max(image.shape[:2])
    return downscale_image(image, longer // max(round(longer / size), 1))


def subsample_image(image: Array, max_size: int) -> Array:
    """Resize to at most `max_size` without antialiasing. It is fast at any size, and intended for statistics."""
    height, width = image.shape[:2]
    if (step := max(height, width) / max_size) < 1 or image.dtype not in (np.uint8, np.float32):
        return image
    size = [2 * max(round(length / step / 2), 1) for length in (width, height)]  # Even dimensions are fast to halve.
    return cv2.resize(image, size).reshape(size[1], size[0], *image.shape[2:])


def double_resolution(images: Array) -> Array:
    """Upscale [n, channels, size, size] to [n, channels, 2 * size, 2 * size]."""
    count, channels, size, _ = images.shape
    planes = [cv2.resize(plane, None, fx=2, fy=2) for plane in images.reshape(-1, size, size)]
    return np.reshape(planes, (count, channels, 2 * size, 2 * size))


def measure_centroid_and_radius(weights: Array) -> tuple[float, float, float]:
    """Return the centroid (x, y) and the radius of gyration. Unlike a bounding box, they are rotation-equivariant."""
    # Without padding, OpenCV would interpret an array of two columns as a list of points.
    moments = cv2.moments(cv2.copyMakeBorder(weights, 0, 2, 0, 2, cv2.BORDER_CONSTANT))
    mass = moments["m00"]
    # 1/6 is the second moment of a single pixel.
    return moments["m10"] / mass, moments["m01"] / mass, ((moments["mu20"] + moments["mu02"]) / mass + 1 / 6) ** 0.5


def warp_to_square(image: Array, center: tuple[float, float], zoom: float, size: int) -> Array:
    """Return a zero-padded square of `size` pixels, centered on `center` (x, y) and scaled by `zoom`."""
    height, width = image.shape[:2]
    if zoom < 0.7:  # Bilinear interpolation alone would skip thin lines.
        image = downscale_image(image, max(1, round(max(height, width) * zoom)))
    x_scale, y_scale, midpoint = image.shape[1] / width, image.shape[0] / height, (size - 1) / 2
    x, y = (center[0] + 0.5) * x_scale - 0.5, (center[1] + 0.5) * y_scale - 0.5
    x_zoom, y_zoom = zoom / x_scale, zoom / y_scale
    transform = np.array([[x_zoom, 0, midpoint - x * x_zoom], [0, y_zoom, midpoint - y * y_zoom]])
    return cv2.warpAffine(image, transform, (size, size), flags=cv2.INTER_LINEAR)


def compute_bounded_rotation(points: Array, degrees: float, margin: int = 0) -> tuple[Array, tuple[int, int]]:
    """Return a counterclockwise affine rotation, and the width and height that contain the rotated `points` (x, y)."""
    transform = cv2.getRotationMatrix2D((0, 0), degrees, 1)
    rotated = points @ transform[:, :2].T
    transform[:, 2] = margin - rotated.min(axis=0)
    width, height = (np.ptp(rotated, axis=0) + 2 * margin + 1).astype(int).tolist()
    return transform, (width, height)


def find_horizontal_runs(mask: Array, length: float) -> Array:
    """Return the horizontal runs of at least `length` pixels in `mask`. They may drift vertically by 1 or 2 pixels."""
    drift, width = np.ones((3, 1), np.uint8), int(length) | 1
    runs = cv2.dilate(np.ascontiguousarray(mask), drift)
    if width < 300:
        runs = cv2.morphologyEx(runs, cv2.MORPH_OPEN, np.ones((1, width), np.uint8), borderValue=0)
    else:  # The same opening of 0s and 1s by running sums, whose cost does not grow with `width`.
        for min_sum in width, 1:
            sums = cv2.boxFilter(runs, cv2.CV_32S, (width, 1), normalize=False, borderType=cv2.BORDER_CONSTANT)
            runs = (sums >= min_sum).view(np.uint8)
    return cv2.dilate(cv2.erode(runs, drift), np.ones((1, 3), np.uint8))


def find_outer_contours(mask: Array) -> Sequence[Array]:
    """Return each component's outer contour, which has the component's convex hull and far fewer points."""
    return cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]


def find_contour_points(mask: Array) -> Array:
    return np.concatenate(find_outer_contours(mask))


@functools.cache
def get_disk_kernel(radius: int) -> Array:
    """Return a structuring element. OpenCV's MORPH_ELLIPSE is not invariant under a 90° rotation."""
    squares = np.arange(-radius, radius + 1) ** 2
    return (squares[:, None] + squares <= radius * (radius + 0.8)).astype(np.uint8)


def create_square_kernel(size: int) -> Array:
    return np.ones((size, size), np.uint8)
