"""Latency of one file through each route and interface, at 0.1, 3 and 30 megapixels."""

import functools
import subprocess
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import so2net
from benchmarks.common import CLI_PATH, ROOT, format_table, publish_section, time_function
from benchmarks.paths import time_request
from so2net.io.files import open_image_file
from so2net.io.limits import UNLIMITED
from support.drawing import draw_digit_mask, dump_image, dump_tiff, simulate_photo
from support.pages import draw_number
from support.servers import launch_server

SIZES = {"0.1 MP": (360, 270), "3 MP": (2000, 1500), "30 MP": (6300, 4725)}


def render_photo(mask, size):
    """Add noise after resizing, because a smooth upscaled image decodes unrealistically fast."""
    pixels = cv2.resize(np.asarray(simulate_photo(mask, noise_level=0)), size)
    noise = np.random.default_rng(0).integers(6, size=(*pixels.shape[:2], 1), dtype=np.uint8)
    return Image.fromarray(pixels + noise)


def generate_cases():
    digit, page = draw_digit_mask("5", (800, 600), 0.03, 0.7), draw_number("2718\n3141")
    for name, size in SIZES.items():
        yield "classify", f"JPEG, {name}", dump_image(render_photo(digit, size), "JPEG", quality=90)
    photo = render_photo(digit, SIZES["3 MP"])
    for format, options in {"PNG": {"compress_level": 1}, "WebP": {"method": 0}, "AVIF": {"speed": 10}}.items():
        yield "classify", f"{format}, 3 MP", dump_image(photo, format, **options)
    yield "classify", "16-bit TIFF, 3 MP", dump_tiff(np.asarray(photo.convert("L")) * np.uint16(257))
    yield "classify", "HEIC, small", (ROOT / "tests" / "service" / "io" / "seven.heic").read_bytes()
    for route, mask in ("detect", page), ("rotate", digit):
        for name, size in SIZES.items():
            yield route, f"JPEG, {name}", dump_image(render_photo(mask, size), "JPEG", quality=90)


def main(write):
    model, rows = so2net.load("mnist"), []
    with launch_server(workers=1, device="cpu") as server, tempfile.TemporaryDirectory() as directory:
        for route, title, content in generate_cases():
            (file := Path(directory, "image")).write_bytes(content)
            is_rotation, repeats = route == "rotate", 1 if "30" in title else 3
            command = [CLI_PATH, route, file]
            command += ["--theta", "30", "-o", Path(directory, f"{len(rows)}.png")] * is_rotation
            timings = [
                time_function(functools.partial(open_image_file(content, UNLIMITED)[0].decode, None), 2),
                time_request(server.port, f"/{route}" + "?theta=30" * is_rotation, content, repeats),
                time_function(functools.partial(getattr(model, route), content, *[30] * is_rotation), repeats),
                time_function(functools.partial(subprocess.run, command, check=True, capture_output=True), 1),
            ]
            rows.append([f"`{route}`", title, *(f"{1e3 * seconds:,.1f}" for seconds in timings)])
    header = ["ms", "", "Full decode", "HTTP", "Python", "Command line"]
    publish_section("performance.md", "routes", format_table(header, rows), write)
