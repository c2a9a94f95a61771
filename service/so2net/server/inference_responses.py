"""The Open Inference Protocol's responses: JSON, optionally followed by binary tensors."""

import struct
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import orjson
from pydantic import BaseModel

from so2net.errors import So2netError
from so2net.server.inference_requests import InferenceRequest, RequestedOutput
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.classification.predictions import Prediction, Status
from so2net.types import Array

_STATUSES = get_args(Status)


class OutputTensor(BaseModel):
    name: str
    shape: list[int]
    datatype: str
    data: list[float] | list[str] | None = None


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[OutputTensor]


def select_outputs(request: InferenceRequest, model: ClassificationModel) -> list[RequestedOutput]:
    available = ["probabilities", *["angle"] * model.manifest.upright, *["status"] * request.has_files]
    for output in request.outputs or ():
        if output.name == "angle":
            model.require_upright("The output angle")
        if output.name not in available:
            raise So2netError("The output status is for image files. Send them as BYTES, or omit the output.")
        if output.parameters.classification and output.name != "probabilities":
            raise So2netError(f"classification applies to the output probabilities, not to {output.name}.")
    return request.outputs or [RequestedOutput.model_validate({"name": name}) for name in available]


def estimate_response_bytes(outputs: list[RequestedOutput], model: ClassificationModel) -> int:
    """The approximate response size per image."""
    labels = model.manifest.labels
    class_count = sum(min(output.parameters.classification, len(labels)) for output in outputs)
    return 16 * (len(labels) + 2) + (class_count and class_count * (100 + max(map(len, labels))))


def to_output_rows(predictions: Sequence[Prediction], model: ClassificationModel) -> Array:
    """Rows in the format of `Infer`, plus the status index. An image with no label has probabilities of 0."""
    rows = np.zeros((len(predictions), len(model.manifest.labels) + 2), np.float32)
    for row, prediction in zip(rows, predictions, strict=True):
        probabilities = {score["label"]: score["probability"] for score in prediction["top"]}
        row[:-2] = [probabilities.get(label, 0) for label in model.manifest.labels]
        row[-2:] = prediction["angle"] or 0, _STATUSES.index(prediction["status"])
    return rows


def encode_response(
    request: InferenceRequest, outputs: list[RequestedOutput], model: ClassificationModel, rows: Array
) -> list[bytes]:
    """Returns the JSON header, followed by each binary tensor."""
    tensors, binary = [], []
    for requested in outputs:
        values, as_binary = _extract_values(requested, model.manifest.labels, rows), requested.parameters.binary_data
        is_text = values.dtype == object
        output: dict[str, Any] = {
            "name": requested.name,
            "datatype": "BYTES" if is_text else "FP32",
            "shape": values.shape,
        }
        if request.parameters.binary_data_output if as_binary is None else as_binary:
            binary.append(b"".join(map(_encode_length_prefixed, values.flat)) if is_text else values.tobytes())
            tensors.append(output | {"parameters": {"binary_data_size": len(binary[-1])}})
        else:
            tensors.append(output | {"data": values.ravel().tolist() if is_text else values.ravel()})
    header = {"model_name": model.name, "model_version": "1", **({"id": request.id} if request.id else {})}
    return [orjson.dumps(header | {"outputs": tensors}, option=orjson.OPT_SERIALIZE_NUMPY), *binary]


def _extract_values(output: RequestedOutput, labels: list[str], rows: Array) -> Array:
    if output.name == "status":
        return np.array([_STATUSES[int(index)] for index in rows[:, -1]], object)
    values = np.ascontiguousarray(rows[:, len(labels)] if output.name == "angle" else rows[:, : len(labels)], "<f4")
    if not output.parameters.classification:
        return values
    ranks = (-values).argsort(axis=1, kind="stable")[:, : output.parameters.classification].tolist()
    entries = [[f"{row[i]:f}:{i}:{labels[i]}" for i in indices] for row, indices in zip(values, ranks, strict=True)]
    return np.array(entries, object)


def _encode_length_prefixed(text: str) -> bytes:
    return struct.pack("<I", len(encoded := text.encode())) + encoded
