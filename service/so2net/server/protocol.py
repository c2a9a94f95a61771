"""uvicorn's HTTP protocol, optimized for small requests, and with bounds on what a connection can buffer.

Only this file uses uvicorn's internals, which is why its version is capped. The application sees ordinary ASGI, and
runs on any other server too.
"""

import asyncio
import functools
import math
import time
from typing import Any

import httptools
import orjson
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from so2net.server.transfer import BUFFERED_BODY

MAX_HEADER_BYTES = 64 * 1024
# A rejected client has this long to finish sending. An earlier close could reset the connection and lose the response.
_LINGER_SECONDS = 5
# At shutdown, a connection is closed once it has been idle for this long. Before that, a request may be in flight.
_SHUTDOWN_IDLE_SECONDS = 0.5
_CHECKS_PER_TIMEOUT = 5


class _HeadersTooLargeError(Exception):
    pass


class FastHttpProtocol(HttpToolsProtocol):
    """A subclass sets the timeouts for a client that does not read, and for a shutdown."""

    stall_seconds = shutdown_seconds = 15.0

    _active_cycle: RequestResponseCycle | None = None
    _is_rejected = False
    _header_bytes = 0
    """Bytes received since the last complete headers or body chunk. The parser buffers them all, trailers included."""
    _unsent_bytes = 0
    _deadline = math.inf

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        self._idle_since = self._last_read_time = time.monotonic()
        self._check_timeouts()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        # uvicorn notifies only the last request that it parsed.
        if self._active_cycle and not self._active_cycle.response_complete:
            self._active_cycle.disconnected = True
            self._active_cycle.message_event.set()
        self._active_cycle = None
        self.pipeline.clear()
        super().connection_lost(exc)

    def _check_timeouts(self) -> None:
        """Closes a connection that is idle, or whose client has stopped reading. One timer serves all its requests."""
        now, unsent_bytes = time.monotonic(), self.transport.get_write_buffer_size()
        if not unsent_bytes or unsent_bytes != self._unsent_bytes:
            self._last_read_time, self._unsent_bytes = now, unsent_bytes
        if unsent_bytes or (self.cycle is not None and not self.cycle.response_complete):
            self._idle_since = now
        timeout = _SHUTDOWN_IDLE_SECONDS if self._deadline < math.inf else self.timeout_keep_alive
        if now > min(self._last_read_time + self.stall_seconds, self._deadline):
            self.transport.abort()
        elif now > self._idle_since + timeout:
            self.transport.close()
        else:
            interval = min(self.stall_seconds, timeout) / _CHECKS_PER_TIMEOUT
            self._timer = self.loop.call_later(interval, self._check_timeouts)

    def resume_writing(self) -> None:
        self._unsent_bytes = 0
        super().resume_writing()

    def shutdown(self) -> None:
        if self.cycle is not None:
            self.cycle.keep_alive = False
        self._deadline = time.monotonic() + self.shutdown_seconds
        self._timer.cancel()
        self._check_timeouts()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_rejected:
            self._idle_since = time.monotonic()
            return
        self._header_bytes += len(data)
        try:
            self._parse_data(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                raise _HeadersTooLargeError
        except (_HeadersTooLargeError, httptools.HttpParserError) as error:
            if _HeadersTooLargeError in (type(error), type(error.__context__)):
                self._send_error(431, f"The headers are over {MAX_HEADER_BYTES // 1024} KiB. Send images in the body.")
            else:
                self._send_error(400, "This is not an HTTP/1 request.")

    def _parse_data(self, data: bytes | memoryview) -> None:
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = memoryview(data)[upgrade.args[0] :]
            # Java and curl offer an upgrade to HTTP/2, which makes the parser skip the body. So the request is parsed
            # again without that header.
            if self.scope["method"] == "CONNECT":
                raise httptools.HttpParserError
            start = b"%s %s HTTP/%s" % (self.scope["method"].encode(), self.url, self.scope["http_version"].encode())
            fields = [b": ".join(field) for field in self.headers if field[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            self.parser.feed_data(b"\r\n".join([start, *fields, b"\r\n"]))

    def _should_upgrade(self) -> bool:
        return True  # uvicorn then leaves such a request to `_parse_data`.

    def on_headers_complete(self) -> None:
        if (
            self._header_bytes > MAX_HEADER_BYTES
            and len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > MAX_HEADER_BYTES
        ):
            raise _HeadersTooLargeError
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def _send_error(self, status: int, message: str) -> None:
        self._is_rejected = True
        if self.transport.is_closing():
            return
        if self._active_cycle and not self._active_cycle.response_complete:
            if self._active_cycle.response_started or not self._active_cycle.more_body:
                self.transport.close()  # The client would match the error to an earlier request.
                return
            self._active_cycle.disconnected = True
            self._active_cycle.message_event.set()
        body = orjson.dumps({"error": message})
        fields = b"content-length: %d\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[status] + fields + body)
        self._half_close()

    def _half_close(self) -> None:
        """Ends the output, and discards the input for up to `_LINGER_SECONDS`."""
        self._is_rejected = True
        self.transport.write_eof()
        self._deadline = min(self._deadline, time.monotonic() + _LINGER_SECONDS)
        self.flow.resume_reading()

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        if self.pipeline and not self.transport.is_closing():
            self._start_asgi_task(*self.pipeline.pop())
        self.flow.resume_reading()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active_cycle = cycle
        if cycle.waiting_for_100_continue:
            super()._start_asgi_task(cycle, functools.partial(self._run_expecting_continue, cycle, app))
        elif cycle.scope["method"] == "POST":
            self._task = self.loop.create_task(_run_post(cycle, app))
        else:
            super()._start_asgi_task(cycle, app)

    async def _run_expecting_continue(
        self, cycle: RequestResponseCycle, app: Any, scope: Any, receive: Any, send: Any
    ) -> None:
        """Closes the connection after a response that is sent instead of `100 Continue`.

        The client may then omit the body or send it anyway, so the start of the next request is ambiguous.
        """
        must_close = False

        async def send_message(message: Any) -> None:
            nonlocal must_close
            if cycle.waiting_for_100_continue and cycle.more_body:
                must_close = self._is_rejected = True
                cycle.keep_alive = False  # uvicorn adds `Connection: close`.
                await send(message)
                cycle.keep_alive = True  # uvicorn's own close would reset a client that is still sending.
            else:
                await send(message)

        await app(scope, receive, send_message)
        if must_close and not self.transport.is_closing():
            self._half_close()


class _PipelineFlowControl(FlowControl):
    """Stops reading while pipelined requests are queued. uvicorn would read thousands for each response."""

    def __init__(self, transport: asyncio.Transport, pipeline: Any) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline:
            super().resume_reading()


async def _run_post(cycle: RequestResponseCycle, app: Any) -> None:
    """Runs after all received data has been parsed, so it knows whether the whole body has arrived."""
    if not cycle.more_body:
        cycle.scope[BUFFERED_BODY] = bytes(cycle.body)  # type: ignore[literal-required]
    try:
        await app(cycle.scope, cycle.receive, _Sender(cycle))
    except Exception:
        cycle.logger.exception("A request failed")
        cycle.transport.close()


class _Sender:
    """ASGI's `send`. A response with a single body message takes one write. uvicorn sends all others."""

    __slots__ = ("_cycle", "_start")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle
        self._start: Any = None

    async def __call__(self, message: Any) -> None:
        cycle, start = self._cycle, self._start
        if message["type"] == "http.response.start":
            self._start = message
        elif (
            start
            and start["status"] == 200
            and start["headers"][0][0] == b"content-length"
            and cycle.keep_alive
            and not (message.get("more_body") or cycle.flow.write_paused)
        ):
            cycle.response_started = cycle.response_complete = True
            if not cycle.disconnected:
                headers = b"\r\n".join(map(b": ".join, (*cycle.default_headers, *start["headers"])))
                cycle.transport.write(b"".join((STATUS_LINE[200], headers, b"\r\n\r\n", message["body"])))
                cycle.on_response()
        else:
            self._start = None
            if start:
                await cycle.send(start)
            await cycle.send(message)
