"""An image gets the same prediction in every input format."""

import base64
import gzip
import json

import numpy as np
import pytest
from PIL import Image

from support.drawing import draw_digit_mask, draw_small_digit, dump_image, dump_npy, halve_image, render_mask

SEVEN, THREE = draw_small_digit("7", 20), draw_small_digit("3", -50)
DRAWING = render_mask(draw_digit_mask("2", (240, 180))).convert("L")


def assert_same_prediction(actual, expected, degrees=0.2):
    assert actual["label"] == expected["label"] is not None
    assert actual["angle"] == pytest.approx(expected["angle"], abs=degrees)


@pytest.fixture(scope="module")
def seven(classify):
    result = classify({"image": SEVEN.tolist()})
    assert result["label"] == "7"
    return result


@pytest.mark.parametrize(
    "format_name,mode",
    [
        *(("PNG", mode) for mode in ("L", "LA", "P", "1", "RGB", "RGBA", "I;16")),
        *(("JPEG", mode) for mode in ("L", "RGB", "CMYK")),
        *(("TIFF", mode) for mode in ("1", "RGB", "CMYK", "I;16", "I;16B", "I", "F")),
        ("WEBP", "RGB"),
        ("BMP", "RGB"),
        ("BMP", "1"),
        ("GIF", "P"),
    ],
)
def test_formats_and_modes(client, classify, format_name, mode):
    if mode.startswith("I;16"):
        pixels = (np.asarray(DRAWING).astype(np.uint16) * 257).astype(">u2" if mode.endswith("B") else "<u2")
        image = Image.frombytes(mode, DRAWING.size, pixels.tobytes())
    else:
        image = DRAWING.convert(mode, dither=Image.Dither.NONE)
    body, expected = dump_image(image, format_name), classify(dump_image(DRAWING))
    assert_same_prediction(classify(body), expected, degrees=2)
    rotated = classify(client.post("/rotate?theta=30", content=body).content)
    assert_same_prediction(rotated, {"label": "2", "angle": expected["angle"] + 30}, degrees=3)


@pytest.mark.parametrize("preprocess", ["auto", "none"])
def test_16_bit_input_matches_8_bit(classify, seven, preprocess):
    assert_same_prediction(classify(dump_image(SEVEN.astype(np.uint16) * 257), preprocess=preprocess), seven)


def test_palette_transparency(classify):
    image = Image.fromarray((draw_digit_mask("4") > 0.5).astype(np.uint8), "P")
    image.putpalette([0, 0, 0] * 2)
    assert classify(dump_image(image, transparency=0))["label"] == "4"


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_first(client, classify, format_name, orientation):
    flips = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
    inverse = (flips | {7: "TRANSVERSE", 8: "ROTATE_270"}).get(orientation)
    exif = Image.Exif()
    exif[0x0112] = orientation
    body = dump_image(DRAWING.transpose(Image.Transpose[inverse]) if inverse else DRAWING, format_name, exif=exif)
    assert_same_prediction(classify(body), classify(dump_image(DRAWING)), degrees=2)
    unrotated = client.post("/rotate?theta=0", content=body, headers={"accept": "application/json"}).json()["image"]
    assert abs(np.atleast_3d(unrotated)[..., 0] - np.asarray(DRAWING)).mean() < 2


RGB = np.stack([SEVEN] * 3, axis=2)
ARRAYS = {
    "0–1": SEVEN / 255,
    "flat": SEVEN.ravel(),
    "[28,28,1]": SEVEN[..., None],
    "[1,28,28]": SEVEN[None],
    "[1,784]": SEVEN.reshape(1, -1),
    "RGB": RGB,
    "RGB, channels first": RGB.transpose(2, 0, 1),
    "RGBA": np.dstack([RGB, np.full_like(SEVEN, 255)]),
    "alpha alone": np.dstack([0 * RGB, SEVEN]),
    "standardized": (SEVEN / 255 - 0.1307) / 0.3081,
    "-1 to 1": SEVEN / 127.5 - 1,
    "inverted": 255 - SEVEN,
}


@pytest.mark.parametrize("name", ARRAYS)
def test_shapes_and_value_ranges(classify, seven, name):
    assert_same_prediction(classify({"image": ARRAYS[name].tolist()}), seven)
    assert_same_prediction(classify({"images": [ARRAYS[name].tolist()]})["predictions"][0], seven)


def test_binary_images(classify):
    assert classify({"image": (SEVEN > 127).astype(int).tolist()})["label"] == "7"
    assert classify(dump_npy(SEVEN > 127))["label"] == "7"


def test_half_size_input_uses_coupled_route(classify, seven):
    result = classify({"image": halve_image(SEVEN).ravel().tolist()})
    assert (result["route"], seven["route"]) == ("coupled", "direct")
    assert_same_prediction(result, seven, degrees=3)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", ">i4", "i8", "u8", "f2", ">f4", "f8", "g"])
@pytest.mark.parametrize("order", "CF")
def test_npy_of_any_type_and_order(classify, seven, dtype, order):
    assert_same_prediction(classify(dump_npy(np.array(SEVEN, dtype, order=order))), seven)


@pytest.mark.parametrize("count", [1, 3, 40])
@pytest.mark.parametrize("shape", [(784,), (28, 28), (1, 28, 28), (28, 28, 1)])
def test_npy_stacks_are_batches(classify, count, shape):
    stack = np.stack([SEVEN, THREE] * count)[:count].reshape(count, *shape)
    assert [p["label"] for p in classify(dump_npy(stack))["predictions"]] == (["7", "3"] * count)[:count]


@pytest.mark.parametrize("array", [SEVEN.ravel(), SEVEN[..., None], RGB])
def test_npy_single_images_are_not_batches(classify, seven, array):
    assert_same_prediction(classify(dump_npy(array)), seven)


BASE64_PNG = base64.b64encode(dump_image(SEVEN)).decode()


@pytest.mark.parametrize(
    "text",
    [
        BASE64_PNG,
        BASE64_PNG.rstrip("="),
        base64.encodebytes(dump_image(SEVEN)).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(dump_image(SEVEN)).decode(),
        "data:image/png;base64," + BASE64_PNG,
    ],
    ids=["plain", "unpadded", "line breaks", "url-safe", "data URL"],
)
def test_base64(classify, seven, text):
    assert_same_prediction(classify({"image": text}), seven)
    assert_same_prediction(classify(text.encode()), seven)


def format_table(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(map(str, row)) + end for row in rows)


ROWS = [SEVEN.ravel().tolist(), THREE.ravel().tolist()]
NAMES = [f"pixel{i}" for i in range(784)]
LABELED = [[9, *row] for row in ROWS]
TABLES = {
    "bare": format_table(ROWS),
    "header": format_table([NAMES, *ROWS]),
    "label": format_table(LABELED),
    "label last": format_table([[*row, 9] for row in ROWS]),
    "named label": format_table([["seven", *row] for row in ROWS]),
    "header and label": format_table([["label", *NAMES], *LABELED]),
    "header and label last": format_table([[*NAMES, "class"], *([*row, 9] for row in ROWS)]),
    "pandas": format_table([["", *range(784)], *([i, *row] for i, row in enumerate(ROWS))]),
    "row number and label": format_table([["", "label", *NAMES], *([i, *row] for i, row in enumerate(LABELED))]),
    "columns in another order": format_table([row[::-1] for row in [["label", *NAMES], *LABELED]]),
    "a label that is an error": format_table([["#N/A", *row] for row in ROWS]),
    "semicolons": format_table(LABELED, ";"),
    "tabs": format_table([NAMES, *ROWS], "\t"),
    "spaces": format_table(ROWS, " "),
    "decimal commas": format_table(np.array(ROWS) / 255, ";").replace(".", ","),
    "quoted": format_table([[f'"{cell}"' for cell in row] for row in [NAMES, *ROWS]]),
    "BOM and CRLF": "\ufeff" + format_table(ROWS, end="\r\n"),
    "double spacing, and empty rows at the end": "\n" + format_table(ROWS, end="\n\n") + "," * 783 + "\n",
    "trailing commas": format_table(ROWS, end=",\n"),
    "title": "My digits, 2026\n\n" + format_table([NAMES, *ROWS]),
}


@pytest.mark.parametrize("name", TABLES)
def test_csv(classify, name):
    predictions = classify(TABLES[name].encode(), include="input")["predictions"]
    assert [p["input"] for p in predictions] == [SEVEN.tolist(), THREE.tolist()]


@pytest.mark.parametrize("rows", [SEVEN, [["", *range(28)], *([i, *row] for i, row in enumerate(SEVEN))]])
def test_csv_grid_is_a_batch_of_one(classify, rows):
    [prediction] = classify(format_table(rows).encode(), include="input")["predictions"]
    assert prediction["input"] == SEVEN.tolist()


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "application/json", "image/jpeg", None])
def test_content_type_is_ignored(client, seven, content_type):
    for body in dump_image(SEVEN), b"\xef\xbb\xbf " + json.dumps({"image": SEVEN.tolist()}).encode():
        assert_same_prediction(
            client.post(
                "/classify", content=body, headers={"content-type": content_type} if content_type else {}
            ).json(),
            seven,
        )


def test_multipart_preserves_order_with_any_field_names(client):
    files = [
        ("z", ("a.png", dump_image(THREE))),
        ("größe", ("b.npy", dump_npy(np.stack([SEVEN, THREE])))),
        ("a", (None, BASE64_PNG)),
    ]
    result = client.post("/classify", files=files, data={"submit": "Send"}).json()
    assert [p["label"] for p in result["predictions"]] == ["3", "7", "3", "7"]


def test_chunked_and_compressed_bodies(client, seven):
    body = dump_image(SEVEN)
    assert_same_prediction(client.post("/classify", content=iter([body[:50], body[50:]])).json(), seven)
    assert_same_prediction(
        client.post("/classify", content=gzip.compress(body), headers={"content-encoding": "gzip"}).json(), seven
    )


def test_batch_with_mixed_sizes_and_encodings(classify):
    images = [SEVEN.tolist(), halve_image(THREE).tolist(), BASE64_PNG, np.asarray(DRAWING).tolist(), [[0] * 28] * 28]
    assert [p["label"] for p in classify({"images": images})["predictions"]] == ["7", "3", "7", "2", None]
