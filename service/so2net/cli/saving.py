"""`so2net rotate`: rotates a file, and writes it in the format that the output's extension names."""

import sys
from pathlib import Path

from so2net.client.interface import ModelInterface, Options
from so2net.errors import So2netError
from so2net.io.atomic import write_atomically
from so2net.io.files import ImageFile
from so2net.io.limits import UNLIMITED
from so2net.io.read import read_upload
from so2net.io.upload import MediaType, Upload

_MEDIA_TYPES = {
    ".png": MediaType.PNG,
    ".tif": MediaType.TIFF,
    ".tiff": MediaType.TIFF,
    ".npy": MediaType.NPY,
    ".jpg": MediaType.JPEG,
    ".jpeg": MediaType.JPEG,
    ".webp": MediaType.WEBP,
    ".gif": MediaType.GIF,
    ".bmp": MediaType.BMP,
}


def rotate_file(model: ModelInterface, body: bytes, options: Options, output: str) -> None:
    """`output` is a path, or - for standard output."""
    upload = read_upload(body, model.flat_shapes, UNLIMITED)
    response = model.rotate_body(body, options, _choose_media_type(upload, output))
    if output == "-":
        sys.stdout.buffer.write(response.content)
    else:
        write_atomically(Path(output), response.content)
    if response.unrotated_count:
        subject = "the image" if upload.count == 1 else f"{response.unrotated_count} of the {upload.count} images"
        print(f"so2net: Left {subject} unrotated, as no upright angle was found.", file=sys.stderr)


def _choose_media_type(upload: Upload, output: str) -> MediaType:
    """Rejects a format that would reduce the file's depth or channels."""
    if output == "-":
        return MediaType.TIFF if upload.media_type is MediaType.TIFF else MediaType.PNG
    extension = Path(output).suffix.lower()
    if (media_type := _MEDIA_TYPES.get(extension)) is None:
        raise So2netError(f"{output} must end in one of {', '.join(_MEDIA_TYPES)}.")
    file = upload.sources[0]
    if isinstance(file, ImageFile) and media_type not in (MediaType.TIFF, MediaType.NPY):
        if not file.header.fits_png:
            raise So2netError(f"{extension} cannot hold this image's depth or channels. Use .tif or .npy.")
        if file.header.is_deep and media_type is not MediaType.PNG:
            raise So2netError(f"{extension} cannot hold this image's 16 bits per channel. Use .png or .tif.")
    return media_type
