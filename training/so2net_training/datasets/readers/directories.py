"""A directory for each class, optionally inside split directories and wrapper directories."""

from collections.abc import Iterable, Iterator
from typing import Any

from so2net.errors import So2netError
from so2net_training.datasets.label_tables import is_table
from so2net_training.datasets.readers import DIRECTORY_READERS, DirectorySource
from so2net_training.datasets.readers.arrays import select_array_files
from so2net_training.datasets.samples import Sample, Split, parse_split
from so2net_training.datasets.tree import Directory, File

IMAGE_DIRECTORY_NAMES = {"images", "image", "imgs", "img", "jpegimages"}


@DIRECTORY_READERS.register(order=40)
def read_subdirectories(source: DirectorySource) -> Iterable[Sample[Any]] | None:
    if source.split_directories:
        children = (source.create_child(child, parse_split(child.name)) for child in source.split_directories)
        return (sample for child in children for sample in DIRECTORY_READERS.read_samples(child))
    subdirectories = source.directory.subdirectories
    if len(subdirectories) == 1:
        child = source.create_child(subdirectories[0])
        if _is_wrapper(child.directory, source.directory):
            return DIRECTORY_READERS.read_samples(child)
        # A flat directory is a class, unless it is in a format that `_is_wrapper` does not know.
        if samples := DIRECTORY_READERS.read_samples(child, max_order=0):
            return samples
    return _read_classes(subdirectories, source.split) if subdirectories else None


def _is_wrapper(child: Directory, parent: Directory) -> bool:
    if child.name == parent.name or child.name.lower() in IMAGE_DIRECTORY_NAMES | {"unknown", "unlabeled"}:
        return True
    return bool(child.subdirectories or select_array_files(child.files)) or any(map(is_table, child.files))


def _read_classes(directories: list[Directory], split: Split) -> Iterator[Sample]:
    """Each class directory may have split directories of its own."""
    by_label: dict[str, Directory] = {}
    for directory in directories:
        label, has_splits = directory.parse_label(), all(parse_split(child.name) for child in directory.subdirectories)
        if (other := by_label.setdefault(label, directory)).name != directory.name:
            raise So2netError(f"{other.path} and {directory.path} both have the label {label!r}. Merge or rename them.")
        samples = [
            Sample(file.path, label, (has_splits and _parse_nested_split(file, directory)) or split, file)
            for file in directory.walk_files()
        ]
        if not samples and split == "train":
            raise So2netError(f"The class {label} has no images in {directory.path}. Add some, or remove it.")
        if any(len(child.subdirectories) > 1 and parse_split(child.name) for child in directory.subdirectories):
            raise So2netError(f"{directory.path} is a complete dataset, but has sibling directories. Pass only one.")
        yield from samples


def _parse_nested_split(file: File, directory: Directory) -> Split | None:
    child_name, separator, _ = file.path.removeprefix(directory.path).partition("/")
    return parse_split(child_name) if separator else None
