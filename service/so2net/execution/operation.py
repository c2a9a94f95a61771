"""An operation is a request's options bound to a model. This module applies one to the chunks of an upload."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from so2net.cancellation import check_cancelled
from so2net.errors import So2netError
from so2net.io.files import ImageFile
from so2net.io.original import SourceImage
from so2net.io.upload import Chunk, concatenate_stacks, decode_images
from so2net.runtime.model import Model
from so2net.types import Array

# The file that each image came from, or None for an array. Empty if all are arrays.
type Files = Sequence[ImageFile | None]


class Operation[Result](Protocol):
    @property
    def model(self) -> Model[Any]: ...

    @property
    def needs_full_resolution(self) -> bool: ...

    @property
    def graph_seconds(self) -> float:
        """The time that the model's graphs take for one image."""

    def __call__(self, images: Array, files: Files = (), /) -> Sequence[Result]:
        """Returns one result for each of `images` [n, height, width, channels], independent of the other images.

        An error has the index of the invalid image, unless it applies to all of them.
        """


class DecodedStack(NamedTuple):
    images: Array
    file: ImageFile | None


def map_originals[Result](
    function: Callable[[int, SourceImage], Result], images: Array, files: Files, indices: Iterable[int] | None = None
) -> Iterator[Result]:
    """For an operation's work on single images. It can be cancelled, and an error gets the image's index."""
    for index in range(len(images)) if indices is None else indices:
        check_cancelled()
        try:
            yield function(index, SourceImage(images[index], files[index] if files else None))
        except So2netError as error:
            raise error.with_image_index(index) from None


def run_chunk[Result](operation: Operation[Result], chunk: Chunk, *, is_batch: bool) -> list[Result]:
    try:
        return run_stacks(operation, decode_chunk(operation, chunk))
    except So2netError as error:
        raise locate_error(error, chunk, is_batch=is_batch) from None


def locate_error(error: So2netError, chunk: Chunk, *, is_batch: bool) -> So2netError:
    """Converts the error's index in `chunk` to that in the upload. A single image has none."""
    return error.with_image_index(chunk.start + (error.image or 0) if is_batch else None)


def decode_chunk(operation: Operation[Any], chunk: Chunk) -> list[DecodedStack]:
    stacks: list[DecodedStack] = []
    try:
        for source in chunk.sources:
            images = decode_images(source, operation.needs_full_resolution, operation.model.keeps_values)
            stacks.append(DecodedStack(images, source if isinstance(source, ImageFile) else None))
    except So2netError as error:
        raise error.with_image_index(sum(len(stack.images) for stack in stacks)) from None
    return stacks


def run_stacks[Result](operation: Operation[Result], stacks: list[DecodedStack]) -> list[Result]:
    """Consecutive stacks of one shape and type run as one batch."""
    results: list[Result] = []
    for _, group in itertools.groupby(stacks, get_batch_key):
        arrays, files = zip(*group, strict=True)
        image_files = [file for array, file in zip(arrays, files, strict=True) for _ in array] if any(files) else ()
        try:
            results += operation(concatenate_stacks(list(arrays)), image_files)
        except So2netError as error:
            raise error.with_image_index(len(results) + (error.image or 0)) from None
    return results


def get_batch_key(stack: DecodedStack) -> object:
    images = stack.images
    return images.shape[1:], images.dtype, type(images)
