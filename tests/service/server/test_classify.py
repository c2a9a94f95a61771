import numpy as np
import pytest

from support.drawing import DIGITS, draw_digit_mask, draw_small_digit, dump_image, dump_npy, halve_image, render_mask


def compute_angle_error(first, second):
    return abs((first - second + 180) % 360 - 180)


def test_response_has_the_documented_fields(classify):
    prediction = classify({"image": draw_small_digit("7").tolist()})
    assert list(prediction) == ["model", "status", "label", "confidence", "angle", "top", "route", "adjustments"]
    assert [prediction[key] for key in ("model", "status", "label")] == ["mnist", "ok", "7"]
    assert len(prediction["top"]) == 3
    assert prediction["top"][0] == {"label": "7", "probability": prediction["confidence"]}


def test_top_k_is_sorted_and_stops_at_the_number_of_classes(classify):
    top = classify(dump_npy(draw_small_digit("4")), top_k=99)["top"]
    probabilities = [score["probability"] for score in top]
    assert sorted(score["label"] for score in top) == list(DIGITS)
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("digit", "23457")
def test_angle_is_counterclockwise_from_upright(classify, digit):
    angles = [0, 25, 100, 180, -60]
    predictions = classify(dump_npy(np.stack([draw_small_digit(digit, degrees) for degrees in angles])))["predictions"]
    assert [p["label"] for p in predictions] == [digit] * len(angles)
    assert all(-180 < p["angle"] <= 180 for p in predictions)
    assert max(compute_angle_error(p["angle"], degrees) for p, degrees in zip(predictions, angles, strict=True)) < 15


@pytest.mark.parametrize("resize", [np.asarray, halve_image])
def test_90_degree_rotation_changes_only_the_angle(classify, resize):
    images = np.stack([resize(draw_small_digit(digit, 13)) for digit in "2345679"])
    before, after = (classify(dump_npy(np.rot90(images, k, axes=(1, 2))), max_tilt=180)["predictions"] for k in (0, 1))
    for first, second in zip(before, after, strict=True):
        assert first["label"] == second["label"]
        assert first["confidence"] == pytest.approx(second["confidence"], abs=2e-4)
        assert compute_angle_error(first["angle"] + 90, second["angle"]) < 0.11


@pytest.mark.parametrize("max_tilt", [0, 4, 30])
def test_max_tilt_distinguishes_6_from_9(classify, max_tilt):
    upside_down = dump_npy(draw_small_digit("6", 180))
    assert classify(upside_down, max_tilt=180)["label"] == "6"
    prediction = classify(upside_down, max_tilt=max_tilt)
    assert prediction["label"] == "9"
    assert abs(prediction["angle"]) <= max_tilt


@pytest.mark.parametrize("tilt", [-15, 0, 15])
@pytest.mark.parametrize(("digit", "expected"), [("6", "9"), ("9", "6")], ids=["a curled 9", "a straight 6"])
def test_upright_prior_decides_between_drawn_6_and_9(classify, digit, expected, tilt):
    body = dump_image(render_mask(draw_digit_mask(digit, degrees=180 + tilt)))
    prediction = classify(body)
    assert prediction["label"] == expected
    assert abs(prediction["angle"]) < 45
    assert classify(body, max_tilt=180)["confidence"] < 0.9  # The shape alone is ambiguous.


@pytest.mark.parametrize(("degrees", "digits"), [(90, DIGITS), (180, "23457")])
def test_unambiguous_shape_overrides_the_upright_prior(classify, degrees, digits):
    bodies = [dump_image(render_mask(draw_digit_mask(digit, degrees=degrees))) for digit in digits]
    assert [classify(body)["label"] for body in bodies] == list(digits)


def test_a_drawing_is_exactly_invariant_at_max_tilt_180(classify):
    image = np.asarray(render_mask(draw_digit_mask("6", degrees=20)))
    predictions = [classify(dump_image(np.rot90(image, k)), max_tilt=180) for k in range(4)]
    assert [item["label"] for item in predictions] == ["6"] * 4
    assert np.ptp([item["confidence"] for item in predictions]) < 1e-3


UPRIGHT_ENCODERS = {
    "drawn": lambda digit: dump_image(render_mask(draw_digit_mask(digit))),
    "normalized": lambda digit: dump_image(draw_small_digit(digit)),
}


@pytest.mark.parametrize("kind", UPRIGHT_ENCODERS)
@pytest.mark.parametrize("digit", "018")
def test_a_symmetric_digit_that_is_upright_has_an_angle_near_zero(classify, digit, kind):
    assert abs(classify(UPRIGHT_ENCODERS[kind](digit))["angle"]) < 5


@pytest.mark.parametrize("preprocess", ["auto", "none"])
def test_prediction_is_translation_invariant(classify, preprocess):
    shifts = [(0, 0), (-1, -1), (1, 1), (-2, 2), (2, 0)]
    for digit in "1058":
        shifted = np.stack([np.roll(draw_small_digit(digit, 90), shift, (0, 1)) for shift in shifts])
        predictions = classify(dump_npy(shifted), preprocess=preprocess)["predictions"]
        assert np.ptp([item["confidence"] for item in predictions]) <= 2e-4
        assert np.ptp([item["angle"] for item in predictions]) <= 0.11


def test_a_bulk_request_keeps_its_order(classify):
    class_ids = np.random.default_rng(0).integers(10, size=5000)
    predictions = classify(dump_npy(np.stack([draw_small_digit(digit) for digit in DIGITS])[class_ids]))["predictions"]
    assert [int(p["label"]) for p in predictions] == class_ids.tolist()


@pytest.mark.parametrize("model", ["mnist", "mnist-large"])
@pytest.mark.parametrize("resize", [np.asarray, halve_image])
def test_embedding_is_nearest_to_that_of_the_rotated_digit(classify, model, resize):
    digits = np.stack([resize(draw_small_digit(digit, degrees)) for degrees in (0, 50) for digit in "023478"])
    predictions = classify(dump_npy(digits), model=model, include="embedding,input")["predictions"]
    upright, rotated = np.reshape([item["embedding"] for item in predictions], (2, 6, -1))
    assert np.linalg.norm(upright, axis=1) == pytest.approx(1, abs=1e-4)
    assert (upright @ rotated.T).argmax(axis=1).tolist() == list(range(6))
    assert np.shape(predictions[0]["input"]) == digits[0].shape


def test_error_names_the_unknown_include_value(client):
    response = client.post("/classify?include=input,embeding", content=dump_npy(draw_small_digit("3")))
    assert response.is_client_error and "'embeding'" in response.json()["error"]
