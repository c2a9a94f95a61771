"""One module for each dataset format. `list_samples` imports every module here, and each registers its readers.

A reader returns or yields the samples of a source. It returns None to pass the source on to the next reader.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from so2net.errors import So2netError
from so2net.progress import log_message
from so2net_training.datasets.samples import Sample, Split, parse_split
from so2net_training.datasets.tree import Directory

type Reader[Source] = Callable[[Source], Iterable[Sample[Any]] | None]


class ReaderRegistry[Source]:
    """Readers are tried in ascending `order`. Those for generic layouts have an order above the default of 0."""

    def __init__(self) -> None:
        self.readers: list[tuple[int, Reader[Source]]] = []

    def register(self, order: int = 0) -> Callable[[Reader[Source]], Reader[Source]]:
        def add_reader(reader: Reader[Source]) -> Reader[Source]:
            self.readers = sorted([*self.readers, (order, reader)], key=lambda entry: entry[0])
            return reader

        return add_reader

    def read_samples(self, source: Source, max_order: int | None = None) -> list[Sample[Any]]:
        """The samples from the first reader that recognizes `source`, or an empty list."""
        for order, reader in self.readers:
            if (max_order is None or order <= max_order) and (samples := reader(source)) is not None:
                return list(samples)
        return []


@dataclass
class DirectorySource:
    """A directory of a dataset, on disk or in a zip. `split` applies to the samples that name none."""

    directory: Directory
    display_path: str
    split: Split = "train"

    def create_child(self, subdirectory: Directory, split: Split | None = None) -> DirectorySource:
        return DirectorySource(subdirectory, subdirectory.path, split or self.split)

    @functools.cached_property
    def split_directories(self) -> list[Directory]:
        """A class may also be named train, but then it has no subdirectories and no sibling named test or val."""
        candidates = [child for child in self.directory.subdirectories if parse_split(child.name)]
        others = [child for child in self.directory.subdirectories if not parse_split(child.name)]
        splits = {parse_split(child.name) for child in candidates}
        if not others or ("train" in splits and len(splits) > 1):
            if len(candidates) > 1 and len(splits) == 1 and not any(child.subdirectories for child in candidates):
                return []  # Classes such as test_tube and test_strip.
            for other in others:
                log_message(f"{other.path} is not named train, val or test, and is not read as a split.")
            return candidates
        if any(parse_split(child.name) == "train" and child.subdirectories for child in candidates):
            raise So2netError(
                f"{others[0].path} is a sibling of a train directory, but is not named train, val or test."
            )
        return []

    @property
    def has_class_directories(self) -> bool:
        if self.split_directories:
            return any(child.subdirectories for child in self.split_directories)
        return len(self.directory.subdirectories) > 1


DIRECTORY_READERS = ReaderRegistry[DirectorySource]()
# For a path that is neither a directory nor a zip.
FILE_READERS = ReaderRegistry[Path]()
