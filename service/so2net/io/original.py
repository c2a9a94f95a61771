"""The source image, for operations that report coordinates in it or need a higher resolution than was decoded."""

import numpy as np

from so2net.io.arrays import to_compute_dtype
from so2net.io.files import ImageFile
from so2net.types import Array


class SourceImage:
    """`decoded` is [height, width, channels]. If it came from a `file`, it may be downscaled."""

    def __init__(self, decoded: Array, file: ImageFile | None = None) -> None:
        self._decoded, self.file = to_compute_dtype(decoded), file
        height, width = decoded.shape[:2]
        stored = file.size if file and file.header.can_downscale else (height, width)
        self.size = stored[::-1] if (stored[0] - stored[1]) * (height - width) < 0 else stored
        """The height and the width as sent, after any EXIF orientation."""

    def decode_to_min_size(self, min_size: float) -> Array:
        """Returns the image with a longer dimension of at least `min_size`, or else at full resolution."""
        if self.file and max(self._decoded.shape[:2]) < min(min_size, max(self.size)):
            self._decoded = to_compute_dtype(self.file.decode(max(int(min_size), 1))[0])
        return self._decoded

    def to_canonical_orientation(self) -> SourceImage:
        """Rotates by a multiple of 90°, chosen so that all four rotations of an image give the same result."""
        image = self.decode_full_resolution()
        rotations = [np.rot90(image, quarter_turns) for quarter_turns in range(4)]
        step = max(self.size) // 256 + 1
        canonical = min(rotations, key=lambda array: (array.shape, array[::step, ::step].tobytes()))
        return SourceImage(np.ascontiguousarray(canonical))

    def decode_full_resolution(self) -> Array:
        return self.decode_to_min_size(max(self.size))
