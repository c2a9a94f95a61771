import asyncio
import http.client
import json
import re

import pytest
import uvicorn

from so2net.server.protocol import FastHttpProtocol
from support.drawing import draw_digit_mask, draw_small_digit, dump_image, dump_npy, render_mask
from support.servers import find_free_port, read_memory_mb


def build_request(digit, extra=b"", count=1):
    body = dump_npy(draw_small_digit(digit)[None].repeat(count, axis=0))
    return b"POST /classify HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n%s\r\n%s" % (len(body), extra, body)


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(2**16), b""))


def test_pipelined_responses_are_in_request_order(server):
    with server.connect() as connection:
        probe = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
        connection.sendall(
            build_request("2") + build_request("3", count=40) + probe + build_request("4", b"Connection: close\r\n")
        )
        bodies = re.split(rb"HTTP/1.1 200 OK\r\n.*?\r\n\r\n", read_to_end(connection), flags=re.DOTALL)[1:]
    labels = [json.loads(body).get("predictions", [{"label": None}])[-1]["label"] for body in bodies]
    assert labels == ["2", "3", None, "4"]


def test_a_body_may_wait_for_100_continue(server):
    headers, _, body = build_request("7", b"Expect: 100-continue\r\nConnection: close\r\n").partition(b"\r\n\r\n")
    with server.connect() as connection:
        connection.sendall(headers + b"\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert b'"label":"7"' in read_to_end(connection)


EXPECT = b"Expect: 100-continue\r\n"


@pytest.mark.parametrize(
    "start,length,status",
    [
        (b"POST /classify", 2**30, 413),
        (b"POST /classify?model=other", 20, 404),
        (b"POST /classify/", 20, 307),
        (b"PUT /classify", 20, 405),
        (b"GET /healthz", 20, 200),
    ],
)
def test_a_response_instead_of_100_continue_ends_the_connection(server, start, length, status):
    with server.connect() as connection:
        connection.sendall(b"%s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n%s\r\n" % (start, length, EXPECT))
        response = http.client.HTTPResponse(connection)
        response.begin()
        response.read()
        assert (response.status, response.getheader("connection")) == (status, "close")
        assert read_to_end(connection) == b""


def test_a_client_that_does_not_wait_for_100_continue_can_read_its_rejection(server):
    with server.connect() as connection:
        connection.sendall(build_request("7", EXPECT, count=20_000).replace(b"/classify", b"/classify?model=other", 1))
        connection.sendall(build_request("3"))
        assert re.findall(rb"HTTP/1.1 (\d+)", read_to_end(connection)) == [b"404"]


def test_the_connection_is_reusable_after_100_continue(server):
    headers, separator, body = build_request("7", EXPECT).partition(b"\r\n\r\n")
    with server.connect() as connection:
        connection.sendall(headers + separator)
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body + build_request("2", EXPECT) + build_request("3", b"Connection: close\r\n"))
        assert re.findall(rb'"status":"ok","label":"(.)"', read_to_end(connection)) == [b"7", b"2", b"3"]


def test_a_small_request_may_have_a_large_response(server):
    body = dump_image(render_mask(draw_digit_mask("7", (400, 400))))
    assert len(body) < 20_000
    headers = b"POST /rotate?theta=9 HTTP/1.1\r\nHost: x\r\nAccept: application/json\r\nConnection: close\r\n"
    with server.connect() as connection:
        connection.sendall(headers + b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        assert len(json.loads(read_to_end(connection).partition(b"\r\n\r\n")[2])["image"]) == 400


def test_idle_connections_are_closed_and_busy_ones_are_not():
    async def run_slow_app(scope, receive, send):
        await asyncio.sleep(0)  # A route may use any of asyncio.
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1.1):
                await asyncio.Event().wait()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"4")]})
        await send({"type": "http.response.body", "body": b"done"})

    async def send_and_read(port, sent):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(sent)
        received = await asyncio.wait_for(reader.read(), 30)  # Returns when the server closes the connection.
        writer.close()
        return received

    async def run_clients():
        config = uvicorn.Config(
            run_slow_app,
            port=find_free_port(),
            http=FastHttpProtocol,
            timeout_keep_alive=0.5,
            lifespan="off",
            log_config=None,
        )
        server = uvicorn.Server(config)
        server_task = asyncio.create_task(server.serve())
        while not server.started:
            await asyncio.sleep(0.01)
        received = await asyncio.gather(
            *(send_and_read(config.port, sent) for sent in (b"POST /cla", build_request("1")))
        )
        server.should_exit = True
        await server_task
        return received

    stalled, busy = asyncio.run(run_clients())
    assert (stalled, busy[-4:]) == (b"", b"done")


H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"


@pytest.mark.parametrize("chunk_size", [10**6, 50])
def test_an_http2_upgrade_is_ignored(server, chunk_size):
    body = dump_npy(draw_small_digit("5"))
    chunked = b"POST /classify HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n%s\r\n" % H2C
    chunked += b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    sent = build_request("2", H2C) + build_request("3", H2C) + chunked + build_request("4", b"Connection: close\r\n")
    with server.connect() as connection:
        for start in range(0, len(sent), chunk_size):
            connection.sendall(sent[start : start + chunk_size])
        assert re.findall(rb'"status":"ok","label":"(.)"', read_to_end(connection)) == [b"2", b"3", b"5", b"4"]


CHUNKED = b"POST /classify HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n"


@pytest.mark.parametrize(
    "start,line",
    [
        (b"POST /classify HTTP/1.1\r\n", b"X: " + b"x" * 2**20 + b"\r\n"),
        (b"POST /classify HTTP/1.1\r\nX: ", b"x" * 2**20),
        (b"GET /", b"x" * 2**20),
        (CHUNKED, b"X: " + b"x" * 2**20 + b"\r\n"),
    ],
    ids=["headers", "one header", "path", "trailers"],
)
def test_unbounded_headers_are_rejected_and_not_buffered(server, start, line):
    [worker] = server.get_worker_pids()
    before = read_memory_mb(worker)
    with server.connect() as connection:
        connection.sendall(start)
        for _ in range(100):
            connection.sendall(line)
        assert read_memory_mb(worker) < before + 20
        response = read_to_end(connection)
    assert response.startswith(b"HTTP/1.1 431") and b"over 64 KiB" in response


@pytest.mark.parametrize("length,status", [(60_000, 200), (70_000, 431)])
def test_the_header_limit_excludes_the_body(server, length, status):
    with server.connect() as connection:
        connection.sendall(build_request("7", b"Connection: close\r\nCookie: %s\r\n" % (b"x" * length), count=200))
        assert read_to_end(connection).startswith(b"HTTP/1.1 %d" % status)


@pytest.mark.parametrize(
    "sent", [b"\x16\x03\x01\x02\x00", b"CONNECT / HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"]
)
def test_other_protocols_are_rejected(server, sent):
    with server.connect() as connection:
        connection.sendall(sent)
        assert read_to_end(connection).startswith(b"HTTP/1.1 400")
