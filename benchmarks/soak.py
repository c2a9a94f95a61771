"""Bounded soak and overload tests, on loopback: `python -m benchmarks.soak [--write]`."""

import asyncio
import base64
import collections
import contextlib
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import httptools
import numpy as np
import orjson
import uvloop

from benchmarks.common import ROOT, build_json_bodies, format_table, publish_section
from so2net.io.limits import Limits
from support.drawing import draw_digit_mask, dump_image, dump_npy, halve_image, render_mask
from support.pages import draw_number
from support.scoring import load_test_set
from support.servers import launch_server, read_memory_mb, read_metric


class Connection:
    """A minimal HTTP client, which leaves most of the CPU to the service."""

    def __init__(self, port):
        self.port, self.writer = port, None

    async def send_request(self, path, body=None):
        if self.writer is None:
            self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.chunks, self.is_complete, parser = [], False, httptools.HttpResponseParser(self)
        method, body = ("GET", b"") if body is None else ("POST", body)
        self.writer.writelines(
            [f"{method} {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode(), body]
        )
        while not self.is_complete:
            if not (data := await self.reader.read(2**20)):
                raise EOFError
            parser.feed_data(data)
        if self.is_closing:
            self.close()
        return parser.get_status_code(), b"".join(self.chunks)

    def on_message_begin(self):
        self.is_closing = False

    def on_header(self, name, value):
        self.is_closing |= (name, value) == (b"connection", b"close")

    def on_body(self, chunk):
        self.chunks.append(chunk)

    def on_message_complete(self):
        self.is_complete = True

    def close(self):
        if self.writer:
            self.writer.transport.abort()
        self.writer = None


async def time_request(port, path, body=None):
    """Return the status and the latency in seconds, on a new connection."""
    with contextlib.closing(Connection(port)) as connection:
        start_time = time.perf_counter()
        return (await connection.send_request(path, body))[0], time.perf_counter() - start_time


def build_mixed_requests():
    images = load_test_set().images
    tensor = {"name": "image", "datatype": "UINT8", "shape": [1, 28, 28]}
    encoded = base64.b64encode(dump_image(images[0])).decode()
    file = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [encoded]}
    top_classes = {"name": "probabilities", "parameters": {"classification": 2}}
    invalid_bodies = [b"", b"{", dump_image(images[0])[:90], dump_npy(images[0] * np.nan)]
    return [
        *(("/classify", body) for body in build_json_bodies(500)),
        *(("/classify?max_tilt=40&top_k=1", dump_npy(image)) for image in images[500:700]),
        *(("/classify", dump_image(halve_image(image))) for image in images[700:850]),
        *(("/rotate?theta=90", dump_npy(image)) for image in images[850:900]),
        *(("/classify?model=fashion", dump_npy(image)) for image in images[900:920]),
        *(
            ("/v2/models/mnist/infer", json.dumps({"inputs": [tensor | {"data": image.tolist()}]}).encode())
            for image in images[:10]
        ),
        ("/v2/models/mnist/infer", json.dumps({"inputs": [file], "outputs": [top_classes]}).encode()),
        ("/detect", dump_image(render_mask(draw_number("42")))),
        *(("/classify", dump_npy(images[start : start + 50])) for start in range(5)),
        *(("/classify", dump_image(render_mask(draw_digit_mask(digit)))) for digit in "234"),
        *(("/classify", body) for body in invalid_bodies * 10),
    ]


def is_close(actual, expected):
    """Compare JSON values, with a tolerance of one unit in the last rounded digit."""
    if isinstance(expected, dict):
        return all(is_close(actual.get(key), value) for key, value in expected.items() if key != "top")
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_close, actual, expected, strict=True))
    if isinstance(expected, float):
        return abs(actual - expected) < (2e-4 if 0 <= expected <= 1 and round(expected, 1) != expected else 0.11)
    return actual == expected


def bump_version(bundle):
    """Change the bundle's version, but not its predictions."""
    manifest = json.loads((bundle / "manifest.json").read_text())
    (bundle / "manifest.json").write_text(json.dumps(manifest | {"seed": manifest["seed"] + 1}))


async def run_soak(server, request_count, models_directory, reload_count=20):
    requests, counts, memory_mb = build_mixed_requests(), collections.Counter(), []
    with contextlib.closing(Connection(server.port)) as connection:
        references = [await connection.send_request(*request) for request in requests]

    async def run_client(seed):
        rng = random.Random(seed)
        with contextlib.closing(Connection(server.port)) as connection:
            for step in range(request_count // 64):
                index = rng.randrange(len(requests))
                actual, expected = await connection.send_request(*requests[index]), references[index]
                counts[actual[0]] += 1
                if actual != expected:
                    is_json = actual[0] == expected[0] and actual[1].startswith(b"{")
                    counts["mismatch"] += not (is_json and is_close(orjson.loads(actual[1]), orjson.loads(expected[1])))
                if seed == 0 and (step + 1) % (request_count // 64 // (reload_count + 1)) == 0:
                    memory_mb.append(sum(map(read_memory_mb, [server.process.pid, *server.get_worker_pids()])))
                    if len(memory_mb) <= reload_count:
                        for bundle in models_directory.iterdir():
                            bump_version(bundle)
                        server.process.send_signal(signal.SIGHUP)

    await asyncio.gather(*map(run_client, range(64)))
    with server.create_client() as client:
        completed_reloads = read_metric(client, "so2net_reloads_total", result="ok")
    return (
        f"{request_count:,} mixed requests from 64 clients, with {completed_reloads:.0f} reloads of every model",
        f"{counts[500]} with status 500, {counts[503]} with 503, "
        f"and {counts['mismatch']} different from the unloaded response. "
        f"Memory was {memory_mb[0]:.0f} MB at first, {memory_mb[2]:.0f} after two reloads, "
        f"{memory_mb[reload_count // 2]:.0f} halfway and {memory_mb[-1]:.0f} at the end",
    )


async def monitor_requests(server, requests):
    """Await `requests`. Report their statuses, the slowest readiness probe, and the worker's peak memory."""
    pending, probe_seconds = asyncio.gather(*requests), []
    while not pending.done():
        status, seconds = await time_request(server.port, "/readyz")
        assert status == 200
        probe_seconds.append(seconds)
        await asyncio.sleep(0.1)
    results = pending.result()
    counts = collections.Counter(status for status, _ in results)
    summary = ", ".join(f"{count} × {status}" for status, count in sorted(counts.items()))
    if rejection_seconds := [seconds for status, seconds in results if status == 503]:
        summary += f" (median {1e3 * np.median(rejection_seconds):.0f} ms)"
    peak_mb = read_memory_mb(server.get_worker_pids()[0], "VmHWM")
    return f"{summary}. Slowest probe {1e3 * max(probe_seconds):.0f} ms. Peak memory {peak_mb / 1073.74:.2f} GiB"


async def run_overload(server, seconds=8):
    body = dump_npy(np.pad(load_test_set().images[:200], [(0, 0), (1, 1), (1, 1)]))  # 30×30 requires normalization.
    start_time = time.perf_counter()
    await asyncio.gather(*(time_request(server.port, "/classify", body) for _ in range(20)))
    rate = 10 * 20 / (time.perf_counter() - start_time)

    async def send_delayed_request(index):
        await asyncio.sleep(index / rate)
        return await time_request(server.port, "/classify", body)

    title = f"Ten times one worker's capacity: {rate:.0f} batches a second for {seconds} s"
    return title, await monitor_requests(server, map(send_delayed_request, range(int(rate * seconds))))


async def run_burst(server, name, body):
    requests = [time_request(server.port, "/classify", body) for _ in range(20)]
    return f"Twenty of the largest bodies at once, on one worker: {name}", await monitor_requests(server, requests)


def generate_largest_bodies():
    images = load_test_set().images
    row = json.dumps(images[0].ravel().tolist(), separators=(",", ":")).encode()
    yield "`.npy`", dump_npy(np.resize(images.astype(np.float32), (42_790, 28, 28)))
    yield "JSON", b'{"images":[' + b",".join([row] * (Limits.json_bytes // (len(row) + 2))) + b"]}"
    yield "CSV", b"\n".join([row[1:-1]] * (Limits.body_bytes // len(row)))
    image = render_mask(draw_digit_mask("3")).convert("RGBA").resize((10_900, 10_900), 0)
    yield "a 119-megapixel RGBA PNG", dump_image(image, compress_level=1)
    yield "a 119-megapixel WebP", dump_image(image.convert("RGB"), "WebP", method=0)


async def run_shutdown(server):
    counts, bodies = collections.Counter(), [*build_json_bodies(60), *[dump_npy(load_test_set().images)] * 4]

    async def run_client(body):
        with contextlib.closing(Connection(server.port)) as connection:
            for _ in range(100_000):
                try:
                    counts[(await connection.send_request("/classify", body))[0]] += 1
                except (OSError, EOFError) as error:
                    counts["lost"] += not isinstance(error, ConnectionRefusedError)
                    return

    asyncio.get_running_loop().call_later(1, server.process.terminate)
    await asyncio.gather(*map(run_client, bodies))
    result = f"{counts[200]:,} completed and {counts['lost']} lost. Exit status {server.process.wait(60)}"
    return "SIGTERM under load from 64 clients", result


def run_scenario(scenario, *arguments, **settings):
    with launch_server(device="cpu", **settings) as server:
        row = uvloop.run(scenario(server, *arguments))
    print(*row, file=sys.stderr)
    return row


def main(write, request_count=1_000_000):
    rows = [run_scenario(run_shutdown), run_scenario(run_overload, workers=1)]
    rows += [run_scenario(run_burst, name, body, workers=1) for name, body in generate_largest_bodies()]
    with tempfile.TemporaryDirectory() as directory:
        models = shutil.copytree(ROOT / "models", Path(directory, "models"))
        rows.insert(0, run_scenario(run_soak, request_count, models, models=models))
    publish_section("operations.md", "soak", format_table(["Trial", "Result"], rows), write)


if __name__ == "__main__":
    main("--write" in sys.argv)
