"""Chooses a response's format from the `Accept` header."""

import functools

import mimeparse

from so2net.errors import NotAcceptableError
from so2net.io.upload import MediaType


@functools.lru_cache(maxsize=64)
def negotiate_media_type(accept: str, default: MediaType, available: tuple[MediaType, ...]) -> MediaType:
    """Returns `default`, unless another of `available` has a higher quality in `accept`."""
    accept = accept.lower()
    try:
        qualities = {media_type: _get_quality(media_type, accept) for media_type in available}
    except ValueError:  # An empty or malformed header states no preference.
        return default
    # Browsers and Java's HttpURLConnection list lossy formats after text/html, without the user having chosen them.
    if "text/html" in accept and qualities[default]:
        return default
    best = max(available, key=lambda media_type: (qualities[media_type], media_type is default))
    if not qualities[best]:
        names = ", ".join(media_type.value for media_type in available)
        raise NotAcceptableError(f"No type in Accept can represent this response. Accept one of: {names}.")
    return best


def _get_quality(media_type: MediaType, accept: str) -> float:
    names = [media_type.value, "application/octet-stream"] if media_type is MediaType.NPY else [media_type.value]
    # Parameters such as charset=utf-8 do not affect the choice.
    ranges = [mimeparse.parse_media_range(item) for item in accept.split(",") if item.strip() or not accept.strip()]
    ranges = [(main_type, subtype, {"q": parameters["q"]}) for main_type, subtype, parameters in ranges]
    return float(max(mimeparse.quality_parsed(name, ranges) for name in names))
