"""Reads a TIFF's color profile, resolution, calibration and axes."""

from typing import Any
from xml.etree import ElementTree

from tifffile import COMPRESSION, RESUNIT, TiffPageSeries

from so2net.io.metadata import Metadata, TiffLayout, validate_dpi

_MICROMETERS_PER_INCH = 25_400
_UNITS_PER_INCH = {RESUNIT.INCH: 1, RESUNIT.CENTIMETER: 2.54, RESUNIT.MILLIMETER: 25.4, RESUNIT.MICROMETER: 25_400}
# tifffile derives the counts from the array. Regions of interest would not be rotated with the pixels.
_OMITTED_KEYS = {"ImageJ", "images", "channels", "slices", "frames", "shape", "truncated", "axes", "ROI", "Overlays"}
_OME_CALIBRATION = {"X": "PhysicalSizeX", "Y": "PhysicalSizeY", "Z": "PhysicalSizeZ", "T": "TimeIncrement"}
_OME_UNITS = {"micrometer": "µm", "second": "s"}


def group_axes(axes: str) -> list[list[int]]:
    """The indices of the axes that count images, rows, columns and channels."""
    indexed = list(enumerate(axes.replace("S", "C")))
    return [[i for i, axis in indexed if axis not in "YXC"], *([i for i, a in indexed if a == name] for name in "YXC")]


def read_tiff_metadata(series: TiffPageSeries, *, has_layout: bool) -> Metadata:
    """`has_layout` says whether the pixels were decoded along the series' own axes."""
    page = series.keyframe
    resolution = validate_dpi(page.resolution) if "XResolution" in page.tags else None
    dpi = _read_dpi(series, resolution)
    layout = _read_layout(series) if has_layout and series.kind != "generic" else None
    if dpi and not layout and page.resolutionunit == RESUNIT.NONE:  # The unit is in ImageJ's description.
        resolution = None
    metadata = Metadata(
        page.iccprofile,
        dpi,
        is_bilevel=page.bitspersample == 1 and page.samplesperpixel == 1 and page.colormap is None,
        is_compressed_tiff=page.compression != COMPRESSION.NONE,
        tiff_resolution=resolution and (*resolution, int(page.resolutionunit)),
        tiff_layout=layout,
    )
    return metadata.transpose() if int(page.tags.valueof("Orientation", 1)) > 4 else metadata


def _read_dpi(series: TiffPageSeries, resolution: tuple[float, float] | None) -> tuple[float, float] | None:
    if (pixel_size := series.mpp) and min(pixel_size) > 0:
        return validate_dpi([_MICROMETERS_PER_INCH / size for size in pixel_size])
    factor = _UNITS_PER_INCH.get(RESUNIT(series.keyframe.resolutionunit), 0)
    return validate_dpi([factor * value for value in resolution or ()])


def _read_layout(series: TiffPageSeries) -> TiffLayout | None:
    file = series.keyframe.parent
    index = next((index for index, other in enumerate(file.series) if other is series), 0)
    match series.kind:
        case "imagej":
            kind, attributes = "imagej", file.imagej_metadata or {}
        case "shaped":
            kind, attributes = "shaped", (file.shaped_metadata or ({},))[index]
        case "ome":
            kind, attributes = "ome", _read_ome_attributes(file.ome_metadata or "", index)
        case "lsm" | "stk":  # tifffile cannot write these.
            kind, attributes = "ome", _convert_calibration(series)
        case _:
            return None
    attributes = {key: value for key, value in attributes.items() if key not in _OMITTED_KEYS}
    return TiffLayout(kind, series.axes, series.shape, attributes)


def _read_ome_attributes(xml: str, index: int) -> dict[str, Any]:
    image = ElementTree.fromstring(xml).findall("{*}Image")[index]
    pixels = image.findall("{*}Pixels")[0]
    attributes: dict[str, Any] = {
        key: value for key, value in pixels.items() if key.startswith(tuple(_OME_CALIBRATION.values()))
    }
    channels = [channel.attrib for channel in pixels.findall("{*}Channel")]
    shared_keys = [key for key in (channels[0] if channels else ()) if all(key in channel for channel in channels)]
    attributes["Channel"] = {key: [channel[key] for channel in channels] for key in shared_keys if key != "ID"}
    return attributes | {key: value for key, value in image.items() if key == "Name"}


def _convert_calibration(series: TiffPageSeries) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for axis, key in _OME_CALIBRATION.items():
        if axis in series.coord_scales and (unit := _OME_UNITS.get(series.coord_units.get(axis, ""))):
            attributes |= {key: series.coord_scales[axis], f"{key}Unit": unit}
    return attributes
