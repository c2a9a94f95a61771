"""The middleware for every request: authentication, admission, error responses, metrics and the access log."""

import hmac
import logging
import sys
import time
from collections.abc import Awaitable, Callable
from urllib.parse import quote

import orjson
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from so2net.errors import IMAGE_HEADER, OverloadedError, So2netError, UnauthorizedError, is_resource_exhaustion
from so2net.execution.admission import Permit
from so2net.server.playground import STATIC_PREFIX
from so2net.server.transfer import UNDELIVERED
from so2net.server.worker import PERMIT, Worker

type Endpoint = Callable[[Request], Awaitable[Response]]

PUBLIC_PATHS = {"/", "/docs", "/redoc", "/openapi.json", "/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
_CLIENT_CLOSED_REQUEST = 499
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}

logger = logging.getLogger("so2net")


def create_error_response(request: Request, error: Exception) -> Response:
    """The only mapping from exceptions to HTTP responses."""
    match error:
        case So2netError():
            headers = dict(_ERROR_HEADERS.get(error.status, {}))
            if error.image is not None:
                headers[IMAGE_HEADER] = str(error.image)
            return JSONResponse({"error": str(error)}, error.status, headers)
        case HTTPException():
            hint = "POST images to /classify, /detect or /rotate?theta=. See /docs."
            return JSONResponse({"error": f"{error.detail}. {hint}"}, error.status_code, error.headers)
        case ClientDisconnect():
            return Response(status_code=_CLIENT_CLOSED_REQUEST)
        case _ if is_resource_exhaustion(error):
            logger.warning("A request ran out of memory or file descriptors: %s", type(error).__name__)
            return create_error_response(request, OverloadedError.from_resource_exhaustion())
    logger.error("A request failed", exc_info=error)
    return JSONResponse({"error": "Internal server error. The server log has the details."}, 500)


class Gateway:
    """Calls the endpoint of a POST to a path in `direct_endpoints` without routing.

    FastAPI routes to the same functions. They do not use its middleware, router or dependency solver, which take
    longer than inference does.
    """

    def __init__(self, app: ASGIApp, worker: Worker, direct_endpoints: dict[str, Endpoint]) -> None:
        self._app, self._worker, self._direct_endpoints = app, worker, direct_endpoints
        key = worker.settings.api_key
        self._key = None if key is None else key.get_secret_value().strip().encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time, worker, status = time.perf_counter(), self._worker, 500
        permit = scope[PERMIT] = Permit(worker.budget)
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        request, endpoint = Request(scope, receive), None
        try:
            try:
                if self._key is not None and path not in PUBLIC_PATHS and not path.startswith(STATIC_PREFIX):
                    _check_api_key(Headers(scope=scope), self._key)
                if scope["method"] == "POST":
                    endpoint = self._direct_endpoints.get(path)
                response = await endpoint(request) if endpoint else None
            except Exception as error:
                response = create_error_response(request, error)
            if response is None:
                status = await self._call_router(scope, receive, send, permit)
            else:
                status = response.status_code
                permit.release_if_small()
                await response(scope, receive, send)
        finally:
            permit.release()
            status = _CLIENT_CLOSED_REQUEST if scope.get(UNDELIVERED) else status
            seconds = time.perf_counter() - start_time
            route = path if path in self._direct_endpoints else "/v2/infer" if path.endswith("/infer") else "other"
            worker.metrics.count_request(route, status, seconds)
            if worker.settings.access_log:
                _log_access(scope, status, seconds)

    async def _call_router(self, scope: Scope, receive: Receive, send: Send, permit: Permit) -> int:
        status = 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if message.get("status") == 307:
                MutableHeaders(scope=message)["location"] = _build_relative_location(scope)
            permit.release_if_small()
            await send(message)

        await self._app(scope, receive, send_and_record_status)
        return status


def _build_relative_location(scope: Scope) -> str:
    """The target of the router's only redirect, which adds or removes a trailing slash.

    The client resolves a relative URL against its own, so a reverse proxy's scheme, host and path prefix are kept.
    """
    path, query = scope["path"].rstrip("/"), scope["query_string"].decode("latin-1")
    segment, slash_count = quote(path.rpartition("/")[2]), len(scope["path"]) - len(path)
    location = "../" * slash_count + segment if slash_count else f"./{segment}/"
    return f"{location}?{query}" if query else location


def _check_api_key(headers: Headers, key: bytes) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    candidates = headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""
    if not any(candidate and hmac.compare_digest(candidate.encode("latin-1"), key) for candidate in candidates):
        raise UnauthorizedError("Missing or invalid API key. Send it as `Authorization: Bearer KEY` or `X-API-Key`.")


def _log_access(scope: Scope, status: int, seconds: float) -> None:
    """Neither the body nor the query string is logged: either may contain pixels or an API key."""
    entry = {
        "time": round(time.time(), 3),
        "client": scope["client"][0] if scope.get("client") else None,
        "method": scope["method"],
        "path": scope["path"][:100] if status != 404 else None,
        "status": status,
        "ms": round(seconds * 1000, 3),
    }
    sys.stdout.buffer.write(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE))
    sys.stdout.buffer.flush()
