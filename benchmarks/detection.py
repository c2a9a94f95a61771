"""Reading and counting accuracy of `/detect`, over HTTP: `python -m benchmarks.detection [--write]`.

Needs `SO2NET_DATA` and rapidocr-onnxruntime. The plankton model comes from the cache of `benchmarks.custom`.
"""

import functools
import io
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks import custom, real_sets
from benchmarks.common import format_table, get_data_directory, publish_section, time_function
from support import scoring
from support.drawing import dump_image
from support.pages import compose_sheet
from support.servers import launch_server


def score_sheets(client, model, directory):
    """Return the accuracy in percent on single crops and on sheets of 12, and the false positives per sheet."""
    files, labels = real_sets.list_split(directory, "test")
    order = np.random.default_rng(0).permutation(len(files))
    groups = order[: len(order) // 12 * 12].reshape(-1, 12)
    correct_alone, correct_on_sheet, false_positives = [], [], 0
    for group in groups:
        sheet, boxes = compose_sheet([Image.open(files[index]) for index in group])
        detections = client.post("/detect", params={"model": model}, content=dump_image(sheet)).json()["objects"]
        false_positives += len(detections)
        for index, box in zip(group, boxes, strict=True):
            matches = [detection for detection in detections if is_inside_box(detection["center"], box)]
            false_positives -= bool(matches)
            correct_on_sheet.append(max(matches, key=compute_box_area, default={}).get("label") == labels[index])
            prediction = client.post("/classify", params={"model": model}, content=files[index].read_bytes()).json()
            correct_alone.append(prediction["label"] == labels[index])
    return 100 * np.mean(correct_alone), 100 * np.mean(correct_on_sheet), false_positives / len(groups)


def is_inside_box(point, box):
    left, top, right, bottom = box
    return left <= point[0] <= right and top <= point[1] <= bottom


def compute_box_area(detection):
    left, top, right, bottom = detection["box"]
    return (right - left) * (bottom - top)


def create_rapid_ocr_reader():
    from rapidocr_onnxruntime import RapidOCR

    engine = RapidOCR()

    def read_text(body):
        lines, _ = engine(ImageOps.exif_transpose(Image.open(io.BytesIO(body))).convert("RGB"))
        return "".join(text for _, text, _ in lines or ())

    return read_text


def compare_readers(client, directory):
    readers = {"so2net": scoring.create_text_reader(client), "RapidOCR": create_rapid_ocr_reader()}
    pages = {degrees: list(scoring.read_labeled_files(directory, degrees)) for degrees in scoring.PAGE_ANGLES}
    scores = {
        name: [scoring.score_text_reader(read_text, files) for files in pages.values()]
        for name, read_text in readers.items()
    }
    seconds = dict.fromkeys(readers, 0)
    for _, body in pages[0]:  # Interleaved, so that background load affects both readers alike.
        for name, read_text in readers.items():
            seconds[name] += time_function(functools.partial(read_text, body), 3) / len(pages[0])
    rows = [
        [
            name,
            *(f"{score:.1f}" for score in scores[name]),
            f"{1000 * seconds[name]:.0f}",
            f"{seconds['RapidOCR'] / seconds[name]:.1f}×",
        ]
        for name in readers
    ]
    header = ["`numbers`: % of digits correct", "Upright", "Rotated by 90°", "By 143°", "ms per image", "Speed"]
    return format_table(header, rows)


def main(write):
    data = get_data_directory()
    with launch_server() as server, server.create_client() as client:
        publish_section("results.md", "numbers", compare_readers(client, data / "numbers"), write)
        single_label_count = scoring.count_single_labels(client, data / "numbers")
        rows = [["`numbers` that get one label from `/classify`", single_label_count]]
        for title, touching in {"apart": 0, "with a third of the neighbors touching": 1 / 3}.items():
            files = scoring.generate_mnist_rows(400, touching)
            accuracy = scoring.score_text_reader(scoring.create_text_reader(client), files)
            rows.append([f"Rows of five MNIST digits, {title}: % correct", f"{accuracy:.1f}"])
    custom.train_model("plankton-few-0", data / "plankton-few")
    with tempfile.TemporaryDirectory() as models:
        shutil.copytree(custom.CACHE_DIRECTORY / "plankton-few-0", Path(models, "plankton"))
        with launch_server("--models", models) as server, server.create_client() as client:
            alone, on_sheets, false_positives = score_sheets(client, "plankton", data / "plankton-few")
    rows.append(
        ["`plankton-few`, one by one / on sheets of 12: % detected and classified", f"{alone:.1f} / {on_sheets:.1f}"]
    )
    rows.append(["False positives per sheet", f"{false_positives:.2f}"])
    publish_section("results.md", "detection", format_table(["", "Measured"], rows), write)


if __name__ == "__main__":
    main("--write" in sys.argv)
