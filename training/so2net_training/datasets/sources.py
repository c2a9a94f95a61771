"""Lists the samples of a user's dataset, in any format that has a reader. Images are decoded on demand."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any

from so2net.errors import So2netError
from so2net_training.datasets import readers
from so2net_training.datasets.samples import Sample, report_unlabeled_images
from so2net_training.datasets.tree import scan_tree, scan_zip


def list_samples(path: Path) -> list[Sample[Any]]:
    if not path.exists():
        raise So2netError(f"{path} does not exist.")
    for module in pkgutil.iter_modules(readers.__path__, f"{readers.__name__}."):
        importlib.import_module(module.name)
    if path.is_dir() or path.suffix.lower() == ".zip":
        root = scan_tree(path) if path.is_dir() else scan_zip(path)
        samples = readers.DIRECTORY_READERS.read_samples(readers.DirectorySource(root, str(path)))
        # Checked here for every layout, so that no reader can drop an image silently.
        report_unlabeled_images(root, samples)
    else:
        samples = readers.FILE_READERS.read_samples(path)
    if not samples:
        raise So2netError(f"{path} has no labeled images.")
    return samples
