"""Array datasets: Keras and MedMNIST `.npz` files, pairs of `.npy` or IDX files, and CSV tables of pixels."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from so2net.errors import So2netError
from so2net.io.arrays import FlatShapes, create_stack
from so2net.io.limits import UNLIMITED
from so2net.io.pixels import MAX_CHANNELS, to_bands
from so2net.io.read_csv import read_table
from so2net.progress import log_message
from so2net.types import Array
from so2net_training.datasets.label_tables import is_pixel_table, is_table
from so2net_training.datasets.public import read_idx
from so2net_training.datasets.readers import DIRECTORY_READERS, FILE_READERS, DirectorySource
from so2net_training.datasets.samples import (
    MISSING_LABELS,
    Sample,
    Split,
    create_multilabel_error,
    normalize_label,
    parse_split,
    split_words,
    strip_http_advice,
)
from so2net_training.datasets.tree import File

_FLAT_SHAPES: FlatShapes = {
    size * size * channels: (size, size, channels) for size in range(8, 257) for channels in (1, 3)
}
_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "pictures"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_POSITIONAL_NAMES = {"arr_0": "images", "arr_1": "labels"}


@DIRECTORY_READERS.register(order=30)
def read_array_directory(source: DirectorySource) -> Iterable[Sample] | None:
    files = select_array_files(source.directory.files)
    if files and (not source.has_class_directories or any("idx" in file.name for file in files)):
        return _read_arrays(files, source.split)
    if source.has_class_directories:
        return None
    tables = [file for file in source.directory.files if is_table(file) and is_pixel_table(file)]
    samples = (sample for file in tables for sample in _read_pixel_table(file, parse_split(file.name) or source.split))
    return samples if tables else None


@FILE_READERS.register(order=10)
def read_array_file(path: Path) -> Iterable[Sample] | None:
    file = File.from_path(path)
    if not file.is_array:
        return None
    if file.suffix == ".npz":
        return _read_arrays([file], "train")
    # The labels are in a sibling file.
    siblings = (File.from_path(sibling) for sibling in sorted(path.parent.iterdir()) if sibling.suffix == path.suffix)
    samples = _read_arrays([sibling for sibling in siblings if sibling.is_array], "train")
    return (sample for sample in samples if sample.name.startswith(path.stem))


@FILE_READERS.register(order=30)
def read_pixel_table_file(path: Path) -> Iterable[Sample] | None:
    return _read_pixel_table(file, "train") if is_pixel_table(file := File.from_path(path)) else None


def select_array_files(files: list[File]) -> list[File]:
    """Empty if there are only `.npy` files and none holds labels: each is then a single image."""
    candidates = [file for file in files if file.is_array]
    return (
        candidates
        if any(file.suffix != ".npy" or _LABEL_WORDS & {*split_words(file.name)} for file in candidates)
        else []
    )


def _read_arrays(files: list[File], split: Split) -> Iterator[Sample]:
    """Pair image and label arrays whose names differ only in a word such as `x` and `y`."""
    arrays = {name: array for file in files for name, array in _load_arrays(file, is_only_file=len(files) == 1).items()}
    label_names = [name for name in arrays if _LABEL_WORDS & {*split_words(name)}]
    image_names = [name for name in arrays if _IMAGE_WORDS & {*split_words(name)} and name not in label_names]
    labels_by_key = {_compute_pair_key(name): arrays[name] for name in label_names}
    if not any(_compute_pair_key(name) in labels_by_key for name in image_names):
        raise So2netError(
            "Image and label arrays must come in pairs, such as x_train and y_train, or train_images and train_labels. "
            f"Found: {', '.join(list(arrays)[:10])}."
        )
    for name in image_names:
        array_split = parse_split(name.rpartition(":")[2]) or parse_split(name) or split
        if (labels := labels_by_key.get(_compute_pair_key(name))) is not None:
            yield from _create_samples(arrays[name], _parse_labels(labels, name), array_split, name)
        elif array_split == "test":
            log_message(f"{name} has no labels, and is skipped.")
        else:
            raise So2netError(f"{name} has no matching label array.")


def _compute_pair_key(name: str) -> tuple[str, ...]:
    name = re.sub(r"idx\d|\.gz$", "", name)
    return *(word for word in split_words(name) if word not in _IMAGE_WORDS | _LABEL_WORDS), *re.findall(r"\d+", name)


def _load_arrays(file: File, *, is_only_file: bool) -> dict[str, Array]:
    try:
        if file.is_idx:
            return {file.name: read_idx(gzip.decompress(file.read()) if file.suffix == ".gz" else file.read())}
        loaded = np.load(io.BytesIO(file.read()))
        if isinstance(loaded, np.ndarray) or (len(loaded) == 1 and not is_only_file):
            return {file.name[:-4]: loaded if isinstance(loaded, np.ndarray) else loaded[loaded.files[0]]}
        return {
            ("" if is_only_file else f"{file.name}:") + _POSITIONAL_NAMES.get(key, key): loaded[key] for key in loaded
        }
    except (ValueError, IndexError, EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error) as error:
        cause = "is corrupt, or contains Python objects instead of numbers and strings"
        raise So2netError(f"{file.path} {cause}.") from error


def _parse_labels(labels: Array, name: str) -> list[str]:
    if labels.ndim == 2 and labels.shape[1] > 1:  # One-hot encoding.
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
            raise create_multilabel_error(f"The label array for {name}")
        labels = labels.argmax(axis=1)
    if labels.ndim > 2:
        raise So2netError(f"The labels for {name} are masks or boxes. A classifier needs one label per image.")
    return [normalize_label(label) for label in labels.ravel().tolist()]


def _create_samples(images: Array, labels: list[str], split: Split, name: str) -> Iterator[Sample]:
    images = _to_image_stack(images, name)
    if len(images) != len(labels):
        raise So2netError(f"{name} has {len(images)} images but {len(labels)} labels. Each needs exactly one label.")
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        if label in MISSING_LABELS:
            raise So2netError(f"{name}[{index}] has no label.")
        if "\N{REPLACEMENT CHARACTER}" in label:  # Labels that differ only in undecodable bytes would merge.
            raise So2netError(f"{name}[{index}] has the label {label!r}, which is not UTF-8. Save the labels in UTF-8.")
        yield Sample(f"{name}[{index}]", label, split, image)


def _to_image_stack(images: Array, name: str) -> Array:
    shape = list(images.shape)
    if images.ndim > 4 or (images.ndim == 4 and min(shape[1], shape[3]) > MAX_CHANNELS):
        raise So2netError(
            f"{name} has shape {shape}, which indicates 3D volumes or videos. A model needs 2D images of up to "
            f"{MAX_CHANNELS} channels: take a slice or a projection of each."
        )
    is_stack = images.ndim > 2 or (images.ndim == 2 and shape[1] in _FLAT_SHAPES)
    if images.dtype.kind not in "biuf" or not is_stack or not all(shape[1:]):
        raise So2netError(f"{name} has shape {shape} and dtype {images.dtype}, so it is not a stack of images.")
    if images.ndim < 4:
        return create_stack(images, _FLAT_SHAPES).images
    images = images if shape[3] <= MAX_CHANNELS else images.transpose(0, 2, 3, 1)
    return images if images.shape[3] == 4 else to_bands(images)  # `count_channels` decides whether a fourth is alpha.


def _read_pixel_table(file: File, split: Split) -> Iterator[Sample]:
    try:
        table = read_table(file.read(), _FLAT_SHAPES, UNLIMITED, lengths="a square number of")
        if split == "test" and not table.other_columns:
            log_message(f"{file.path} has no labels, and is skipped.")
            return
        labels = [normalize_label(label) for label in table.parse_labels()]
    except So2netError as error:
        requirement = "Each row needs a label, and either the pixels of a square image or an image file name."
        raise So2netError(f"{file.path}: {strip_http_advice(error)} {requirement}") from error
    yield from _create_samples(table.pixels, labels, split, file.name)
