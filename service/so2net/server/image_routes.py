"""`POST /classify`, `POST /detect` and `POST /rotate`."""

import functools
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from so2net.execution.executor import Lane
from so2net.io.encode import to_png
from so2net.io.read import read_upload
from so2net.io.upload import MediaType, Source, Upload, get_image_size
from so2net.io.write import ANGLE_HEADER, UNROTATED_HEADER, Writer, intersperse_commas, list_media_types
from so2net.runtime.model import Model
from so2net.server.negotiation import negotiate_media_type
from so2net.server.openapi import BINARY, ERRORS, describe_image_request, describe_rotate_response
from so2net.server.schemas import BatchAnswer, BatchDetections, Error, OneAnswer, OneDetection
from so2net.server.transfer import create_response
from so2net.server.worker import Worker
from so2net.tasks.classification.classify import Classify
from so2net.tasks.detection.detect import Annotate, Detect
from so2net.tasks.queries import ClassifyQuery, DetectQuery, RotateQuery
from so2net.tasks.rotation.rotate import Rotate
from so2net.types import Array

_NOT_ACCEPTABLE = {"model": Error, "description": "No media type in `Accept` can represent these images."}


def create_image_router(worker: Worker) -> APIRouter:
    router = APIRouter(tags=["Pictures"], responses=ERRORS)

    def receive_images(request: Request, model: Model[Any]) -> Awaitable[Upload]:
        return worker.receive_upload(request, model, lambda body: read_upload(body, model.flat_shapes, worker.limits))

    @router.post(
        "/classify", response_model=OneAnswer | BatchAnswer, openapi_extra=describe_image_request(ClassifyQuery)
    )
    async def classify(request: Request) -> Response:
        """Classify one image or a batch, at any rotation, and find the angle of each."""
        operation: Classify = worker.registry.get_operation(ClassifyQuery, request.scope["query_string"])
        upload = await receive_images(request, operation.model)
        bytes_per_image = 184 + 60 * operation.top_k + 4 * operation.include_input * max(operation.model.flat_shapes)
        bytes_per_image += 650 * operation.include_embedding  # Ten bytes for each of up to 64 numbers.
        chunks = await worker.run(request, operation, upload, _encode_json, upload.count * bytes_per_image)
        return _create_json_response(operation.model, upload, chunks)

    @router.post(
        "/detect",
        response_model=OneDetection | BatchDetections,
        openapi_extra=describe_image_request(DetectQuery),
        responses={200: {"content": {MediaType.PNG.value: BINARY}}, 406: _NOT_ACCEPTABLE},
    )
    async def detect(request: Request) -> Response:
        """Locate, classify and count the objects on a plain background. With `Accept: image/png`, draw them."""
        operation: Detect = worker.registry.get_operation(DetectQuery, request.scope["query_string"])
        upload = await receive_images(request, operation.model)
        available = (MediaType.JSON, MediaType.PNG) if upload.count == 1 else (MediaType.JSON,)
        if negotiate_media_type(request.headers.get("accept", ""), MediaType.JSON, available) is MediaType.PNG:
            png_parts = await worker.run(request, Annotate(operation), upload, _encode_png, 4 * upload.pixel_count)
            return create_response(png_parts, MediaType.PNG.value, operation.model.version)
        # Few images have more than one object per 1,000 pixels.
        response_bytes = 300 * upload.count + upload.pixel_count // 5 + 4 * upload.pixel_count * operation.include_crops
        chunks = await worker.run(request, operation, upload, _encode_json, response_bytes)
        return _create_json_response(operation.model, upload, chunks)

    @router.post(
        "/rotate",
        response_class=Response,
        openapi_extra=describe_image_request(RotateQuery, "application/octet-stream"),
        responses={200: describe_rotate_response(), 406: _NOT_ACCEPTABLE},
    )
    async def rotate(request: Request) -> Response:
        """Rotate one image or a batch. The response has the request's format, unless `Accept` asks for another."""
        operation: Rotate = worker.registry.get_operation(RotateQuery, request.scope["query_string"])
        parse = functools.partial(operation.read_upload, limits=worker.limits)
        upload = await worker.receive_upload(request, operation.model, parse)
        accept = request.headers.get("accept", "")
        media_type = negotiate_media_type(accept, upload.media_type, list_media_types(upload))
        writer = Writer(upload, media_type)
        chunks = await worker.run(request, operation, upload, writer.encode_chunk, writer.estimate_bytes())
        if media_type is MediaType.TIFF:
            parts = await worker.executor.call_in_thread(
                lambda: writer.assemble_body(chunks), operation.model.name, Lane.SLOW
            )
        else:
            parts = writer.assemble_body(chunks)
        methods = sorted({operation.get_method(*size) for size in set(map(get_image_size, upload.sources))})
        headers = {"X-Rotation-Method": ", ".join(methods)}
        if writer.angle is not None:
            headers[ANGLE_HEADER] = f"{writer.angle:.15g}"
        if operation.theta == "upright":
            headers[UNROTATED_HEADER] = str(writer.unrotated_count)
        return create_response(parts, media_type.value, operation.model.version, headers)

    return router


def _create_json_response(model: Model[Any], upload: Upload, chunks: list[bytes]) -> Response:
    start = b'{"model":' + orjson.dumps(model.name)
    if upload.is_batch:
        parts = [start, b',"predictions":[', *intersperse_commas(chunks), b"]}"]
    else:
        parts = [start, b",", chunks[0][1:]]
    return create_response(parts, "application/json", model.version)


def _encode_json(sources: list[Source], predictions: Sequence[Mapping[str, object]]) -> bytes:
    return orjson.dumps(predictions)[1:-1]


def _encode_png(sources: list[Source], images: list[Array]) -> bytes:
    return to_png(images[0])
