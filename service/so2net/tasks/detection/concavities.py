"""Proposes where to split touching objects: short, straight cuts between two concavities of their contour."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.geometry import get_disk_kernel
from so2net.tasks.detection.instances import Instance
from so2net.types import Array

MAX_CONTOUR_POINTS, MAX_PROPOSALS = 160, 60
# The lengths below are multiples of the thickness of the instance's strokes or bodies. A cut's cost is its length,
# minus CONCAVITY_WEIGHT for each radian of concavity at its ends.
CONCAVITY_WEIGHT = 0.6
# The minimum length of contour on each side of a cut.
MIN_ARC_LENGTH = 3.5
# A cut suppresses those whose ends are within this distance of its own.
SUPPRESSION_RADIUS = 1.2


class Cut(NamedTuple):
    masks: tuple[Array, Array]
    """Of both parts, in the shape of the instance's box."""
    length: float
    """In pixels."""
    concavity_angles: tuple[float, float]
    """The contour's inward angle at each end, in radians."""


def propose_cuts(instance: Instance, min_diameter: float) -> Iterator[Cut]:
    """Yields cuts by increasing cost. Both parts of each are at least `min_diameter` pixels across."""
    weights, kernel = instance.region.weights, get_disk_kernel(1)
    charge_work(2000 + 0.02 * weights.size)
    # Erode the antialiased edge, which would smooth the concavities.
    mask = cv2.erode((weights > 0).view(np.uint8), kernel, borderValue=0) | (weights > 0.3 * weights.max())
    contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
    charge_work(2 * len(contours))
    contour = max(contours, key=cv2.contourArea)[:, 0]
    thickness = max(min(2 * int(mask.sum()) / sum(map(len, contours)), instance.radius / 4), 1.5)
    step = len(contour) // MAX_CONTOUR_POINTS + 1
    points, span = contour[::step] @ [1, 1j], max(round(max(0.7 * thickness, 3) / step), 1)
    incoming, outgoing = points - np.roll(points, span), np.roll(points, -span) - points
    concavities = np.angle(outgoing * incoming.conj())
    chords, indices = points - points[:, None], np.arange(len(points))
    costs = abs(chords) / thickness - CONCAVITY_WEIGHT * (concavities + concavities[:, None])
    offsets = indices - indices[:, None]
    arc_lengths = np.minimum(offsets, len(points) - offsets) * step
    # A cut must point inward at both ends, or it would span a concavity outside the instance.
    is_inward = (chords * (incoming + outgoing).conj()[:, None]).imag < 0
    costs[(arc_lengths < max(MIN_ARC_LENGTH * thickness, 1.5 * min_diameter)) | ~is_inward | ~is_inward.T] = np.inf
    if len(contours) > 1:  # Objects that touch at two points enclose a hole, which is cheap to cross.
        concave = np.nonzero(np.isfinite(costs) & (concavities > 0.3) & (concavities[:, None] > 0.3))
        samples = points[concave[0], None] + chords[concave][:, None] * np.linspace(0.04, 0.96, 12)
        hole_fractions = 1 - mask[np.rint(samples.imag).astype(int), np.rint(samples.real).astype(int)].mean(axis=1)
        costs[concave] -= 0.85 * hole_fractions * abs(chords[concave]) / thickness
    radius = max(SUPPRESSION_RADIUS * thickness / step, 1)
    for _ in range(MAX_PROPOSALS):
        charge_work(200 + 0.02 * len(contour))
        start, end = divmod(int(costs.argmin()), len(points))
        if not np.isfinite(costs[start, end]):
            return
        distances = abs(offsets[[start, end]])
        near_start, near_end = np.minimum(distances, len(points) - distances) <= radius
        costs[np.ix_(near_start, near_end)] = costs[np.ix_(near_end, near_start)] = np.inf
        first, last = start * step, end * step
        arcs = contour[first : last + 1], np.concatenate([contour[last:], contour[: first + 1]])
        if min(cv2.minEnclosingCircle(arc)[1] for arc in arcs) * 2 >= min_diameter:
            charge_work(200 + 0.01 * mask.size)
            inner, outer = (cv2.dilate(cv2.fillPoly(np.zeros_like(mask), [arc], 1), kernel) for arc in arcs)
            yield Cut((inner, outer), abs(chords[start, end]), (concavities[start], concavities[end]))
