"""The HTTP client of a remote model."""

import functools
import io
import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

import numpy as np
import orjson
import urllib3
from urllib3 import encode_multipart_formdata

from so2net.client.interface import ModelInterface, Options, RotateResponse
from so2net.errors import IMAGE_HEADER, ServiceError, UnknownModelError, create_error_from_response
from so2net.io.arrays import FlatShapes, compute_flat_shapes
from so2net.io.read import Input
from so2net.io.upload import MediaType
from so2net.io.write import ANGLE_HEADER, UNROTATED_HEADER
from so2net.tasks.queries import Query
from so2net.types import Array


class Client(ModelInterface):
    """Splits large batches, and retries when the service is overloaded. It may be shared between threads.

    `api_key` defaults to `SO2NET_API_KEY`, and `model` to the service's default.
    """

    def __init__(
        self, url: str, model: str | None = None, *, api_key: str | None = None, timeout: float = 300, retries: int = 10
    ) -> None:
        self.url, self._model = (url if "://" in url else f"http://{url}").rstrip("/"), model
        key = api_key or os.environ.get("SO2NET_API_KEY")
        self._headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        # All requests are idempotent, so a POST is safe to retry.
        policy = urllib3.Retry(
            connect=1, read=1, other=0, redirect=False, status=retries, total=None, status_forcelist=[503],
            allowed_methods=None, backoff_factor=0.2, backoff_max=5, raise_on_status=False,
        )  # fmt: skip
        self._pool = urllib3.PoolManager(retries=policy, timeout=urllib3.Timeout(connect=10, read=timeout), maxsize=16)

    def models(self) -> dict[str, Any]:
        """The response of `GET /models`."""
        listing: dict[str, Any] = self._parse_json(self._send_request("GET", "/models", {}).data)
        return listing

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        listing = self.models()
        by_name: dict[str, dict[str, Any]] = {model["name"]: model for model in listing["models"]}
        if (name := self._model or listing["default"]) not in by_name:
            problem = f"There is no model {name!r}" if name else "The service has no default model"
            raise UnknownModelError(f"{problem}. The models are: {', '.join(by_name)}.")
        return by_name[name]

    @property
    def name(self) -> str:
        return str(self._description["name"])

    @property
    def version(self) -> str:
        """The version that produced the last response."""
        return str(self._description["version"])

    @property
    def labels(self) -> list[str]:
        return list(self._description["labels"])

    @property
    def flat_shapes(self) -> FlatShapes:
        return compute_flat_shapes(self._description["sizes"][0], self._description["channels"])

    def predict_inputs(self, inputs: Sequence[Input], query_type: type[Query], options: Options) -> list[Any]:
        files = [_serialize_input(item) for item in inputs]
        body = files[0] if len(files) == 1 else encode_multipart_formdata([("f", ("f", file)) for file in files])[0]
        document = self._parse_json(
            self._send_request("POST", query_type.route, {"model": self.name, **options}, body).data
        )
        del document["model"]
        return list(document.get("predictions", [document]))

    def rotate_body(self, body: bytes, options: Options, media_type: MediaType) -> RotateResponse[bytes]:
        response = self._send_request("POST", "/rotate", {"model": self.name, **options}, body, media_type)
        angle, unrotated_count = response.headers.get(ANGLE_HEADER), int(response.headers.get(UNROTATED_HEADER, 0))
        return RotateResponse(response.data, None if angle is None else float(angle), unrotated_count)

    def rotate_to_array(self, body: Input, options: Options) -> RotateResponse[Array]:
        content, angle, unrotated_count = self.rotate_body(_serialize_input(body), options, MediaType.NPY)
        return RotateResponse(np.load(io.BytesIO(content)), angle, unrotated_count)

    def _send_request(
        self, method: str, path: str, query: Options, body: bytes | None = None, accept: MediaType = MediaType.JSON
    ) -> urllib3.BaseHTTPResponse:
        url = f"{self.url}{path}?{urlencode({name: value for name, value in query.items() if value is not None})}"
        try:
            response = self._pool.request(method, url, body=body, headers={**self._headers, "Accept": accept.value})
        except urllib3.exceptions.HTTPError as error:
            raise ServiceError(f"{self.url} does not respond. Check that so2net is serving at this URL.") from error
        if response.status != 200:
            message, image = (
                self._parse_json(response.data).get("error", response.status),
                response.headers.get(IMAGE_HEADER),
            )
            raise create_error_from_response(response.status, str(message), None if image is None else int(image))
        version = response.headers.get("X-Model-Version")
        if version and version != self.version:  # The service has reloaded, and the labels may have changed.
            vars(self).pop("_description", None)
        return response

    def _parse_json(self, content: bytes) -> Any:
        try:
            return orjson.loads(content)
        except orjson.JSONDecodeError as error:
            raise ServiceError(f"{self.url} did not return a so2net response. Check the URL.") from error


def _serialize_input(item: Input) -> bytes:
    if isinstance(item, bytes):
        return item
    stream = io.BytesIO()
    np.save(stream, item)
    return stream.getvalue()
