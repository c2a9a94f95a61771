"""The images of one request, and their division into chunks."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import numpy as np

from so2net.io.arrays import Stack
from so2net.io.files import RECOGNITION_SIZE, ImageFile
from so2net.types import Array

type Source = Stack | ImageFile

# A chunk is closed when it reaches either limit.
MAX_CHUNK_IMAGES = 1024
MAX_CHUNK_PIXELS = 1_000_000


class MediaType(Enum):
    """The format of a response. `Upload.media_type` is the default for its response."""

    JSON = "application/json"
    PNG = "image/png"
    TIFF = "image/tiff"
    NPY = "application/x-npy"
    CSV = "text/csv"
    JPEG = "image/jpeg"
    WEBP = "image/webp"
    GIF = "image/gif"
    BMP = "image/bmp"


@dataclass(slots=True)
class Upload:
    """`is_batch` is true when the request used a batch format, even if it holds one image."""

    sources: list[Source]
    media_type: MediaType
    is_batch: bool
    count: int
    pixel_count: int

    def split_chunks(self, max_images: int = MAX_CHUNK_IMAGES) -> Iterator[Chunk]:
        chunk, count, pixel_count = Chunk(0, []), 0, 0
        for source in itertools.chain.from_iterable(_split_source(item, max_images) for item in self.sources):
            chunk.sources.append(source)
            count, pixel_count = count + count_images(source), pixel_count + count_pixels(source)
            if count >= max_images or pixel_count >= MAX_CHUNK_PIXELS:
                yield chunk
                chunk, count, pixel_count = Chunk(chunk.start + count, []), 0, 0
        if chunk.sources:
            yield chunk


@dataclass(slots=True)
class Chunk:
    """Consecutive images, the first of which has the index `start` in its upload."""

    start: int
    sources: list[Source]


def count_images(source: Source) -> int:
    return len(source.images) if isinstance(source, Stack) else source.count


def count_pixels(source: Source) -> int:
    return source.images.size // source.images.shape[3] if isinstance(source, Stack) else source.pixel_count


def get_image_size(source: Source) -> tuple[int, int]:
    return (source.images.shape[1], source.images.shape[2]) if isinstance(source, Stack) else source.size


def estimate_buffered_bytes(source: Source) -> int:
    """The memory of a queued source, including an estimate of the Python object overhead."""
    if isinstance(source, Stack):
        return source.images.nbytes + 600
    return len(source.content) // (source.sibling_count + 1) + 2000


def decode_images(source: Source, full_resolution: bool, keep_raw_values: bool = False) -> Array:
    if isinstance(source, Stack):
        return source.images
    return source.decode(None if full_resolution else RECOGNITION_SIZE, keep_raw_values=keep_raw_values)


def concatenate_stacks(stacks: list[Array]) -> Array:
    return stacks[0] if len(stacks) == 1 else np.concatenate(stacks).view(type(stacks[0]))


def _split_source(source: Source, max_images: int) -> list[Source]:
    if not isinstance(source, Stack):
        return [source]
    step = min(max_images, -(-MAX_CHUNK_PIXELS * count_images(source) // count_pixels(source)))
    return [Stack(source.images[i : i + step], source.input_shape) for i in range(0, count_images(source), step)]
