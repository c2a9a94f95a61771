"""Reads HEIC. The decoder can crash on a corrupt file, so it runs in a subprocess."""

import importlib.util
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

from so2net.errors import UnsupportedFormatError
from so2net.io.header import Header
from so2net.io.metadata import Metadata
from so2net.types import Array

_DECODER = Path(__file__).with_name("heic_decoder.py")
# The `ispe` box, with a width and a height. Tiles and thumbnails have their own, and the full image's is the largest.
_EXTENTS = re.compile(rb"\0\0\0\x14ispe\0\0\0\0(.{8})", re.DOTALL)
# The start of an RGB ICC profile, which is its length. Depth and gain maps have gray profiles.
_PROFILE = re.compile(rb"colr(?:prof|rICC)(.{4}).{12}RGB ", re.DOTALL)
_MAX_HEADER_BYTES = 2**20
# Starting the process takes about as long as decoding this many pixels.
_MIN_COST = 1_000_000
_TIMEOUT_SECONDS = 120
# The exit status of a process that Linux killed when out of memory.
_OOM_EXIT_STATUS = -9
# The decoder parses untrusted input, so it inherits only the variables that the interpreter needs to start.
_INHERITED_VARIABLES = "SYSTEMROOT", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "HOME", "APPDATA"


def read_heic_header(content: bytes) -> Header:
    if importlib.util.find_spec("pillow_heif") is None:
        raise UnsupportedFormatError("HEIC needs so2net's [heic] extra, which is not installed. Send JPEG or PNG.")
    extents = [struct.unpack(">II", box) for box in _EXTENTS.findall(content, 0, _MAX_HEADER_BYTES)]
    width, height = max(extents, key=lambda size: size[0] * size[1])
    return Header(
        (height, width),
        lambda _: _run_decoder(content, width * height),
        cost=_MIN_COST,
        read_metadata=lambda: Metadata(_find_profile(content)),
    )


def is_heic_sequence(content: bytes) -> bool:
    return content[4:12] in (b"ftypmsf1", b"ftyphevc", b"ftyphevx")


def _find_profile(content: bytes) -> bytes | None:
    match = _PROFILE.search(content, 0, _MAX_HEADER_BYTES)
    return content[match.start(1) : match.start(1) + int.from_bytes(match[1])] if match else None


def _run_decoder(content: bytes, max_pixels: int) -> Array:
    command = [sys.executable, "-P", str(_DECODER), str(max_pixels)]
    environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    result = subprocess.run(command, input=content, capture_output=True, timeout=_TIMEOUT_SECONDS, env=environment)
    if result.returncode == _OOM_EXIT_STATUS:
        raise MemoryError
    if result.returncode:  # The decoder also reports a memory error when a damaged file exceeds its limits.
        raise ValueError("" if b"limit" in result.stderr else result.stderr[-300:].decode(errors="replace"))
    end = result.stdout.index(b"\n")
    dtype, *shape = result.stdout[:end].decode().split()
    pixels = np.frombuffer(result.stdout, dtype, offset=end + 1).reshape(list(map(int, shape)))
    return np.atleast_3d(pixels.copy())[None]
