"""Reads a class and an angle from the classifier's poses: probabilities [n, classes, angles] that sum to 1."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from so2net.io.upload import concatenate_stacks
from so2net.preprocessing.geometry import double_resolution
from so2net.tasks.classification.model import ClassificationModel
from so2net.types import Array

# The default angle prior: this fraction of images is upright, with this standard deviation, and the rest is uniform.
# Upright is then 39 times as likely as upside down, which separates 6 from 9 but does not override a clear shape.
UPRIGHT_FRACTION, TILT_STD_DEGREES = 0.8, 15
# The network separates 6 from 9 by the styles of MNIST's writers. Other writers are assumed to swap the styles at this
# rate, which caps the odds from a drawing's shape at 6 to 1, so that the angle prior can outweigh them.
PAIR_SWAP_RATE = 0.15
# A shape is symmetric if its probability 180° from the peak is at least this fraction of that at the peak.
# An 8 with a small top has about 0.01, and a 2 has 0.0003.
MIN_SYMMETRY = 0.003
# A symmetric shape is upright if its probability at 0° is at least this fraction of that at the peak.
MIN_UPRIGHT_RATIO = 0.4


class Recognition(NamedTuple):
    probabilities: Array
    """[n, classes]."""
    angles: Array
    """[n]: of each image's most probable class, in degrees."""
    extras: dict[str, Array]
    """The graph's additional outputs, by name."""


def recognize_images(
    model: ClassificationModel,
    images: Array,
    max_tilt: float | None,
    drawings: Sequence[int] = (),
    sizes: Array | None = None,
) -> Recognition:
    """Classifies normalized images [n, channels, side, side].

    A `max_tilt` of None means "probably about upright", and 180 a uniform angle prior. `drawings` lists the images
    that normalization had to redraw. Without `sizes`, a model that takes them gets an average size.
    """
    is_invariant = max_tilt == 180 or not model.manifest.upright
    all_probabilities, all_poses, all_extras = [], [], []
    for probabilities, poses, extras in run_in_batches(model, images, drawings, sizes):
        if not is_invariant:
            if max_tilt is not None:  # Every probability within the allowed angles may have been rounded to 0.
                poses = poses + np.float32(1e-30)
            probabilities = poses @ compute_angle_prior(poses.shape[2], max_tilt)
            probabilities /= np.add.reduce(probabilities, axis=1, keepdims=True)
        all_probabilities.append(probabilities)
        all_poses.append(poses[np.arange(len(poses)), probabilities.argmax(axis=1)])
        all_extras.append(extras)
    merged_extras = {name: concatenate_stacks([extras[name] for extras in all_extras]) for name in all_extras[0]}
    return Recognition(
        concatenate_stacks(all_probabilities),
        estimate_angles(concatenate_stacks(all_poses), 180 if is_invariant else max_tilt),
        merged_extras,
    )


def run_in_batches(
    model: ClassificationModel, images: Array, drawings: Sequence[int] = (), sizes: Array | None = None
) -> Iterator[tuple[Array, Array, dict[str, Array]]]:
    """Each batch's probabilities, poses and additional outputs, under a uniform angle prior."""
    if not model.is_coupled and images.shape[3] != model.manifest.size:
        images = double_resolution(images)
    session = model.get_sized_session("classify", images.shape[3])
    for start in range(0, len(images), session.max_batch_size):
        batch = slice(start, start + session.max_batch_size)
        inputs = {"image": images[batch]}
        if model.takes_sizes:
            inputs["size"] = np.zeros(len(inputs["image"]), np.float32) if sizes is None else sizes[batch]
        probabilities, poses, *extras = session.run(inputs)
        if model.twins and (indices := [index - start for index in drawings if 0 <= index - start < len(poses)]):
            poses[indices] = _mix_class_pair(poses[indices], model.twins)
            probabilities[indices] = poses[indices].sum(axis=2)
        yield probabilities, poses, dict(zip(session.outputs[2:], extras, strict=True))


def _mix_class_pair(poses: Array, twins: list[int]) -> Array:
    pair, half = poses[:, twins], poses.shape[2] // 2
    upside_down = np.concatenate([pair[:, ::-1, -half:], pair[:, ::-1, :-half]], axis=2)
    poses[:, twins] = pair + PAIR_SWAP_RATE * (upside_down - pair)
    return poses


def estimate_angles(poses: Array, max_tilt: float | None) -> Array:
    """The mean angle near the peak of poses [n, angles].

    A mean over the whole circle would fall between a 0's two peaks.
    """
    weighted = poses if max_tilt == 180 else poses * compute_angle_prior(poses.shape[1], max_tilt)
    weights = _compute_peak_weights(poses.shape[1]).take(weighted.argmax(axis=1), axis=0)
    # The default prior only chooses the peak. Within the mean, it would make a real tilt look smaller than it is.
    sums = np.matvec(weights, poses if max_tilt is None else weighted).tolist()
    # Python does the rest: for a single image, each NumPy call costs more than the arithmetic.
    angles = []
    for cos_sum, sin_sum, symmetry, peak, upright in sums:
        angle = math.degrees(math.atan2(sin_sum, cos_sum))
        if max_tilt is not None:
            angle = min(max(angle, -max_tilt), max_tilt)
        elif symmetry > 0:
            # A tilted 0 or 1 is indistinguishable from a slanted one, so its angle shrinks as upright fits better.
            angle *= max(1 - upright / (MIN_UPRIGHT_RATIO * peak), 0)
        angles.append(angle)
    return np.array(angles, np.float32)


def get_pose_degrees(count: int) -> Array:
    """The angle of each pose, in degrees: from 0 up to 180, and then from -180 up to 0."""
    degrees: Array = np.fft.fftfreq(count, 1 / 360)
    return degrees


@functools.cache
def get_pose_phases(count: int) -> Array:
    """The same angles as complex numbers. Multiplying by one rotates a shape at that angle upright."""
    phases: Array = np.exp(1j * np.radians(get_pose_degrees(count))).astype(np.complex64)
    return phases


@functools.lru_cache(maxsize=256)
def compute_angle_prior(count: int, max_tilt: float | None, tilt_std: float = TILT_STD_DEGREES) -> Array:
    """[angles]: the unnormalized prior probability of each pose."""
    if max_tilt is None:
        gaussian = np.exp(-0.5 * (get_pose_degrees(count) / tilt_std) ** 2)
        weights = UPRIGHT_FRACTION * gaussian / gaussian.mean() + 1 - UPRIGHT_FRACTION
    else:
        steps_inside = (max_tilt - abs(get_pose_degrees(count))) * count / 360
        weights = (steps_inside + 0.5).clip(0, 1)
    return np.asarray(weights, np.float32)


@functools.cache
def _compute_peak_weights(count: int) -> Array:
    """[peaks, 5, angles]: for each position of the peak, the weights of the five sums that `estimate_angles` needs."""
    radians = np.radians(get_pose_degrees(count))
    cosines, at_peak = np.cos(radians[:, None] - radians), np.eye(count)
    near, opposite = cosines > 0.7, cosines < -0.7  # Within 45°.
    at_upright = near[:, :1] * at_peak[0]
    rows = near * np.cos(radians), near * np.sin(radians), opposite - MIN_SYMMETRY * near, at_peak, at_upright
    return np.stack(rows, axis=1, dtype=np.float32)
