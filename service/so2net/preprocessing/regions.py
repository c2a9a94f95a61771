"""Segmentation results: the connected components of an image, and regions extracted from them.

Segmentation runs on a downscaled copy. A region converts its coordinates to any size, including the source image's.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from so2net.preprocessing.geometry import get_disk_kernel, measure_centroid_and_radius
from so2net.types import Array

# Smaller weights are rounding errors, and must not enlarge a bounding box.
MIN_WEIGHT = 1e-5


@dataclass(slots=True)
class Region:
    """One object, which consists of one or more connected components."""

    weights: Array
    """Contrast of each pixel in the bounding box. It is 0 outside the object, so it also serves as a mask."""
    left: int
    top: int
    map_shape: tuple[int, int]
    """Height and width of the label map. The other fields are in its coordinates."""

    def get_box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Return left, top, right and bottom in an image of this size. Right and bottom are exclusive."""
        x_scale, y_scale = width / self.map_shape[1], height / self.map_shape[0]
        right, bottom = self.left + self.weights.shape[1], self.top + self.weights.shape[0]
        return (
            int(self.left * x_scale),
            int(self.top * y_scale),
            math.ceil(right * x_scale),
            math.ceil(bottom * y_scale),
        )

    def trim_box(self, mask: Array | None = None) -> Region:
        """Return the region in its minimal bounding box, optionally restricted to `mask`."""
        support = self.weights > 0 if mask is None else np.logical_and(self.weights > 0, mask)
        x, y, width, height = cv2.boundingRect(support.view(np.uint8))
        window = np.s_[y : y + height, x : x + width]
        weights = self.weights[window] if mask is None else self.weights[window] * support[window]
        return Region(weights, self.left + x, self.top + y, self.map_shape)

    def measure_centroid_and_radius(self, height: int, width: int) -> tuple[float, float, float]:
        """Return the centroid (x, y) and the radius of gyration in an image of this size."""
        x_scale, y_scale = width / self.map_shape[1], height / self.map_shape[0]
        x, y, radius = measure_centroid_and_radius(self.weights)
        x, y = (self.left + x + 0.5) * x_scale - 0.5, (self.top + y + 0.5) * y_scale - 0.5
        return x, y, radius * max(x_scale, y_scale)


def merge_regions(regions: Sequence[Region]) -> Region:
    left, top = min(region.left for region in regions), min(region.top for region in regions)
    ends = np.max([np.add((region.top, region.left), region.weights.shape) for region in regions], axis=0)
    weights = np.zeros(ends - (top, left), np.float32)
    for region in regions:
        height, width = region.weights.shape
        window = weights[region.top - top :, region.left - left :][:height, :width]
        np.maximum(window, region.weights, out=window)
    return Region(weights, left, top, regions[0].map_shape)


class LabelMap:
    """All connected components of a mask, indexed from 0. Filtering them is left to the calling code.

    Their properties are arrays, because a noisy image has thousands of components and Python objects would be slow.
    """

    def __init__(
        self,
        weights: Array,
        mask: Array,
        gap: int = 0,
        halo: int = 0,
        *,
        sheet_mask: Array | None = None,
        line_mask: Array | None = None,
        is_reliable: bool = True,
    ) -> None:
        """`mask` is 1 on the foreground. Components within twice `gap` are merged, and regions are dilated by `halo`.

        `sheet_mask` is true on the sheet, if it does not fill the image. `line_mask` is true where ruling, a box or a
        frame was removed. `is_reliable` is false if the object boundaries are uncertain.
        """
        self.weights, self.mask, self._halo = weights, mask, halo
        self._sheet_mask, self.line_mask, self.is_reliable = sheet_mask, line_mask, is_reliable
        merged = cv2.dilate(mask, get_disk_kernel(gap)) if gap else mask
        # Labeling costs time on background pixels too, so restrict it to the foreground's bounding box. OpenCV labels
        # 2×2 blocks, so the box starts at even coordinates.
        left, top, width, height = cv2.boundingRect(merged)
        window = np.s_[top & ~1 : top + height + 1, left & ~1 : left + width + 1]
        self._labels = np.zeros(mask.shape, np.int32)
        _, self._labels[window], stats, centroids = cv2.connectedComponentsWithStats(merged[window])
        stats[:, :2] += left & ~1, top & ~1
        centroids += left & ~1, top & ~1
        self.boxes: Array = stats[1:, :4]
        """[components, 4]: left, top, width and height, including `gap`."""
        self.areas: Array = stats[1:, cv2.CC_STAT_AREA]
        self.centroids: Array = centroids[1:]

    def __len__(self) -> int:
        return len(self.boxes)

    def gather_foreground(self, image: Array) -> Array:
        """Return the values of `image` at the foreground pixels."""
        return image.ravel().take(self._pixel_indices)

    @functools.cached_property
    def _pixel_indices(self) -> Array:
        return np.flatnonzero(self.mask.view(bool))

    @functools.cached_property
    def _component_indices(self) -> Array:
        """The component index of each foreground pixel."""
        return self.gather_foreground(self._labels).astype(np.intp) - 1

    def _sum_by_component(self, values: Array | None = None) -> Array:
        """Sum one value per foreground pixel. By default, count the pixels."""
        return np.bincount(self._component_indices, values, len(self))

    def _compute_maxima(self, image: Array) -> Array:
        maxima = np.zeros(len(self), np.float32)
        np.maximum.at(maxima, self._component_indices, self.gather_foreground(image))
        return maxima

    def compute_energies(self) -> Array:
        """Return each component's sum of squared weights, in which a dark stroke outweighs a larger smudge."""
        return self._sum_by_component(np.square(self.gather_foreground(self.weights)))

    def compute_peaks(self) -> Array:
        """Return each component's maximum weight."""
        return self._compute_maxima(self.weights)

    def measure_strokes(self) -> tuple[Array, Array]:
        """Return each component's length and width, modeling it as a stroke whose length is half its perimeter."""
        lengths = self._sum_by_component(1 - self.gather_foreground(cv2.erode(self.mask, get_disk_kernel(1)))) / 2 + 1
        return lengths, self._sum_by_component() / lengths

    def select_mask(self, selected: Array) -> Array:
        """Return the mask of the components where `selected` [components] is true."""
        mask: Array = self.mask & np.append(False, selected).take(self._labels.astype(np.intp))
        return mask

    def find_edge_contacts(self) -> Array:
        """Return whether each component touches the image's edge."""
        starts, ends = self.boxes[:, :2], self.boxes[:, :2] + self.boxes[:, 2:]
        is_touching: Array = ((starts == 0) | (ends == self.mask.shape[::-1])).any(axis=1)
        return is_touching

    def compute_overlap_fractions(self, mask: Array) -> Array:
        """Return the fraction of each component that lies on `mask`."""
        fractions: Array = self._sum_by_component(self.gather_foreground(mask)) / self._sum_by_component()
        return fractions

    def measure_edge_distances(self) -> tuple[Array, Array, float]:
        """Return each component's distance from the sheet's edge (at its centroid; maximum), and the sheet's width."""
        sheet_mask = np.ones_like(self.mask) if self._sheet_mask is None else self._sheet_mask.view(np.uint8)
        distance = cv2.distanceTransform(np.pad(sheet_mask, 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
        x, y = np.rint(self.centroids).astype(int).T
        return distance[y, x], self._compute_maxima(distance), 2 * float(distance.max())

    def extract_region(self, indices: Array | None = None) -> Region:
        """Return the components at `indices` as one region. The default is all components."""
        # Most calls select one component, for which lists are faster than NumPy.
        lefts, tops, widths, heights = (self.boxes if indices is None else self.boxes[indices]).T.tolist()
        left, top = max(min(lefts) - self._halo, 0), max(min(tops) - self._halo, 0)
        right = max(map(operator.add, lefts, widths, strict=True)) + self._halo
        bottom = max(map(operator.add, tops, heights, strict=True)) + self._halo
        window = np.s_[top:bottom, left:right]
        mask, weights = self.mask[window], self.weights[window]
        if indices is not None and len(indices) < len(self):
            labels = self._labels[window]
            mask = mask & (labels == indices[0] + 1 if len(indices) == 1 else np.isin(labels, indices + 1))
        weights = weights * (cv2.dilate(mask, get_disk_kernel(self._halo)) & (weights > MIN_WEIGHT))
        return Region(weights, left, top, self.mask.shape).trim_box()
