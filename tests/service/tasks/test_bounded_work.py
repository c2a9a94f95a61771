"""Images that are slow to search get a truthful status within a budget, and their search can be cancelled."""

import contextvars
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from so2net.bundle.storage import find_bundle
from so2net.cancellation import CANCEL_EVENT, InterruptedWork
from so2net.preprocessing.geometry import find_horizontal_runs, get_disk_kernel
from so2net.runtime.session import Session
from so2net.tasks.classification import classify
from so2net.tasks.classification.classify import Classify
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.detection.detect import Detect
from so2net.tasks.numbers.heuristics.seams import _dilate_mask

DIGITS, LETTERS = "0123456789", "abcdefghijklmnopqrstuvwxyz"


def draw_text(height, width, font_size, alphabet):
    image, rng = Image.new("L", (width, height), 255), np.random.default_rng(0)
    for top in range(4, height - font_size, round(1.4 * font_size)):
        words = ("".join(rng.choice(list(alphabet), 5)) for _ in range(width // font_size // 3))
        ImageDraw.Draw(image).text((8, top), " ".join(words), 0, ImageFont.load_default(font_size))
    return np.asarray(image)


def draw_dots(size, period, radius):
    y, x = np.mgrid[:size, :size] % period - period // 2
    return np.where(np.hypot(x, y) < radius, 0, 255).astype(np.uint8)


def run_operation(operation, image):
    return operation(image[None, ..., None])[0]


@pytest.fixture(scope="module")
def fashion():
    return ClassificationModel(find_bundle("fashion"))


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of images in each run of a network."""
    sizes, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda self, inputs: sizes.append(len(inputs["image"])) or run(self, inputs))
    return sizes


def test_a_page_of_numbers_is_several(mnist):
    page = draw_text(300, 300, 20, DIGITS)
    prediction = run_operation(Classify(mnist), page)
    assert prediction["status"] == "several"
    assert prediction["objects"] == run_operation(Detect(mnist), page)["objects"]


@pytest.mark.parametrize(("size", "font_size"), [(120, 8), (300, 8), (1000, 7)])
def test_small_print_is_not_blank(mnist, size, font_size):
    prediction = run_operation(Classify(mnist), draw_text(size, size, font_size, LETTERS))
    assert prediction["status"] in ("several", "unfamiliar")


def test_a_strip_of_numbers_is_not_blank_to_an_object_model(fashion):
    assert run_operation(Classify(fashion), draw_text(100, 10_000, 24, DIGITS))["status"] != "blank"


@pytest.mark.parametrize(("size", "period", "radius"), [(100, 33, 12), (200, 20, 7.4), (300, 12, 3.5)])
def test_a_dot_pattern_is_not_ok(mnist, size, period, radius):
    assert run_operation(Classify(mnist), draw_dots(size, period, radius))["status"] != "ok"


@pytest.mark.parametrize("size", [500, 1580])
def test_squared_paper_is_blank(mnist, size):
    paper = np.full((size, size), 255, np.uint8)
    paper[::12] = paper[:, ::12] = 0
    assert run_operation(Classify(mnist), paper)["status"] == "blank"


@pytest.mark.parametrize("model_name", ["mnist", "fashion"])
def test_the_budget_bounds_the_images_passed_to_the_network(request, batch_sizes, model_name):
    prediction = run_operation(Classify(request.getfixturevalue(model_name)), draw_text(900, 900, 14, DIGITS))
    assert prediction["status"] == "unfamiliar"
    assert sum(batch_sizes) < 400  # The page has over 4,000 digits.


def test_an_exhausted_budget_is_unfamiliar_and_affects_only_that_search(mnist, monkeypatch):
    number = draw_text(80, 190, 48, DIGITS)
    assert run_operation(Classify(mnist), number)["status"] == "several"
    monkeypatch.setattr(classify, "SEARCH_BUDGET", 1)
    prediction = run_operation(Classify(mnist), number)
    assert prediction["status"] == "unfamiliar"
    assert prediction["confidence"] <= 0.5
    assert len(run_operation(Detect(mnist), number)["objects"]) == 5


@pytest.mark.parametrize("model_name", ["mnist", "fashion"])
def test_cancellation_stops_a_search_after_the_current_batch(request, batch_sizes, model_name):
    operation, context = Detect(request.getfixturevalue(model_name)), contextvars.copy_context()
    batch_sizes.clear()
    context.run(CANCEL_EVENT.set, SimpleNamespace(is_set=lambda: bool(batch_sizes)))
    with pytest.raises(InterruptedWork):
        context.run(run_operation, operation, draw_text(300, 300, 14, DIGITS))
    assert sum(batch_sizes) <= 2 * 64  # The letter network runs on the same batch.


@pytest.mark.parametrize("radius", [1, 2, 5, 17])
@pytest.mark.parametrize("density", [0, 0.002, 1])
def test_dilation_by_distance_transform_equals_that_by_a_kernel(radius, density):
    mask = (np.random.default_rng(0).random((90, 70)) < density).view(np.uint8)
    np.testing.assert_array_equal(_dilate_mask(mask, radius), cv2.dilate(mask, get_disk_kernel(radius)))


@pytest.mark.parametrize("length", [299, 301])
def test_both_algorithms_for_horizontal_runs_keep_only_the_long_ones(length):
    mask = np.zeros((20, 400), np.uint8)
    mask[4, :length] = mask[10, 50 : 49 + length] = mask[16, 1 - length :] = 1
    expected = np.zeros_like(mask)
    expected[4, : length + 1] = 1
    np.testing.assert_array_equal(find_horizontal_runs(mask, length), expected)
