"""Each fast path returns the same result as the general path."""

import io
from unittest import mock

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import so2net
from so2net.io.files import open_image_file
from so2net.io.limits import Limits
from so2net.io.png import decode_plain_png, read_plain_png_size
from so2net.preprocessing.resampling import resample_square
from so2net.preprocessing.strokes.canvas import extract_canvas_foreground
from support.drawing import DIGITS, draw_digit_mask, draw_small_digit, dump_image, render_mask

MODEL = so2net.load("mnist")
COLOR_PAIRS = [((0, 0, 0), (255, 255, 255)), ((255, 255, 255), (0, 0, 0)), ((200, 20, 20), (250, 245, 220)), None]


def classify_without_fast_path(image, **options):
    with mock.patch("so2net.preprocessing.normalization.extract_canvas_foreground", return_value=None):
        return MODEL.classify(image, **options)


@st.composite
def generate_canvases(draw):
    size, scale = draw(st.sampled_from([(120, 90), (280, 280), (301, 257), (900, 480)])), draw(st.floats(0.5, 0.8))
    center, stroke_width = draw(st.tuples(*[st.floats(0.42, 0.58)] * 2)), draw(st.floats(0.03, 0.1))
    mask = draw_digit_mask(draw(st.sampled_from(DIGITS)), size, stroke_width, scale, center, draw(st.integers(-30, 30)))
    if colors := draw(st.sampled_from(COLOR_PAIRS)):
        return np.asarray(render_mask(mask, *colors).convert(draw(st.sampled_from(["RGB", "RGBA"]))))
    return np.dstack([np.zeros((*mask.shape, 3)), 255 * mask]).astype(np.uint8)


@settings(max_examples=60)
@given(generate_canvases())
def test_canvas_fast_path_matches_general_path(image):
    assert extract_canvas_foreground(image, []) is not None
    fast, general = MODEL.classify(image, include="input"), classify_without_fast_path(image, include="input")
    assert (fast["status"], fast["label"]) == (general["status"], general["label"])
    if max(image.shape) <= 320:  # The two paths downscale a larger image by different factors.
        assert fast["adjustments"] == general["adjustments"]
        assert np.abs(np.subtract(fast["input"], general["input"])).max() <= 2


def test_ambiguous_canvas_falls_back_to_general_path():
    mask = draw_digit_mask("3", scale=0.5)
    speckled, boxed, clipped = mask.copy(), mask.copy(), np.roll(mask, 75, axis=0)
    speckled[20:24, 20:24] = 1
    boxed[40:160, 40:43] = boxed[40:160, 157:160] = boxed[40:43, 40:160] = boxed[157:160, 40:160] = 1
    for variant in speckled, boxed, boxed - mask, clipped, mask / 10:
        assert extract_canvas_foreground(np.asarray(render_mask(variant)), []) is None


@settings(max_examples=60)
@given(st.sampled_from(DIGITS), st.sampled_from([-5, -4, 4, 5]), st.integers(-3, 3), st.booleans())
def test_shifted_image_is_recentered_without_resampling(digit, x_shift, y_shift, inverted):
    centered = draw_small_digit(digit)
    shifted = np.roll(np.pad(centered, 5), (y_shift, x_shift), (0, 1))[5:-5, 5:-5]
    assume(shifted.sum() == centered.sum())
    shifted = 255 - shifted if inverted else shifted
    prediction = MODEL.classify(shifted, include="input")
    assert prediction["adjustments"] == ["inverted"] * inverted + ["centered"]
    assert np.array_equal(prediction["input"], centered)
    assert prediction["label"] == classify_without_fast_path(np.pad(shifted, 1, mode="edge"))["label"]


def test_cell_border_is_not_recentered_and_classified_as_1():
    cell = np.zeros((28, 28), np.uint8)
    cell[:, 7:9] = 255
    assert MODEL.classify(cell)["status"] == "blank"


@given(arrays(np.uint8, st.tuples(st.integers(1, 300), st.integers(1, 9), st.sampled_from([1, 3, 4]))), st.booleans())
def test_png_fast_path_matches_pillow(pixels, is_wide):
    pixels = np.ascontiguousarray(pixels.swapaxes(0, 1)) if is_wide else pixels
    content = dump_image(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    assert read_plain_png_size(content) == pixels.shape[:2]
    assert np.array_equal(decode_plain_png(content), np.atleast_3d(Image.open(io.BytesIO(content))))


@given(st.sampled_from(["L", "RGB"]), st.integers(0, 2), st.booleans(), st.integers(1, 70), st.integers(1, 70))
def test_jpeg_fast_path_matches_pillow(mode, subsampling, progressive, height, width):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    content = dump_image(image.convert(mode), "JPEG", subsampling=subsampling, progressive=progressive)
    [file] = open_image_file(content, Limits())
    assert not file.header.can_downscale
    assert np.array_equal(file.decode(None)[0], np.atleast_3d(Image.open(io.BytesIO(content))))


@given(st.integers(-30, 50), st.integers(-30, 50), st.sampled_from([1, 2, 3, 15]), st.booleans())
def test_resample_square_matches_block_mean_at_any_position(left, top, step, is_uint8):
    levels = np.random.default_rng(0).integers(256, size=(90, 40, 3), dtype=np.uint8)
    image, background = levels if is_uint8 else levels / np.float32(255), np.float32([0.1, 0.5, 0.9])
    padded = np.pad(levels / 255 - background, [(80, 140), (80, 140), (0, 0)]) + background
    expected = padded[80 + top :, 80 + left :][: 8 * step, : 8 * step].reshape(8, step, 8, step, 3).mean(axis=(1, 3))
    center = left + 4 * step - 0.5, top + 4 * step - 0.5
    assert np.allclose(resample_square(image, background, center, 8 * step, 8), expected, atol=1e-5)
