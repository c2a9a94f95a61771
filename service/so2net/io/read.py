"""Reads the images of a request body. The format is detected from its first bytes, as Content-Type is often wrong."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np

from so2net.errors import BadInputError, So2netError, UnsupportedFormatError
from so2net.io.arrays import FlatShapes, get_model_channels
from so2net.io.files import FORMATS, SIGNATURES, ImageFile, is_base64_image, open_base64_file, open_image_file
from so2net.io.limits import Limits
from so2net.io.read_csv import read_csv
from so2net.io.read_json import read_json
from so2net.io.read_multipart import iterate_parts
from so2net.io.read_npy import read_array, read_npy
from so2net.io.upload import MediaType, Source, Upload, count_images, count_pixels
from so2net.types import Array

# The content of a file or a request body, or an array from the Python API.
type Input = bytes | Array
BodyFormat = Literal["json", "npy", "file", "multipart", "base64", "csv", "unknown"]

_UNSUPPORTED_CONTENT = re.compile(rb"[\0-\x08\x0e-\x19]|^(<|%P|P[7Ff]\s)")  # binary, SVG, PDF, PostScript, PAM, PFM
OPTION_NAMES = frozenset(
    ("model", "top_k", "max_tilt", "preprocess", "include", "theta", "basis", "expand", "interpolation", "layout")
)
_MEDIA_TYPES: dict[BodyFormat, MediaType] = {"json": MediaType.JSON, "npy": MediaType.NPY, "csv": MediaType.CSV}


def detect_format(body: Input) -> BodyFormat:
    if isinstance(body, np.ndarray):
        return "npy"
    head = bytes(body[:1024]).removeprefix(codecs.BOM_UTF8).lstrip()
    if head.startswith((b"{", b"[")):
        return "json"
    if body.startswith(b"\x93NUMPY"):
        return "npy"
    if SIGNATURES.match(body):
        return "file"
    if head.startswith(b"--"):
        return "multipart"
    if is_base64_image(head):
        return "base64"
    return "unknown" if _UNSUPPORTED_CONTENT.search(head) else "csv"


def read_upload(body: Input, flat: FlatShapes, limits: Limits) -> Upload:
    body_format = detect_format(body)
    if body_format == "multipart" and not isinstance(body, np.ndarray):
        return _read_batch(_iterate_form_files(body, limits), flat, limits)
    sources, is_batch = _read_sources(body_format, body, flat, limits)
    return _create_upload(sources, _MEDIA_TYPES.get(body_format, MediaType.PNG), is_batch, limits)


def read_inputs(bodies: Sequence[Input], flat: FlatShapes, limits: Limits) -> Upload:
    """Reads several bodies as one batch, like the files of a multipart form."""
    return read_upload(bodies[0], flat, limits) if len(bodies) == 1 else _read_batch(bodies, flat, limits)


def _create_upload(sources: list[Source], media_type: MediaType, is_batch: bool, limits: Limits) -> Upload:
    pixel_count, count = sum(map(count_pixels, sources)), sum(map(count_images, sources))
    limits.check_total_pixels(pixel_count)
    limits.check_count(count)
    file = sources[0]
    if media_type is MediaType.PNG and isinstance(file, ImageFile) and (count > 1 or not file.header.fits_png):
        media_type = MediaType.TIFF
    return Upload(sources, media_type, is_batch or count > 1, count, pixel_count)


def _read_sources(body_format: BodyFormat, body: Input, flat: FlatShapes, limits: Limits) -> tuple[list[Source], bool]:
    if isinstance(body, np.ndarray):
        return read_array(body, flat, limits)
    match body_format:
        case "json":
            return read_json(body, flat, limits)
        case "npy":
            return read_npy(body, flat, limits)
        case "file":
            return [*open_image_file(body, limits, get_model_channels(flat))], False
        case "base64":
            return [
                *open_base64_file(body.decode("utf-8-sig", errors="replace"), limits, get_model_channels(flat))
            ], False
        case "csv" if body:
            return read_csv(body, flat, limits), True
        case "csv":
            raise So2netError(f"The input is empty. Send an image ({FORMATS}), JSON, .npy or CSV.")
    raise UnsupportedFormatError(f"This format is not supported. Send {FORMATS}, .npy, or JSON or CSV saved as UTF-8.")


def _read_batch(files: Iterable[Input], flat: FlatShapes, limits: Limits) -> Upload:
    sources: list[Source] = []
    count = 0
    for content in files:
        try:
            file_sources, _ = _read_sources(detect_format(content), content, flat, limits)
        except So2netError as error:
            raise error.with_image_index(count) from error
        sources += file_sources
        count += sum(map(count_images, file_sources))
        limits.check_count(count)
    if not sources:
        raise BadInputError("The form contains no file. Send one, as `curl -F file=@image.png` does with its @.")
    is_one_file = isinstance(sources[0], ImageFile) and len(sources) == sources[0].sibling_count + 1
    return _create_upload(sources, MediaType.PNG if is_one_file else MediaType.JSON, True, limits)


def _iterate_form_files(body: bytes, limits: Limits) -> Iterator[bytes]:
    field_count = 0
    for name, is_file, content in iterate_parts(body):
        if is_file or detect_format(content) != "csv":
            yield content
        elif name in OPTION_NAMES:
            raise BadInputError(f"{name} was sent as a form field. Options belong in the query string: ?{name}=...")
        else:  # such as a submit button
            limits.check_count(field_count := field_count + 1)
