"""Writes TIFF, preserving the type and the values of the pixels, and their metadata."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from so2net.io.metadata import Metadata, TiffLayout
from so2net.io.pixels import has_alpha
from so2net.io.tiff_metadata import group_axes
from so2net.types import Array

# Below the 4 GiB that 32-bit offsets address, with room for the tags.
_MAX_CLASSIC_BYTES = 2**32 - 2**25


def write_tiff(series: Sequence[tuple[Array, Metadata]]) -> bytes:
    """Each series is [count, height, width, channels]."""
    layouts = [_get_layout(images, metadata) for images, metadata in series]
    kinds = {layout and layout.kind for layout in layouts}
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind == "imagej" and len(series) > 1:  # An ImageJ file holds one series.
        kind = None
    stream, is_big = io.BytesIO(), sum(images.nbytes for images, _ in series) > _MAX_CLASSIC_BYTES
    with tifffile.TiffWriter(stream, bigtiff=is_big, imagej=kind == "imagej", ome=kind == "ome") as writer:
        for (images, metadata), layout in zip(series, layouts, strict=True):
            options = _get_common_options(images, metadata)
            if kind and layout:
                options |= _arrange_by_layout(images, layout)
            elif metadata.is_bilevel:
                options |= _encode_fax(images)
            else:
                options |= {"data": images[..., 0] if images.shape[3] == 1 else images}
            writer.write(**options)
    if any(metadata.is_bilevel for _, metadata in series):
        _declare_fax_pages(stream)
    return stream.getvalue()


def _get_layout(images: Array, metadata: Metadata) -> TiffLayout | None:
    """The layout of the source file, unless `images` is only a part of its series."""
    layout = metadata.tiff_layout
    is_complete = layout and math.prod(layout.shape[i] for i in group_axes(layout.axes)[0]) == len(images)
    return layout if is_complete and not metadata.is_bilevel else None


def _get_common_options(images: Array, metadata: Metadata) -> dict[str, Any]:
    channels, is_alpha = images.shape[3], has_alpha(images)
    is_rgb = channels - is_alpha == 3
    options: dict[str, Any] = {
        "photometric": "rgb" if is_rgb else "minisblack",
        "planarconfig": "contig" if channels > 1 else None,
        "extrasamples": ["unassalpha"] if is_alpha else None,
        "iccprofile": metadata.get_profile(is_gray=not is_rgb),
        "metadata": None,
        "maxworkers": 1,
    }
    if resolution := metadata.tiff_resolution or (metadata.dpi and (*metadata.dpi, tifffile.RESUNIT.INCH)):
        options |= {"resolution": resolution[:2], "resolutionunit": resolution[2]}
    if metadata.is_compressed_tiff:
        options |= {"compression": "zlib", "compressionargs": {"level": 4}}
    if metadata.palette:
        colors = np.resize(np.array(metadata.palette, np.uint16), (256, 4))[:, :3]
        options |= {"photometric": "palette", "colormap": 257 * colors.T}
    return options


def _arrange_by_layout(images: Array, layout: TiffLayout) -> dict[str, Any]:
    order = [index for group in group_axes(layout.axes) for index in group]
    sizes = [{"Y": images.shape[1], "X": images.shape[2]}.get(layout.axes[i], layout.shape[i]) for i in order]
    data = np.asarray(images).reshape(sizes).transpose(np.argsort(order).tolist())
    options: dict[str, Any] = {"data": data, "metadata": {**layout.attributes, "axes": layout.axes}}
    if "S" not in layout.axes:  # Each channel is a page.
        return options | {"photometric": "minisblack", "planarconfig": None, "extrasamples": None, "iccprofile": None}
    return options | {"planarconfig": "contig" if layout.axes.endswith("S") else "separate"}


def _encode_fax(images: Array) -> dict[str, Any]:
    """Pillow compresses each page as one Group 4 strip, as tifffile has no encoder for that."""
    strips = []
    for pixels in images:
        stream = io.BytesIO()
        Image.fromarray(pixels[..., 0] < 128).save(stream, "TIFF", compression="group4", strip_size=pixels.size)
        page = tifffile.TiffFile(io.BytesIO(stream.getvalue())).pages.first
        strips.append(stream.getvalue()[page.dataoffsets[0] :][: page.databytecounts[0]])
    encoding = {"compression": "zlib", "compressionargs": None, "photometric": "miniswhite", "dtype": np.uint8}
    return {"data": iter(strips), "shape": images.shape[:3], "rowsperstrip": images.shape[1], **encoding}


def _declare_fax_pages(stream: io.BytesIO) -> None:
    """tifffile accepts compressed strips only for 8-bit pages. No other page is written as MINISWHITE."""
    stream.seek(0)
    for page in (page.aspage() for page in tifffile.TiffFile(stream).pages):
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            page.tags["BitsPerSample"].overwrite(1)
            page.tags["Compression"].overwrite(tifffile.COMPRESSION.CCITT_T6)
