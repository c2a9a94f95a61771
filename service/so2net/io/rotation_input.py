"""Reads an upload for rotation, which needs more of a file than recognition does: all frames, or palette indices."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image, ImageSequence

from so2net.errors import BadInputError, So2netError, TooLargeError
from so2net.io.arrays import FlatShapes
from so2net.io.files import ImageFile
from so2net.io.header import Header
from so2net.io.heic import is_heic_sequence
from so2net.io.limits import MAX_FRAMES, Limits
from so2net.io.metadata import Metadata
from so2net.io.pillow_formats import apply_orientation, extract_pixels, read_orientation
from so2net.io.read import Input, read_upload
from so2net.io.upload import Upload, count_images, count_pixels
from so2net.types import Array

# Other formats use further frames for previews, gain maps or pages.
_ANIMATED_FORMATS = "GIF", "PNG", "WebP", "AVIF"


def read_for_rotation(body: Input, flat: FlatShapes, limits: Limits, *, keeps_palette: bool) -> Upload:
    """With `keeps_palette`, a file with a palette decodes to its indices, which are the labels of a mask."""
    upload = read_upload(body, flat, limits)
    files = [
        (index, source)
        for index, source in enumerate(upload.sources)
        if isinstance(source, ImageFile) and (source.header.open_image or source.format == "HEIC")
    ]
    if not files:
        return upload
    for index, file in files:
        try:
            with file.translate_errors():
                upload.sources[index] = file.with_header(_extend_header(file, limits, keeps_palette=keeps_palette))
        except So2netError as error:
            image_index = sum(map(count_images, upload.sources[:index]))
            raise error.with_image_index(image_index) if upload.is_batch else error from None
    upload.count, upload.pixel_count = sum(map(count_images, upload.sources)), sum(map(count_pixels, upload.sources))
    limits.check_count(upload.count)
    limits.check_total_pixels(upload.pixel_count)
    return upload


def _extend_header(file: ImageFile, limits: Limits, *, keeps_palette: bool) -> Header:
    header = file.header
    if is_heic_sequence(file.content):
        raise BadInputError("The HEIC file is a sequence, whose frames cannot be rotated. Send one image, or a GIF.")
    if header.open_image is None or not (keeps_palette or file.format in _ANIMATED_FORMATS):
        return header
    image = header.open_image()
    if file.format in _ANIMATED_FORMATS and (frame_count := getattr(image, "n_frames", 1)) > 1:
        if frame_count > MAX_FRAMES:
            raise TooLargeError(f"The animation has over {MAX_FRAMES:,} frames. Split it.")
        if header.is_deep:
            raise BadInputError("The file is a 16-bit animation, whose frames cannot be rotated. Send a TIFF stack.")
        if (cost := frame_count * file.pixel_count) > limits.image_pixels:
            raise limits.create_size_error()
        return _make_animation_header(header, header.open_image, image, cost)
    if not (keeps_palette and image.mode == "P"):
        return header
    return _make_palette_header(header, header.open_image)


def _make_animation_header(
    header: Header, open_image: Callable[[], Image.Image], image: Image.Image, cost: int
) -> Header:
    # An APNG may start with a still image that is not one of its frames.
    first_index, durations = int(image.info.get("default_image", False)), list[float]()
    # A GIF counts the repeats after the first play, and plays once if it has no count.
    loop = image.info.get("loop")
    play_count = (1 if loop is None else loop and loop + 1) if image.format == "GIF" else loop or 0

    def decode(min_size: int | None) -> Array:
        frames = []
        for frame in ImageSequence.Iterator(open_image()):
            if frame.size[::-1] != header.size:
                raise BadInputError("A frame of the animation lies outside its canvas.")
            frames.append(extract_pixels(frame.convert("RGBA")))
            durations.append(frame.info.get("duration", 0))  # Some decoders know it only after the pixels.
        del durations[:first_index]
        stack = np.stack(frames[first_index:])
        return np.ascontiguousarray(stack[..., :3]) if stack[..., 3].min() == 255 else stack

    def read_metadata() -> Metadata:
        return replace(header.read_metadata(), frame_durations=durations, play_count=play_count)

    count = getattr(image, "n_frames", 1) - first_index
    return Header(header.size, decode, read_metadata, count=count, cost=cost, is_animation=True)


def _make_palette_header(header: Header, open_image: Callable[[], Image.Image]) -> Header:
    @functools.cache
    def load_indices() -> tuple[Array, list[int] | None]:
        image = open_image()
        image.apply_transparency()
        indices = np.asarray(image)[None, ..., None]
        return apply_orientation(indices, read_orientation(image)), image.getpalette("RGBA")

    return replace(
        header,
        decode=lambda _: load_indices()[0],
        can_downscale=False,
        has_palette=True,
        read_metadata=lambda: replace(header.read_metadata(), palette=load_indices()[1]),
    )
