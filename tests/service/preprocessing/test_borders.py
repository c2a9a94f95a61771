"""Boxes, cell borders and grid lines are removed, and a digit's own straight strokes are retained."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from scipy import ndimage

import so2net
from support.drawing import DIGITS, draw_digit_mask, draw_printed_digit, render_mask, simulate_photo

MODEL = so2net.load("mnist")


def classify_image(image):
    return MODEL.classify(np.asarray(image))


def draw_borders(size, edges="lrtb", inset=0.02, width=0.03, overshoot=True):
    """Return a mask of lines along `edges`. With `overshoot` they span the image; otherwise they end at corners."""
    canvas, near, far = Image.new("L", size), np.multiply(size, inset), np.multiply(size, 1 - inset) - 1
    start, end = ((0, 0), size) if overshoot else (near, far)
    ends = {
        "l": (near[0], start[1], near[0], end[1]),
        "r": (far[0], start[1], far[0], end[1]),
        "t": (start[0], near[1], end[0], near[1]),
        "b": (start[0], far[1], end[0], far[1]),
    }
    for edge in edges:
        ImageDraw.Draw(canvas).line(ends[edge], 255, max(1, round(width * min(size))))
    return np.asarray(canvas) / 255


def draw_cell(digit, size=(96, 96), scale=0.7, center=(0.5, 0.5), **style):
    mask = draw_borders(size, **style)
    return mask if digit is None else np.maximum(mask, draw_digit_mask(digit, size, 0.07, scale, center))


def draw_box(digit, size=(240, 240), scale=0.55, **style):
    return draw_cell(digit, size, scale, **{"inset": 0.16, "width": 0.015, "overshoot": False, **style})


def rotate_image(image, degrees):
    return image.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")


def draw_newspaper_cell(digit):
    mask = draw_borders((64, 64), "lb", 0.06, 0.05)
    mask = mask if digit is None else np.maximum(mask, draw_printed_digit(digit, 64, 0.65))
    return simulate_photo(mask, (90, 90, 90), shadow=0.1, noise_level=5).filter(ImageFilter.GaussianBlur(1.3))


SCENARIOS = {
    "complete cell": lambda d: render_mask(draw_cell(d)),
    "two cell borders": lambda d: render_mask(draw_cell(d, edges="lt")),
    "one cell border": lambda d: render_mask(draw_cell(d, edges="r")),
    "cell with margin": lambda d: render_mask(draw_cell(d, scale=0.6, inset=0.12)),
    "skewed cell": lambda d: render_mask(draw_cell(d, (130, 130), 0.5, inset=0.16)).rotate(3).crop((12, 12, 118, 118)),
    "blurred cell": lambda d: render_mask(draw_cell(d), (60, 60, 60), (190, 190, 190)).filter(
        ImageFilter.GaussianBlur(2)
    ),
    "two thick blurred borders": lambda d: render_mask(
        draw_cell(d, scale=0.6, edges="lb", inset=0.1, width=0.09), (70, 70, 70), (170, 170, 170)
    ).filter(ImageFilter.GaussianBlur(2)),
    "cell at 28×28": lambda d: render_mask(draw_cell(d, (112, 112), inset=0.01, width=0.04)).reduce(4),
    "inverted cell": lambda d: ImageOps.invert(render_mask(draw_cell(d, edges="lrb", inset=0.05))),
    "large cell with hairlines": lambda d: render_mask(draw_cell(d, (900, 900), width=0.002, inset=0.04)),
    "printed cell, out of focus": draw_newspaper_cell,
    "wide cell, off-center digit": lambda d: render_mask(draw_cell(d, (320, 80), 0.8, (0.12, 0.66), inset=0.01)),
    "rotated cell": lambda d: rotate_image(simulate_photo(draw_cell(d, edges="lb"), shadow=0), 37),
    "box": lambda d: render_mask(draw_box(d)),
    "bold box": lambda d: render_mask(draw_box(d, width=0.05, scale=0.5)),
    "tall box": lambda d: render_mask(draw_box(d, (200, 270), 0.65)),
    "rotated box": lambda d: rotate_image(render_mask(draw_box(d)), 25),
    "box in a photo": lambda d: simulate_photo(np.pad(draw_box(d), [(60, 160), (250, 90)])),
    "box with low-contrast digit": lambda d: render_mask(np.maximum(draw_box(None), 0.3 * draw_box(d))),
    "digit touching bottom border": lambda d: render_mask(draw_box(d, center=(0.5, 0.655))),
    "digit crossing bottom border": lambda d: render_mask(
        draw_cell(d, edges="lrb", inset=0.14, scale=0.8, center=(0.5, 0.64))
    ),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_digit_inside_borders_is_classified(scenario):
    assert "".join(str(classify_image(SCENARIOS[scenario](digit))["label"]) for digit in DIGITS) == DIGITS


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_borders_without_digit_are_blank(scenario):
    assert classify_image(SCENARIOS[scenario](None))["status"] == "blank"


def test_smudge_is_blank_and_equally_faint_digit_is_classified():
    for blots in np.random.default_rng(0).random((10, 26, 26)) ** 6:
        smudge = ndimage.gaussian_filter(np.pad(blots, 35), 2)
        assert (
            classify_image(render_mask(np.maximum(draw_cell(None), 0.16 * smudge / smudge.max())))["status"] == "blank"
        )
    assert classify_image(render_mask(np.maximum(draw_cell(None), 0.13 * draw_cell("3", scale=0.45))))["label"] == "3"


@pytest.mark.xfail(strict=True, reason="three blots that nearly touch are classified as 7")
def test_cluster_of_blots_is_blank():
    positions = (36, 40), (47, 46), (40, 56)
    smudge = sum(np.exp(-np.sum((np.indices((96, 96)).T - position) ** 2, axis=2) / 30) for position in positions)
    assert classify_image(render_mask(np.maximum(draw_cell(None), 0.13 * smudge)))["status"] == "blank"


def test_box_with_three_edges_is_removed():
    predictions = [classify_image(render_mask(draw_box(digit, edges="lrb"))) for digit in DIGITS]
    assert [prediction["label"] for prediction in predictions] == list(DIGITS)
    assert all("unboxed" in prediction["adjustments"] for prediction in predictions)


@pytest.mark.parametrize(
    "corners",
    [(47, 15, 53, 85), (47, 0, 53, 99), (10, 20, 14, 80), (84, 5, 90, 95), (15, 47, 85, 53), (49, 0, 50, 99)],
    ids=["centered", "full height", "off-center", "tall and off-center", "horizontal", "thin and full height"],
)
def test_single_straight_stroke_is_classified_as_1(corners):
    image = Image.new("L", (100, 100), 255)
    ImageDraw.Draw(image).rectangle(corners, 0)
    assert classify_image(image)["label"] == "1"


@pytest.mark.parametrize("margin", [0, 4, 30])
@pytest.mark.parametrize(
    ("digit", "path"),
    [
        ("0", [(0, 0), (1, 0), (1, 2), (0, 2), (0, 0), (1, 0)]),
        ("7", [(0, 0), (1.2, 0), (0.6, 2)]),
        ("4", [(0, 0), (0, 1), (1, 1), (1, 0), (1, 2)]),
        ("8", [(0, 1), (0, 0), (1, 0), (1, 2), (0, 2), (0, 1), (1, 1)]),
    ],
)
def test_angular_digit_is_not_removed_as_box(digit, path, margin):
    image = Image.new("L", (200, 200), 255)
    ImageDraw.Draw(image).line([(40 + 55 * x, 40 + 55 * y) for x, y in path], 0, 9, "curve")
    image = ImageOps.expand(image.crop(ImageOps.invert(image).getbbox()), margin, 255)
    assert classify_image(image)["label"] == digit


def render_gray_cell(digit, edges, size, inset, width, blur):
    mask = draw_cell(digit, (size, size), edges=edges, inset=inset, width=width)
    return render_mask(mask, (40, 40, 40), (210, 210, 210)).filter(ImageFilter.GaussianBlur(blur * size))


@pytest.mark.parametrize("digit", [None, *"23457"])
def test_random_cell_is_classified_by_its_content(digit):
    # A fixed sample, because Hypothesis would intermittently find the known failures below.
    rng = np.random.default_rng(int(digit or 0))
    for _ in range(25):
        edges = "".join(rng.permutation(list("lrtb"))[: rng.integers(1, 5)])
        parameters = edges, int(rng.integers(48, 201)), *rng.uniform((0, 0.01, 0), (0.1, 0.05, 0.015)).tolist()
        assert classify_image(render_gray_cell(digit, *parameters))["label"] == digit, parameters


@pytest.mark.xfail(strict=True, reason="the residue of thin borders at the image's edge is classified as a digit")
@pytest.mark.parametrize("parameters", [("lrtb", 186, 0, 0.01, 0.0018686), ("ltb", 169, 0.01544, 0.01376, 0)])
def test_empty_cell_with_thin_outer_borders_is_blank(parameters):
    assert classify_image(render_gray_cell(None, *parameters))["status"] == "blank"
