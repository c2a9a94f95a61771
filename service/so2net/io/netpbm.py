"""PBM, PGM and PPM files, whose header declares the value of white, `maxval`."""

import io

import numpy as np
from PIL.PpmImagePlugin import PpmImageFile

from so2net.io.header import Header
from so2net.io.png import decode_with_opencv
from so2net.types import Array


def read_netpbm_header(content: bytes) -> Header:
    image = PpmImageFile(io.BytesIO(content))
    is_ascii, (codec, _, _, arguments) = content[1:2] in b"123", image.tile[0]
    # Pillow gives maxval to its own decoders, which it uses unless a binary file spans the range of its type.
    maxval = arguments[-1] if codec != "raw" and isinstance(arguments, tuple) else None
    is_deep = image.mode == "I" or (maxval or 0) > 255

    def decode(min_size: int | None) -> Array:
        # OpenCV needs whitespace after the last ASCII value.
        return decode_with_opencv(content + b"\n" if is_ascii else content)[None]

    # OpenCV itself scales ASCII files of up to 8 bits.
    return Header(image.size[::-1], decode, is_deep=is_deep, maxval=maxval if is_deep or not is_ascii else None)


def scale_to_full_range(pixels: Array, maxval: int) -> Array:
    """Maps 0 to `maxval` onto the whole range of the pixels' integer type."""
    white = np.iinfo(pixels.dtype).max
    table: Array = np.rint(np.arange(white + 1).clip(0, maxval) * (white / maxval)).astype(pixels.dtype)
    scaled: Array = table[pixels]
    return scaled
