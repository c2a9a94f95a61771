"""Accuracy of the shipped models on subsets, over HTTP. `benchmarks.quality` checks the full data sets."""

import functools

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageOps

from so2net.bundle.storage import find_bundle
from so2net_training.recipe import Recipe, read_recipe
from support import scoring
from support.drawing import STROKES, draw_digit_mask, draw_small_digit, dump_image, halve_image, render_mask

MAX_MEGABYTES = {"mnist": 10, "mnist-large": 15, "fashion": 15}

# Sampling error would exceed the margin of a fixed minimum, so these are exact scores. Retraining changes them.
TEST_SET_STRIDES = {"mnist": 5, "mnist-large": 10, "fashion": 10}
EXPECTED_SCORES = {  # In the order of TEST_SET_STRIDES.
    "upright": (97.9, 97.8, 93.9),
    "rotated": (97.8, 97.8, 93.6),
    "rotated_spline": (97.75, 98.1, 93.5),
    "upright_coupled": (97.4, 96.7, 91.4),
    "rotated_coupled": (97.35, 97.0, 91.0),
    "rotated_spline_coupled": (97.4, 96.8, 90.9),
    "upright_by_default": (99.45, 99.3, 94.1),
    "rotated_by_default": (96.7, 97.2, 93.1),
    "upright_max_tilt_30": (99.55, 99.4, 94.2),
    "median_angle_error": (5.85, 5.64, 1.45),
    "calibration_error": (0.67, 0.88, 1.39),
    "labels_changed_by_quarter_turns": (0, 0, 0),
}


@pytest.mark.parametrize("name", MAX_MEGABYTES)
def test_a_bundle_is_within_its_size_limit(name):
    assert sum(path.stat().st_size for path in find_bundle(name).directory.iterdir()) < MAX_MEGABYTES[name] * 1e6


@pytest.mark.parametrize("name", MAX_MEGABYTES)
def test_a_bundle_matches_its_recipe(name):
    assert Recipe.model_validate(find_bundle(name).manifest.recipe) == read_recipe(name)


@pytest.fixture(scope="module")
def score_subset(data_directory, client):
    return functools.cache(lambda name: scoring.score_test_set(client, name, TEST_SET_STRIDES[name]))


@pytest.mark.parametrize("name", TEST_SET_STRIDES)
def test_scores_on_a_subset_of_the_test_set(score_subset, name):
    column, stride = list(TEST_SET_STRIDES).index(name), TEST_SET_STRIDES[name]
    image_count = 10_000 // stride
    scores = score_subset(name)
    expected = {metric: values[column] for metric, values in EXPECTED_SCORES.items()}
    assert scores == pytest.approx(expected, abs=101 / image_count)  # One image may differ between CPUs.
    for metric, published in find_bundle(name).manifest.scores.items():
        if metric.startswith(("upright", "rotated")):
            standard_error = np.sqrt(published * (100 - published) / image_count)
            assert scores[metric] == pytest.approx(published, abs=2 * standard_error), metric


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="14×14 loses more than max_drop on upright digits")
@pytest.mark.parametrize(("name", "max_drop"), [("mnist", 0.3), ("mnist-large", 0.5)])
def test_half_size_loses_no_more_on_upright_digits_than_on_rotated_ones(score_subset, name, max_drop):
    scores = score_subset(name)
    assert scores["upright_coupled"] >= scores["upright"] - max_drop


@pytest.mark.parametrize(("name", "stride"), [("mnist", 10), ("mnist-large", 40)])
def test_digit_accuracy_is_shift_invariant(data_directory, client, name, stride):
    scores = scoring.score_shifts(client, name, stride)
    assert scores["shift_drop"] <= 0.4
    assert scores["shift_drop_unprocessed"] <= 1


def test_rotation_error(data_directory, client):
    scores = scoring.score_rotation(client, "mnist", count=60)
    assert scores["right_angle_error"] <= 1 / 255
    assert scores["single_mse_ratio"] <= 0.4
    assert scores["repeated_mse_ratio"] <= 0.2


@pytest.mark.parametrize(("degrees", "query"), [(0, {}), (37, {}), (200, {"max_tilt": 180})])
def test_the_large_model_classifies_every_digit_variant(classify, degrees, query):
    """With the default `max_tilt`, an upside-down 6 is a 9."""
    drawings = (dump_image(render_mask(draw_digit_mask(variant, degrees=degrees))) for variant in STROKES)
    labels = [classify(drawing, model="mnist-large", **query)["label"] for drawing in drawings]
    assert labels == [variant[-1] for variant in STROKES]


def require_dataset(data_directory, name):
    if not (data_directory / name).is_dir():
        pytest.skip(f"needs SO2NET_DATA/{name}, which docs/results.md describes")
    return data_directory / name


def test_user_digits(data_directory, client):
    scores = scoring.score_user_digits(
        client, "mnist", require_dataset(data_directory, "user-digits"), rotated_stride=3
    )
    assert scores["files_upright"] >= 97.7
    assert scores["files_rotated_90"] >= 95
    assert scores["files_rotated_37"] >= 95
    assert scores["files_max_tilt_45"] >= 97
    assert scores["files_confident_errors"] <= 1


def test_pages_of_numbers(data_directory, client):
    directory, read_text = require_dataset(data_directory, "numbers"), scoring.create_text_reader(client)
    for degrees in scoring.PAGE_ANGLES:
        assert scoring.score_text_reader(read_text, scoring.read_labeled_files(directory, degrees)) >= 95
    assert scoring.count_single_labels(client, directory) == 0


@pytest.mark.parametrize(("touching", "min_accuracy"), [(0, 98.2), (1 / 3, 93.7)], ids=["separate", "touching"])
def test_rows_of_digits_at_any_angle(data_directory, client, touching, min_accuracy):
    rows = scoring.generate_mnist_rows(100, touching)
    assert scoring.score_text_reader(scoring.create_text_reader(client), rows) >= min_accuracy


def test_photographed_grid_cells(data_directory, client):
    scores = scoring.score_grid_cells(client, "mnist", require_dataset(data_directory, "grid-cells"))
    assert scores["cells_blank"] >= 96
    assert scores["cells_correct"] >= 93


def test_photographed_garments(data_directory, client):
    scores = scoring.score_garments(client, "fashion", require_dataset(data_directory, "garments"))
    assert scores["garments_blank"] == 0
    assert scores["garments_correct"] >= 15


@pytest.mark.parametrize("degrees", [0, 50])
def test_fashion_classifies_product_photos_on_white(data_directory, client, degrees):
    garments, class_names = scoring.load_test_set("fashion-mnist")[:300], find_bundle("fashion").manifest.labels

    def render_product_photo(image):
        canvas = Image.new("L", (440, 500))
        canvas.paste(Image.fromarray(image).resize((280, 280), Image.Resampling.BICUBIC), (70, 120))
        return dump_image(ImageOps.colorize(canvas.rotate(degrees, Image.Resampling.BICUBIC), "white", "navy"), "JPEG")

    files = [("file", render_product_photo(image)) for image in garments.images]
    predictions = client.post("/classify?model=fashion", files=files).json()["predictions"]
    labels = [prediction["label"] for prediction in predictions]
    assert np.mean(np.array(labels) == np.array(class_names)[garments.labels]) >= 0.8


@pytest.mark.parametrize(("graph", "resize"), [("classify", np.asarray), ("classify_coupled", halve_image)])
@pytest.mark.parametrize("name", ["mnist", "mnist-large"])
def test_the_onnx_graphs_are_shift_invariant(name, graph, resize):
    session = onnxruntime.InferenceSession(find_bundle(name).read(f"{graph}.onnx"))
    image = resize(draw_small_digit("8", 70)) / np.float32(255)
    shifted = np.stack([np.roll(image, shift, (0, 1)) for shift in [(0, 0), (-1, -1), (1, 1), (1, -1)]])
    [poses] = session.run(["poses"], {"image": shifted[:, None]})
    assert np.ptp(poses, axis=0).max() < 1e-4
