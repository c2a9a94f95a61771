"""The output of the `classify` and `models` commands."""

import csv
import sys
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import orjson

from so2net.cli.files import InputFiles
from so2net.client.interface import ModelInterface, Options
from so2net.tasks.classification.predictions import Prediction
from so2net.tasks.queries import ClassifyQuery
from so2net.text import escape_formula, escape_undecodable, sanitize_text

OutputFormat = Literal["table", "csv", "jsonl"]

_FIELDS = ["file", "model", "label", "confidence", "angle", "top", "route", "adjustments", "status"]


def classify_files(model: ModelInterface, arguments: list[str], options: Options, output_format: OutputFormat) -> bool:
    """Returns whether every file succeeded."""
    # Validate `options` on a blank image, so that an invalid one is reported once and not for every file.
    model.classify(np.zeros(next(iter(model.flat_shapes))), **options)
    files = InputFiles(arguments)
    table, width = csv.writer(sys.stdout, lineterminator="\n"), compute_file_column_width(files.names)
    name = model.name
    if output_format == "csv":
        table.writerow(_FIELDS)
    elif output_format == "table" and files.names:
        print(f"{'file':<{width}}  confidence  angle  label")
    for rows in files.predict_batches(model, ClassifyQuery, options):
        if output_format == "csv":
            table.writerows(_format_csv_row(file, name, prediction) for file, prediction in rows)
        elif output_format == "jsonl":
            sys.stdout.write("".join(format_json_line(file, name, prediction) for file, prediction in rows))
        else:
            sys.stdout.write("".join(_format_table_row(file, width, prediction) for file, prediction in rows))
    return files.is_successful


def format_json_line(file: str, model: str, result: Mapping[str, object]) -> str:
    return orjson.dumps({"file": escape_undecodable(file), "model": model, **result}).decode() + "\n"


def compute_file_column_width(files: list[str]) -> int:
    return min(max(map(len, ["file", *files])), 60)


def _format_csv_row(file: str, model: str, prediction: Prediction) -> list[Any]:
    top = "; ".join(f"{score['label']} {score['probability']}" for score in prediction["top"])
    cells = {**prediction, "file": file, "model": model, "top": top, "adjustments": " ".join(prediction["adjustments"])}
    return [escape_formula(cells[field]) for field in _FIELDS]


def _format_table_row(file: str, width: int, prediction: Prediction) -> str:
    angle = "" if prediction["angle"] is None else f"{round(prediction['angle'])}°"
    label = sanitize_text(prediction["label"] or "")
    if prediction["status"] != "ok":
        label = f"{label} ({prediction['status']})".lstrip()
    return f"{sanitize_text(file):<{width}}  {prediction['confidence']:>10.1%}  {angle:>5}  {label}\n"


def print_models(models: list[dict[str, Any]]) -> None:
    for model in models:
        accuracy = f", {model['scores']['rotated']:g}% on rotated images" if "rotated" in model["scores"] else ""
        print(sanitize_text(f"{model['name']}: {model['description']}"))
        print(sanitize_text(f"  {model['size']}×{model['size']}{accuracy}. Classes: {', '.join(model['labels'])}"))
        print(sanitize_text(f"  Version {model['version']}"))
