"""Converts a user's samples to training, validation and test sets, with the service's preprocessing."""

import collections
import functools
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from so2net.errors import So2netError
from so2net.preprocessing.conversion import convert_images, match_model_channels
from so2net.preprocessing.normalization import normalize_images
from so2net.preprocessing.settings import Normalization
from so2net.types import Array
from so2net_training.datasets.duplicates import compute_fingerprint, group_duplicates
from so2net_training.datasets.public import Examples
from so2net_training.datasets.reading import map_samples
from so2net_training.datasets.samples import Sample
from so2net_training.datasets.splitting import HOLDOUT_FRACTION, exclude_duplicates, select_holdout
from so2net_training.datasets.survey import DEFAULT_NORMALIZATION, Kind, Observation, choose_settings
from so2net_training.datasets.value_range import ValueRange, count_channels, has_standard_range, measure_range

_OBSERVATION_COUNT = 300
_CHANNEL_SAMPLE_COUNT = 20


@dataclass(frozen=True)
class Dataset:
    """Scores and the report use `held_out`: the test set if there is one, otherwise the validation set."""

    labels: list[str]
    training: Examples
    validation: Examples
    held_out: Examples
    held_out_split: str
    duplicates_note: str = ""


def list_classes(samples: list[Sample]) -> list[str]:
    """The class labels in natural sort order, in which 10 follows 9."""
    classes = {sample.target for sample in samples if sample.split == "train"}
    if len(classes) < 2:
        description = f"only the class {classes.pop()}" if classes else "no images"
        raise So2netError(f"The training data has {description}. A classifier needs at least two classes.")
    if unseen := next((sample for sample in samples if sample.target not in classes), None):
        raise So2netError(f"The class {unseen.target} is in the {unseen.split} split, but has no training images.")
    return sorted(classes, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def survey_samples(
    samples: list[Sample], size: int | None, kind: Kind, seed: int = 0
) -> tuple[int, int, Normalization]:
    """Choose the input size, channel count and normalization from a stratified subset of the training samples."""
    training, rng = [sample for sample in samples if sample.split == "train"], np.random.default_rng(seed)
    by_class = collections.defaultdict(list)
    for sample in training:
        by_class[sample.target].append(sample)
    max_per_class, channels = max(5, _OBSERVATION_COUNT // len(by_class)), 3
    subset = [members[i] for members in by_class.values() for i in rng.permutation(len(members))[:max_per_class]]
    try:
        channels = count_channels(subset[:: len(subset) // _CHANNEL_SAMPLE_COUNT + 1])
        is_standard_range = has_standard_range(
            sample.decode_image(channels, full_resolution=False, keep_raw_values=True) for sample in subset
        )
    except So2netError, OSError:
        decode = functools.partial(_decode_for_model, channels=channels, settings=DEFAULT_NORMALIZATION)
        collections.deque(map_samples(samples, decode, "Checking"), 0)
        raise  # Reached only if the pass above, which lists every unreadable file, finds none.
    scale = DEFAULT_NORMALIZATION
    if not is_standard_range and kind not in ("strokes", "object"):
        ranges = map_samples(training, functools.partial(_measure_sample_range, channels=channels), "Measuring")
        scale = measure_range(list(ranges), [sample.target for sample in training])

    def observe_sample(sample: Sample) -> Observation:
        image = sample.decode_image(channels, full_resolution=True, keep_raw_values=scale.intensities is not None)
        return Observation.from_image(image, sample.target, scale, channels)

    return choose_settings(list(map_samples(subset, observe_sample, "Surveying")), size, kind, scale)


def _decode_for_model(
    sample: Sample, channels: int, settings: Normalization, *, full_resolution: bool = False
) -> Array:
    image = sample.decode_image(
        channels, full_resolution=full_resolution, keep_raw_values=settings.intensities is not None
    )
    matched: Array = match_model_channels(image[None], settings, channels)[0]
    return matched


def _measure_sample_range(sample: Sample, channels: int) -> ValueRange:
    image = sample.decode_image(channels, full_resolution=True, keep_raw_values=True)
    return ValueRange.from_image(match_model_channels(image[None], DEFAULT_NORMALIZATION, channels)[0])


def preprocess_samples(
    samples: list[Sample], labels: list[str], size: int, channels: int, settings: Normalization
) -> tuple[Examples, NDArray[np.uint64]]:
    """The normalized images and their duplicate group IDs. Images are decoded in chunks, to bound memory."""

    def preprocess_sample(sample: Sample) -> tuple[Array, float, int]:
        decoded = _decode_for_model(sample, channels, settings, full_resolution=settings.requires_full_resolution)
        converted = convert_images(decoded[None], settings, channels).images
        normalized = normalize_images(converted, size, settings, channels, keep_half_size=False)
        image = normalized.images[0].transpose(1, 2, 0).clip(0, 1) * 255
        object_size = 0 if normalized.sizes is None else normalized.sizes[0]
        return image if settings.intensities else np.rint(image), object_size, compute_fingerprint(decoded)

    images = np.empty((len(samples), size, size, channels), np.float32 if settings.intensities else np.uint8)
    sizes, fingerprints = np.zeros(len(samples), np.float32), np.zeros(len(samples), np.uint64)
    for index, results in enumerate(map_samples(samples, preprocess_sample, "Reading")):
        images[index], sizes[index], fingerprints[index] = results
    class_indices = {label: index for index, label in enumerate(labels)}
    examples = Examples(
        images[..., 0] if channels == 1 else images,
        np.array([class_indices[sample.target] for sample in samples], np.int64),
        sizes if settings.fit else None,
        np.array([sample.name for sample in samples], object),
    )
    return examples, group_duplicates(examples, fingerprints)


def build_dataset(
    samples: list[Sample], labels: list[str], size: int, channels: int, settings: Normalization, seed: int = 0
) -> Dataset:
    examples, groups = preprocess_samples(samples, labels, size, channels, settings)
    in_train_split, is_validation, is_test = (
        np.array([sample.split == split for sample in samples]) for split in ("train", "val", "test")
    )
    if not is_validation.any():
        # With a test split, the validation set is used only for calibration, so it can be smaller.
        labels_in_split = examples.labels[in_train_split]
        fraction = HOLDOUT_FRACTION / (1 + is_test.any())
        is_validation[in_train_split] = select_holdout(groups[in_train_split], labels_in_split, fraction, seed)
    is_train = in_train_split & ~is_validation
    validation_indices, duplicates_note = exclude_duplicates(is_validation, is_train, groups)
    held_out = validation = examples[validation_indices]
    if is_test.any():
        test_indices, duplicates_note = exclude_duplicates(is_test, in_train_split, groups)
        held_out = examples[test_indices]
    held_out_split = "test" if is_test.any() else "validation"
    return Dataset(labels, examples[np.flatnonzero(is_train)], validation, held_out, held_out_split, duplicates_note)
