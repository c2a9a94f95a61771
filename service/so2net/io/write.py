"""Encodes rotated images as the body of a response."""

import base64
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import orjson
from numpy.lib import format as npy

from so2net.errors import NotAcceptableError
from so2net.io.arrays import Stack
from so2net.io.encode import encode_frames, encode_lossless, fits_png, to_tiff
from so2net.io.files import ImageFile
from so2net.io.metadata import Metadata
from so2net.io.pixels import has_alpha
from so2net.io.upload import MediaType, Source, Upload, count_images
from so2net.types import Array

type EncodedChunk = bytes | list[tuple[Array, Metadata]]
# A source, its rotated images of one shape, and the angle of the first.
type Run = tuple[Source, Array, float | None]

ANGLE_HEADER, UNROTATED_HEADER = "X-Rotation-Angle", "X-Unrotated-Count"

_BATCH_TYPES = [MediaType.JSON, MediaType.TIFF, MediaType.NPY, MediaType.CSV]
_ANIMATION_TYPES = [MediaType.PNG, MediaType.WEBP, MediaType.GIF]


class RotatedImage(NamedTuple):
    pixels: Array
    angle: float | None
    """The degrees applied. None if `theta=upright` found no angle, and left the image unrotated."""


def intersperse_commas(chunks: list[bytes]) -> list[bytes]:
    """Returns `chunks` with commas between them. Joining them would copy them."""
    return [part for chunk in chunks for part in (b",", chunk)][1:]


def list_media_types(upload: Upload) -> tuple[MediaType, ...]:
    """The formats that can hold the upload's images."""
    if upload.count == 1:
        return tuple(MediaType)
    is_animation = len(upload.sources) == 1 and _is_animation(upload.sources[0])
    return (*_ANIMATION_TYPES, *_BATCH_TYPES) if is_animation else tuple(_BATCH_TYPES)


class Writer:
    """Encodes the response to an upload as `media_type`, a chunk at a time."""

    def __init__(self, upload: Upload, media_type: MediaType) -> None:
        if media_type not in list_media_types(upload):
            raise NotAcceptableError(f"{media_type.name} cannot hold {upload.count} images. Use TIFF, .npy or JSON.")
        self.upload, self.media_type = upload, media_type
        self._angles: list[float | None] = []
        self._layouts: set[tuple[tuple[int, ...], str]] = set()
        self._embeds_files = media_type is MediaType.JSON and upload.media_type is MediaType.JSON
        # The frames of an animation are a batch, unless they are encoded as one file.
        self._is_batch = upload.is_batch or (upload.count > 1 and not self._embeds_files)

    @property
    def angle(self) -> float | None:
        """The degrees applied, once all chunks are encoded. None for a batch."""
        sources = self.upload.sources
        is_one_image = len(sources) == 1 and (self.upload.count == 1 or _is_animation(sources[0]))
        return self._angles[0] or 0.0 if is_one_image else None

    @property
    def unrotated_count(self) -> int:
        return self._angles.count(None)

    def estimate_bytes(self) -> int:
        """An upper estimate. A number as text may take 12 characters."""
        first, is_text = self.upload.sources[0], self.media_type in (MediaType.JSON, MediaType.CSV)
        if isinstance(first, Stack):
            return self.upload.pixel_count * int(first.images.shape[3]) * (12 if is_text else first.images.itemsize)
        pixel_bytes = max(file.header.max_pixel_bytes for file in self.upload.sources if isinstance(file, ImageFile))
        return self.upload.pixel_count * pixel_bytes * (10 if is_text and not self._embeds_files else 1)

    def encode_chunk(self, sources: list[Source], results: list[RotatedImage]) -> EncodedChunk:
        runs = self._record_results(sources, results)
        match self.media_type:
            case MediaType.JSON:
                return b",".join(self._encode_json(*run) for run in runs)
            case MediaType.NPY:
                return b"".join(self._arrange_array(source, images).tobytes() for source, images, _ in runs)
            case MediaType.CSV:
                return b"".join(self._encode_csv(source, images) for source, images, _ in runs)
            case MediaType.TIFF:  # Its pages refer to each other by offset, so `assemble_body` encodes them together.
                return [(images, _read_metadata(source, angle)) for source, images, angle in runs]
        [(source, images, angle)] = runs
        return encode_frames(images, self.media_type.name, _read_metadata(source, angle))

    def assemble_body(self, chunks: Sequence[EncodedChunk]) -> list[bytes]:
        """Slow for a TIFF, and fast for the other formats."""
        if self.media_type is MediaType.TIFF:
            return [to_tiff([series for chunk in chunks if isinstance(chunk, list) for series in chunk])]
        parts = [chunk for chunk in chunks if isinstance(chunk, bytes)]
        if self.media_type is MediaType.JSON:
            start, end = (b'{"images":[', b"]}") if self._is_batch else (b'{"image":', b"}")
            return [start, *intersperse_commas(parts), end]
        self._check_layouts()
        if self.media_type is not MediaType.NPY:
            return parts
        (shape, dtype), header = self._layouts.pop(), io.BytesIO()
        shape = (self.upload.count, *shape) if self._is_batch else shape
        npy.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
        return [header.getvalue(), *parts]

    def arrange_chunk(self, sources: list[Source], results: list[RotatedImage]) -> list[Array]:
        """Replaces `encode_chunk` for a caller in this process, which needs an array and not a body."""
        return [self._arrange_array(source, images) for source, images, _ in self._record_results(sources, results)]

    def assemble_array(self, chunks: Sequence[list[Array]]) -> Array:
        """Returns a new array, equal to the content of the `.npy` body."""
        self._check_layouts()
        arrays = [array for chunk in chunks for array in chunk]
        stack = np.concatenate(arrays, out=np.empty((self.upload.count, *arrays[0].shape[1:]), arrays[0].dtype))
        return stack if self._is_batch else stack.reshape(stack.shape[1:])

    def _record_results(self, sources: list[Source], results: list[RotatedImage]) -> Iterator[Run]:
        self._angles.extend([result.angle for result in results])
        return _group_by_source(sources, results)

    def _check_layouts(self) -> None:
        if len(self._layouts) > 1:
            raise NotAcceptableError(
                "The images differ in shape or type, so they do not form one array. Accept JSON, or send expand=false."
            )

    def _encode_json(self, source: Source, images: Array, angle: float | None) -> bytes:
        if isinstance(source, ImageFile) and self._embeds_files:
            media_type, metadata = MediaType.PNG if fits_png(images) else MediaType.TIFF, _read_metadata(source, angle)
            prefix = f"data:{media_type.value};base64," if source.is_data_url else ""
            if source.header.is_animation:
                files = [encode_frames(images, "PNG", metadata)]
            else:
                files = [encode_lossless(image, metadata) for image in images]
            return orjson.dumps([prefix + base64.b64encode(file).decode() for file in files])[1:-1]
        flat = isinstance(source, Stack) and len(source.input_shape) == 1
        return _encode_numbers(to_array_layout(images) if flat else _to_output_layout(source, images), source)[1:-1]

    def _arrange_array(self, source: Source, images: Array) -> Array:
        array = _to_output_layout(source, images)
        self._layouts.add((array.shape[1:], array.dtype.str))
        return array

    def _encode_csv(self, source: Source, images: Array) -> bytes:
        is_grid = self.upload.count == 1 and _to_output_layout(source, images).ndim == 3
        table = images[0, ..., 0] if is_grid else images.reshape(-1, math.prod(images.shape[1:]))
        self._layouts.add((images.shape[1:], ""))
        return _encode_numbers(table, source)[2:-2].replace(b"],[", b"\n") + b"\n"


def _is_animation(source: Source) -> bool:
    return isinstance(source, ImageFile) and source.header.is_animation


def _read_metadata(source: Source, angle: float | None) -> Metadata:
    return source.read_metadata().rotate(angle) if isinstance(source, ImageFile) else Metadata()


def _group_by_source(sources: list[Source], results: list[RotatedImage]) -> Iterator[Run]:
    """Each source's images as one stack, or one by one if their shapes differ, with the angle of the first."""
    remaining = iter(results)
    for source in sources:
        images, angles = zip(*itertools.islice(remaining, count_images(source)), strict=True)
        if len(images) == 1 or len({image.shape for image in images}) > 1:
            yield from ((source, image[None], angle) for image, angle in zip(images, angles, strict=True))
        else:
            yield source, np.array(images, images[0].dtype).view(type(images[0])), angles[0]


def to_array_layout(images: Array) -> Array:
    """Converts to a layout that is valid as input. Gray with alpha becomes RGBA."""
    if images.shape[3] == 2 and has_alpha(images):
        return images[..., [0, 0, 0, 1]]
    return images[..., 0] if images.shape[3] == 1 else images


def _to_output_layout(source: Source, images: Array) -> Array:
    return source.to_input_layout(images) if isinstance(source, Stack) else to_array_layout(images)


def _encode_numbers(array: Array, source: Source) -> bytes:
    """Encodes as JSON. Integers stay integers, except in a 0/1 image, whose rotated edges need fractions."""
    if array.dtype.kind == "f" and isinstance(source, Stack):
        inputs = source.images
        is_integral = inputs.max() > 1 and (inputs == np.rint(inputs)).all()
        array = np.rint(array).astype(np.int64) if is_integral else array.astype(np.float32)
    elif array.dtype == np.float16:
        array = array.astype(np.float32)
    elif array.dtype.kind != "f":
        array = array.astype(np.int64 if array.dtype.itemsize > 1 else np.uint8)
    return orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
