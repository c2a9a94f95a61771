"""Receives request bodies and sends responses, with size limits and timeouts."""

import asyncio
import io
import zlib
from collections.abc import Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from so2net.errors import So2netError, StalledUploadError, UnsupportedFormatError
from so2net.execution.admission import Permit
from so2net.io.limits import Limits

# ASGI scope keys. Our server stores a body that has fully arrived under the first, which avoids starting a timeout.
BUFFERED_BODY = "so2net.buffered_body"
# True if the connection was lost or aborted while a large response was being sent.
UNDELIVERED = "so2net.undelivered"

_BLOCK_BYTES = 256 * 1024
# A small body that takes longer than this to arrive counts as slow.
_SLOW_UPLOAD_SECONDS = 1
# Received bytes extend an upload's deadline at this rate, so a very slow client cannot keep its permit indefinitely.
_MIN_BYTES_PER_SECOND = 4096


async def receive_body(request: Request, permit: Permit, limits: Limits, stall_seconds: float) -> tuple[bytes, bytes]:
    """Returns the body and its Content-Encoding."""
    encoding = b""
    for name, value in request.scope["headers"]:
        if name == b"content-length":
            limits.check_body(int(value))
            permit.check_capacity(int(value))
        elif name == b"content-encoding":
            encoding = value.lower()
    if (body := request.scope.get(BUFFERED_BODY)) is not None:
        limits.check_body(len(body))
        return body, encoding
    return await _receive_chunks(request, permit, limits, stall_seconds), encoding


async def _receive_chunks(request: Request, permit: Permit, limits: Limits, stall_seconds: float) -> bytes:
    body, now = io.BytesIO(), asyncio.get_running_loop().time
    start_time = last_chunk_time = now()
    while True:
        deadline = min(last_chunk_time, start_time + body.tell() / _MIN_BYTES_PER_SECOND) + stall_seconds
        try:
            async with asyncio.timeout_at(deadline if permit.is_slow else start_time + _SLOW_UPLOAD_SECONDS):
                message = await request.receive()
        except TimeoutError as error:
            if permit.is_slow:
                raise StalledUploadError("The upload stalled. Send the request again.") from error
            permit.mark_slow()
            continue
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body.write(message.get("body", b""))
        limits.check_body(body.tell())
        permit.reserve_bytes(body.tell())
        if not message.get("more_body"):
            return body.getvalue()
        last_chunk_time = now()


class BodyLimiter:
    """Middleware for a proxy that buffers bodies. It discards the chunks after the first that exceeds `max_bytes`.

    That chunk is passed on, so the application sends its normal 413.
    """

    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self._app, self._max_bytes = app, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        byte_count = 0

        async def receive_within_limit() -> Message:
            nonlocal byte_count
            if byte_count > self._max_bytes:
                await _wait_for_disconnect(receive)
                return {"type": "http.disconnect"}
            message = await receive()
            byte_count += len(message.get("body", b""))
            return message

        await self._app(scope, receive_within_limit, send)


def decompress_body(body: bytes, encoding: bytes, limits: Limits) -> bytes:
    if encoding == b"identity":
        return body
    if encoding not in (b"gzip", b"deflate"):
        raise UnsupportedFormatError("This Content-Encoding is not supported. Send gzip, deflate or none.")
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # Accepts a gzip or a zlib header.
    try:
        content = stream.decompress(body, limits.body_bytes + 1)
    except zlib.error as error:
        raise So2netError("The body does not match its Content-Encoding.") from error
    limits.check_body(len(content))
    if not stream.eof or stream.unused_data:
        raise So2netError("The compressed body is truncated or has trailing data. Send one complete stream.")
    return content


async def cancel_on_disconnect[Result](request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Awaits `work`, and cancels it if the client disconnects."""
    work_task = asyncio.ensure_future(work)
    disconnect_task = asyncio.ensure_future(_wait_for_disconnect(request.receive))
    try:
        await asyncio.wait([work_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if not work_task.done():
            raise ClientDisconnect
        return work_task.result()
    finally:
        work_task.cancel()
        disconnect_task.cancel()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def create_response(
    parts: list[bytes], media_type: str, version: str, headers: dict[str, str] | None = None
) -> Response:
    """`version` is the model's, for `X-Model-Version`."""
    length = sum(map(len, parts))
    raw_headers = [
        (b"content-length", b"%d" % length),
        (b"content-type", media_type.encode()),
        (b"x-model-version", version.encode()),
    ]
    if headers:
        raw_headers += [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    return _PreparedResponse(parts, raw_headers, is_streamed=length > _BLOCK_BYTES)


class _PreparedResponse(Response):
    """A response with prebuilt headers. Starlette takes longer to compute them than the body takes to encode.

    A large body is streamed in blocks, so it is never copied whole, and counts as buffered until the client reads it.
    """

    status_code, background = 200, None

    def __init__(self, parts: list[bytes], raw_headers: list[tuple[bytes, bytes]], *, is_streamed: bool) -> None:
        self._parts, self.raw_headers, self._is_streamed = parts, raw_headers, is_streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if not self._is_streamed:
            await send({"type": "http.response.body", "body": b"".join(self._parts)})
            return
        disconnect_task = asyncio.ensure_future(_wait_for_disconnect(receive))
        try:
            for part in self._parts:
                for start in range(0, len(part), _BLOCK_BYTES):
                    block = part[start : start + _BLOCK_BYTES]
                    await send({"type": "http.response.body", "body": block, "more_body": True})
            await asyncio.sleep(0)  # `send` does not report a disconnect, so let `disconnect_task` run.
            scope[UNDELIVERED] = disconnect_task.done()
            await send({"type": "http.response.body"})
        finally:
            disconnect_task.cancel()
