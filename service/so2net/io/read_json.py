"""JSON bodies. simdjson copies an array's numbers directly into a buffer, with no Python object for each."""

import math
from typing import Any

import numpy as np
import simdjson

from so2net.errors import BadInputError, So2netError, TooLargeError
from so2net.io.arrays import FlatShapes, create_stack, get_model_channels
from so2net.io.files import open_base64_file
from so2net.io.limits import MIB, Limits
from so2net.io.upload import Source, count_images

_USAGE = 'Send {"image": X} or {"images": [X, ...]}, where X is rows of numbers, a flat list, base64 or a data URL.'


def parse_json(body: bytes, limits: Limits) -> Any:
    if len(body) > limits.json_bytes:
        raise TooLargeError(f"A JSON body is over {limits.json_bytes / MIB:g} MiB. Send binary, or several requests.")
    try:
        return simdjson.Parser().parse(body)
    except (ValueError, RuntimeError) as error:
        raise So2netError(
            "The body is not valid JSON: it is cut off, nested too deeply, or holds a stray character or a number "
            "such as NaN or 1e999. Send JSON in UTF-8, with finite numbers."
        ) from error


def read_json(body: bytes, flat: FlatShapes, limits: Limits) -> tuple[list[Source], bool]:
    """Returns the images, and whether they are a batch."""
    document = parse_json(body, limits)
    if not isinstance(document, simdjson.Object) or not ("image" in document or "images" in document):
        raise BadInputError(f'The JSON has no "image" or "images". {_USAGE}')
    if len(document) > 1:
        raise BadInputError(f"The JSON has more than one key. Options belong in the query string. {_USAGE}")
    if "image" in document:
        return _read_image(document["image"], flat, limits), False
    items = document["images"]
    if not isinstance(items, simdjson.Array):
        raise BadInputError(f'"images" is not a list. {_USAGE}')
    limits.check_count(len(items))
    sources: list[Source] = []
    try:
        for item in items:
            sources += _read_image(item, flat, limits)
            limits.check_count(len(sources))
    except So2netError as error:
        raise error.with_image_index(sum(map(count_images, sources))) from error
    return sources, True


def _read_image(value: Any, flat: FlatShapes, limits: Limits) -> list[Source]:
    if isinstance(value, str):
        return [*open_base64_file(value, limits, get_model_channels(flat))]
    if not isinstance(value, simdjson.Array):
        raise BadInputError(f"The image is neither an array nor base64. {_USAGE}")
    shape: list[int] = []
    first: Any = value
    while isinstance(first, simdjson.Array):
        shape.append(len(first))
        first = first[0] if shape[-1] else 0
    if len(shape) > 3:
        raise BadInputError(f"The image is nested {len(shape)} deep, and an image has at most 3 axes. {_USAGE}")
    try:
        numbers = np.frombuffer(value.as_buffer(of_type="d"))
    except (TypeError, ValueError) as error:
        raise BadInputError("A pixel is null, text or true/false. Send numbers only.") from error
    if numbers.size != math.prod(shape) or not _is_rectangular(value, shape):
        raise BadInputError("The image's rows differ in length. Send the same number of pixels in each.")
    stack = create_stack(numbers.reshape(1, *shape), flat)
    limits.check_size(*stack.images.shape[1:3])
    return [stack]


def _is_rectangular(array: Any, shape: list[int]) -> bool:
    try:
        if len(shape) > 1 and set(map(len, array)) != {shape[1]}:
            return False
    except TypeError:  # a number where a row should be
        return False
    return len(shape) < 3 or all(_is_rectangular(row, shape[1:]) for row in array)
