"""Normalizes images into model inputs. The result depends only on the pixels, and commutes with rotation."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from so2net.cancellation import check_cancelled
from so2net.errors import BadInputError
from so2net.io.pixels import OVERSHOOT, has_alpha, infer_full_scale
from so2net.preprocessing.centered import crop_centered_object
from so2net.preprocessing.color import convert_channels
from so2net.preprocessing.fast_path import normalize_model_size_images
from so2net.preprocessing.frame import crop_frame
from so2net.preprocessing.geometry import downscale_image
from so2net.preprocessing.grayscale import to_contrast_grayscale
from so2net.preprocessing.intensities import MIN_PEAK_FRACTION
from so2net.preprocessing.object.segmentation import crop_object, find_main_parts, find_objects, to_luminance
from so2net.preprocessing.settings import Normalization
from so2net.preprocessing.strokes.artifacts import may_be_smudge
from so2net.preprocessing.strokes.canvas import extract_canvas_foreground
from so2net.preprocessing.strokes.foreground import segment_strokes
from so2net.preprocessing.strokes.rendering import crop_strokes, render_strokes
from so2net.preprocessing.strokes.ruling import MIN_RULING_EXTENT
from so2net.preprocessing.strokes.selection import (
    MAX_CELL_SIZE,
    is_pattern,
    may_have_multiple_characters,
    select_main_character,
)
from so2net.types import Array


@dataclass(slots=True)
class PreprocessedBatch:
    """Model inputs, and lists of batch indices that describe them."""

    images: Array
    """float32 [n, channels, size, size], in [0, 1]."""
    adjustments: dict[int, list[str]]
    blank: list[int]
    unreliable: list[int] = field(default_factory=list)
    """Reported as `unfamiliar` regardless of the prediction: poor segmentation, values out of range, or a letter."""
    possible_smudges: list[int] = field(default_factory=list)
    """One faint component, which is reported as `blank` unless the model recognizes its shape."""
    segmented: list[int] = field(default_factory=list)
    """The object had to be segmented and cropped."""
    sizes: Array | None = None
    """[n]: the encoded object sizes, for a model with a `size` input."""
    multi_object: list[int] = field(default_factory=list)
    """The source image may contain more objects than the one that was cropped."""
    patterns: list[int] = field(default_factory=list)
    """The subset of `multi_object` in which no component dominates, so the crop does not represent the image."""
    single_component: list[int] = field(default_factory=list)
    """The source image is known to contain exactly one connected component."""


def skip_normalization(images: Array, size: int, settings: Normalization, channels: int = 1) -> PreprocessedBatch:
    """Implement `preprocess=none` for a batch [n, height, width, channels]."""
    _, height, width, _ = images.shape
    if height != width or height not in (size, size // 2):
        raise BadInputError(
            f"preprocess=none takes {size}×{size} or {size // 2}×{size // 2} pixels, but this image is "
            f"{width}×{height}. Use preprocess=auto to resize it."
        )
    peak = images.max(axis=(1, 2, 3), keepdims=True)
    white = infer_full_scale(peak)
    spans_16_bits = (peak > MIN_PEAK_FRACTION * white) & (not settings.intensities)
    is_in_range = (peak <= OVERSHOOT * white) & ((white <= 255) | spans_16_bits)
    if not is_in_range.all() or images.min() < 0:
        error = BadInputError("preprocess=none takes values of 0–255 or 0–1. Use preprocess=auto for other ranges.")
        raise error.with_image_index(int((is_in_range.ravel() & (images.min(axis=(1, 2, 3)) >= 0)).argmin()) or None)
    scaled = np.minimum(np.divide(np.asarray(images), white, dtype=np.float32), 1)
    if has_alpha(scaled) and not settings.keeps_brightness:  # These kinds expect a black background.
        scaled = scaled[..., :-1] * scaled[..., -1:]
    return wrap_normalized_images(convert_channels(scaled, channels).transpose(0, 3, 1, 2), settings)


def wrap_normalized_images(images: Array, settings: Normalization) -> PreprocessedBatch:
    planes = images.reshape(*images.shape[:2], -1)
    low, high = planes.min(axis=2), planes.max(axis=2)
    is_blank = (high - low).max(axis=1) < 1e-4
    if settings.kind == "frame":  # A uniform color may be a class, so only pure black and pure white are blank.
        is_blank &= (high.max(axis=1) < 1e-4) | (low.min(axis=1) > 1 - 1e-4)
    return PreprocessedBatch(images, {}, np.flatnonzero(is_blank).tolist())


def normalize_images(
    images: Array, size: int, settings: Normalization, channels: int = 1, *, keep_half_size: bool = True
) -> PreprocessedBatch:
    """Implement `preprocess=auto` for a batch [n, height, width, channels] returned by `convert_images`."""
    _, height, width, _ = images.shape
    # If the model measures size in pixels, a small image shows a small object, and is not a half-size input.
    is_half_size = keep_half_size and height == width == size // 2 and not settings.counts_pixels
    output_size = size // 2 if is_half_size else size
    if not settings.keeps_brightness:
        return _segment_images(images, size, output_size, settings)
    objects = []
    if settings.fit or settings.kind == "centered":
        objects = [crop_centered_object(image, size, channels, settings) for image in images]
    crops = [crop.image for crop in objects] or [crop_frame(image, size, channels, settings) for image in images]
    resized = np.array([downscale_image(crop, output_size).transpose(2, 0, 1) for crop in crops])
    batch = wrap_normalized_images(resized, settings)
    is_centered = settings.kind == "centered" or settings.subject_colours
    applied = ["centered", "scaled"] if is_centered else [] if height == width == output_size else ["scaled"]
    batch.adjustments = {index: list(applied) for index in range(len(images))}
    if settings.fit:
        batch.sizes = np.array([crop.size for crop in objects], np.float32)
        batch.multi_object = [index for index, crop in enumerate(objects) if crop.part_count > 1]
    return batch


def normalize_crops(crops: Iterable[Array], size: int, settings: Normalization, channels: int) -> PreprocessedBatch:
    """Normalize objects that were cropped from one image, each [height, width, channels]."""
    results = [normalize_images(crop[None], size, settings, channels, keep_half_size=False) for crop in crops]
    blank = [index for index, result in enumerate(results) if result.blank]
    unreliable = [index for index, result in enumerate(results) if result.unreliable]
    batch = PreprocessedBatch(np.concatenate([result.images for result in results]), {}, blank, unreliable)
    if settings.fit and settings.fit.in_pixels:  # A size relative to the image is meaningless in a crop.
        batch.sizes = np.concatenate([result.sizes for result in results if result.sizes is not None])
    return batch


def _segment_images(images: Array, size: int, output_size: int, settings: Normalization) -> PreprocessedBatch:
    """Normalize a batch for the kinds `strokes` and `object`."""
    count, height, width, channels = images.shape
    has_model_size = height == width == output_size
    adjustments: dict[int, list[str]] = {}
    if has_model_size:
        to_grayscale = to_contrast_grayscale if settings.kind == "strokes" else to_luminance
        planes: Array | list[Array] = images
        if channels > 1:
            planes = [to_grayscale(image, adjustments.setdefault(i, [])) for i, image in enumerate(images)]
        pixels = np.reshape(planes, (count, -1))
        outputs, pending = normalize_model_size_images(pixels, output_size, size, settings, adjustments)
    else:
        outputs, pending = np.empty((count, output_size * output_size), np.float32), list(range(count))
    batch = PreprocessedBatch(outputs.reshape(count, 1, output_size, output_size), adjustments, [], segmented=pending)
    for index in pending:
        check_cancelled()
        adjustments[index] = []  # Segmentation restarts from the source colors.
        if settings.kind == "object":
            crop = _segment_object(batch, index, images[index], size, may_be_multiple=not has_model_size)
        else:
            crop = _segment_character(batch, index, images[index], size, settings, may_be_multiple=not has_model_size)
        if crop is None:
            batch.blank.append(index)
            adjustments[index].clear()
        batch.images[index, 0] = 0 if crop is None else downscale_image(crop, output_size)
    return batch


def _segment_object(
    batch: PreprocessedBatch, index: int, image: Array, size: int, *, may_be_multiple: bool
) -> Array | None:
    """Return the crop for the kind `object`, or None if `image` is blank, and record its flags in `batch`."""
    if not (label_map := find_objects(image, batch.adjustments[index])):
        return None
    parts = find_main_parts(label_map)
    if not label_map.is_reliable:
        batch.unreliable.append(index)
    elif may_be_multiple and len(parts) > 1:
        batch.multi_object.append(index)
    return crop_object(label_map.extract_region(parts), size, batch.adjustments[index])


def _segment_character(
    batch: PreprocessedBatch, index: int, image: Array, size: int, settings: Normalization, *, may_be_multiple: bool
) -> Array | None:
    """Return the crop for the kind `strokes`, or None if `image` is blank, and record its flags in `batch`."""
    adjustments, crop, extent = batch.adjustments[index], None, 0.0
    if (foreground := extract_canvas_foreground(image, adjustments)) is not None:
        batch.single_component.append(index)
        return render_strokes(foreground, size, settings, adjustments)
    gray = to_contrast_grayscale(image, adjustments)
    label_map = segment_strokes(gray, adjustments)
    if label_map and (region := select_main_character(label_map, gray.shape, adjustments)):
        crop = crop_strokes(gray, region, size, settings, adjustments)
        extent = float(np.divide(region.weights.shape, region.map_shape).max())
        if may_be_smudge(region, label_map):
            batch.possible_smudges.append(index)
    has_pattern = label_map is not None and is_pattern(label_map)
    is_empty_cell = crop is None and max(gray.shape) <= MAX_CELL_SIZE and not has_pattern
    # Rows of small print are removed as ruling or as a texture. A row that remains spans the image, and resembles a 1.
    may_be_print = (crop is None and "background" in adjustments) or (
        "unruled" in adjustments and (crop is None or extent > MIN_RULING_EXTENT)
    )
    if may_be_multiple and not is_empty_cell and (may_be_print or may_have_multiple_characters(label_map, gray.shape)):
        batch.multi_object.append(index)
        if has_pattern:
            batch.patterns.append(index)
    return crop
