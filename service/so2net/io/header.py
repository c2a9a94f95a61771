"""The properties of an image file that are available without decoding its pixels."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from PIL import Image

from so2net.io.metadata import Metadata
from so2net.types import Array


@dataclass(slots=True)
class Header:
    size: tuple[int, int]
    """The height and the width, as stored."""
    decode: Callable[[int | None], Array]
    """Returns [count, height, width, channels], oriented. It may downscale the longer dimension to its argument."""
    read_metadata: Callable[[], Metadata] = Metadata
    _: KW_ONLY
    count: int = 1
    stack_description: str = ""
    """The axis of a stack, if the file declares it, such as "in depth"."""
    cost: int = 0
    """The memory that decoding takes, in pixels, if it exceeds height × width."""
    can_downscale: bool = False
    """Whether `decode` can downscale the image."""
    has_bands: bool = False
    fits_png: bool = True
    max_pixel_bytes: int = 4
    """For estimates of memory."""
    is_deep: bool = False
    """Whether the file is known to have more than 8 bits per channel."""
    maxval: int | None = None
    """The value of white, if the file declares one and `decode` does not scale to it."""
    is_animation: bool = False
    """Whether `decode` returns the frames of an animation."""
    has_palette: bool = False
    """Whether `decode` returns palette indices."""
    open_image: Callable[[], Image.Image] | None = None
    """Opens the file with Pillow. None if it can have neither frames nor a palette."""
