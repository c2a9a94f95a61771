"""The kind `strokes` is robust to stroke color and width, background, illumination and position."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy import ndimage

import so2net
from so2net.preprocessing.normalization import normalize_images
from so2net.preprocessing.settings import Normalization
from support.drawing import (
    DIGITS,
    draw_digit_mask,
    draw_printed_digit,
    draw_small_digit,
    dump_image,
    generate_scribbles,
    halve_image,
    render_mask,
    render_tight_crop,
    simulate_photo,
)

MODEL = so2net.load("mnist")


def draw_on_transparent(digit, color):
    pixels = np.zeros((200, 200, 4), np.uint8)
    pixels[..., 3] = draw_digit_mask(digit) * 255
    pixels[pixels[..., 3] > 0, :3] = color
    return Image.fromarray(pixels)


def draw_on_white(digit, size, **style):
    """Equivalent to `render_mask` with its default colors, and much faster on a large canvas."""
    mask = draw_digit_mask(digit, size, supersampling=1, **style)
    return Image.fromarray(np.where(mask, np.uint8(0), np.uint8(255))).convert("RGB")


def draw_with_specks(digit):
    mask = draw_digit_mask(digit, scale=0.7)
    mask[10:13, 20:23] = mask[180:184, 170:173] = mask[100:102, 5:7] = 1
    return render_mask(mask)


SCENARIOS = {
    "dark on white": lambda d: render_mask(draw_digit_mask(d)),
    "light on black": lambda d: render_mask(draw_digit_mask(d), (255, 255, 255), (0, 0, 0)),
    "yellow on white": lambda d: render_mask(draw_digit_mask(d), (255, 235, 0)),
    "red on green of the same brightness": lambda d: render_mask(draw_digit_mask(d), (255, 0, 0), (0, 130, 0)),
    "chalk on a board": lambda d: ImageOps.invert(simulate_photo(draw_digit_mask(d, (400, 300), 0.04), shadow=0.1)),
    "black strokes on transparent": lambda d: draw_on_transparent(d, 0),
    "white strokes on transparent": lambda d: draw_on_transparent(d, 255),
    "small and off-center": lambda d: render_mask(draw_digit_mask(d, (400, 400), scale=0.2, center=(0.15, 0.8))),
    "tiny on a huge canvas": lambda d: draw_on_white(d, (2400, 1800), scale=0.03, center=(0.7, 0.3)),
    "touching the edge": lambda d: render_mask(draw_digit_mask(d, scale=0.7, center=(0.2, 0.24))),
    "cropped tightly": lambda d: render_tight_crop(draw_digit_mask(d, stroke_width=0.09)),
    "bold, and cropped tightly": lambda d: render_tight_crop(draw_digit_mask(d, stroke_width=0.17)),
    "printed, and cropped tightly": lambda d: render_tight_crop(draw_printed_digit(d)),
    "chalk, cropped tightly": lambda d: ImageOps.invert(render_tight_crop(draw_digit_mask(d, stroke_width=0.12))),
    "wide canvas": lambda d: render_mask(draw_digit_mask(d, (900, 150), center=(0.3, 0.5))),
    "hairline": lambda d: draw_on_white(d, (1000, 1000), stroke_width=0),
    "wide strokes": lambda d: render_mask(draw_digit_mask(d, stroke_width=0.16)),
    "specks": draw_with_specks,
    "printed": lambda d: render_mask(draw_printed_digit(d)),
    "printed small": lambda d: render_mask(draw_printed_digit(d, 24)),
    "in a frame": lambda d: ImageOps.expand(render_mask(draw_digit_mask(d)), 4, "black"),
    "paper on a dark desk": lambda d: ImageOps.expand(simulate_photo(draw_digit_mask(d), shadow=0.1), 50, (45, 30, 20)),
    "photo with a shadow": lambda d: simulate_photo(draw_digit_mask(d, (640, 480), 0.025, 0.7)),
    "faint pencil": lambda d: simulate_photo(draw_digit_mask(d, (640, 480), 0.015, 0.7), (175, 172, 165)),
    "ruled paper": lambda d: simulate_photo(draw_digit_mask(d, (640, 480), 0.025, 0.7), ruling=2),
    "pencil on ruled paper": lambda d: simulate_photo(
        draw_digit_mask(d, (640, 480), 0.025, 0.7), (120, 120, 120), ruling=-25
    ),
    "at the start of a ruled line": lambda d: simulate_photo(
        draw_digit_mask(d, (640, 480), 0.07, 0.2, (0.07, 0.3)), ruling=0
    ),
    "in the corner of a framed sheet": lambda d: ImageOps.expand(
        render_mask(draw_digit_mask(d, (400, 400), 0.07, 0.2, (0.1, 0.12))), 9
    ),
    "grid paper": lambda d: simulate_photo(draw_digit_mask(d, (640, 480), 0.025, 0.7), ruling=(0, 90)),
    "28×28, faint": lambda d: Image.fromarray(draw_small_digit(d) // 8 + 100),
    "28×28, inverted": lambda d: Image.fromarray(255 - draw_small_digit(d)),
    "28×28, off-center": lambda d: render_mask(draw_digit_mask(d, (28, 28), 0.1, 0.7, (0.3, 0.68), supersampling=8)),
    "14×14, inverted": lambda d: Image.fromarray(255 - halve_image(draw_small_digit(d))),
    "16×16, filled": lambda d: render_mask(draw_digit_mask(d, (16, 16), 0.11, 1.3, supersampling=8)),
}


def predict_labels(images):
    return "".join(str(MODEL.classify(np.asarray(image))["label"]) for image in images)


def normalize_image(image):
    return normalize_images(np.asarray(image)[None], 28, Normalization()).images[0, 0]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_all_digits_are_classified(scenario):
    assert predict_labels(map(SCENARIOS[scenario], DIGITS)) == DIGITS


@pytest.mark.parametrize("scenario", ["hairline", "wide strokes", "faint pencil"])
def test_centroid_is_centered_for_any_stroke_width(scenario):
    for digit in DIGITS:
        image = normalize_image(SCENARIOS[scenario](digit))
        assert ndimage.center_of_mass(image) == pytest.approx((13.5, 13.5), abs=0.03)


@pytest.fixture(scope="module")
def photos():
    return [SCENARIOS["photo with a shadow"](digit).convert("RGBA") for digit in DIGITS]


@pytest.mark.parametrize("fill", ["black", "white", (200, 195, 180), (0, 0, 0, 0)])
def test_rotated_photo_is_classified_with_any_corner_fill(photos, fill):
    rotated = [photo.rotate(37, Image.Resampling.BICUBIC, expand=True, fillcolor=fill) for photo in photos]
    assert predict_labels(rotated) == DIGITS


@pytest.mark.parametrize("variant", ["flagged 1", "footed 1", "crossed 7", "slashed 0"])
def test_regional_variants_are_classified_at_any_angle(variant):
    assert (
        predict_labels([render_mask(draw_digit_mask(variant, degrees=degrees)) for degrees in (0, 37, 90, 200)])
        == variant[-1] * 4
    )


@pytest.mark.parametrize("scenario", ["dark on white", "photo with a shadow", "wide canvas", "28×28, off-center"])
def test_normalization_commutes_with_90_degree_rotations(scenario):
    image = np.asarray(SCENARIOS[scenario]("5"))
    upright, rotated = normalize_image(image), normalize_image(np.rot90(image))
    assert upright.max() > 0.9
    assert abs(np.rot90(upright) - rotated).max() < 0.05


def test_normalization_commutes_with_arbitrary_rotation():
    upright, rotated = (
        normalize_image(render_mask(draw_digit_mask("3", center=(0.4, 0.6), degrees=degrees))) for degrees in (0, 37)
    )
    expected = np.asarray(Image.fromarray(upright).rotate(37, Image.Resampling.BICUBIC))
    assert np.mean((expected - rotated) ** 2) < 0.002


BLANKS = {
    "black": Image.new("L", (28, 28)),
    "white": Image.new("RGB", (300, 200), "white"),
    "gray 14×14": Image.new("L", (14, 14), 128),
    "empty canvas": Image.new("RGBA", (280, 280)),
    "one pixel": Image.new("L", (1, 1), 9),
    "empty paper": simulate_photo(np.zeros((480, 640))),
    "empty paper at 28×28": simulate_photo(np.zeros((28, 28)), shadow=0, noise_level=2),
    "textured paper": render_mask(ndimage.gaussian_filter(np.random.default_rng(0).random((64, 64)), 1.5) / 3),
    "a speck of dust": render_mask(np.pad(np.ones((4, 5)), 60)),
    "empty ruled paper": simulate_photo(np.zeros((480, 640)), ruling=3),
}


@pytest.mark.parametrize("name", BLANKS)
def test_blank_image_has_no_label_and_is_not_rotated(client, classify, name):
    body = dump_image(BLANKS[name])
    prediction = classify(body)
    assert prediction["status"] == "blank"
    assert (prediction["label"], prediction["confidence"], prediction["angle"], prediction["top"]) == (
        None,
        0,
        None,
        [],
    )
    rotated = Image.open(io.BytesIO(client.post("/rotate?theta=upright", content=body).content))
    assert np.array_equal(rotated, BLANKS[name])


@pytest.fixture(scope="module")
def scribbles():
    return [np.asarray(image) for image in generate_scribbles(100)]


@pytest.mark.parametrize("model_name", ["mnist", "mnist-large"])
def test_noise_and_scribbles_have_low_confidence(scribbles, model_name):
    predictions = list(map(so2net.load(model_name).classify, scribbles))
    assert np.mean([prediction["confidence"] > 0.9 for prediction in predictions]) <= 0.1
    unfamiliar = [prediction for prediction in predictions if prediction["status"] == "unfamiliar"]
    assert len(unfamiliar) >= 0.75 * len(predictions)
    assert all(prediction["label"] in DIGITS and 0.1 <= prediction["confidence"] <= 0.5 for prediction in unfamiliar)


def test_normalized_image_is_unchanged(classify):
    prediction = classify({"image": draw_small_digit("4").tolist()}, include="input")
    assert prediction["adjustments"] == []
    assert prediction["input"] == draw_small_digit("4").tolist()


def test_adjustments_and_input_describe_model_input(classify):
    prediction = classify(dump_image(SCENARIOS["hairline"]("2")), include="input")
    assert prediction["adjustments"] == ["inverted", "centered", "scaled", "thickened"]
    unprocessed = classify({"image": prediction["input"]}, preprocess="none")
    assert unprocessed["label"] == "2"
    assert unprocessed["angle"] == pytest.approx(prediction["angle"], abs=0.3)
