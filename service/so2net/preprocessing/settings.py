"""A model's preprocessing settings. Training selects them, and the bundle's manifest stores them."""

import math
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat


class Fit(BaseModel):
    """The object is scaled to fill the input, and its original size is passed to the network."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    radii: tuple[PositiveFloat, PositiveFloat]
    """Minimum and maximum object radius in training. Other sizes are clipped to this range."""
    small: PositiveFloat | None = None
    """Typical radius in the class with the smallest objects."""
    in_pixels: bool
    """Whether radii are in source pixels, rather than fractions of the image's longer dimension."""
    backgrounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """Minimum and maximum background color in training, in [0, 1] per channel."""

    def encode_size(self, radius: float) -> float:
        """Return the network's `size` input: the log of `radius` over the geometric mean of `radii`."""
        low, high = self.radii
        return math.log(min(max(radius, low), high) / math.sqrt(low * high))


class Normalization(BaseModel):
    """A bundle's settings. Lengths are in pixels of the model's full size."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Literal["strokes", "object", "centered", "frame"] = "strokes"
    """`strokes` extracts a drawn character and renders it again. `object` segments a shaded object and scales it to
    fill the input. `centered` crops an object and preserves its colors. `frame` only crops and resizes."""

    intensities: tuple[float, float] | None = None
    """For `centered` and `frame`: the values that map to 0 and 1. None if the training images were 8-bit."""
    dimmest: PositiveFloat | None = None
    """With `intensities`: a low quantile of the image peaks in the darkest class."""
    fit: Fit | None = None
    """For `centered`. Bundles of format 1 lack it: they translate the object, and scale it by a fixed `view`."""
    subject_colours: tuple[NonNegativeInt, ...] = ()
    """For `frame`: the crop is centered on these colors, as indexed by `frame.compute_color_indices`."""
    view: PositiveFloat = 1
    """Crop size, as a fraction of the image's longer dimension."""
    slack: float = Field(0, ge=0)
    """For `centered`: an object within this fraction of the longer dimension from the center is not translated."""
    view_pixels: PositiveFloat | None = None
    """For `centered`, instead of `view`: the crop size in source pixels."""

    radius: PositiveFloat = 6.7
    """Radius of gyration that strokes are scaled to."""
    pen: tuple[PositiveFloat, PositiveFloat] = (2.3, 3.6)
    """Minimum and maximum stroke width. Other strokes are dilated or eroded."""

    # For `strokes` and `object`: a light-on-black image of the model's size skips normalization within these bounds.
    max_offset: PositiveFloat = 1.55
    """Maximum distance from the centroid to the image center."""
    radii: tuple[PositiveFloat, PositiveFloat] = (4.95, 9.1)
    """Minimum and maximum root-mean-square distance of the foreground from the image center."""
    max_corner_ink: PositiveFloat = 0.012
    """Maximum fraction of the foreground mass in the corners."""
    max_shift: int = Field(0, ge=0, le=4)
    """For a network that centers its input: the bounds may hold after a shift of up to this many pixels per axis."""

    @property
    def keeps_brightness(self) -> bool:
        return self.kind in ("centered", "frame")

    @property
    def reference_contrast(self) -> float:
        """Approximate contrast of the darkest training images, in [0, 1]. It scales the foreground thresholds."""
        if not (self.intensities and self.dimmest):
            return 1
        black, white = self.intensities
        return min(max(4 * (self.dimmest - black) / (white - black), 1e-3), 1)

    @property
    def counts_pixels(self) -> bool:
        """Whether object size is measured in source pixels."""
        return self.fit.in_pixels if self.fit else self.view_pixels is not None

    @property
    def requires_full_resolution(self) -> bool:
        """Whether to decode at full resolution. Reduced decoding changes sizes in pixels and extreme values."""
        return self.counts_pixels or self.intensities is not None

    def get_crop_fraction(self, shape: tuple[int, ...]) -> float:
        """Return the crop size as a fraction of the longer dimension of an image of this `shape`."""
        return self.view_pixels / max(shape[:2]) if self.view_pixels else self.view

    @classmethod
    def from_size(cls, kind: Literal["strokes", "object"], size: int) -> Self:
        """Scale the default lengths from 28 pixels to `size`, with bounds that let no image skip normalization."""
        defaults, scale = cls(), size / 28
        stroke_widths = defaults.pen[0] * scale, defaults.pen[1] * scale
        return cls(kind=kind, radius=defaults.radius * scale, pen=stroke_widths, radii=(size, size))
