"""The size limits of one request."""

from dataclasses import dataclass

from so2net.errors import BadInputError, TooLargeError

MIB = 2**20
MAX_DIMENSION = 65_535
# The most pages or frames in one file.
MAX_FRAMES = 1024


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 128 * MIB
    json_bytes: int = 32 * MIB
    images: int = 100_000
    image_pixels: int = 120_000_000
    request_pixels: int = 2_000_000_000

    def check_body(self, length: int) -> None:
        if length > self.body_bytes:
            raise TooLargeError(f"The body is over {self.body_bytes / MIB:g} MiB. Send it in several requests.")

    def check_count(self, count: int) -> None:
        if count == 0:
            raise BadInputError("The batch is empty. Send at least one image.")
        if count > self.images:
            raise TooLargeError(f"The batch has more than {self.images:,} images. Send it in several requests.")

    def check_size(self, height: int, width: int) -> None:
        if height < 1 or width < 1:
            raise BadInputError("The image has no pixels. Send rows of numbers, or an image file.")
        if height * width > self.image_pixels or height > MAX_DIMENSION or width > MAX_DIMENSION:
            raise self.create_size_error()

    def create_size_error(self) -> TooLargeError:
        megapixels = self.image_pixels / 1e6
        return TooLargeError(
            f"The image is over {megapixels:g} megapixels, or {MAX_DIMENSION:,} pixels on a side. Scale it down."
        )

    def check_total_pixels(self, pixels: int) -> None:
        if pixels > self.request_pixels:
            megapixels = self.request_pixels / 1e6
            raise TooLargeError(f"The images have over {megapixels:g} megapixels in total. Send a smaller batch.")


# For local files, where only the size of a single image is limited.
UNLIMITED = Limits(body_bytes=2**62, json_bytes=2**31, images=2**31, request_pixels=2**62)
