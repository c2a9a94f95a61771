"""Reads TIFF as scanners, microscopes, ImageJ and NumPy write it: at any depth, with several channels or pages."""

import functools
import io
import logging
import math
import re
from collections.abc import Callable

import numpy as np
import tifffile
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from so2net.errors import BadInputError, TooLargeError, UnsupportedFormatError
from so2net.io.arrays import is_channels_last
from so2net.io.header import Header
from so2net.io.limits import MAX_FRAMES, Limits
from so2net.io.pillow_formats import apply_orientation, decode_with_pillow
from so2net.io.pixels import GRAY_OR_RGB, MAX_CHANNELS, OVERSHOOT, infer_full_scale, to_bands
from so2net.io.tiff_metadata import group_axes, read_tiff_metadata
from so2net.types import Array

# The limit on an image's pixels assumes at most this many bytes for each.
MAX_BYTES_PER_PIXEL = 8

# These codecs never write more than the buffer that they are given. Image codecs allocate whatever the file declares.
_BOUNDED_CODECS = {
    COMPRESSION[name] for name in ("NONE", "LZW", "DEFLATE", "ADOBE_DEFLATE", "PACKBITS", "LZMA", "ZSTD")
}
_PILLOW_CODECS = {COMPRESSION[name] for name in ("JPEG", "OJPEG", "CCITTRLE", "CCITT_T4", "CCITT_T6")}
_DIRECT_PHOTOMETRICS = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB
# The kinds of series whose metadata describes the pages.
_DESCRIBED_KINDS = {"shaped", "imagej", "ome", "lsm", "stk"}
# tifffile's other flavors open further files, allocate what a file merely declares, or assume that all pages are alike.
_PlainTiffFile: type[TiffFile] = type(
    "PlainTiffFile", (TiffFile,), {f"is_{flag}": False for flag in tifffile.TIFF.FILE_FLAGS - _DESCRIBED_KINDS}
)
_OME_COUNTS = re.compile(r"\b(Size[ZCT]|IFD|PlaneCount|NumPlanes|First[ZCT])\s*=\s*.([^\"']*)")
_OME_SIZES = "SizeZ", "SizeC", "SizeT"
# Opening a series parses the metadata of all the others.
_MAX_SERIES = 64
_AXIS_DESCRIPTIONS = {"Z": "in depth", "T": "in time"}

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # It would log every anomaly in every upload.


def read_tiff_headers(content: bytes, model_channels: int, limits: Limits) -> list[Header]:
    """One header for each series that the metadata describes, or else for each page, in order.

    Undescribed pages of one shape are the channels of one image if they number `model_channels`.
    """
    file = _open_file(content)
    series = _list_series(file)
    openers: list[Callable[[], TiffPageSeries]]
    is_one_array = len(series) == 1 and _name_axes(series[0], model_channels) != series[0].axes.replace("S", "C")
    is_described = series[0].kind in _DESCRIBED_KINDS and (len(series) <= _MAX_SERIES or max(map(len, series)) > 1)
    if (is_described or is_one_array) and not any(_needs_pillow(item) and len(item) > 1 for item in series):
        if len(series) > _MAX_SERIES:
            raise TooLargeError(f"The TIFF holds over {_MAX_SERIES} series of several pages. Split it.")
        openers = [functools.partial(_open_series, content, index) for index in range(len(series))]
    else:
        pages = [page.aspage() for page in file.pages]
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
        series = [TiffPageSeries([page], kind="generic") for page in pages]
        openers = [functools.partial(_open_page, content, page.offset) for page in pages]
    headers = [
        _read_header(content, item, opener, model_channels, limits)
        for item, opener in zip(series, openers, strict=True)
    ]
    _check_count(sum(header.count for header in headers))
    return headers


def _read_header(
    content: bytes, series: TiffPageSeries, reopen: Callable[[], TiffPageSeries], model_channels: int, limits: Limits
) -> Header:
    """The header does not keep `series`, whose parsed tags may be far larger than the file."""
    page, axes = series.keyframe, _name_axes(series, model_channels)
    count, height, width, channels = shape = [math.prod(series.shape[i] for i in group) for group in group_axes(axes)]
    cost = _check_cost(series, channels, limits)
    if _needs_pillow(series):
        open_image = functools.partial(_open_with_pillow, content, page.offset)
        return Header(
            (height, width),
            functools.partial(decode_with_pillow, open_image, height * width),
            cost=cost,
            can_downscale=True,
            max_pixel_bytes=4 if page.photometric == PHOTOMETRIC.PALETTE else channels,
            open_image=open_image if page.photometric == PHOTOMETRIC.PALETTE else None,
            read_metadata=lambda: read_tiff_metadata(reopen(), has_layout=False),
        )
    has_alpha = channels == page.samplesperpixel and _has_alpha(series)
    has_bands, has_layout = channels not in GRAY_OR_RGB and not has_alpha, axes == series.axes.replace("S", "C")

    def decode(min_size: int | None) -> Array:
        images = _decode_series(reopen(), axes, shape, has_alpha=has_alpha)
        return to_bands(images) if has_bands else images

    return Header(
        (height, width),
        decode,
        count=count,
        stack_description=" and ".join(description for axis, description in _AXIS_DESCRIPTIONS.items() if axis in axes),
        cost=cost,
        has_bands=has_bands,
        fits_png=series.dtype in (bool, np.uint8, np.uint16) and not has_bands,
        max_pixel_bytes=channels * series.dtype.itemsize,
        is_deep=series.dtype.itemsize > 1,
        read_metadata=lambda: read_tiff_metadata(reopen(), has_layout=has_layout),
    )


def _open_file(content: bytes) -> TiffFile:
    file = _PlainTiffFile(io.BytesIO(content), _multifile=False)
    # tifffile takes time for each page that a file has or declares.
    declared = [(name, int(number)) for name, number in _OME_COUNTS.findall(file.pages.first.description)]
    planes = math.prod(max(number for name, number in [*declared, (key, 1)] if name == key) for key in _OME_SIZES)
    _check_count(max(len(file.pages), planes, *(number for _, number in declared)) // MAX_CHANNELS)
    return file


def _list_series(file: TiffFile) -> list[TiffPageSeries]:
    """Without the thumbnails, which the file marks as reduced."""
    return [series for series in file.series if not series.keyframe.is_reduced] or list(file.series)


def _open_series(content: bytes, index: int) -> TiffPageSeries:
    return _list_series(_open_file(content))[index]


def _open_page(content: bytes, offset: int) -> TiffPageSeries:
    file = _PlainTiffFile(_PageStream(content, offset), _multifile=False, is_ome=False, is_lsm=False)
    return TiffPageSeries([file.pages.first], kind="generic")


def _open_with_pillow(content: bytes, offset: int) -> Image.Image:
    return TiffImageFile(_PageStream(content, offset))


class _PageStream(io.BytesIO):
    """A TIFF whose header points to the page at `offset`. Seeking to each page in turn would take quadratic time."""

    def __init__(self, content: bytes, offset: int) -> None:
        super().__init__(content)
        size = 8 if b"+" in content[2:4] else 4  # BigTIFF has 64-bit offsets.
        self._header = content[:size] + offset.to_bytes(size, "little" if content.startswith(b"II") else "big")

    def read(self, size: int | None = -1, /) -> bytes:
        header, data = self._header[self.tell() :], super().read(size)
        return header[: len(data)] + data[len(header) :] if header else data


def _needs_pillow(series: TiffPageSeries) -> bool:
    page = series.keyframe
    # In a stack, a palette is only a false-color map for viewers.
    is_false_color = page.photometric == PHOTOMETRIC.PALETTE and series.size != page.size
    return page.compression in _PILLOW_CODECS or not (page.photometric in _DIRECT_PHOTOMETRICS or is_false_color)


def _check_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise TooLargeError(f"The TIFF holds over {MAX_FRAMES:,} images. Split it, or save it as .npy.")


def _name_axes(series: TiffPageSeries, model_channels: int) -> str:
    """tifffile's axis letters, with C for channels. A bare array that was saved as a TIFF has no reliable ones."""
    axes, shape = series.axes.replace("S", "C"), series.shape
    if "C" in axes or len(axes) < 3 or axes[-3] not in "QI":
        return axes
    if shape[-3] == model_channels > 1 and shape[-1] != model_channels:
        return axes[:-3] + "CYX"
    return axes[:-3] + "YXC" if is_channels_last(shape[-3:], model_channels) else axes


def _check_cost(series: TiffPageSeries, channels: int, limits: Limits) -> int:
    """Returns the memory that decoding takes, in pixels."""
    page = series.keyframe
    if channels > MAX_CHANNELS:
        raise BadInputError(f"The TIFF has {channels} channels, and {MAX_CHANNELS} is the maximum. Save fewer.")
    if page.compression not in _BOUNDED_CODECS | _PILLOW_CODECS:
        name = getattr(page.compression, "name", page.compression)
        raise UnsupportedFormatError(f"The TIFF is compressed as {name}. Save it with LZW, Deflate or no compression.")
    if series.dtype.kind not in "biuf":
        raise UnsupportedFormatError("The TIFF holds complex numbers. Save real ones.")
    values = max(series.size, math.prod(page.chunks))  # A tile is allocated whole, however small the image is.
    cost = max(values // max(channels, 1), values * series.dtype.itemsize // MAX_BYTES_PER_PIXEL)
    if cost > limits.image_pixels:
        raise limits.create_size_error()
    return cost


def _has_alpha(series: TiffPageSeries) -> bool:
    """tifffile calls the last of any array's four channels straight alpha. Real alpha is seldom over 8 bits deep."""
    page = series.keyframe
    is_array = series.kind == "shaped" and page.bitspersample > 8
    return page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,) or (
        page.extrasamples == (EXTRASAMPLE.UNASSALPHA,) and not is_array
    )


def _decode_series(series: TiffPageSeries, axes: str, shape: list[int], *, has_alpha: bool) -> Array:
    page, order = series.keyframe, [i for group in group_axes(axes) for i in group]
    images = series.asarray(maxworkers=1).reshape(series.shape).transpose(order).reshape(shape)
    if page.bitspersample < 8:
        images = images.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    colors = images[..., :-1] if has_alpha else images
    if has_alpha and page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA:
        alpha, opaque = images[..., -1:], np.float32(_find_full_scale(images[..., -1], page))
        straight = colors * np.divide(opaque, alpha, out=np.zeros(alpha.shape, np.float32), where=alpha > 0)
        colors[...] = straight if images.dtype.kind == "f" else np.rint(straight, out=straight).clip(0, opaque)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        np.subtract(colors.dtype.type(_find_full_scale(colors, page)), colors, out=colors)
    return apply_orientation(images, int(page.tags.valueof("Orientation", 1)))


def _find_full_scale(values: Array, page: TiffPage) -> float:
    """The largest value of an unsigned type. Other types have no fixed range: 1, 255 or the peak, whichever fits."""
    if values.dtype.kind == "u":
        return int(2 ** max(page.bitspersample, 8) - 1)
    peak = values.max().item()
    return float(infer_full_scale(peak)) if peak <= 255 * OVERSHOOT and values.itemsize > 1 else peak


def load_codecs() -> None:
    """Loads the codecs ahead of use. One that fails to load on first use stays unusable."""
    for compression in _BOUNDED_CODECS:
        _ = tifffile.TIFF.DECOMPRESSORS[compression]
