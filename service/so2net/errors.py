"""Exception classes with their HTTP status. Each message states the cause and the fix."""

import errno
import re
from typing import Self

from pydantic import ValidationError


class So2netError(Exception):
    """An error that the user can fix. The command line prints it without a traceback."""

    status = 400
    image: int | None = None
    """The index of the invalid image in its batch."""

    def __str__(self) -> str:
        return super().__str__() if self.image is None else _format_image_prefix(self.image) + super().__str__()

    def with_image_index(self, index: int | None) -> Self:
        """Returns a copy of the error with `image` set to `index`."""
        error = type(self)(*self.args)
        error.image = index
        return error


class BadInputError(So2netError):
    """A body or a parameter is invalid or ambiguous."""

    status = 422


class UnauthorizedError(So2netError):
    status = 401


class NotAcceptableError(So2netError):
    """The response cannot be encoded in the requested media type."""

    status = 406


class StalledUploadError(So2netError):
    status = 408


class OverloadedError(So2netError):
    """A retry of the same request may succeed."""

    status = 503

    def __init__(self, message: str = "The service is overloaded. Send the request again in a moment.") -> None:
        super().__init__(message)

    @classmethod
    def from_resource_exhaustion(cls) -> Self:
        return cls("The machine ran out of memory or of file descriptors. Retry, or send a smaller batch.")


class UnknownModelError(So2netError):
    status = 404


class TooLargeError(So2netError):
    """Raise it before allocating the memory."""

    status = 413


class UnsupportedFormatError(So2netError):
    status = 415


class ServiceError(So2netError):
    """The client cannot connect, or the response is not from so2net."""

    status = 502


# The HTTP header that holds `So2netError.image`.
IMAGE_HEADER = "X-Image-Index"


def is_input_error(error: Exception) -> bool:
    """Whether the input caused `error`, so that a request with other images may succeed."""
    return isinstance(error, So2netError) and error.status in (400, 413, 415, 422)


def create_error_from_response(status: int, message: str, image: int | None) -> So2netError:
    """Reconstructs, in the client, the error that the service raised."""
    classes = {cls.status: cls for cls in So2netError.__subclasses__() if cls.__module__ == __name__}
    cls = So2netError if status == So2netError.status else classes.get(status, ServiceError)
    return (
        cls(message)
        if image is None
        else cls(message.removeprefix(_format_image_prefix(image))).with_image_index(image)
    )


def _format_image_prefix(image: int) -> str:
    return f"Image {image}: "


# The messages with which OpenCV, onnxruntime, libheif, the dynamic loader and `threading` report exhaustion.
_EXHAUSTION_MESSAGE = re.compile(
    r"insufficient memory|out of memory|bad_alloc|failed to allocate|memory allocation|too many open files"
    r"|can't start new thread",
    re.IGNORECASE,
)


def is_resource_exhaustion(error: BaseException) -> bool:
    """Whether `error` or one of its causes is exhaustion of memory or file descriptors, and not invalid input."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
        return True
    cause = error.__cause__ or error.__context__
    return bool(_EXHAUSTION_MESSAGE.search(str(error)) or (cause and is_resource_exhaustion(cause)))


def format_validation_error(error: ValidationError) -> str:
    """Formats the first five errors on one line, without the input values."""
    return "; ".join(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:5]) + "."
