"""Image files, raw or in base64. Headers are parsed eagerly, and pixels are decoded lazily."""

import base64
import binascii
import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from types import MethodType

import imagecodecs
from PIL import Image

from so2net.errors import (
    BadInputError,
    OverloadedError,
    So2netError,
    TooLargeError,
    UnsupportedFormatError,
    is_resource_exhaustion,
)
from so2net.io.header import Header
from so2net.io.heic import read_heic_header
from so2net.io.limits import Limits
from so2net.io.metadata import Metadata
from so2net.io.netpbm import read_netpbm_header, scale_to_full_range
from so2net.io.pillow_formats import read_pillow_header
from so2net.io.png import decode_plain_png, read_plain_png_size, read_png_metadata
from so2net.types import Array

# Each group is named for the one decoder that is allowed to parse the format.
SIGNATURES = re.compile(
    rb"(?P<PNG>\x89PNG)|(?P<JPEG>\xff\xd8\xff)|(?P<WebP>RIFF....WEBP)|(?P<BMP>BM....\0\0)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<Netpbm>P[1-6]\s+[#\d])"
    rb"|(?P<AVIF>\0\0..ftyp(?:....){0,6}avi[fs])|(?P<HEIC>\0\0..ftyp(?:hei[cxms]|hev[cx]|m[is]f1))",
    re.DOTALL,
)
FORMATS = "PNG, JPEG, HEIC, AVIF, WebP, BMP, GIF, TIFF, PGM or PPM"
# The largest dimension that recognition needs, in pixels, even for an object that is small in its image.
RECOGNITION_SIZE = 640
_MAX_PROFILE_RATIO = 32


class ImageFile:
    """The image in a file, or one page or series of a TIFF, which has `sibling_count` others.

    `is_data_url` selects the file's encoding in a JSON response.
    """

    # A form may contain 100,000 files, so the derived values are attributes and not properties.
    __slots__ = ("content", "count", "format", "header", "is_data_url", "pixel_count", "sibling_count", "size")

    def __init__(self, content: bytes, format_name: str, header: Header, is_data_url: bool, sibling_count: int) -> None:
        self.content, self.format, self.header = content, format_name, header
        self.is_data_url, self.sibling_count = is_data_url, sibling_count
        self.size, self.count = header.size, header.count
        self.pixel_count = max(header.size[0] * header.size[1], header.cost)

    def with_header(self, header: Header) -> ImageFile:
        return ImageFile(self.content, self.format, header, self.is_data_url, self.sibling_count)

    def decode(self, min_size: int | None, *, keep_raw_values: bool = False) -> Array:
        """[count, height, width, channels], with the EXIF orientation applied, possibly downscaled to `min_size`.

        With `keep_raw_values`, a Netpbm file's values are measurements, and are not scaled by its maxval.
        """
        try:
            pixels = self.header.decode(min_size)
        except Exception as error:
            raise _translate_error(error, self.format) from error
        return scale_to_full_range(pixels, self.header.maxval) if self.header.maxval and not keep_raw_values else pixels

    def read_metadata(self) -> Metadata:
        with self.translate_errors():
            metadata = self.header.read_metadata()
        if metadata.icc_profile is None:
            return metadata
        if not (metadata.get_profile(is_gray=True) or metadata.get_profile(is_gray=False)):
            return replace(metadata, icc_profile=None)
        # A profile may be compressed, or shared by many pages, and each output page gets a copy.
        if len(metadata.icc_profile) * (self.sibling_count + 1) > _MAX_PROFILE_RATIO * len(self.content):
            raise TooLargeError(
                f"The ICC profile expands to over {_MAX_PROFILE_RATIO} times the file's size. Remove it."
            )
        return metadata

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise _translate_error(error, self.format) from error


def open_image_file(
    content: bytes, limits: Limits, model_channels: int = 1, *, is_data_url: bool = True
) -> list[ImageFile]:
    """Reads the headers. Only a TIFF has more than one."""
    if size := read_plain_png_size(content):  # The hot path.
        limits.check_size(*size)
        # A bound method is one object for the garbage collector to trace, and a closure is three.
        header = Header(size, MethodType(_decode_plain_stack, content), MethodType(read_png_metadata, content))
        return [ImageFile(content, "PNG", header, is_data_url, 0)]
    if not (signature := SIGNATURES.match(content)):
        raise UnsupportedFormatError(f"This is not an image in a supported format. Send {FORMATS}.")
    name = str(signature.lastgroup)
    try:
        headers = _read_headers(content, name, model_channels, limits)
    except Image.DecompressionBombError as error:
        raise limits.create_size_error() from error
    except Exception as error:
        raise _translate_error(error, name) from error
    for header in headers:
        limits.check_size(*header.size)
        limits.check_count(header.count)
    return [ImageFile(content, name, header, is_data_url, len(headers) - 1) for header in headers]


def _decode_plain_stack(content: bytes, min_size: int | None) -> Array:
    return decode_plain_png(content)[None]


def _translate_error(error: Exception, format_name: str) -> So2netError:
    """Converts a decoder's exception to a clear error. A damaged file can raise almost any type."""
    if isinstance(error, So2netError):
        return type(error)(str(error))
    if is_resource_exhaustion(error):
        return OverloadedError.from_resource_exhaustion()
    return BadInputError(f"The {format_name} file is damaged or cut off. Send the whole file.")


def _read_headers(content: bytes, name: str, model_channels: int, limits: Limits) -> list[Header]:
    match name:
        case "TIFF":
            from so2net.io.tiff import read_tiff_headers  # A slow import that most commands never need.

            return read_tiff_headers(content, model_channels, limits)
        case "HEIC":
            return [read_heic_header(content)]
        case "Netpbm":
            return [read_netpbm_header(content)]
    return [read_pillow_header(content, name)]


def load_decoders() -> None:
    """Imports the decoders eagerly, because a loaded server may have no file descriptor left for an import."""
    from so2net.io import tiff, tiff_writer

    _ = imagecodecs.png_decode, imagecodecs.jpeg8_decode, tiff_writer
    Image.init()
    tiff.load_codecs()


def open_base64_file(text: str, limits: Limits, model_channels: int) -> list[ImageFile]:
    """Base64 in either alphabet, with or without line breaks, padding and a `data:` prefix."""
    text = text.strip()
    is_data_url = text[:5].lower() == "data:"
    encoded = "".join((text.partition(",")[2] if is_data_url else text).split()).rstrip("=")
    hint = "Send the file's content, as base64 or a data URL: the service never fetches a URL or opens a path."
    try:
        content = base64.b64decode(encoded + "=" * (-len(encoded) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError) as error:
        raise BadInputError(f"The text is not base64. {hint}") from error
    if len(content) < 64 and not SIGNATURES.match(content):
        raise BadInputError(f"The text is not an image in base64. {hint}")
    return open_image_file(content, limits, model_channels, is_data_url=is_data_url)


def is_base64_image(head: bytes) -> bool:
    start = re.match(rb"[\w+/-]{16}", head)
    return head.startswith(b"data:") or bool(start and SIGNATURES.match(base64.urlsafe_b64decode(start[0])))
