"""The Open Inference Protocol's requests: JSON, optionally followed by binary tensors."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import orjson
import simdjson
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from so2net.errors import So2netError, format_validation_error
from so2net.io.arrays import Stack
from so2net.io.files import SIGNATURES, open_base64_file, open_image_file
from so2net.io.limits import Limits
from so2net.io.read_json import parse_json
from so2net.io.upload import MediaType, Source, Upload, count_pixels
from so2net.tasks.classification.model import ClassificationModel
from so2net.types import Array

_DTYPES: dict[str, np.dtype[Any]] = {"UINT8": np.dtype("u1"), "FP32": np.dtype("<f4")}
_MAX_FIELD_BYTES = 65_536


class Parameters(BaseModel):
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: NonNegativeInt = Field(0, description="The top-k classes, each as `probability:index:label`.")


class _WithParameters(BaseModel):
    raw_parameters: Parameters | None = Field(None, alias="parameters")

    @property
    def parameters(self) -> Parameters:
        return self.raw_parameters or _DEFAULT_PARAMETERS


_DEFAULT_PARAMETERS = Parameters()


class InputTensor(_WithParameters):
    name: Literal["image"]
    shape: list[NonNegativeInt] = Field(min_length=1, max_length=4)
    datatype: Literal["UINT8", "FP32", "BYTES"]
    data: list[Any] | None = Field(None, description="Row-major, flat or nested. Omitted with binary data.")


class RequestedOutput(_WithParameters):
    name: Literal["probabilities", "angle", "status"]


class InferenceRequest(_WithParameters):
    id: str | None = None
    inputs: list[InputTensor] = Field(min_length=1, max_length=1)
    outputs: list[RequestedOutput] | None = Field(None, max_length=3)

    @property
    def has_files(self) -> bool:
        return self.inputs[0].datatype == "BYTES"


def parse_inference_request(
    body: bytes, header_length: str | None, model: ClassificationModel, limits: Limits
) -> tuple[InferenceRequest, Upload]:
    if header_length is not None and not (header_length.isdecimal() and len(header_length) < 12):
        raise So2netError("Inference-Header-Content-Length must be a non-negative integer.")
    binary_offset = len(body) if header_length is None else int(header_length)
    if header_length is not None and binary_offset == 0:
        header, body = _infer_raw_header(body, model)
    else:
        header = body[:binary_offset]
    request, data = _parse_header(header, limits)
    tensor = request.inputs[0]
    if request.has_files:
        return request, _read_files(tensor, data, memoryview(body)[binary_offset:], model, limits)
    count, *image_shape = tensor.shape
    channels = model.manifest.channels
    shapes = [shape for size in model.sides for shape in ([channels, size, size], [size, size, channels])]
    shapes += [[size, size] for size in model.sides if channels == 1]
    if image_shape not in shapes or count == 0:
        full, half = (f"[n, {channels}, {size}, {size}]" for size in model.sides)
        raise So2netError(f"The input has the shape {str(tensor.shape)[:100]}. Send {full} or {half}.")
    limits.check_count(count)
    values = _read_values(tensor, data, memoryview(body)[binary_offset:]).reshape(tensor.shape)
    if len(image_shape) == 3 and image_shape[2] != channels:
        values = values.transpose(0, 2, 3, 1)
    size = image_shape[1]
    stack = Stack(values.reshape(count, size, size, channels), tuple(image_shape))
    return request, Upload([stack], MediaType.JSON, True, count, count * size**2)


def _infer_raw_header(body: bytes, model: ClassificationModel) -> tuple[bytes, bytes]:
    """Returns the JSON header and binary data equivalent to Triton's raw binary request, which has no header.

    The body is one FP32 image of the shape in the model's metadata, or one image file. Every output is binary.
    """
    shape = [1, model.manifest.channels, model.manifest.size, model.manifest.size]
    datatype, tensor_bytes = "FP32", 4 * math.prod(shape)
    # A float's low bytes can match a file signature, and a file can have the tensor's length. The values decide.
    if SIGNATURES.match(body) and not (len(body) == tensor_bytes and (abs(np.frombuffer(body, "<f4")) < 2).all()):
        datatype, shape, body = "BYTES", [1], len(body).to_bytes(4, "little") + body
    elif len(body) != tensor_bytes:
        raise So2netError(
            f"With Inference-Header-Content-Length: 0, send one image file or an FP32 tensor of shape {shape}. "
            f"The tensor needs {tensor_bytes} bytes, but the body has {len(body)}."
        )
    tensor = {"name": "image", "shape": shape, "datatype": datatype, "parameters": {"binary_data_size": len(body)}}
    return orjson.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}), body


def _parse_header(header: bytes, limits: Limits) -> tuple[InferenceRequest, Any]:
    """Validates all but the tensor's data, which stays in simdjson's buffer: Python objects would be far larger."""
    document = parse_json(header, limits)

    def to_python(value: Any) -> Any:
        if not isinstance(value, simdjson.Object | simdjson.Array):
            return value
        if len(value.mini) > _MAX_FIELD_BYTES:
            raise So2netError(f"A field other than the input's data exceeds {_MAX_FIELD_BYTES} bytes.")
        return orjson.loads(value.mini)

    def extract_fields(value: Any, schema: type[BaseModel], excluded_name: str) -> dict[str, Any]:
        names = (field.alias or name for name, field in schema.model_fields.items())
        return {name: to_python(value[name]) for name in names if name != excluded_name and name in value}

    inputs = document.get("inputs") if isinstance(document, simdjson.Object) else None
    if not isinstance(inputs, simdjson.Array) or len(inputs) != 1 or not isinstance(inputs[0], simdjson.Object):
        raise So2netError('The request needs "inputs", with one tensor named "image".')
    data = inputs[0].get("data")
    fields = extract_fields(document, InferenceRequest, "inputs") | {
        "inputs": [extract_fields(inputs[0], InputTensor, "data")]
    }
    try:
        return InferenceRequest.model_validate(fields), data
    except ValidationError as error:
        raise So2netError(format_validation_error(error)) from error


def _read_values(tensor: InputTensor, data: Any, binary: memoryview) -> Array:
    dtype, size = _DTYPES[tensor.datatype], math.prod(tensor.shape)
    if tensor.parameters.binary_data_size is not None:
        if not tensor.parameters.binary_data_size == len(binary) == size * dtype.itemsize:
            raise So2netError(f"This shape and datatype need {size * dtype.itemsize} bytes, but got {len(binary)}.")
        return np.frombuffer(binary, dtype)
    try:
        numbers = np.frombuffer(data.as_buffer(of_type="d"))
    except (AttributeError, TypeError, ValueError) as error:
        raise So2netError('The input needs "data", a list of numbers.') from error
    if numbers.size != size:
        raise So2netError(f"This shape needs {size} numbers, but got {numbers.size}.")
    values = numbers.clip(-1 if dtype.kind == "f" else 0, 255).astype(dtype)
    if dtype.kind == "u" and (values != numbers).any():
        raise So2netError("UINT8 pixels must be integers from 0 to 255.")
    return values


def _read_files(
    tensor: InputTensor, data: Any, binary: memoryview, model: ClassificationModel, limits: Limits
) -> Upload:
    count, channels = tensor.shape[0], model.manifest.channels
    if tensor.shape not in ([count], [count, 1]):
        raise So2netError("Each BYTES element is one image file. Send the shape [n] or [n, 1].")
    limits.check_count(count)
    elements: Iterator[Any]
    if tensor.parameters.binary_data_size is None:
        items = data if isinstance(data, simdjson.Array) else ()
        elements = (item[0] if isinstance(item, simdjson.Array) and len(item) == 1 else item for item in items)
    else:
        elements = _split_length_prefixed(binary)
    files = list[Source]()
    for index, element in enumerate(itertools.islice(elements, count + 1)):
        try:
            if not isinstance(element, str | bytes):
                raise So2netError('The element is not a string. In "data", send each file in base64.')
            file, *other_pages = (
                open_base64_file(element, limits, channels)
                if isinstance(element, str)
                else open_image_file(element, limits, channels)
            )
            if other_pages or file.count > 1:
                raise So2netError("The file has several pages or frames. Send them separately, or to /classify.")
        except So2netError as error:
            raise error.with_image_index(index) from None
        files.append(file)
    if len(files) != count:
        raise So2netError(f"This shape needs {count} files, but got {'more' if len(files) > count else len(files)}.")
    limits.check_total_pixels(pixel_count := sum(map(count_pixels, files)))
    return Upload(files, MediaType.JSON, True, count, pixel_count)


def _split_length_prefixed(binary: memoryview) -> Iterator[bytes]:
    while binary:
        end = 4 + int.from_bytes(binary[:4], "little")
        if end > len(binary):
            raise So2netError("The BYTES data is truncated. Each element needs a 4-byte length prefix.")
        yield bytes(binary[4:end])
        binary = binary[end:]
