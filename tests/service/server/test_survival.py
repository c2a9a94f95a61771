"""Real servers with slow clients, costly files, killed processes and shutdowns."""

import contextlib
import io
import os
import shutil
import signal
import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from so2net.bundle.storage import get_shipped_directory
from support.drawing import draw_digit_mask, draw_small_digit, dump_image, dump_npy, render_mask
from support.servers import (
    SO2NET,
    build_post_headers,
    find_free_port,
    launch_command,
    launch_server,
    read_memory_mb,
    read_metric,
    wait_until,
)

SEVEN = dump_npy(draw_small_digit("7"))
MNIST = get_shipped_directory() / "mnist"
LARGE_IMAGE = dump_npy(np.zeros((2500, 2500, 3), np.uint8))


@pytest.fixture(scope="module")
def short_timeout_server():
    with (
        launch_server(workers=1, models=MNIST, max_requests=4, stall_seconds=2) as server,
        server.create_client() as client,
    ):
        yield server, client
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def long_timeout_server():
    with (
        launch_server(workers=1, models=MNIST, max_requests=4, stall_seconds=600) as server,
        server.create_client() as client,
    ):
        yield server, client


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


def test_compressed_metadata_is_not_inflated(short_timeout_server):
    (server, client), text = short_timeout_server, PngImagePlugin.PngInfo()
    for index in range(60):
        text.add_text(f"note {index}", "x" * 1_000_000, zip=True)
    file, [worker] = dump_image(render_mask(draw_digit_mask("7")), pnginfo=text), server.get_worker_pids()
    before = read_memory_mb(worker, "VmHWM")
    predictions = client.post("/classify", files=[("file", file)] * 48).json()["predictions"]
    assert [prediction["label"] for prediction in predictions] == ["7"] * 48
    assert read_memory_mb(worker, "VmHWM") < before + 50


@pytest.mark.parametrize("keyword", ["Raw profile type exif", "XML:com.adobe.xmp"])
def test_an_orientation_in_compressed_metadata_is_applied(short_timeout_server, keyword):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    text.add(b"iCCP", b"profile\0\0" + zlib.compress(bytes(5_000_000)))
    text.add_itxt(
        keyword, '<x tiff:Orientation="6"/>' if "xmp" in keyword else f"\nexif\n0\n{exif.tobytes().hex()}", zip=True
    )
    response = short_timeout_server[1].post(
        "/rotate?theta=0", content=dump_image(Image.new("L", (50, 40)), pnginfo=text)
    )
    assert Image.open(io.BytesIO(response.content)).size == (40, 50)


def test_clients_that_never_read_are_disconnected_and_hold_no_permit(short_timeout_server):
    server, client = short_timeout_server
    [worker], request = server.get_worker_pids(), build_post_headers(len(SEVEN), "/classify?include=input") + SEVEN
    before = read_memory_mb(worker)

    def send_without_reading(_):
        with server.connect() as connection, pytest.raises(ConnectionError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)  # A small buffer fills sooner.
            for _ in range(10_000):
                connection.sendall(request * 100)

    with ThreadPoolExecutor(4) as pool:
        futures, completed = [pool.submit(send_without_reading, index) for index in range(4)], -1
        while completed < (completed := read_metric(client, "so2net_requests_total", route="/classify")):
            time.sleep(0.3)  # Until their buffers are full.
        assert not all(future.done() for future in futures)
        assert client.post("/classify", content=SEVEN).status_code == 200
        assert read_memory_mb(worker) < before + 50
        for future in futures:
            future.result()


@pytest.mark.parametrize(
    "sent",
    [
        build_post_headers(100),
        build_post_headers(10**6),
        build_post_headers(len(LARGE_IMAGE), "/rotate?theta=90") + LARGE_IMAGE,
    ],
    ids=len,
)
def test_slow_clients_leave_permits_for_small_requests(long_timeout_server, sent):
    server, client = long_timeout_server
    rejected_count = read_metric(client, "so2net_requests_total", status="503")
    with contextlib.ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(server.connect()).sendall(sent)
        wait_until(lambda: read_metric(client, "so2net_requests_total", status="503") == rejected_count + 3)
        assert read_metric(client, "so2net_queue_depth") == 3
        for body in SEVEN, dump_image(render_mask(draw_digit_mask("7"))):
            assert client.post("/classify", content=body).json()["label"] == "7"
    wait_until(lambda: read_metric(client, "so2net_queue_depth") == 0)


def test_an_unread_response_is_aborted_and_a_slowly_read_one_is_not(short_timeout_server):
    server, client = short_timeout_server
    with server.connect() as stalled, server.connect() as slow:
        for connection in stalled, slow:
            connection.sendall(
                build_post_headers(len(LARGE_IMAGE), "/rotate?theta=90", b"Connection: close\r\n") + LARGE_IMAGE
            )
        received = 0
        for _ in range(16):  # Longer than `stall_seconds` in total.
            received += len(slow.recv(200_000, socket.MSG_WAITALL))
            time.sleep(0.2)
        assert received + sum(map(len, iter(lambda: slow.recv(2**20), b""))) > len(LARGE_IMAGE)
        wait_until(lambda: read_metric(client, "so2net_requests_total", route="/rotate", status="499") == 1)
        assert sum(map(len, iter(lambda: stalled.recv(2**20), b""))) < len(LARGE_IMAGE) / 2
    assert read_metric(client, "so2net_held_bytes") == 0


def test_shutdown_has_a_deadline():
    with (
        launch_server(workers=1, models=MNIST, stall_seconds=600, shutdown_seconds=1) as server,
        server.connect() as stalled,
    ):
        stalled.sendall(build_post_headers(len(LARGE_IMAGE), "/rotate?theta=90") + LARGE_IMAGE)
        assert stalled.recv(12) == b"HTTP/1.1 200"
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "Finished server process" in server.log.read_text()


def test_at_sigterm_each_new_connection_is_served_or_refused():
    def send_until_refused(_):
        for count in range(10**6):
            try:
                connection = server.connect()
            except ConnectionRefusedError:
                return count
            with connection:
                connection.sendall(build_post_headers(len(SEVEN), extra=b"Connection: close\r\n") + SEVEN)
                assert connection.recv(12) == b"HTTP/1.1 200"
        return 0

    with (
        launch_server(workers=2, models=MNIST) as server,
        ThreadPoolExecutor(32) as pool,
        server.create_client() as client,
    ):
        counts = pool.map(send_until_refused, range(32))
        wait_until(lambda: read_metric(client, "so2net_predictions_total") > 500)
        server.process.terminate()
        assert sum(counts) > 500
        assert server.process.wait(60) == 0


def test_metrics_survive_a_killed_worker_and_workers_exit_with_their_supervisor(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")  # Its files would show that the service leaves it enabled.
    port, metrics_port, temporary = find_free_port(), find_free_port(), tmp_path / "temporary"
    temporary.mkdir()
    env = {"TMPDIR": str(temporary), "XDG_CACHE_HOME": str(temporary)}
    env |= {"SO2NET_API_KEY": "sesame", "SO2NET_METRICS_PORT": str(metrics_port)}
    command = [*SO2NET, "serve", "--port", str(port), "--workers", "2", "--models", MNIST]

    def send_to_each_worker():
        for pid in server.get_worker_pids():  # The other worker must accept the connections.
            os.kill(pid, signal.SIGSTOP)
            assert client.post("/classify", content=SEVEN).json()["label"] == "7"
            assert client.post("/classify", content=b"?").status_code == 422
            os.kill(pid, signal.SIGCONT)

    with (
        launch_command(command, port, env) as server,
        server.create_client(headers={"connection": "close", "x-api-key": "sesame"}) as client,
        httpx.Client(base_url=f"http://127.0.0.1:{metrics_port}", trust_env=False) as keyless_scraper,
    ):
        wait_until(lambda: server.log.read_text().count("startup complete") == 2)
        assert not [*temporary.iterdir()]  # A full disk therefore cannot affect the service.
        shutil.rmtree(temporary)
        send_to_each_worker()
        wait_until(lambda: read_metric(client, "so2net_request_seconds_count", route="/classify") == 4)
        os.kill(server.get_worker_pids()[0], signal.SIGKILL)
        wait_until(lambda: server.log.read_text().count("startup complete") == 3)
        send_to_each_worker()
        wait_until(lambda: read_metric(client, "so2net_request_seconds_count", route="/classify") == 8)
        for scraper in client, keyless_scraper:
            assert read_metric(scraper, "so2net_requests_total", route="/classify", status="200") == 4
            assert read_metric(scraper, "so2net_requests_total", status="422") == 4
            assert read_metric(scraper, "so2net_predictions_total", model="mnist", label="7") == 4
            assert read_metric(scraper, "so2net_batch_size_sum") == 4
            assert read_metric(scraper, "so2net_queue_depth") == 0
        assert "sesame" not in server.log.read_text()
        pids = server.get_worker_pids()
        server.process.kill()
        wait_until(lambda: not any(map(is_alive, pids)))
        socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_probes_are_served_while_a_large_webp_is_decoded(short_timeout_server, mode):
    (server, client), exif = short_timeout_server, Image.Exif()
    exif[0x0112] = 6
    image = render_mask(draw_digit_mask("7")).convert(mode).rotate(90)
    if mode == "RGBA":
        image.putalpha(image.convert("L").point(lambda value: 255 - value))
    file = dump_image(image.resize((6000, 6000), Image.Resampling.NEAREST), "WebP", exif=exif, method=0)
    with server.create_client() as other, ThreadPoolExecutor(1) as pool:
        future, times = pool.submit(other.post, "/classify", content=file), [time.monotonic()]
        while not future.done():
            assert client.get("/healthz").status_code == 200
            times.append(time.monotonic())
    assert future.result().json()["label"] == "7"
    assert abs(future.result().json()["angle"]) < 20
    assert np.diff(times).max() < (times[-1] - times[0]) / 2  # A decoder that held the GIL would take most of it.
