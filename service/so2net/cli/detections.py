"""The `detect` command and its output formats."""

import contextlib
import csv
import sys
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson

from so2net.cli.crops import save_crop
from so2net.cli.files import InputFiles
from so2net.cli.listing import compute_file_column_width, format_json_line
from so2net.client.interface import ModelInterface, Options
from so2net.tasks.detection.detections import Detection, Detections
from so2net.tasks.queries import DetectQuery
from so2net.text import escape_formula, escape_undecodable, sanitize_text

type Rows = Iterable[tuple[str, Detection]]

_BOX_FIELDS = ["left", "top", "right", "bottom"]
_FIELDS = ["file", "model", "label", "confidence", "angle", "status", *_BOX_FIELDS, "x", "y", "line"]


def detect_files(
    model: ModelInterface,
    arguments: list[str],
    options: Options,
    output_format: Literal["table", "csv", "jsonl", "coco"],
    crops: Path | None,
) -> bool:
    """Returns whether every file was processed."""
    # Validate the options on a blank image, so that an invalid one is reported once instead of for every file.
    model.detect(np.zeros((8, 9)), **options)
    labels = model.labels
    files, query = InputFiles(arguments), {**options, "include": "crop" if crops else None}

    def generate_rows() -> Generator[tuple[str, Detection]]:
        for group in files.predict_batches(model, DetectQuery, query):
            for file, response in group:
                if crops:
                    for item in response["objects"]:
                        save_crop(crops, file, item, labels)
                yield file, response

    # Closing stops the worker processes if printing is interrupted.
    with contextlib.closing(generate_rows()) as rows:
        if output_format == "table":
            _print_table(rows, files.names)
        elif output_format == "csv":
            _print_csv(rows, model)
        elif output_format == "jsonl":
            sys.stdout.writelines(format_json_line(file, model.name, response) for file, response in rows)
        else:
            print(orjson.dumps(_to_coco(rows, labels)).decode())
    return files.is_successful


def _print_table(rows: Rows, files: list[str]) -> None:
    width = compute_file_column_width(files)
    if files:
        print(f"{'file':<{width}}  objects  found")
    for file, response in rows:
        count, text = sum(response["counts"].values()), response["text"]
        counts = ", ".join(f"{label_count} {label}" for label, label_count in response["counts"].items())
        summary = counts if text is None else text.replace("\n", " ")
        if unfamiliar_count := len(response["objects"]) - count:
            summary = f"{summary} ({unfamiliar_count} unfamiliar)".lstrip()
        print(f"{sanitize_text(file):<{width}}  {count:>7}  {sanitize_text(summary)}")


def _print_csv(rows: Rows, model: ModelInterface) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_FIELDS)
    for file, response in rows:
        # `model.labels` is read for each image, because a service can reload its model.
        for item in Detections.from_response(response, model.labels).to_objects():
            values = item["label"], item["confidence"], item["angle"], item["status"], *item["box"], *item["center"]
            writer.writerow(map(escape_formula, [file, model.name, *values, item["line"]]))


def _to_coco(rows: Rows, labels: list[str]) -> dict[str, Any]:
    """A COCO document of the objects that are `ok`. Ids start at 1, and categories are in the order of `labels`."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, (file, response) in enumerate(rows, 1):
        detections = Detections.from_response(response, labels)
        familiar, (height, width) = detections[detections.is_familiar], detections.image_size
        images.append({"id": image_id, "file_name": escape_undecodable(file), "width": width, "height": height})
        columns = familiar.boxes.tolist(), familiar.class_ids.tolist(), familiar.confidence.tolist()
        for (left, top, right, bottom), class_id, confidence in zip(*columns, strict=True):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": class_id + 1,
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
                    "iscrowd": 0,
                    "score": confidence,
                }
            )
    categories = [{"id": category_id, "name": label} for category_id, label in enumerate(labels, 1)]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}
