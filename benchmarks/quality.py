"""Accuracy on the full data sets, over HTTP: `python -m benchmarks.quality [MODEL...] [--write]`.

Needs `SO2NET_DATA`. Exits with status 1 if a score differs from the model's manifest or misses its target.
"""

import sys

import numpy as np

from benchmarks.common import format_table, get_data_directory, publish_section
from so2net.bundle.storage import find_bundle
from support import scoring
from support.drawing import dump_image, generate_scribbles
from support.servers import launch_server

TITLES = {
    "upright_by_default": "Test set, upright, %",
    "rotated_by_default": "Rotated, %",
    "upright_max_tilt_30": "Upright, with `max_tilt=30`, %",
    "upright": "Upright, with `max_tilt=180`, %",
    "rotated": "Rotated, with `max_tilt=180`, %",
    "rotated_spline": "The same by cubic spline, %",
    "upright_coupled": "14×14, upright, with `max_tilt=180`, %",
    "rotated_coupled": "14×14, rotated, with `max_tilt=180`, %",
    "rotated_spline_coupled": "14×14, the same by cubic spline, %",
    "labels_changed_by_quarter_turns": "Labels changed by quarter turns, with `max_tilt=180`",
    "median_angle_error": "Median angle error, with `max_tilt=180`, degrees",
    "calibration_error": "Calibration error, rotated, with `max_tilt=180`, %",
    "shift_drop": "Largest accuracy drop, in points, under a shift of up to 2 pixels",
    "shift_drop_unprocessed": "The same for 1 pixel, with `preprocess=none`",
    "files_upright": "Users' files, %",
    "files_rotated_90": "The same, rotated by 90°, %",
    "files_rotated_37": "The same, rotated by 37°, %",
    "files_max_tilt_45": "The same upright, with `max_tilt=45`, %",
    "files_confident_errors": "Of those files, wrong at a confidence of 0.95 or more",
    "files_unfamiliar": "Of those files, `unfamiliar`",
    "files_calibration_error": "Calibration error on those files, %",
    "cells_blank": "Grid cells: empty ones `blank`, %",
    "cells_correct": "Grid cells: digits correct, %",
    "cells_calibration_error": "Calibration error on those digits, %",
    "garments_blank": "Garment photos called `blank`, of 25",
    "garments_correct": "Garment photos correct, of 25",
    "scribbles_unfamiliar": "Noise and scribbles called `unfamiliar` or `blank`, %",
    "scribbles_above_0.9": "Noise and scribbles with confidence above 0.9, %",
}
ROTATION_TITLES = {
    "right_angle_error": "Largest error at 0° and 90°, with pixels of 0–1",
    "single_mse_ratio": "MSE of one rotation, as a fraction of bilinear's",
    "repeated_mse_ratio": "MSE after 36 rotations of 10°, as a fraction of bicubic's",
}
# By training data set: the optional directories under SO2NET_DATA, and the function that scores each.
FILE_SETS = {
    "mnist": {"user-digits": scoring.score_user_digits, "grid-cells": scoring.score_grid_cells},
    "fashion-mnist": {"garments": scoring.score_garments},
}

MIN_SCORES = {
    "mnist": {
        "upright_by_default": 98.9,
        "upright_max_tilt_30": 99.3,
        "rotated_by_default": 96.3,
        "rotated": 97.2,
        "rotated_spline": 97.2,
        "files_rotated_90": 93,
        "files_rotated_37": 93,
    },
    "mnist-large": {"upright_by_default": 99.2, "upright_max_tilt_30": 99.3, "rotated": 97.9},
    "fashion": dict.fromkeys(["upright", "rotated", "rotated_spline", "upright_by_default"], 92),
}
_MAX_DIGIT_SCORES = {"calibration_error": 1, "shift_drop": 0.4, "shift_drop_unprocessed": 1}
MAX_SCORES = {
    "mnist": _MAX_DIGIT_SCORES | {"median_angle_error": 6.5},
    "mnist-large": _MAX_DIGIT_SCORES,
    "fashion": {"median_angle_error": 5},
}
# Percentage points by which accuracy at 14×14 may fall below that at 28×28.
MAX_COUPLED_DROPS = {
    "mnist": {"upright": 0.5, "rotated": 0.3, "rotated_spline": 0.3},
    "mnist-large": {"rotated": 0.5, "rotated_spline": 0.5},
    "fashion": {"upright": 3, "rotated": 3, "rotated_spline": 3},
}


def find_violations(model, scores):
    """Yield a message for each measured score that is out of bounds."""
    bounds = [(name, value - 0.05, value + 0.05) for name, value in find_bundle(model).manifest.scores.items()]
    bounds.append(("labels_changed_by_quarter_turns", 0, 0))
    bounds += [(name, minimum, np.inf) for name, minimum in MIN_SCORES.get(model, {}).items()]
    bounds += [(name, 0, maximum) for name, maximum in MAX_SCORES.get(model, {}).items()]
    bounds += [(f"{name}_coupled", scores[name] - drop, 100) for name, drop in MAX_COUPLED_DROPS.get(model, {}).items()]
    for name, minimum, maximum in bounds:
        if name in scores and not minimum <= scores[name] <= maximum:
            yield f"{model}: {name} is {scores[name]:g}, outside [{minimum:g}, {maximum:g}]"


def score_scribbles(client, model):
    bodies = map(dump_image, generate_scribbles(1000, seed=1))
    results = [client.post(f"/classify?model={model}", content=body).json() for body in bodies]
    return {
        "scribbles_unfamiliar": 100 * np.mean([result["status"] in ("unfamiliar", "blank") for result in results]),
        "scribbles_above_0.9": 100 * np.mean([result["confidence"] > 0.9 for result in results]),
    }


def score_model(client, model):
    scores = scoring.score_test_set(client, model)
    dataset = find_bundle(model).manifest.recipe["data"]["name"]
    if dataset == "mnist":
        scores |= scoring.score_shifts(client, model) | score_scribbles(client, model)
    for name, score_files in FILE_SETS[dataset].items():
        if (directory := get_data_directory() / name).is_dir():
            scores |= score_files(client, model, directory)
    return scores


def main(models, write):
    with launch_server() as server, server.create_client() as client:
        results = {model: score_model(client, model) for model in models}
        rotation_scores = scoring.score_rotation(client, "mnist")
    rows = [
        [title, *(f"{scores[name]:.4g}" if name in scores else "" for scores in results.values())]
        for name, title in TITLES.items()
    ]
    publish_section("results.md", "accuracy", format_table(["", *(f"`{model}`" for model in models)], rows), write)
    rows = [[title, f"{rotation_scores[name]:.2g}"] for name, title in ROTATION_TITLES.items()]
    publish_section("results.md", "rotation", format_table(["", "`/rotate`"], rows), write)
    if violations := [message for model, scores in results.items() for message in find_violations(model, scores)]:
        sys.exit("\n".join(violations))


if __name__ == "__main__":
    names = [argument for argument in sys.argv[1:] if argument != "--write"]
    main(names or ["mnist", "mnist-large", "fashion"], "--write" in sys.argv)
