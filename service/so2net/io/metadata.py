"""The properties of an image file, other than its pixels, that rotation preserves."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from PIL import Image

# OME's and ImageJ's metadata keys for one spatial axis, with those for the other.
_AXIS_KEYS = {"PhysicalSizeX": "PhysicalSizeY", "PhysicalSizeXUnit": "PhysicalSizeYUnit", "unit": "yunit"}
# PNG stores pixels per meter in 31 bits.
_MAX_DPI = 0.0254 * 2**31


@dataclass(frozen=True)
class TiffLayout:
    """The axes and the calibration of an ImageJ, OME or tifffile series, in tifffile's terms."""

    kind: str
    axes: str
    shape: tuple[int, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Metadata:
    icc_profile: bytes | None = None
    dpi: tuple[float, float] | None = None
    """Horizontal and vertical."""
    png_color_chunks: bytes = b""
    palette: list[int] | None = None
    """RGBA entries. If it is set, the pixels are indices into it."""
    frame_durations: list[float] = field(default_factory=list)
    """In milliseconds. Empty unless the file is an animation."""
    play_count: int = 0
    """0 repeats the animation indefinitely."""
    is_bilevel: bool = False
    is_compressed_tiff: bool = False
    tiff_resolution: tuple[float, float, int] | None = None
    """The tags XResolution, YResolution and ResolutionUnit."""
    tiff_layout: TiffLayout | None = None

    @classmethod
    def from_image(cls, image: Image.Image) -> Self:
        return cls(image.info.get("icc_profile"), validate_dpi(image.info.get("dpi")))

    @property
    def pixel_aspect(self) -> float:
        """A pixel's physical height over its width. It is about 2 in a standard fax."""
        return self.dpi[0] / self.dpi[1] if self.dpi else 1

    def transpose(self) -> Self:
        """Swaps the horizontal and vertical calibration."""
        resolution, layout = self.tiff_resolution, self.tiff_layout
        return replace(
            self,
            dpi=self.dpi and (self.dpi[1], self.dpi[0]),
            tiff_resolution=resolution and (resolution[1], resolution[0], resolution[2]),
            tiff_layout=layout and replace(layout, attributes=_swap_axis_keys(layout.attributes)),
        )

    def rotate(self, degrees: float | None) -> Self:
        return self.transpose() if (degrees or 0) % 180 == 90 else self

    def get_profile(self, *, is_gray: bool) -> bytes | None:
        """The ICC profile, if it is for the color space of the output."""
        color_space = b"GRAY" if is_gray and not self.palette else b"RGB "
        return self.icc_profile if self.icc_profile and self.icc_profile[16:20] == color_space else None


def validate_dpi(dpi: Any) -> tuple[float, float] | None:
    """None for a resolution that is missing, zero or NaN, as many writers leave it."""
    return (float(dpi[0]), float(dpi[1])) if dpi and all(0 < value < _MAX_DPI for value in dpi) else None


def _swap_axis_keys(attributes: Mapping[str, Any]) -> dict[str, Any]:
    pairs = {x: y for x, y in _AXIS_KEYS.items() if y in attributes}
    renamed = pairs | {y: x for x, y in pairs.items()}
    return {renamed.get(key, key): value for key, value in attributes.items()}
