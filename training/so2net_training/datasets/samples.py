"""The `Sample` type, and the parsing of split names and labels."""

import functools
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from so2net.errors import So2netError, UnsupportedFormatError
from so2net.io.arrays import Stack, compute_flat_shapes
from so2net.io.files import FORMATS, ImageFile
from so2net.io.limits import UNLIMITED
from so2net.io.read import detect_format, read_upload
from so2net.io.upload import MediaType, Upload, decode_images
from so2net.progress import log_message
from so2net.text import format_count
from so2net.types import Array
from so2net_training.datasets.tree import Directory, File

type Split = Literal["train", "val", "test"]

MISSING_LABELS = {"", "nan", "NaN", "NA", "#N/A"}
_SPLIT_WORDS: dict[Split, str] = {
    "train": "train|training",
    "val": "val|valid|validation|validate|dev",
    "test": "test|testing|eval|evaluation|holdout",
}
_INTEGER = re.compile(r"[-+]?\d{1,20}(?!,000$)([.,]\d{0,20}([eE][-+]?\d\d?)?|[eE][-+]\d\d?)")
# Hints for HTTP clients in decoding errors, which do not apply to training.
_HTTP_ADVICE = re.compile(r" (Send|In JSON,) .*", re.DOTALL)
_MAX_LISTED_PATHS = 5


@dataclass(slots=True)
class Sample[Target = str]:
    """An image and its target, which for classification is a label. `name` identifies the sample in messages."""

    name: str
    target: Target
    split: Split
    image: File | Array
    """An encoded file, or the pixels."""

    def read_upload(self, channels: int) -> Upload:
        """Parse the image as the service would for a model with `channels` input channels."""
        if not isinstance(self.image, File):
            return Upload([Stack(self.image[None], self.image.shape)], MediaType.NPY, False, 1, self.image.size)
        content = self.image.read()
        if not content or detect_format(content) in ("unknown", "multipart"):
            raise UnsupportedFormatError(f"It is {f'not {FORMATS} or .npy' if content else 'empty'}.")
        return read_upload(content, compute_flat_shapes(1, channels), UNLIMITED)

    def decode_image(self, channels: int, *, full_resolution: bool, keep_raw_values: bool = False) -> Array:
        """[height, width, channels]. With `keep_raw_values`, a Netpbm file is not scaled by its maxval."""
        upload = self.read_upload(channels)
        source = upload.sources[0]
        if upload.count > 1:
            description = f" {source.header.stack_description}".rstrip() if isinstance(source, ImageFile) else ""
            raise So2netError(
                f"It is a stack of {upload.count} images{description}. Save one image per file, or a projection."
            )
        image: Array = decode_images(source, full_resolution, keep_raw_values)[0]
        return image


def report_unlabeled_images(root: Directory, samples: list[Sample[Any]]) -> None:
    used_paths = {sample.image.path for sample in samples if isinstance(sample.image, File)}
    unused_files = (file for file in root.walk_files() if file.path not in used_paths)
    # Samples without a file came from the array files.
    if paths := [file.path for file in unused_files if (used_paths or not file.is_array) and file.is_image()]:
        examples = ", ".join(paths[:_MAX_LISTED_PATHS] + ["..."] * (len(paths) > _MAX_LISTED_PATHS))
        log_message(f"Skipped {format_count(len(paths), 'image')} without a label: {examples}")


def split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.replace("t10k", "test"))]


@functools.lru_cache(1024)
def parse_split(name: str) -> Split | None:
    """The split in a name such as `training_set` or `x_val`. None if it is ambiguous, like `train_test_split`."""
    text, suffixes = " ".join(split_words(name)), "set|data|dataset|images?|labels?"
    matches = [split for split, words in _SPLIT_WORDS.items() if re.search(rf"\b({words})({suffixes})?\b", text)]
    return matches[0] if len(matches) == 1 else None


def normalize_label(label: object) -> str:
    """7, 7.0 and 7E+00 are one class, as are NFC and NFD spellings. 007, 7e1 and 7,000 are left unchanged."""
    text = (label.decode(errors="replace") if isinstance(label, bytes) else str(label)).strip()
    text = unicodedata.normalize("NFC", text)
    if _INTEGER.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        return str(int(number))
    return text


def strip_http_advice(error: Exception) -> str:
    return _HTTP_ADVICE.sub("", str(error))


def create_multilabel_error(location: str) -> So2netError:
    return So2netError(f"{location} gives an image several labels, or none. A classifier needs exactly one.")


def create_detection_error(location: str) -> So2netError:
    return So2netError(
        f"{location} contains boxes or masks, but a classifier needs one object per image. "
        "Crop the objects, and save them in a directory per class."
    )
