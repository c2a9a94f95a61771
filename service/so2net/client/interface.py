"""The Python interface, shared by local and remote models."""

import abc
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from so2net.client.pillow_images import DecodedImages, decode_pages, encode_pillow_image, make_pillow_image
from so2net.errors import BadInputError, So2netError, is_input_error
from so2net.io.arrays import FlatShapes, is_stack
from so2net.io.files import ImageFile
from so2net.io.limits import UNLIMITED
from so2net.io.pillow_formats import extract_pixels
from so2net.io.read import Input, read_upload
from so2net.io.rotation_input import read_for_rotation
from so2net.io.upload import MediaType, concatenate_stacks
from so2net.io.write import to_array_layout
from so2net.tasks.queries import ClassifyQuery, DetectQuery, Expand, Interpolation, Layout, Query
from so2net.types import Array

type ImageInput = Array | Image.Image | bytes | str | os.PathLike[str] | Sequence[Any]
type Options = dict[str, Any]

# The size of one request, well within the service's default limits.
_MAX_STACK_BYTES, _MAX_STACK_IMAGES = 16 * 2**20, 20_000
_MAX_BATCH_BYTES, _MAX_BATCH_INPUTS = 8 * 2**20, 1000


class RotateResponse[Content](NamedTuple):
    content: Content
    angle: float | None
    """The degrees applied. None for a batch."""
    unrotated_count: int
    """The number of images for which `theta=upright` found no angle."""


class ModelInterface(abc.ABC):
    """An image is an array or nested lists, a Pillow image, a file's bytes, or a path. Errors are `So2netError`."""

    def classify(
        self,
        images: ImageInput,
        *,
        top_k: int = 3,
        max_tilt: float | None = None,
        preprocess: Literal["auto", "none"] = "auto",
        include: str | Sequence[str] | None = None,
    ) -> Any:
        """Returns a `Prediction` dictionary for one image, or a list of them for a list or a stack."""
        include = include if include is None or isinstance(include, str) else ",".join(include) or None
        options = {"top_k": top_k, "max_tilt": max_tilt, "preprocess": preprocess, "include": include}
        return self._predict_images(images, ClassifyQuery, options)

    def detect(
        self,
        images: ImageInput,
        *,
        layout: Layout = "auto",
        max_tilt: float | None = None,
        include: Literal["crop"] | None = None,
    ) -> Any:
        """Returns a `Detection` dictionary for one image, or a list of them for a list or a stack."""
        options = {"layout": layout, "max_tilt": max_tilt, "include": include}
        return self._predict_images(images, DetectQuery, options)

    def _predict_images(self, images: ImageInput, query_type: type[Query], options: Options) -> Any:
        items, is_batch = _convert_images(images)
        results: list[Any] = []
        for inputs in _batch_inputs(part for item in items for part in self._split_item(item)):
            try:
                results += self.predict_inputs(inputs, query_type, options)
            except So2netError as error:
                if not (results and is_input_error(error)):
                    raise
                # `error.image` is relative to its request, and is None if that has one image.
                raise error.with_image_index(len(results) + (error.image or 0)) from None
        return results if is_batch or self._is_stack(items[0]) else results[0]

    def rotate(
        self,
        images: ImageInput,
        theta: float | Literal["upright"],
        *,
        basis: Literal["wide", "learned"] = "wide",
        expand: bool | Expand = "auto",
        interpolation: Interpolation = "auto",
    ) -> Any:
        """Rotate counter-clockwise by `theta` degrees.

        Returns an array for an array. Otherwise returns a Pillow image, or an array if Pillow cannot represent it.
        """
        items, is_batch = _convert_images(images)
        options = {"theta": theta, "basis": basis, "expand": str(expand).lower(), "interpolation": interpolation}
        rotated = [self._rotate_item(item, options) for item in items]
        return rotated if is_batch else rotated[0]

    def _rotate_item(self, item: Array | Image.Image | bytes, options: Options) -> DecodedImages:
        if isinstance(item, np.ndarray):
            return concatenate_stacks([self.rotate_to_array(part, options).content for part in self._split_item(item)])
        body = encode_pillow_image(item) if isinstance(item, Image.Image) else item
        upload = read_for_rotation(body, self.flat_shapes, UNLIMITED, keeps_palette=options["interpolation"] != "auto")
        file = source if isinstance(source := upload.sources[0], ImageFile) else None
        if upload.is_batch:
            if file:
                return decode_pages(self.rotate_body(body, options, MediaType.TIFF).content)
            return self.rotate_to_array(body, options).content
        response: RotateResponse[Any]
        if file and not (file.header.is_animation or file.header.has_palette):
            response = self.rotate_to_array(body, options)
            result = make_pillow_image(response.content, file, response.angle)
        else:
            response = self.rotate_body(body, options, MediaType.PNG)
            result = PngImageFile(io.BytesIO(response.content))
        if isinstance(result, Image.Image):
            result.info["rotation_angle"] = None if response.unrotated_count else response.angle
        return result

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def version(self) -> str:
        """A short checksum of the model's bundle."""

    @property
    @abc.abstractmethod
    def labels(self) -> list[str]: ...

    @property
    @abc.abstractmethod
    def flat_shapes(self) -> FlatShapes: ...

    @abc.abstractmethod
    def predict_inputs(self, inputs: Sequence[Input], query_type: type[Query], options: Options) -> list[Any]:
        """Returns the result of `query_type`'s route for every image in `inputs`, in order."""

    @abc.abstractmethod
    def rotate_body(self, body: bytes, options: Options, media_type: MediaType) -> RotateResponse[bytes]: ...

    @abc.abstractmethod
    def rotate_to_array(self, body: Input, options: Options) -> RotateResponse[Array]: ...

    def _is_stack(self, item: Any) -> bool:
        if isinstance(item, np.ndarray):
            return is_stack(item.shape, self.flat_shapes)
        return not isinstance(item, Image.Image) and read_upload(item, self.flat_shapes, UNLIMITED).is_batch

    def _split_item(self, item: Input | Image.Image) -> Iterator[Input]:
        if isinstance(item, Image.Image):
            yield np.atleast_3d(to_array_layout(extract_pixels(item.copy())[None])[0])
        elif isinstance(item, np.ndarray) and item.size and is_stack(item.shape, self.flat_shapes):
            step = max(1, min(_MAX_STACK_IMAGES, _MAX_STACK_BYTES // item[0].nbytes))
            for start in range(0, len(item), step):
                part = item[start : start + step]
                # A square part would be ambiguous with a single image.
                yield from np.array_split(part, 2) if part.shape == (len(part),) * 2 else [part]
        else:
            yield item


def _convert_images(images: ImageInput) -> tuple[list[Any], bool]:
    """Returns arrays, Pillow images and bytes, and whether `images` is a list of images."""
    leaf: Any = images
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    if isinstance(images, list | tuple) and not isinstance(leaf, int | float | np.number):
        return [_convert_image(image) for image in images], True
    return [_convert_image(images)], False


def _convert_image(image: Any) -> Any:
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    if isinstance(image, bytes | bytearray | Image.Image):
        return image if isinstance(image, Image.Image) else bytes(image)
    try:
        array = np.asarray(image)
    except ValueError as error:
        raise BadInputError("The image's rows differ in length. Pass images of different sizes as arrays.") from error
    if array.dtype.kind not in "biuf":
        raise BadInputError(
            f"A {type(image).__name__} is not an image. Pass an array, a Pillow image, bytes or a path."
        )
    return array


def _batch_inputs(inputs: Iterator[Input]) -> Iterator[list[Input]]:
    batch: list[Input] = []
    byte_count = 0
    for item in inputs:
        size = item.nbytes if isinstance(item, np.ndarray) else len(item)
        if batch and (byte_count + size > _MAX_BATCH_BYTES or len(batch) == _MAX_BATCH_INPUTS):
            yield batch
            batch, byte_count = [], 0
        batch.append(item)
        byte_count += size
    if batch:
        yield batch
