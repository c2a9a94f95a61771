"""Converts between Pillow images and the files that `rotate` sends and receives, keeping their metadata."""

import io

import numpy as np
from PIL import Image

from so2net.io.encode import to_tiff
from so2net.io.files import ImageFile, open_image_file
from so2net.io.limits import UNLIMITED
from so2net.io.metadata import Metadata
from so2net.io.pillow_formats import extract_pixels, read_orientation
from so2net.io.write import to_array_layout
from so2net.types import Array

type DecodedImages = Image.Image | Array | list[Array]


def encode_pillow_image(image: Image.Image) -> bytes:
    """The current frame, as a file."""
    image, metadata = image.copy(), Metadata.from_image(image)
    if image.mode == "P":
        stream = io.BytesIO()
        image.save(stream, "PNG", compress_level=0, dpi=metadata.dpi, exif=image.getexif())
        return stream.getvalue()
    metadata = metadata.transpose() if read_orientation(image) > 4 else metadata
    return to_tiff([(extract_pixels(image)[None], metadata)])


def decode_pages(content: bytes) -> Array | list[Array]:
    """The pages of a TIFF as one array, or as a list if they differ in shape or type."""
    arrays = [
        array
        for file in open_image_file(content, UNLIMITED)
        for array in np.asarray(to_array_layout(file.decode(None)))
    ]
    return np.stack(arrays) if len({(array.shape, array.dtype) for array in arrays}) == 1 else arrays


def make_pillow_image(array: Array, file: ImageFile, angle: float | None) -> Image.Image | Array:
    """`array` is `file` rotated by `angle`. It stays an array if Pillow cannot hold it."""
    pillow_types = (np.uint8, np.uint16, np.int32, np.float32) if array.ndim == 2 else (np.uint8,)
    if file.header.has_bands or array.dtype not in pillow_types:
        return array
    image, metadata = Image.fromarray(array), file.read_metadata().rotate(angle)
    info = {"icc_profile": metadata.get_profile(is_gray=array.ndim == 2), "dpi": metadata.dpi}
    image.info |= {key: value for key, value in info.items() if value}
    return image
