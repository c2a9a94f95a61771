"""Reads and writes a PNG's chunks.

A plain PNG is decoded directly by libpng, which is several times faster than Pillow.
"""

import contextlib
import re
import struct
import zlib
from collections.abc import Iterator

import cv2
import imagecodecs
import numpy as np

from so2net.io.metadata import Metadata, validate_dpi
from so2net.types import Array

# 8 bits of gray, RGB or RGBA, under 2,560 pixels per dimension. Pillow downscales a larger image before copying it.
_HEADER = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR(?:\0\0(?!\0\0)[\0-\x09].){2}\x08[\0\x02\x06]\0\0\0", re.DOTALL)
_PLAIN_CHUNKS = {b"IDAT", b"pHYs", b"sRGB", b"gAMA", b"cHRM", b"tIME", b"IEND"}
_COMPRESSED_CHUNKS = {b"zTXt", b"iTXt", b"iCCP"}
_COLOR_CHUNKS = {b"sRGB", b"gAMA", b"cHRM", b"cICP"}
_SIZE = struct.Struct(">II")
_CHUNK = struct.Struct(">I4s")
# Pixels per unit, horizontally and vertically, and the unit, where 1 is the meter.
_RESOLUTION = struct.Struct(">IIB")
_HEADER_BYTES = 33
_MAX_PROFILE_BYTES = 16 * 2**20
_METERS_PER_INCH = 0.0254
_END = b"\0\0\0\0IEND\xaeB`\x82"


def read_plain_png_size(content: bytes) -> tuple[int, int] | None:
    """(height, width), or None if the PNG is truncated or has a chunk that affects its pixels, such as `eXIf`."""
    if not (_HEADER.match(content) and content.endswith(_END)):
        return None
    position = _HEADER_BYTES
    while position + _CHUNK.size <= len(content):  # `_iterate_chunks`, inlined for speed.
        length, kind = _CHUNK.unpack_from(content, position)
        if kind not in _PLAIN_CHUNKS:
            return None
        position += length + 12
    width, height = _SIZE.unpack_from(content, 16)
    return height, width


def decode_plain_png(content: bytes) -> Array:
    return np.atleast_3d(imagecodecs.png_decode(content))


def decode_with_opencv(content: bytes) -> Array:
    """Decodes PNG, Netpbm or WebP without changing its values or bit depth."""
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("OpenCV could not decode the file")
    if pixels.ndim == 2:
        return pixels[..., None]
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def strip_compressed_metadata(content: bytes) -> bytes:
    """Each compressed chunk can expand 1,000× on opening. Keeps the two that can contain an orientation."""
    segments, start, orientation_keywords = [], 0, {b"Raw profile type exif", b"XML:com.adobe.xmp"}
    for kind, begin, end in _iterate_chunks(content):
        if kind in _COMPRESSED_CHUNKS:
            keyword = content[begin + 8 : begin + 88].partition(b"\0")[0]
            if keyword in orientation_keywords:
                orientation_keywords.remove(keyword)
            else:
                segments.append(content[start:begin])
                start = end
    return b"".join([*segments, content[start:]])


def read_png_metadata(content: bytes) -> Metadata:
    chunks = {kind: slice(start, end) for kind, start, end in _iterate_chunks(content)}
    profile = dpi = None
    if b"iCCP" in chunks:
        with contextlib.suppress(zlib.error):  # Viewers ignore a damaged profile too.
            compressed = content[chunks[b"iCCP"]][8:-4].partition(b"\0")[2][1:]
            profile = zlib.decompressobj().decompress(compressed, _MAX_PROFILE_BYTES)
    if b"pHYs" in chunks:
        *resolution, unit = _RESOLUTION.unpack_from(content, chunks[b"pHYs"].start + 8)
        dpi = validate_dpi([value * _METERS_PER_INCH * (unit == 1) for value in resolution])
    return Metadata(profile, dpi, b"".join(content[span] for kind, span in chunks.items() if kind in _COLOR_CHUNKS))


def add_png_metadata(content: bytes, metadata: Metadata) -> bytes:
    """Inserts the chunks after the header, as OpenCV's encoder cannot write them all."""
    chunks = [metadata.png_color_chunks]
    if profile := metadata.get_profile(is_gray=content[25] in (0, 4)):
        chunks.append(_make_chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(profile)))
    if metadata.dpi:
        resolution = (max(round(value / _METERS_PER_INCH), 1) for value in metadata.dpi)
        chunks.append(_make_chunk(b"pHYs", _RESOLUTION.pack(*resolution, 1)))
    return b"".join([content[:_HEADER_BYTES], *chunks, memoryview(content)[_HEADER_BYTES:]])


def _make_chunk(kind: bytes, data: bytes) -> bytes:
    return _CHUNK.pack(len(data), kind) + data + zlib.crc32(kind + data).to_bytes(4)


def _iterate_chunks(content: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The type, start and end of each chunk after the header."""
    position = _HEADER_BYTES
    while position + _CHUNK.size <= len(content):
        length, kind = _CHUNK.unpack_from(content, position)
        yield kind, position, (position := position + length + 12)
