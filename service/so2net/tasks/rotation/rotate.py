"""Rotates images: with a basis where the model has one of their size, and otherwise by interpolation."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from so2net.errors import BadInputError, TooLargeError
from so2net.execution.operation import Files
from so2net.io.arrays import to_compute_dtype
from so2net.io.files import ImageFile
from so2net.io.limits import Limits
from so2net.io.pixels import has_alpha
from so2net.io.read import Input
from so2net.io.rotation_input import read_for_rotation
from so2net.io.upload import Source, Upload, concatenate_stacks, count_images, count_pixels, get_image_size
from so2net.io.write import RotatedImage
from so2net.preprocessing.geometry import estimate_backgrounds
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.queries import Expand, Interpolation
from so2net.tasks.rotation.clipping import is_clipped
from so2net.tasks.rotation.interpolation import compute_value_ranges, rotate_bicubic, rotate_nearest
from so2net.tasks.rotation.upright import find_angles
from so2net.types import Array

# An expanded frame may have this many times the pixel limit of an image. That fits any photo, but not a long strip.
MAX_GROWTH = 2.5
# A more extreme ratio of a file's two resolutions is taken for an error in its metadata.
MAX_PIXEL_ASPECT = 8


@dataclass(frozen=True, eq=False)
class Rotate:
    model: ClassificationModel
    theta: float | Literal["upright"]
    basis: Literal["wide", "learned"] = "wide"
    expand: Expand = "auto"
    interpolation: Interpolation = "auto"

    needs_full_resolution: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.theta == "upright":
            self.model.require_upright("theta=upright")
        if self.basis == "learned" and "rotate_learned" not in self.model.manifest.graphs:
            raise BadInputError(f"{self.model.name} has no learned basis to rotate images with. Leave basis out.")
        if self.basis == "learned" and self.interpolation == "nearest":
            raise BadInputError("basis=learned blurs, and interpolation=nearest must not. Leave one of them out.")

    @property
    def graph_seconds(self) -> float:
        seconds = self.model.graph_seconds
        return seconds.get("rotate", 0) + (seconds.get("classify", 0) if self.theta == "upright" else 0)

    def read_upload(self, body: Input, limits: Limits) -> Upload:
        """The upload's pixel count includes those that expansion may add."""
        keeps_palette = self.interpolation == "nearest" and self.theta != "upright"
        upload = read_for_rotation(body, self.model.flat_shapes, limits, keeps_palette=keeps_palette)
        files = [source for source in upload.sources if isinstance(source, ImageFile)]
        if self.theta == "upright" and any(file.header.is_animation for file in files):
            raise BadInputError("theta=upright takes still images, and this is an animation. Give theta in degrees.")
        for source in upload.sources if self.expand == "true" else files:
            if self._may_expand(*get_image_size(source)):
                expanded = self._count_expanded_pixels(source)
                if expanded > MAX_GROWTH * limits.image_pixels:
                    raise TooLargeError(f"Rotated, the image has {expanded / 1e6:.0f} megapixels. Send expand=false.")
                upload.pixel_count += max(expanded * count_images(source) - count_pixels(source), 0)
        limits.check_total_pixels(int(upload.pixel_count / MAX_GROWTH))
        return upload

    def _may_expand(self, height: int, width: int) -> bool:
        return self.expand == "true" or (self.expand == "auto" and not self.model.is_input_size(height, width))

    def _count_expanded_pixels(self, source: Source) -> int:
        degrees, (height, width) = 45 if self.theta == "upright" else self.theta % 360, get_image_size(source)
        cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
        aspect = _read_pixel_aspect(source if isinstance(source, ImageFile) else None, degrees)
        return round((height * cos + width * sin / aspect) * (height * sin * aspect + width * cos))

    def get_method(self, height: int, width: int) -> Literal["basis", "interpolation"]:
        has_basis = height == width and self.model.has_graph(self._graph_name, height)
        return "basis" if has_basis and self.expand != "true" and self.interpolation == "auto" else "interpolation"

    @property
    def _graph_name(self) -> str:
        return "rotate" if self.basis == "wide" else "rotate_learned"

    def __call__(self, images: Array, files: Files = ()) -> list[RotatedImage]:
        """images: [n, height, width, channels]. Each is returned in the same type and range of values."""
        values, size = to_compute_dtype(images), images.shape[1:3]
        angles: list[float | None]
        if self.theta == "upright":
            angles = [_negate_angle(angle) for angle in find_angles(self.model, values, files)]
        else:
            angles = [self.theta] * len(images)
        if self.get_method(*size) == "basis":
            return list(map(RotatedImage, self._rotate_with_basis(images, values, angles), angles, strict=True))
        levels = _measure_levels(values)
        return [
            *map(self._interpolate_image, images, values, angles, *levels, files or [None] * len(images), strict=True)
        ]

    def _interpolate_image(
        self,
        image: Array,
        values: Array,
        angle: float | None,
        background: Array,
        low: Array,
        high: Array,
        file: ImageFile | None,
    ) -> RotatedImage:
        """`values` is `image` as uint8 or float32."""
        degrees, (height, width) = _wrap_angle(angle), image.shape[:2]
        expand, aspect = self.expand == "true", _read_pixel_aspect(file, degrees)
        if file and not expand and self._may_expand(height, width):
            # The pages or frames of one file must not differ in size because of their content.
            expand = degrees % 90 == 0 or file.count + file.sibling_count > 1 or is_clipped(values, degrees, aspect)
        if degrees % 90 == 0 and (expand or degrees % 180 == 0 or height == width):
            return RotatedImage(np.rot90(image, round(degrees / 90)), angle)
        if self.interpolation == "nearest":
            return RotatedImage(rotate_nearest(image, degrees, expand=expand, pixel_aspect=aspect), angle)
        rotated = rotate_bicubic(values, degrees, background, expand=expand, pixel_aspect=aspect)
        if rotated.dtype != np.uint8 or high < 255:  # OpenCV clips bytes, and a photo is costly to copy.
            rotated = rotated.clip(low.astype(rotated.dtype), high.astype(rotated.dtype))
        return RotatedImage(_restore_type(image, rotated, low, high), angle)

    def _rotate_with_basis(self, images: Array, values: Array, angles: list[float | None]) -> Array:
        background, low, high = _measure_levels(values)
        span, degrees = np.maximum(high - low, np.float32(1e-30)), np.array([*map(_wrap_angle, angles)])
        rotated = self._run_basis_graph((values - low) / span, degrees, (background[:, None, None] - low) / span)
        rotated = _restore_type(images, rotated * span + low, low, high)
        if None in angles:
            unknown = [index for index, angle in enumerate(angles) if angle is None]
            rotated[unknown] = images[unknown]
        return rotated

    def _run_basis_graph(self, images: Array, degrees: Array, background: Array) -> Array:
        count, side, _, channels = images.shape
        groups, output_indices = _group_channels(
            self.model.manifest.channels, channels, is_rgb=channels - has_alpha(images) == 3
        )
        session = self.model.get_sized_session(self._graph_name, side)
        inputs = {
            "image": images.transpose(0, 3, 1, 2)[:, groups].reshape(-1, groups.shape[1], side, side),
            "theta": degrees.astype(np.float32).repeat(len(groups)),
            "background": background[:, 0, 0][:, groups].reshape(-1, groups.shape[1], 1, 1),
        }
        starts = range(0, len(inputs["theta"]), session.max_batch_size)
        batches = ({name: array[i : i + session.max_batch_size] for name, array in inputs.items()} for i in starts)
        rotated = concatenate_stacks([session.run(batch)[0] for batch in batches])
        return rotated.reshape(count, -1, side, side)[:, output_indices].transpose(0, 2, 3, 1)


def _measure_levels(images: Array) -> tuple[Array, Array, Array]:
    """Each image's background, and the lowest and the highest value that it may take."""
    return estimate_backgrounds(images), *compute_value_ranges(images)


def _negate_angle(angle: float | None) -> float | None:
    return None if angle is None else 0 - angle  # Unlike -angle, it never gives -0.0.


def _wrap_angle(angle: float | None) -> float:
    return ((angle or 0) % 360 + 180) % 360 - 180


def _read_pixel_aspect(file: ImageFile | None, degrees: float) -> float:
    """1 for a multiple of 90°, which swaps the two resolutions or keeps them."""
    aspect = file.read_metadata().pixel_aspect if file and degrees % 90 else 1
    return aspect if 1 / MAX_PIXEL_ASPECT <= aspect <= MAX_PIXEL_ASPECT else 1


def _restore_type(source: Array, rotated: Array, low: Array, high: Array) -> Array:
    """Converts `rotated` to the type of `source`."""
    if source.dtype.kind != "f" and rotated.dtype.kind == "f":
        # float32 rounds a wide integer's largest value up, past what its type holds.
        rotated = np.rint(np.minimum(rotated, np.nextafter(high, low)))
    return rotated.astype(source.dtype, copy=False).view(type(source))


@functools.cache
def _group_channels(model_channels: int, channels: int, *, is_rgb: bool) -> tuple[Array, list[int]]:
    """The input channels of each image that the graph gets, and each channel's index in the graph's outputs.

    A gray model takes them one by one. A color model takes RGB rgb_groups, and any other channel as a gray image.
    """
    rgb_groups = [[0, 1, 2]] if is_rgb and model_channels == 3 else []
    groups = rgb_groups + [[channel] * model_channels for channel in range(3 * len(rgb_groups), channels)]
    single_indices = [index * model_channels + model_channels // 2 for index in range(len(rgb_groups), len(groups))]
    return np.array(groups), [0, 1, 2] * len(rgb_groups) + single_indices
