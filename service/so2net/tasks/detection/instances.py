"""Instances: connected components and their geometry. One may be an object, a part of one, or several that touch.

Points are complex numbers x + iy, in pixels of the label map.
"""

import cmath
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from so2net.cancellation import check_cancelled
from so2net.errors import TooLargeError
from so2net.io.original import SourceImage
from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.geometry import get_disk_kernel
from so2net.preprocessing.regions import LabelMap, Region, merge_regions
from so2net.types import Array

MAX_COMPONENTS = 20_000
# If the bounding boxes cover the image more times than this, it shows hatching or concentric rings. The largest are
# then dropped, because each would use as much memory as the whole image.
MAX_BOX_COVERAGE = 6
# A label map has at most about MAX_MAP_PIXELS, and at least MIN_MAP_SIZE pixels along its shorter dimension.
MAX_MAP_PIXELS, MIN_MAP_SIZE = 13e6, 48
# Enough points to measure a gap or a width.
MAX_OUTLINE_POINTS = 64
NEIGHBOR_COUNT = 6
# If the lower quartile of the radii is below MIN_RADIUS pixels, segmentation is repeated to make it TARGET_RADIUS.
MIN_RADIUS, TARGET_RADIUS = 7, 12
# If there are no components, it is repeated once at this multiple of the size.
RETRY_SCALE = 3
# Thin strokes that cover this fraction of the label map have probably merged in downscaling.
DENSE_FRACTION = 0.15
# After a cut, a detached fragment below this fraction of the largest one's area is dropped.
MIN_FRAGMENT_AREA = 0.15


@dataclass(eq=False)
class Instance:
    region: Region
    outline: Array
    center: complex
    radius: float
    """Of the minimum enclosing circle. For a digit, about half its height."""
    mass: float
    perimeter: int

    @classmethod
    def from_region(cls, region: Region) -> Self:
        charge_work(30 + 0.008 * region.weights.size + 1.5 * sum(region.weights.shape))
        contours = cv2.findContours((region.weights > 0).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
        points = np.concatenate(contours)[:, 0]
        perimeter, points = len(points), points[:: len(points) // MAX_OUTLINE_POINTS + 1].astype(np.float32)
        (x, y), radius = cv2.minEnclosingCircle(points)
        origin = complex(region.left, region.top)
        outline = points.view(np.complex64)[:, 0] + origin
        return cls(region, outline, origin + complex(x, y), radius + 0.5, float(region.weights.sum()), perimeter)

    @classmethod
    def from_parts(cls, parts: Sequence[Instance]) -> Self:
        return cls.from_region(merge_regions([part.region for part in parts]))

    def apply_mask(self, mask: Array, *, drop_fragments: bool = False) -> Instance:
        """Returns the part under `mask`, which has the shape of its box. `drop_fragments` drops small components."""
        charge_work(120 + 0.01 * mask.size)
        region = self.region.trim_box(mask)
        if drop_fragments:
            count, labels = cv2.connectedComponents((region.weights > 0).view(np.uint8))
            if count > 2:
                areas = np.bincount(labels.ravel().astype(np.intp))[1:]
                is_kept = np.append(False, areas > MIN_FRAGMENT_AREA * areas.max())
                region = region.trim_box(is_kept.take(labels.astype(np.intp)))
        return Instance.from_region(region)

    def compute_gap(self, other: Instance) -> float:
        charge_work(5 + 0.015 * len(self.outline) * len(other.outline))
        return float(abs(self.outline[:, None] - other.outline).min())

    def compute_extent(self, direction: complex) -> complex:
        """Returns the extent along `direction` as the real part, and across it as the imaginary part."""
        check_cancelled()
        rotated = self.outline / direction
        along, across = rotated.real.tolist(), rotated.imag.tolist()  # Lists are faster than NumPy at this size.
        return complex(max(along) - min(along) + 1, max(across) - min(across) + 1)

    @functools.cached_property
    def axis(self) -> complex:
        return compute_principal_axis(self.outline)

    @functools.cached_property
    def size(self) -> complex:
        """The extent along the principal axis."""
        return self.compute_extent(self.axis)

    @functools.cached_property
    def fill_ratio(self) -> float:
        """The fraction of the rectangle `size` that is foreground."""
        return self.mass / float(self.region.weights.max()) / self.size.real / self.size.imag

    def estimate_stroke_width(self) -> float:
        """Twice the area, divided by the area of the boundary."""
        mask = (self.region.weights > 0).view(np.uint8)
        area = cv2.countNonZero(mask)
        return 2 * area / (area - cv2.countNonZero(cv2.erode(mask, get_disk_kernel(1), borderValue=0)))

    def is_curved(self, max_aspect_ratio: float = 0.45, min_width: float = 6) -> bool:
        """Whether it is neither a dot nor a straight stroke, whose width / length is at most `max_aspect_ratio`."""
        return self.size.imag > max(max_aspect_ratio * self.size.real, min_width) and self.fill_ratio < 0.7

    def is_bar(self) -> bool:
        """Whether it is long, straight and solid."""
        is_elongated = self.perimeter < 4.8 * self.radius and self.size.imag < 0.42 * self.size.real
        return is_elongated and self.compute_solidity() > 0.8

    def render_stroke(self) -> Array:
        """Returns an image of a straight line along the principal axis."""
        start, end = ((round(point.real), round(point.imag)) for point in 32 + 32j + np.array([-28, 28]) * self.axis)
        return cv2.line(np.zeros((64, 64), np.uint8), start, end, 255, 5, cv2.LINE_AA).astype(np.float32)

    def compute_solidity(self) -> float:
        """The area inside the outline, as a fraction of that of the convex hull."""
        contour = np.column_stack([self.outline.real, self.outline.imag]).astype(np.float32)
        return cv2.contourArea(contour) / max(cv2.contourArea(cv2.convexHull(contour)), 1)

    def estimate_digit_count(self) -> float:
        """Estimated from the length. It is 1 unless the perimeter is as long as that of a row of digits."""
        return max(self.radius / (0.65 * self.size.imag), 1) if self.perimeter > 6 * self.radius else 1

    def is_truncated(self) -> bool:
        return self.count_touched_edges() > 0

    def count_touched_edges(self) -> int:
        left, top, right, bottom = self.region.get_box(*self.region.map_shape)
        return sum(gap <= 0 for gap in (left, top, self.region.map_shape[1] - right, self.region.map_shape[0] - bottom))


def compute_principal_axis(points: Array) -> complex:
    """Returns a complex number of modulus 1."""
    offsets = points - points.sum() / len(points)
    return cmath.exp(0.5j * cmath.phase(offsets @ offsets))


def extract_instances(label_map: LabelMap, is_kept: Array) -> list[Instance]:
    """Returns an instance for each component where `is_kept` [components] is true."""
    if np.count_nonzero(is_kept) > MAX_COMPONENTS:
        raise TooLargeError(f"The image has over {MAX_COMPONENTS:,} connected components. Split it into tiles.")
    charge_work(120 * int(np.count_nonzero(is_kept)))
    areas = label_map.boxes[:, 2:].prod(axis=1, dtype=np.int64) * is_kept
    by_area = np.argsort(areas, kind="stable")
    indices = np.sort(by_area[areas[by_area].cumsum() <= MAX_BOX_COVERAGE * label_map.mask.size])
    return [Instance.from_region(label_map.extract_region(index)) for index in indices[is_kept[indices], None]]


def segment_with_refinement(
    segment: Callable[[Array, int], tuple[LabelMap, Array] | None], source: SourceImage, size: int
) -> tuple[LabelMap, Array] | None:
    """Runs `segment` at `size`, and again at larger sizes while the components are too small to classify.

    `segment` takes an image and the working size. It returns a label map, and a mask of the components to keep.
    """
    aspect_ratio = max(source.size) / min(source.size)
    size = max(size, round(MIN_MAP_SIZE * aspect_ratio))
    max_size = min(max(source.size), int((MAX_MAP_PIXELS * aspect_ratio) ** 0.5))
    result = segment(source.decode_to_min_size(size), size)
    for attempt in range(3):
        radii = result[0].boxes[result[1], 2:].max(axis=1) / 2 if result else np.empty(0)
        radius = float(np.quantile(radii, 0.25)) if len(radii) else TARGET_RADIUS / RETRY_SCALE
        if result and _is_dense(result[0].mask):
            radius = min(radius, TARGET_RADIUS / 2)
        if radius >= MIN_RADIUS or 1.2 * size > max_size or (attempt and not len(radii)):
            break
        size = min(round(size * TARGET_RADIUS / radius), max_size)
        result = segment(source.decode_to_min_size(size), size)
    return result


def _is_dense(mask: Array) -> bool:
    """Whether thin strokes cover so much of `mask` that they may have merged."""
    count = cv2.countNonZero(mask)
    return count > DENSE_FRACTION * mask.size and cv2.countNonZero(cv2.erode(mask, get_disk_kernel(3))) < count / 4


def find_nearest_neighbors(instances: Sequence[Instance]) -> Array:
    """Returns indices [instances, up to NEIGHBOR_COUNT], by increasing distance between centers."""
    points = np.array([instance.center for instance in instances], np.complex64).view(np.float32).reshape(-1, 2)
    exact_tree = cv2.flann.Index(points, {"algorithm": 4})
    indices: Array = exact_tree.knnSearch(points, min(NEIGHBOR_COUNT + 1, len(points)), params={"checks": -1})[0]
    # If two centers coincide, an instance may not be its own nearest neighbor.
    return np.where(indices[:, 1:] == np.arange(len(indices))[:, None], indices[:, :1], indices[:, 1:])


def find_close_pairs(
    instances: Sequence[Instance], neighbors: Array, max_gaps: Array
) -> Iterator[tuple[int, int, float]]:
    """Yields the indices and the gap of each pair of neighbors that is closer than the greater of its `max_gaps`."""
    pairs = {(min(index, other), max(index, other)) for index, row in enumerate(neighbors.tolist()) for other in row}
    for i, j in sorted(pairs):
        check_cancelled()
        first, second, max_gap = instances[i], instances[j], max(max_gaps[i], max_gaps[j])
        lower_bound = abs(first.center - second.center) - first.radius - second.radius
        if lower_bound < max_gap and (gap := first.compute_gap(second)) < max_gap:
            yield i, j, gap
