"""Pages with more than digits: signs, words, a form's boxes and ruling."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import so2net
from support.drawing import draw_digit_mask, draw_printed_digit, dump_image, render_mask, simulate_photo
from support.pages import (
    add_grid_lines,
    compose_form,
    compose_page,
    compose_row,
    draw_number,
    draw_printed_text,
    draw_symbol,
    draw_tray,
    rotate_mask,
)

MNIST = so2net.load("mnist")


def read_text(image):
    return MNIST.detect(dump_image(image, "JPEG", quality=90))["text"]


def draw_handwriting(text, height=70):
    masks = [
        draw_digit_mask(char, (height, height), 0.07) if char.isdecimal() else draw_symbol(char, height)
        for char in text
    ]
    return compose_row(masks, [12] * (len(text) - 1))


NUMBERS = ["3.14", "27,5", "4,273.50", "-38", "-2.75", ".25", "12:45", "347-2258", "24+53", "23/04/27"]


@pytest.mark.parametrize("degrees", [0, 125])
@pytest.mark.parametrize("number", NUMBERS)
def test_a_handwritten_number_keeps_its_signs(number, degrees):
    assert read_text(simulate_photo(rotate_mask(draw_handwriting(number), degrees))) == number


@pytest.mark.parametrize("number", NUMBERS)
def test_a_printed_number_keeps_its_signs(number):
    assert read_text(render_mask(np.pad(draw_printed_text(number, 64), 30))) == number


@pytest.mark.parametrize("digit", "0123456789")
def test_a_single_digit_keeps_its_minus(digit):
    for mask in draw_handwriting(f"-{digit}"), draw_printed_text(f"-{digit}", 64):
        assert read_text(render_mask(np.pad(mask, 30))) == f"-{digit}"


def test_signs_are_neither_objects_nor_counted():
    result = MNIST.detect(render_mask(draw_handwriting("-3,5")))
    assert ([item["label"] for item in result["objects"]], result["counts"]) == (["3", "5"], {"3": 1, "5": 1})


def test_a_point_is_read_between_small_digits():
    assert read_text(render_mask(compose_page((640, 480), (draw_handwriting("37.25", 34), (200, 200))))) == "37.25"


@pytest.mark.parametrize(
    ("offset", "contrast"),
    [((0, -45), 1), ((0, 30), 1), ((0, 0), 0.3), ((105, 0), 1)],
    ids=["high up", "below the line", "faint", "at the end"],
)
def test_other_dots_are_not_decimal_points(offset, contrast):
    page = compose_page((400, 260), (draw_number("34", gap=0.45), (40, 20)))
    middle = round(np.flatnonzero(page.any(axis=0))[[0, -1]].mean()) - 35
    dot = compose_page((400, 260), (draw_symbol(".", 70), np.add((middle, 69), offset)))
    assert (
        read_text(render_mask(np.maximum(page, compose_page((400, 260), (draw_symbol(".", 70), (middle, 69))))))
        == "3.4"
    )
    assert read_text(render_mask(np.maximum(page, contrast * dot))) == "34"


@pytest.mark.parametrize("word", ["SOS", "TOTAL", "BOX", "SIZE", "ID", "Name"])
def test_a_word_is_not_a_number(word):
    assert read_text(render_mask(np.pad(draw_printed_text(word, 60), 30))) == ""
    mask = np.pad(draw_printed_text(f"{word}  2847", 60), 30)
    assert [read_text(render_mask(rotate_mask(mask, degrees))) for degrees in (0, 180)] == ["2847"] * 2


@pytest.mark.parametrize("number", ["505", "200", "150", "8055"])
def test_a_number_that_looks_like_a_word_is_read(number):
    for mask in draw_printed_text(number, 60), draw_number(number):
        assert read_text(render_mask(np.pad(mask, 30))) == number


@pytest.mark.parametrize("letter", "EFHKPTXk")
def test_single_letter_is_unfamiliar(letter):
    prediction = MNIST.classify(render_mask(draw_printed_digit(letter)))
    assert (prediction["status"], prediction["confidence"] <= 0.5) == ("unfamiliar", True)


@pytest.mark.parametrize("degrees", [0, 70])
@pytest.mark.parametrize("gap", [0, 14], ids=["joined boxes", "separate boxes"])
def test_digits_in_a_forms_boxes_are_read_even_if_they_touch_them(gap, degrees):
    form = compose_form([draw_digit_mask(digit, (70, 70), 0.07) for digit in "1470358"], gap, [None, 4, 0, 1, None, 2])
    assert read_text(simulate_photo(rotate_mask(form, degrees), shadow=0.3)) == "1470358"


def test_a_forms_empty_boxes_are_not_zeros():
    form = compose_form([draw_digit_mask(digit, (70, 70)) for digit in "471"], 14)
    form[66:138, 235:290] = 0
    assert read_text(render_mask(form)) == "47"


def test_rectangular_digits_are_not_removed_as_boxes():
    canvas = Image.new("L", (320, 180))
    for left in 50, 130, 210:
        ImageDraw.Draw(canvas).rectangle((left, 45, left + 48, 135), None, 255, 8)
    ImageDraw.Draw(canvas).line((130, 90, 178, 90), 255, 8)
    assert read_text(render_mask(np.asarray(canvas) / 255)) == "080"


def test_strokes_as_faint_as_the_grid_are_read():
    numbers = "23587", "90461", "78302", "15946"
    pages = [
        simulate_photo(add_grid_lines(draw_number(text, 80, stroke_width=0.07), 0.25), shadow=0.3) for text in numbers
    ]
    pairs = zip("".join(numbers), "".join(map(read_text, pages)), strict=True)
    assert sum(expected == actual for expected, actual in pairs) >= 18


def test_a_small_object_beside_a_large_one_is_counted():
    image = draw_tray([("oval", (120, 80, 30), 250 + 210j, 0)], radius=110)
    ImageDraw.Draw(image).circle((335, 210), 14, (120, 80, 30))
    assert len(so2net.load("fashion").detect(image)["objects"]) == 2
