"""The kind `object` segments a garment from its background by color as well as by luminance."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from support.drawing import dump_image

SIZE = 300
OUTLINES = {
    "T-shirt/top": "41,18 50,22 59,18 70,22 79,38 69,43 67,38 68,82 32,82 33,38 31,43 21,38 30,22",
    "Trouser": "38,12 62,12 64,50 63,88 54,88 50,36 46,88 37,88 36,50",
}
Y, X = np.indices((SIZE, SIZE))
RNG = np.random.default_rng(0)


def select_colors(mask, first, second):
    return np.where(mask[..., None], first, second).astype(float)


BACKGROUNDS = {
    "checks": select_colors((X // 20 + Y // 20) % 2, (180, 30, 40), (230, 200, 50)),
    "stripes": select_colors((X + Y) // 14 % 2, (240, 240, 230), (40, 110, 50)),
    "dots": select_colors(np.hypot(X % 30 - 4, Y % 30 - 4) < 5, (250, 250, 250), (150, 30, 30)),
    "blotches": select_colors(ndimage.gaussian_filter(RNG.normal(size=X.shape), 6) > 0, (200, 120, 30), (110, 30, 20)),
    "uneven illumination": np.multiply.outer(1 - 0.6 * X / SIZE, (220, 190, 150)) + RNG.normal(0, 4, (SIZE, SIZE, 1)),
    "isoluminant": np.full((SIZE, SIZE, 3), (170, 85, 60.0)),
}


def draw_garment_mask(garment):
    mask = Image.new("L", (SIZE, SIZE))
    ImageDraw.Draw(mask).polygon(
        [int(value) * SIZE / 100 for value in OUTLINES[garment].replace(",", " ").split()], 255
    )
    return np.asarray(mask)


def render_garment(background, garment, color=(70, 110, 200)):
    folds = 1 + 0.06 * np.sin(X / 9 + Y / 40)
    return (
        select_colors(draw_garment_mask(garment) > 0, np.multiply.outer(folds, color), background)
        .clip(0, 255)
        .astype(np.uint8)
    )


@pytest.mark.parametrize("garment", OUTLINES)
@pytest.mark.parametrize("background", BACKGROUNDS)
def test_garment_is_segmented_from_background(classify, background, garment):
    prediction = classify(dump_image(render_garment(BACKGROUNDS[background], garment), "JPEG"), model="fashion")
    assert (prediction["status"], prediction["label"]) == ("ok", garment)
    assert "separated" in prediction["adjustments"]


@pytest.mark.parametrize("fill", ["white", "black"])
def test_rotated_or_padded_photo_is_segmented(classify, fill):
    image = Image.fromarray(render_garment(BACKGROUNDS["blotches"], "T-shirt/top"))
    for variant in image.rotate(37, Image.Resampling.BICUBIC, True, fillcolor=fill), ImageOps.expand(image, 40, fill):
        assert classify(dump_image(variant), model="fashion")["label"] == "T-shirt/top"


def test_rectangular_object_is_not_treated_as_padded_photo(classify):
    card = np.pad(BACKGROUNDS["checks"].astype(np.uint8), [(60, 60), (60, 60), (0, 0)], constant_values=255)
    prediction = classify(dump_image(card), model="fashion", include="input")
    assert "separated" not in prediction["adjustments"]
    assert np.mean(np.array(prediction["input"]) > 30) > 0.9


@pytest.mark.xfail(strict=True, reason="a checkered card is out of distribution, so its status is unfamiliar")
def test_rectangular_object_has_status_ok(classify):
    card = np.pad(BACKGROUNDS["checks"].astype(np.uint8), [(60, 60), (60, 60), (0, 0)], constant_values=255)
    assert classify(dump_image(card), model="fashion")["status"] == "ok"


@pytest.mark.parametrize("garment", OUTLINES)
def test_white_cutout_is_classified(classify, garment):
    image = np.dstack([np.full((SIZE, SIZE, 3), 255, np.uint8), draw_garment_mask(garment)])
    assert classify(dump_image(image), model="fashion")["label"] == garment


@pytest.mark.parametrize("background", ["checks", "stripes", "dots", "blotches"])
def test_pattern_without_garment_is_unfamiliar(classify, background):
    prediction = classify(dump_image(BACKGROUNDS[background].astype(np.uint8), "JPEG"), model="fashion", top_k=10)
    assert prediction["status"] == "unfamiliar"
    assert prediction["top"][0] == {"label": prediction["label"], "probability": prediction["confidence"]}
    assert prediction["confidence"] <= 0.5
    assert sum(score["probability"] for score in prediction["top"]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("background", ["uneven illumination", "isoluminant"])
def test_empty_background_is_blank(classify, background):
    assert (
        classify(dump_image(BACKGROUNDS[background].clip(0, 255).astype(np.uint8)), model="fashion")["status"]
        == "blank"
    )


def test_segmentation_is_deterministic_and_commutes_with_90_degree_rotations(classify):
    image = render_garment(BACKGROUNDS["blotches"], "T-shirt/top")
    inputs = [classify(dump_image(np.rot90(image, k)), model="fashion", include="input")["input"] for k in (0, 0, 1, 2)]
    assert inputs[0] == inputs[1]
    assert abs(np.rot90(inputs[0]) - inputs[2]).max() <= 3
    assert abs(np.rot90(inputs[0], 2) - inputs[3]).max() <= 3
