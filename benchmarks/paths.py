"""Each request format at several batch sizes; small requests during bulk work; startup time and memory."""

import base64
import contextlib
import http.client
import io
import json
import threading
import time

import httpx
import numpy as np
from PIL import Image

from benchmarks import wrk
from benchmarks.common import build_json_bodies, format_table, post_body, publish_section, time_function
from benchmarks.graphs import time_session
from so2net.bundle.storage import find_bundle
from so2net.io.limits import Limits
from so2net.preprocessing.normalization import normalize_images
from so2net.preprocessing.settings import Normalization
from so2net.runtime.session import Session
from support.drawing import draw_digit_mask, dump_image, dump_npy, render_mask, simulate_photo
from support.scoring import load_test_set
from support.servers import launch_server, read_memory_mb

BATCH_SIZES = (1, 1000, 100_000)


def create_body_builders():
    """For each request format, return its route and a function from an image count to a body."""
    images = load_test_set().images[:1000]
    pngs = [dump_image(image) for image in images]
    drawings = [dump_image(render_mask(draw_digit_mask(str(digit), (300, 300)))) for digit in range(10)]

    def create_npy_builder(array):
        return lambda count: dump_npy(np.resize(array, (count, *array.shape[1:])))

    def create_text_builder(items, prefix, separator, suffix):
        return lambda count: prefix + separator.join(items[i % len(items)] for i in range(count)) + suffix

    def create_form_builder(files):
        request = httpx.Request(
            "POST", "/", files={"f": b"@@"}, headers={"content-type": "multipart/form-data; boundary=x"}
        )
        part_headers = request.read().partition(b"@@")[0]
        return create_text_builder([part_headers + file for file in files], b"", b"\r\n", b"\r\n--x--\r\n")

    def create_json_builder(items):
        return create_text_builder(items, b'{"images":[', b",", b"]}")

    build_json = create_json_builder([json.dumps(image.tolist()).encode() for image in images])
    build_base64 = create_json_builder([b'"%s"' % base64.b64encode(png) for png in pngs])
    build_csv = create_text_builder([",".join(map(str, image.ravel())).encode() for image in images], b"", b"\n", b"\n")
    downscaled = images.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).astype(np.uint8)
    return {
        "`.npy`": ("/classify", create_npy_builder(images)),
        "`.npy`, 14×14": ("/classify", create_npy_builder(downscaled)),
        "`.npy`, dark on white": ("/classify", create_npy_builder(255 - images)),
        "`.npy`, off-center": ("/classify", create_npy_builder(np.roll(images, 3, axis=2))),
        "JSON numbers": ("/classify", build_json),
        "CSV": ("/classify", build_csv),
        "PNG in base64": ("/classify", build_base64),
        "PNG in a form": ("/classify", create_form_builder(pngs)),
        "300×300 drawings in a form": ("/classify", create_form_builder(drawings)),
        "`/rotate`, `.npy`": ("/rotate?theta=30", create_npy_builder(images)),
        "`/rotate`, JSON numbers": ("/rotate?theta=30", build_json),
        "`/rotate`, PNG in base64": ("/rotate?theta=30", build_base64),
    }


def time_request(port, path, body, repeats):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:

        def send_request():
            status, response = post_body(port, path, body, connection)
            assert status == 200, response

        return time_function(send_request, repeats)


def measure_formats(port):
    rows = []
    for name, (path, build_body) in create_body_builders().items():
        rows.append([name])
        for size, repeats in zip(BATCH_SIZES, (200, 3, 1), strict=True):
            sample = build_body(min(size, 1000))
            limit = Limits.json_bytes if sample.startswith(b"{") else Limits.body_bytes
            count = min(size, int(0.98 * limit / len(sample) * min(size, 1000)), 2000 if "300" in name else size)
            seconds = time_request(port, path, build_body(count), repeats)
            rows[-1].append(f"{1e6 * seconds / count:,.1f}" + (f" (at {count:,})" if count < size else ""))
    return format_table(["µs per image", *(f"{size:,}" for size in BATCH_SIZES)], rows)


def measure_bulk_work(port):
    body = dump_npy(np.resize(load_test_set().images, (50_000, 28, 28)))
    graph_seconds = 50_000 * 1e-6 * time_session(Session(find_bundle("mnist").read("classify.onnx")), 10_000)
    seconds = time_request(port, "/classify", body, 7)
    stop = threading.Event()
    sender = threading.Thread(target=lambda: [post_body(port, "/classify", body) for _ in iter(stop.is_set, True)])
    sender.start()
    try:
        small_requests = wrk.run_load(port, build_json_bodies(), 4, 4)
    finally:
        stop.set()
        sender.join()
    result = f"{seconds:.2f} s, {seconds / graph_seconds:.2f}× the bare graph's time on one thread"
    yield "50,000 images in one `.npy`", result
    yield "p99 of small requests meanwhile, 4 clients", f"{small_requests.p99_ms:.1f} ms"


def measure_preprocessing(port):
    drawing = np.asarray(render_mask(draw_digit_mask("3", (300, 300))))[None]
    seconds = time_function(lambda: normalize_images(drawing, 28, Normalization()), 30)
    yield "Normalizing a 300×300 RGB drawing", f"{1e3 * seconds:.2f} ms"
    mask = draw_digit_mask("3", (4000, 3000), 0.02, 0.6, supersampling=1)
    jpeg = dump_image(simulate_photo(mask), "JPEG", quality=90)
    seconds = time_request(port, "/classify", jpeg, 5)
    decode_seconds = time_function(lambda: Image.open(io.BytesIO(jpeg)).load())
    result = f"{1e3 * seconds:.0f} ms, {seconds / decode_seconds:.2f}× Pillow's full decode"
    yield "A 12-megapixel JPEG, from request to response", result


def main(write):
    start_time = time.perf_counter()
    with launch_server(device="cpu") as server:
        startup_seconds = time.perf_counter() - start_time
        wrk.run_load(server.port, build_json_bodies(), 64, 2)
        memory_mb = max(map(read_memory_mb, server.get_worker_pids()))
    with launch_server(workers=1, device="cpu") as server:
        rows = [
            *measure_bulk_work(server.port),
            *measure_preprocessing(server.port),
            ["From start to ready", f"{startup_seconds:.2f} s"],
            ["A worker's memory, after load", f"{memory_mb:.0f} MB"],
        ]
        publish_section("performance.md", "other", format_table(["Measure", "Result"], rows), write)
        publish_section("performance.md", "paths", measure_formats(server.port), write)
