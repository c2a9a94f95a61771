"""Classification time of real images, relative to decoding them.

Needs `SO2NET_DATA`, with `user-digits`, `blood` and `blood-few`.
"""

import io
import itertools
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import so2net
from benchmarks import custom
from benchmarks.common import CLI_PATH, format_spread, format_table, get_data_directory, publish_section, time_function
from so2net.io.directories import walk_files
from so2net.runtime.cpus import count_usable_cpus
from support.drawing import DIGITS, draw_digit_mask, dump_image, dump_npy, render_mask
from support.scoring import load_test_set


def time_interleaved(*jobs, rounds=7):
    """Return seconds [jobs, rounds], after a warm-up round. Interleaving makes load affect all jobs alike."""
    return np.transpose([[time_function(job, 1) for job in jobs] for _ in range(rounds + 1)][1:])


def format_row(title, baseline_title, seconds, baseline_seconds, count):
    milliseconds, baseline_ms = (
        f"{1e3 * statistics.median(times) / count:.3g}" for times in (seconds, baseline_seconds)
    )
    return [title, milliseconds, baseline_title, baseline_ms, format_spread(seconds / baseline_seconds, "{:.2f}", "×")]


def classify_files(model, files):
    for file in files:
        model.classify(file)


def decode_files(files):
    for file in files:
        Image.open(io.BytesIO(file)).load()


def generate_canvases(*, transparent):
    """Yield 280×280 RGBA PNGs, as a browser saves them."""
    for digit, (scale, center) in itertools.product(DIGITS, [(1, 0.5), (0.8, 0.45), (0.6, 0.6)]):
        mask = draw_digit_mask(digit, (280, 280), 0.06 / scale, scale, (center, center))
        alpha_only = np.dstack([np.zeros((280, 280, 3)), 255 * mask]).astype(np.uint8)
        yield dump_image(alpha_only if transparent else render_mask(mask).convert("RGBA"))


def measure_canvases(model, title, *, transparent):
    files = list(generate_canvases(transparent=transparent)) * 5
    normalized = [dump_npy(image) for image in load_test_set().images[: len(files)]]
    total, fixed, decoding = time_interleaved(
        lambda: classify_files(model, files), lambda: classify_files(model, normalized), lambda: decode_files(files)
    )
    return format_row(
        f"{title}, minus a normalized digit's time", "Pillow's decoding", total - fixed, decoding, len(files)
    )


def measure_shifted_digits(model):
    centered = load_test_set().images
    shifts = np.random.default_rng(0).choice([-4, -3, 3, 4], (len(centered), 2)) + 4
    padded = np.pad(centered, [(0, 0), (4, 4), (4, 4)])
    shifted = 255 - np.array([image[y : y + 28, x : x + 28] for image, (y, x) in zip(padded, shifts, strict=True)])
    seconds = time_interleaved(lambda: model.classify(shifted), lambda: model.classify(centered))
    return format_row(
        "A stack of inverted digits, 3 or 4 pixels off each way", "Centered ones", *seconds, len(centered)
    )


def measure_user_digits(model):
    files = [Path(name).read_bytes() for name in walk_files(str(get_data_directory() / "user-digits"))]
    seconds = time_interleaved(lambda: classify_files(model, files), lambda: decode_files(files))
    return format_row("Users' files of digits", "Pillow's decoding", *seconds, len(files))


def read_blood_cells(count):
    files = sorted((get_data_directory() / "blood" / "test").glob("*/*.jpg"))
    return [files[index * len(files) // count].read_bytes() for index in range(count)]


def train_blood_model():
    """Return the bundle's directory. A run that `benchmarks.custom` has cached is reused."""
    custom.train_model("blood-few-0", get_data_directory() / "blood-few", "--seed", "0")
    return custom.CACHE_DIRECTORY / "blood-few-0"


def measure_directory(count=3000):
    files, bundle, cpu_count = read_blood_cells(count), train_blood_model(), count_usable_cpus()
    model = so2net.load(bundle).model
    size = model.manifest.size
    session = model.get_sized_session("classify", size)
    batch = {"image": np.random.default_rng(0).random((8, 3, size, size), np.float32)}

    def process_batch(start):
        decode_files(files[start : start + 8])
        session.run(batch)

    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(cpu_count) as pool:
        for index, file in enumerate(files):
            Path(directory, f"{index}.jpg").write_bytes(file)
        command = [CLI_PATH, "classify", "--model", bundle, directory]
        seconds, serial, parallel = time_interleaved(
            lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL),
            lambda: list(map(process_batch, range(0, count, 8))),
            lambda: list(pool.map(process_batch, range(0, count, 8))),
            rounds=3,
        )
    title = f"`so2net classify` on {count:,} blood cells, from a cold start"
    yield format_row(title, "Decoding and the graph alone", seconds, serial, count)
    yield format_row("The same", f"Those on {cpu_count} threads", seconds, parallel, count)


def main(write):
    model = so2net.load("mnist")
    rows = [
        measure_canvases(model, "A white canvas", transparent=False),
        measure_canvases(model, "A transparent canvas", transparent=True),
        measure_user_digits(model),
        measure_shifted_digits(model),
        *measure_directory(),
    ]
    header = ["", "ms each", "Beside", "ms each", "Ratio"]
    publish_section("performance.md", "pictures", format_table(header, rows), write)
