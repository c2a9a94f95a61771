"""Rejects the layouts that no reader supports, with a message for each."""

import re
from pathlib import Path

from so2net.errors import So2netError
from so2net.progress import log_message
from so2net_training.datasets.readers import DIRECTORY_READERS, FILE_READERS, DirectorySource
from so2net_training.datasets.readers.directories import IMAGE_DIRECTORY_NAMES
from so2net_training.datasets.samples import create_detection_error

_ARCHIVE = re.compile(r"\.(rar|7z|tar|tgz|gz|bz2|xz|zst|zip)$", re.IGNORECASE)
_ANNOTATION_DIRECTORY_NAMES = {"labels", "labeltxt", "annotations", "annotation", "ann", "masks", "mask"}
_LAYOUTS = "a directory per class, a CSV of file names and labels, a zip of those, .npz, a CSV of pixels, or IDX"


@DIRECTORY_READERS.register(order=20)
def reject_detection_layout(source: DirectorySource) -> None:
    names = {child.name.lower() for child in source.directory.subdirectories}
    is_coco = any(file.name.endswith(".coco.json") for file in source.directory.files)
    if is_coco or (names & IMAGE_DIRECTORY_NAMES and names & _ANNOTATION_DIRECTORY_NAMES):
        raise create_detection_error(source.display_path)


@DIRECTORY_READERS.register(order=100)
def reject_unlabeled_directory(source: DirectorySource) -> None:
    path = source.display_path
    if source.split == "test":
        log_message(f"{path} has no labels, and is skipped.")
    elif archive := next((file for file in source.directory.files if _ARCHIVE.search(file.name)), None):
        raise So2netError(f"{path} contains the archive {archive.name}, and no labeled images. Extract it.")
    else:
        raise So2netError(f"{path} has no labels: no class directories and no table. Pass {_LAYOUTS}.")


@FILE_READERS.register(order=20)
def reject_non_table_file(path: Path) -> None:
    if _ARCHIVE.search(path.name):
        raise So2netError(f"{path} is an archive, and only zip is read directly. Extract it, and pass the directory.")
    if b"\0" in (head := path.read_bytes()[:1024]) or head.lstrip().startswith((b"{", b"[", b"<")):
        raise So2netError(f"{path} is not a dataset in a known format. Pass {_LAYOUTS}, with any text in UTF-8.")
