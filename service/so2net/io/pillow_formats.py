"""The common formats. Pillow parses their headers, and decodes them unless it would change their bit depth."""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from so2net.io.header import Header
from so2net.io.metadata import Metadata
from so2net.io.png import decode_with_opencv, read_png_metadata, strip_compressed_metadata
from so2net.types import Array

# Not `Image.open`, whose pixel limit and warning threshold are both below `Limits.image_pixels`.
_READERS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "AVIF": AvifImageFile,
    "BMP": BmpImageFile,
    "GIF": GifImageFile,
    "JPEG": JpegImageFile,
    "PNG": PngImageFile,
    "WebP": WebPImageFile,
}
_PNG_DEPTH_OFFSET = 24
_LARGE_WEBP_PIXELS = 500_000
# A larger JPEG may be decoded at half size or less, which only Pillow can do.
_SMALL_JPEG_SIZE = 1280
_JPEG_END = b"\xff\xd9"


def read_pillow_header(content: bytes, name: str) -> Header:
    """The opened image is not kept: its metadata may be far larger than its file."""
    stripped = strip_compressed_metadata(content) if name == "PNG" else content

    def open_image() -> Image.Image:
        return _READERS[name](io.BytesIO(stripped))

    def read_metadata() -> Metadata:
        metadata = read_png_metadata(content) if name == "PNG" else Metadata.from_image(open_image())
        return metadata.transpose() if metadata.pixel_aspect != 1 and read_orientation(open_image()) > 4 else metadata

    image = open_image()
    make_header = functools.partial(Header, image.size[::-1], open_image=open_image, read_metadata=read_metadata)
    if name == "WebP" and image.width * image.height > _LARGE_WEBP_PIXELS:
        orientation = read_orientation(image)
        return make_header(
            lambda min_size: apply_orientation(_decode_large_webp(content, min_size), orientation), can_downscale=True
        )
    if name == "PNG" and content[_PNG_DEPTH_OFFSET] == 16:
        orientation = read_orientation(image) if "exif" in image.info else 1
        return make_header(lambda _: apply_orientation(decode_with_opencv(stripped)[None], orientation), is_deep=True)
    is_plain = name == "JPEG" and image.mode in ("L", "RGB") and image.info.keys().isdisjoint({"exif", "xmp"})
    if is_plain and max(image.size) < _SMALL_JPEG_SIZE and content.endswith(_JPEG_END):
        # The same pixels as Pillow gives, without parsing the header again or copying.
        return make_header(lambda _: np.atleast_3d(imagecodecs.jpeg8_decode(content))[None])
    return make_header(
        functools.partial(decode_with_pillow, open_image, image.width * image.height), can_downscale=True
    )


def read_orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _decode_large_webp(content: bytes, min_size: int | None) -> Array:
    """Uses OpenCV, because Pillow's decoder holds the GIL and would block all other requests."""
    pixels = decode_with_opencv(content)
    return (extract_pixels(Image.fromarray(pixels), min_size) if min_size else pixels)[None]


def decode_with_pillow(open_image: Callable[[], Image.Image], pixel_count: int, min_size: int | None) -> Array:
    # Two readers warn about huge images. Warning filters are shared between threads, so change them only if needed.
    is_huge = pixel_count > (Image.MAX_IMAGE_PIXELS or np.inf)
    suppress_warning = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with suppress_warning if is_huge else contextlib.nullcontext():
        return extract_pixels(open_image(), min_size)[None]


def extract_pixels(image: Image.Image, min_size: int | None = None) -> Array:
    """Modifies `image` in place."""
    factor = max(image.size) // min_size if min_size else 1
    if factor > 1:
        image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = _convert_to_srgb(image, profile)
    if (mode := _choose_output_mode(image)) != image.mode:
        image = image.convert(mode)
    if min_size and max(image.size) > 4 * min_size and not mode.startswith(("I", "F")):
        image = image.reduce(max(image.size) // (2 * min_size))
    return np.asarray(image).reshape(image.height, image.width, -1)


def _convert_to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """CMYK colors depend on the profile, which an RGB image cannot keep. Viewers ignore a damaged profile too."""
    with contextlib.suppress(ImageCms.PyCMSError):
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image


def _choose_output_mode(image: Image.Image) -> str:
    if image.mode.startswith(("I", "F")):
        return image.mode
    base_mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return base_mode + "A" if image.has_transparency_data else base_mode


def apply_orientation(images: Array, orientation: int) -> Array:
    """Applies an EXIF `orientation` to `images` [n, height, width, channels]."""
    if orientation in (5, 6, 7, 8):
        images = images.swapaxes(1, 2)
    row_step, column_step = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(images[:, ::row_step, ::column_step])
