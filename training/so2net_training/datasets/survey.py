"""Chooses the input size, channel count and normalization from a subset of a user's images."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from so2net.preprocessing.centered import CROP_RADIUS_FACTOR, locate_object
from so2net.preprocessing.color import compute_color_distance, convert_channels, create_working_copy
from so2net.preprocessing.conversion import convert_images
from so2net.preprocessing.frame import create_thumbnail
from so2net.preprocessing.geometry import estimate_backgrounds, extract_border
from so2net.preprocessing.settings import Fit, Normalization
from so2net.types import Array
from so2net_training.datasets.subjects import compute_explained_variance, fit_subject_crop

Kind = Literal["auto", "frame", "centered", "strokes", "object"]

# Bounds of the automatic input size. Resampling blurs objects below the minimum.
MIN_OBJECT_SIZE, MAX_INPUT_SIZE = 32, 64
DEFAULT_NORMALIZATION = Normalization(kind="frame")


@dataclass(frozen=True)
class Observation:
    """Measurements of one image, in its own pixels. `size` is the longer dimension."""

    label: str
    size: int
    has_color: bool
    background: Array
    thumbnail: Array
    radius: float | None
    """The object's radius, if the background is plain."""

    @classmethod
    def from_image(
        cls, image: Array, label: str, scale: Normalization = DEFAULT_NORMALIZATION, channels: int = 3
    ) -> Self:
        """`scale` holds the dataset's value range. Grayscale images also get 3 channels."""
        image = convert_images(image[None], scale, channels).images[0]
        reduced = create_working_copy(image, channels)
        background = estimate_backgrounds(reduced[None])[0]
        difference = abs(reduced - background).sum(axis=2)
        is_plain = (
            np.quantile(extract_border(difference), 0.8) < 0.15 * compute_color_distance(reduced, background).max()
        )
        located = locate_object(image, channels, scale) if is_plain else None
        return cls(
            label,
            size=max(image.shape[:2]),
            has_color=bool((np.ptp(reduced, axis=2) > (1e-6 if scale.intensities else 0.03)).mean() > 0.001),
            background=background,
            thumbnail=create_thumbnail(reduced, background),
            radius=located.radius * located.downscale_factor if located else None,
        )


def choose_settings(
    observations: list[Observation], size: int | None, kind: Kind, scale: Normalization = DEFAULT_NORMALIZATION
) -> tuple[int, int, Normalization]:
    """The input size, channel count and normalization."""
    image_size = float(np.median([observation.size for observation in observations]))
    if kind == "strokes" or kind == "object":
        size = size or _clip_to_even(image_size, 16, MIN_OBJECT_SIZE)
        return size, 1, Normalization.from_size(kind, size)
    channels = len(observations[0].background)
    channels = 1 if channels == 3 and not any(observation.has_color for observation in observations) else channels
    objects = [observation for observation in observations if observation.radius]
    if kind == "centered" or (kind == "auto" and len(objects) >= 0.8 * len(observations)):
        radii = np.array([observation.radius or observation.size / 2 for observation in objects or observations])
        size = size or _clip_to_even(
            2 * CROP_RADIUS_FACTOR * float(np.quantile(radii, 0.8)), MIN_OBJECT_SIZE, MAX_INPUT_SIZE
        )
        fit = _create_fit(objects or observations, radii, channels, has_intensity_range=scale.intensities is not None)
        return size, channels, scale.model_copy(update={"kind": "centered", "fit": fit})
    thumbnails = convert_channels(np.stack([observation.thumbnail for observation in observations]), channels)
    may_have_subjects = kind == "auto" and image_size > MAX_INPUT_SIZE and not scale.intensities
    subject = fit_subject_crop(thumbnails, _stack_labels(observations)) if may_have_subjects else None
    colors, view = subject or ((), 1)
    settings = scale.model_copy(update={"view": view, "subject_colours": colors})
    return size or _clip_to_even(view * image_size, 16, MAX_INPUT_SIZE), channels, settings


def _clip_to_even(length: float, minimum: int, maximum: int) -> int:
    return int(np.clip(length // 2 * 2, minimum, maximum))


def _stack_labels(observations: list[Observation]) -> Array:
    return np.array([observation.label for observation in observations])


def _create_fit(observations: list[Observation], radii: Array, channels: int, *, has_intensity_range: bool) -> Fit:
    """Radii are in pixels, which is invariant to padding, or in fractions of the image size if resolutions vary."""
    fractions, labels = radii / [observation.size for observation in observations], _stack_labels(observations)
    pixel_score, fraction_score = (compute_explained_variance(np.log(values), labels) for values in (radii, fractions))
    in_pixels = fraction_score < pixel_score + 0.1
    measured = radii if in_pixels else fractions
    backgrounds = np.stack([observation.background for observation in observations])
    colors = convert_channels(backgrounds, channels).astype(float).round(3)
    return Fit(
        radii=(round(float(measured.min()), 4), round(float(measured.max()), 4)),
        small=round(min(float(np.median(measured[labels == label])) for label in np.unique(labels)), 4),
        in_pixels=in_pixels,
        backgrounds=None if has_intensity_range else (tuple(colors.min(axis=0)), tuple(colors.max(axis=0))),
    )
