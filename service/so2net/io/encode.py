"""Encodes images [height, width, channels] as files."""

import io
import struct
from collections.abc import Sequence
from typing import Any

import cv2
import imagecodecs
import numpy as np
from PIL import Image

from so2net.errors import NotAcceptableError, is_resource_exhaustion
from so2net.io.metadata import Metadata
from so2net.io.pixels import Bands, infer_full_scale
from so2net.io.png import add_png_metadata
from so2net.types import Array

# The false color of each band, as in microscopy viewers.
_BAND_COLORS = np.array(
    [(0, 2, 0), (2, 0, 2), (0, 2, 2), (2, 2, 0), (2, 0, 0), (0, 0, 2), (2, 1, 0), (1, 1, 1)], np.float32
)
# OpenCV expects BGR order, and does not support gray with alpha.
_OPENCV_CHANNEL_ORDER = {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}
_NO_METADATA = Metadata()
_MAX_JPEG_DPI = 65_535
_QUALITY = 95
# For an image this small, Pillow's overhead exceeds the time of encoding.
_SMALL_IMAGE_VALUES = 64 * 64


def fits_png(image: Array) -> bool:
    return image.dtype.kind == "u" and image.dtype.itemsize <= 2 and not isinstance(image, Bands)


def encode_lossless(image: Array, metadata: Metadata = _NO_METADATA) -> bytes:
    """Encodes without loss: as a PNG if that can hold the channels and the depth, and else as a TIFF."""
    return to_png(image, metadata) if fits_png(image) else to_tiff([(image[None], metadata)])


def to_png(image: Array, metadata: Metadata = _NO_METADATA) -> bytes:
    """Keeps 8-bit and 16-bit values. Anything else is scaled to 8 bits for viewing."""
    return encode_frames(image[None], "PNG", metadata)


def to_tiff(series: Sequence[tuple[Array, Metadata]]) -> bytes:
    """Each series is [count, height, width, channels]."""
    from so2net.io.tiff_writer import write_tiff  # A slow import that most commands never need.

    try:
        return write_tiff(series)
    except Exception as error:  # The source file's metadata can make tifffile raise almost any type.
        if is_resource_exhaustion(error):
            raise
        raise NotAcceptableError("The file's metadata is invalid, and cannot be kept in a TIFF. Use .npy.") from error


def encode_frames(frames: Array, format_name: str, metadata: Metadata) -> bytes:
    """Encodes [count, height, width, channels] in one of Pillow's formats. Several frames make an animation."""
    if format_name == "PNG" and fits_png(frames) and frames.dtype.itemsize == 2:
        content = cv2.imencode(".png", frames[0][..., _OPENCV_CHANNEL_ORDER[frames.shape[3]]].astype(np.uint16))[
            1
        ].tobytes()
        return add_png_metadata(content, metadata)
    is_plain = len(frames) == 1 and not (metadata.palette or metadata.is_bilevel)
    if format_name == "PNG" and is_plain and frames.size <= _SMALL_IMAGE_VALUES:
        pixels = np.ascontiguousarray(to_uint8(frames[0]))
        return add_png_metadata(bytes(imagecodecs.png_encode(pixels, level=1)), metadata)
    first, *others = (_make_image(frame, format_name, metadata) for frame in frames)
    options = _get_encoder_options(first, format_name, metadata)
    if others:
        options |= {"save_all": True, "append_images": others, **_get_animation_options(format_name, metadata)}
    stream = io.BytesIO()
    try:
        first.save(stream, format_name, **options)
    except (OSError, OverflowError, ValueError, struct.error) as error:
        if is_resource_exhaustion(error):
            raise
        subject = f"this image of {first.width:,}×{first.height:,} pixels{' or its frame durations' if others else ''}"
        raise NotAcceptableError(f"{format_name} cannot hold {subject}. Use PNG or TIFF.") from error
    return add_png_metadata(stream.getvalue(), metadata) if format_name == "PNG" else stream.getvalue()


def _make_image(pixels: Array, format_name: str, metadata: Metadata) -> Image.Image:
    pixels = to_uint8(pixels)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if metadata.is_bilevel and format_name == "PNG":
        return image.convert("1", dither=Image.Dither.NONE)
    if metadata.palette:
        is_opaque = min(metadata.palette[3::4]) == 255
        image.putpalette(metadata.palette, "RGBA")
        if format_name in ("PNG", "GIF") or (format_name == "BMP" and is_opaque):
            if is_opaque:  # An RGBA palette would add a transparency chunk.
                image.putpalette(image.getpalette("RGB") or [])
            return image
        image = image.convert("RGBA")
    if format_name in ("JPEG", "BMP") and image.has_transparency_data:
        if np.asarray(image.getchannel("A")).min() < 255:
            raise NotAcceptableError(f"{format_name} cannot hold this image's transparency. Use PNG or WebP.")
        return image.convert(image.mode.removesuffix("A"))
    return image.convert("RGBA") if format_name == "GIF" and image.mode == "LA" else image


def _get_encoder_options(image: Image.Image, format_name: str, metadata: Metadata) -> dict[str, Any]:
    if format_name == "PNG":
        # Higher levels take several times as long on a photo, and save a tenth of its size.
        return {"compress_level": 6 if metadata.is_bilevel else 1}
    options: dict[str, Any] = {"quality": _QUALITY, "optimize": False}  # Optimizing a GIF renumbers its palette.
    if profile := metadata.get_profile(is_gray=image.mode in ("L", "LA") and format_name != "WEBP"):
        options["icc_profile"] = profile
    if metadata.dpi and (format_name != "JPEG" or max(metadata.dpi) <= _MAX_JPEG_DPI):
        options["dpi"] = metadata.dpi
    return options


def _get_animation_options(format_name: str, metadata: Metadata) -> dict[str, Any]:
    options: dict[str, Any] = {"duration": [round(duration) for duration in metadata.frame_durations]}
    if format_name != "GIF":
        return options | {"loop": metadata.play_count}
    # A GIF counts the repeats after the first play. Disposal 2 clears each frame, so that none shows through the next.
    return options | {"disposal": 2} | ({} if metadata.play_count == 1 else {"loop": max(metadata.play_count - 1, 0)})


def to_uint8(image: Array) -> Array:
    """Converts to 8 bits for viewing. `Bands` become RGB."""
    if isinstance(image, Bands):
        values = np.asarray(image, np.float32)
        values = values - values.min(axis=(0, 1))
        image = (values / (values.max(axis=(0, 1)) + 1e-30) @ _BAND_COLORS[: values.shape[2]] / 2).clip(0, 1)
    if image.dtype == np.uint8:
        return image
    low, high = min(float(image.min()), 0), float(image.max())
    white = max(float(infer_full_scale(high)), high) if low == 0 and high <= 255 else high
    scaled: Array = np.rint((image - np.float32(low)) * (255 / max(white - low, 1e-30)))
    return scaled.clip(0, 255).astype(np.uint8)
