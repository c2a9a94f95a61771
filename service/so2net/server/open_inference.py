"""The Open Inference Protocol, version 2, over REST, as used by KServe's and Triton's clients."""

import functools
import re
import zlib
from importlib.metadata import version
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from so2net.errors import So2netError, UnknownModelError
from so2net.execution.executor import Lane
from so2net.execution.operation import Operation
from so2net.io.upload import concatenate_stacks
from so2net.server.inference_requests import InferenceRequest, parse_inference_request
from so2net.server.inference_responses import (
    InferenceResponse,
    encode_response,
    estimate_response_bytes,
    select_outputs,
    to_output_rows,
)
from so2net.server.openapi import BINARY, ERRORS, create_inference_example, describe_path_parameters, inline_schema
from so2net.server.transfer import create_response
from so2net.server.worker import Worker
from so2net.tasks.classification.classify import Classify
from so2net.tasks.classification.infer import Infer
from so2net.tasks.classification.model import ClassificationModel
from so2net.types import Array

HEADER_LENGTH = "Inference-Header-Content-Length"
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_ACCEPTED_ENCODING = re.compile(r"(gzip|deflate)(?!\s*;\s*q=0(?!\.0*[1-9]))")
_MIN_COMPRESSED_BYTES = 1024
_MAX_INLINE_ROWS = 16
_PLATFORM = "onnxruntime_onnx"
_EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration"]


def create_open_inference_router(worker: Worker) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"], responses=ERRORS)

    def get_model(request: Request) -> ClassificationModel:
        if request.path_params.get("version", "1") != "1":
            raise UnknownModelError("Unknown model version. Every model has only version 1.")
        model = worker.registry.get_model(request.path_params["model"])
        if not isinstance(model, ClassificationModel):
            raise So2netError(f"/v2 serves classifiers, and {model.name} is a {model.manifest.task} model.")
        return model

    @router.get("", name="server_metadata")
    async def get_server_metadata() -> dict[str, Any]:
        return {"name": "so2net", "version": version("so2net"), "extensions": _EXTENSIONS}

    @router.get("/health/live", name="server_live")
    async def get_liveness() -> dict[str, bool]:
        return {"live": True}

    @router.get("/health/ready", name="server_ready")
    async def get_readiness() -> dict[str, bool]:
        return {"ready": True}

    async def get_model_metadata(request: Request) -> dict[str, Any]:
        model = get_model(request)
        inputs, outputs = (
            [{"name": name, "datatype": "FP32", "shape": [-1, *shape]} for name, shape in shapes.items()]
            for shapes in _get_tensor_shapes(model)
        )
        return {"name": model.name, "versions": ["1"], "platform": _PLATFORM, "inputs": inputs, "outputs": outputs}

    async def get_model_config(request: Request) -> dict[str, Any]:
        """In the form of Triton's model configuration."""
        model = get_model(request)
        inputs, outputs = (
            [_describe_tensor_config(*item) for item in shapes.items()] for shapes in _get_tensor_shapes(model)
        )
        return {
            "name": model.name,
            "platform": _PLATFORM,
            "max_batch_size": worker.limits.images,
            "input": [inputs[0] | {"format": "FORMAT_NCHW"}],
            "output": outputs,
        }

    async def get_model_readiness(request: Request) -> dict[str, Any]:
        return {"name": get_model(request).name, "ready": True}

    async def infer(request: Request) -> Response:
        """Run the network on `image`. UINT8 0–255 and FP32 0–1 are not preprocessed, and have its full or half size.

        BYTES are image files, which are preprocessed as in `/classify`. With `Inference-Header-Content-Length: 0`,
        the body is one image file or one full-size FP32 image, and every output is binary.
        """
        model, header_length = get_model(request), request.headers.get(HEADER_LENGTH)
        inference, upload = await worker.receive_upload(
            request, model, lambda body: parse_inference_request(body, header_length, model, worker.limits)
        )
        outputs, label_count = select_outputs(inference, model), len(model.manifest.labels)
        operation: Operation[Any] = Classify(model, label_count, max_tilt=180) if inference.has_files else Infer(model)

        def encode_rows(_: object, results: list[Any]) -> Array:
            return to_output_rows(results, model) if inference.has_files else np.array(results)

        response_bytes = upload.count * estimate_response_bytes(outputs, model)
        chunks = await worker.run(request, operation, upload, encode_rows, response_bytes)

        def build_response() -> Response:
            parts = encode_response(inference, outputs, model, concatenate_stacks(chunks))
            headers = {HEADER_LENGTH: str(len(parts[0]))} if len(parts) > 1 else {}
            media_type = "application/octet-stream" if headers else "application/json"
            encoding = _ACCEPTED_ENCODING.search(request.headers.get("accept-encoding", ""))
            if encoding and sum(map(len, parts)) > _MIN_COMPRESSED_BYTES:
                parts = [zlib.compress(b"".join(parts), 1, _WINDOW_BITS[encoding[1]])]
                headers["Content-Encoding"] = encoding[1]
            return create_response(parts, media_type, model.version, headers)

        if upload.count <= _MAX_INLINE_ROWS:
            return build_response()
        return await worker.executor.call_in_thread(build_response, model.name, Lane.FAST)

    json_body = {"schema": inline_schema(InferenceRequest), "example": create_inference_example()}
    body = {"content": {"application/json": json_body, "application/octet-stream": BINARY}}
    for path, suffix in ("/models/{model}", ""), ("/models/{model}/versions/{version}", "_by_version"):
        parameters = describe_path_parameters(path, worker.registry, version="1")
        add_route = functools.partial(router.add_api_route, openapi_extra=parameters)
        add_route(path, get_model_metadata, name="model_metadata" + suffix)
        add_route(path + "/config", get_model_config, name="model_config" + suffix)
        add_route(path + "/ready", get_model_readiness, name="model_ready" + suffix)
        add_route(
            path + "/infer",
            infer,
            name="infer" + suffix,
            methods=["POST"],
            response_model=InferenceResponse,
            responses={200: {"content": {"application/octet-stream": BINARY}}},
            openapi_extra=parameters | {"requestBody": {"required": True, **body}},
        )
    return router


def _get_tensor_shapes(model: ClassificationModel) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """The shapes of the inputs and of the outputs, for one image."""
    manifest = model.manifest
    outputs = {"probabilities": [len(manifest.labels)]}
    if manifest.upright:
        outputs["angle"] = []
    return {"image": [manifest.channels, manifest.size, manifest.size]}, outputs


def _describe_tensor_config(name: str, shape: list[int]) -> dict[str, Any]:
    config: dict[str, Any] = {"name": name, "data_type": "TYPE_FP32", "dims": shape}
    return config if shape else config | {"dims": [1], "reshape": {"shape": []}}  # `dims` cannot be empty.
