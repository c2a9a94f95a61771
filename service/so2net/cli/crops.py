"""Saves detected objects in a directory for each label, as `so2net train --data` reads them."""

import base64
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from so2net.io.atomic import write_atomically
from so2net.io.directories import UNFAMILIAR_DIRECTORY, encode_label
from so2net.tasks.detection.detections import DetectedObject

# In characters, so that a name is within any file system's 255 bytes.
_MAX_STEM_LENGTH = 56


def save_crop(output_directory: Path, file: str, detection: DetectedObject, labels: Sequence[str] = ()) -> Path:
    """Names the crop after `file` and its box. It never overwrites a file, and skips a crop that is already saved.

    `labels` are all of the model's labels, of which two may differ only in case.
    """
    content, label = base64.b64decode(detection.pop("crop")), detection["label"]
    name = encode_label(label, escape_case=sum(other.casefold() == label.casefold() for other in labels) > 1)
    directory = output_directory / (name if detection["status"] == "ok" else UNFAMILIAR_DIRECTORY)
    directory.mkdir(parents=True, exist_ok=True)
    stem = "{}-{}-{}".format(_sanitize_stem(Path(file).stem), *detection["box"])
    extension = ".png" if content.startswith(b"\x89PNG") else ".tif"
    for attempt in itertools.count(1):
        path = directory / f"{stem}{f'-{attempt}' * (attempt > 1)}{extension}"
        if not path.exists(follow_symlinks=False):
            write_atomically(path, content)
            return path
        if path.is_file() and path.read_bytes() == content:
            return path
    raise AssertionError


def _sanitize_stem(stem: str) -> str:
    """A portable file name that training does not skip as hidden."""
    name = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "-", stem)[:_MAX_STEM_LENGTH].strip()
    return f"_{name}_" if not name or name.startswith(".") else name
