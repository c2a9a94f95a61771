import base64
import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from so2net.tasks.rotation.interpolation import rotate_bicubic, rotate_nearest
from support.drawing import (
    draw_digit_mask,
    draw_small_digit,
    dump_image,
    dump_npy,
    halve_image,
    render_mask,
    simulate_photo,
)
from support.pages import compose_page, draw_number, rotate_mask

FIVE = draw_small_digit("5")
NOISE = np.random.default_rng(0).integers(256, size=(28, 28), dtype=np.uint8)


@pytest.fixture
def rotate(client):
    def post(array, theta, **query):
        response = client.post("/rotate", params={"theta": theta, **query}, content=dump_npy(array))
        assert response.headers["content-type"] == "application/x-npy", response.text
        return np.load(io.BytesIO(response.content))

    return post


@pytest.mark.parametrize("image", [FIVE, NOISE, NOISE[:14, :14], np.dstack([NOISE, NOISE.T, FIVE]), NOISE[:20, :20]])
@pytest.mark.parametrize("quarters", [0, 1, 2, -1, 4001])
def test_quarter_turns_are_exact(rotate, image, quarters):
    assert np.array_equal(rotate(image, 90 * quarters), np.rot90(image, quarters))
    assert abs(rotate(image / 255, 90 * quarters) - np.rot90(image, quarters) / 255).max() < 1e-3


def test_the_basis_is_more_accurate_than_interpolation(rotate):
    fine = Image.fromarray(ndimage.gaussian_filter(draw_digit_mask("5", (224, 224), 0.09), 4).astype(np.float32))
    start, reference = (np.asarray(fine.rotate(degrees, Image.Resampling.BICUBIC).reduce(8)) for degrees in (0, 33))
    bilinear = np.asarray(Image.fromarray(start.astype(np.float32)).rotate(33, Image.Resampling.BILINEAR))
    assert np.mean((rotate(start, 33) - reference) ** 2) < 0.5 * np.mean((bilinear - reference) ** 2)


def test_the_learned_basis_rotates_and_blurs(rotate):
    error = np.mean((rotate(FIVE / 255, 90, basis="learned") - np.rot90(FIVE) / 255) ** 2)
    assert 1e-4 < error < 0.02


@pytest.mark.parametrize("shape", [(784,), (28, 28, 1), (1, 28, 28), (3, 784), (3, 1, 28, 28), (2000, 28, 28)])
@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", "f8"])
def test_npy_keeps_its_shape_and_type(rotate, shape, dtype):
    array = np.resize(FIVE, shape).astype(dtype)
    rotated = rotate(array, 90)
    assert (rotated.shape, rotated.dtype) == (shape, array.dtype)
    assert abs(rotated.reshape(-1, 28, 28) - np.rot90(FIVE)).max() < 0.1


@pytest.mark.parametrize("low,high", [(0, 1), (0, 255), (-0.42, 2.82), (0, 65535)])
@pytest.mark.parametrize("size", [28, 50])
def test_the_range_of_values_is_kept(rotate, low, high, size):
    rotated = rotate(low + (high - low) * (draw_digit_mask("5", (size, size), 0.12) > 0.5), 30)
    assert (rotated.min(), rotated.max()) == pytest.approx((low, high), abs=1e-4 * high)


def test_json_gives_rows(client):
    response = client.post("/rotate?theta=90", json={"image": FIVE.ravel().tolist()}).json()
    assert response == {"image": np.rot90(FIVE).tolist()}
    assert type(response["image"][0][0]) is int
    response = client.post("/rotate?theta=90", json={"images": [halve_image(FIVE).tolist(), NOISE[:9, :9].tolist()]})
    assert response.json() == {"images": [np.rot90(halve_image(FIVE)).tolist(), np.rot90(NOISE[:9, :9]).tolist()]}
    assert response.headers["x-rotation-method"] == "basis, interpolation"


@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
def test_base64_gives_base64(client, prefix):
    text = client.post("/rotate?theta=90", json={"image": prefix + base64.b64encode(dump_image(FIVE)).decode()}).json()[
        "image"
    ]
    assert text.startswith(prefix + "iVBOR")
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(text.removeprefix(prefix)))), np.rot90(FIVE))


@pytest.mark.parametrize("shape", [(28, 28), (2, 784)])
def test_csv_gives_csv(client, shape):
    body = "\n".join(",".join(map(str, row)) for row in np.resize(FIVE, shape))
    rotated = np.loadtxt(io.StringIO(client.post("/rotate?theta=90", content=body).text), delimiter=",")
    assert np.array_equal(rotated, np.resize(np.rot90(FIVE), shape))


@pytest.mark.parametrize("size,method", [((28, 28), "basis"), ((300, 200), "interpolation")])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_file_keeps_its_size_background_and_colors(client, size, method, mode):
    image = render_mask(draw_digit_mask("5", size, 0.14, supersampling=8), (200, 0, 0), (250, 240, 120)).convert(mode)
    response = client.post("/rotate?theta=45", files={"file": dump_image(image)})
    assert (response.headers["content-type"], response.headers["x-rotation-method"]) == ("image/png", method)
    rotated = Image.open(io.BytesIO(response.content))
    assert (rotated.size, rotated.mode) == (size, mode)
    assert rotated.getpixel((0, 0)) == pytest.approx(image.getpixel((0, 0)), abs=3)
    expected = render_mask(draw_digit_mask("5", size, 0.14, degrees=45, supersampling=8), (200, 0, 0), (250, 240, 120))
    assert abs(np.asarray(rotated)[..., :3] - np.asarray(expected, float)).mean() < 4


def test_a_transparent_canvas_stays_transparent(client):
    canvas = Image.new("RGBA", (200, 200), "white")
    canvas.putalpha(Image.fromarray((draw_digit_mask("5") * 255).astype(np.uint8)))
    rotated = np.asarray(Image.open(io.BytesIO(client.post("/rotate?theta=45", content=dump_image(canvas)).content)))
    assert rotated[0, 0, 3] == 0
    assert rotated[rotated[..., 3] > 50, :3].min() > 240


@pytest.mark.parametrize(
    "image",
    [Image.fromarray(draw_small_digit("3", 130)), simulate_photo(draw_digit_mask("3", (900, 700), degrees=130))],
)
def test_upright_undoes_the_angle_at_full_size(client, classify, image):
    upright = client.post("/rotate?theta=upright", content=dump_image(image)).content
    assert Image.open(io.BytesIO(upright)).size == image.size
    response = classify(upright)
    assert response["label"] == "3"
    assert abs(response["angle"]) < 3


@pytest.mark.parametrize("digit", "018")
def test_upright_does_not_rotate_an_upright_symmetric_digit(client, digit):
    image = np.asarray(simulate_photo(draw_digit_mask(digit), shadow=0, noise_level=0), int)
    upright = client.post("/rotate?theta=upright", content=dump_image(image.astype(np.uint8))).content
    assert abs(np.asarray(Image.open(io.BytesIO(upright))) - image).mean() < 1


@pytest.mark.parametrize(
    "accept,expected",
    [
        ("*/*", "image/png"),
        ("application/json, text/plain, */*", "image/png"),
        ("application/json", "application/json"),
        ("image/png;q=0.5, application/x-npy;q=0.9", "application/x-npy"),
        ("application/octet-stream", "application/x-npy"),
        ("", "image/png"),
        ("application/json; charset=utf-8", "application/json"),
        ("image/jpeg", "image/jpeg"),
        ("image/jpeg, */*;q=0.1", "image/jpeg"),
        ("text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2", "image/png"),
        ("text/html,application/xhtml+xml,image/avif,image/webp,*/*;q=0.8", "image/png"),
    ],
)
def test_accept_chooses_the_format(client, accept, expected):
    response = client.post("/rotate?theta=5", content=dump_image(FIVE), headers={"accept": accept})
    assert response.headers["content-type"] == expected


@pytest.mark.parametrize(
    "path,body,accept",
    [
        ("/rotate?theta=5", dump_image(FIVE), "text/html"),
        ("/rotate?theta=5", dump_image(FIVE), "image/avif, image/png;q=0"),
        ("/rotate?theta=5", dump_npy(np.stack([FIVE] * 2)), "image/png"),
        ("/rotate?theta=5", dump_image(np.dstack([FIVE] * 4)), "image/jpeg"),
        ("/rotate?theta=0", dump_image(np.zeros((2, 65_520), np.uint8)), "image/jpeg"),
        ("/detect", dump_image(FIVE), "image/jpeg"),
    ],
    ids=["html", "excluded", "batch", "transparent", "too wide", "detect"],
)
def test_an_accept_that_cannot_be_met_is_rejected(client, path, body, accept):
    assert client.post(path, content=body, headers={"accept": accept}).status_code == 406


def test_accept_falls_back_to_a_format_that_holds_a_batch(client):
    headers = {"accept": "image/png, application/json;q=0.5"}
    assert (
        len(client.post("/rotate?theta=5", content=dump_npy(np.stack([FIVE] * 2)), headers=headers).json()["images"])
        == 2
    )


@pytest.mark.parametrize("degrees", [0, 25, 90, -140])
def test_upright_undoes_the_angle_of_a_page(client, degrees):
    page = render_mask(rotate_mask(draw_number("4096\n1573"), degrees))
    response = client.post("/rotate?theta=upright", content=dump_image(page))
    assert float(response.headers["x-rotation-angle"]) == pytest.approx(-degrees, abs=2)
    assert response.headers["x-unrotated-count"] == "0"
    detection = client.post("/detect", content=response.content).json()
    assert detection["text"] == "4096\n1573" and abs(detection["angle"]) <= 2


SCATTERED = compose_page(
    (500, 500),
    *(
        (draw_digit_mask(digit, (110, 110), degrees=degrees), corner)
        for digit, degrees, corner in zip(
            "23457", [70, 160, -100, 20, -50], [(20, 30), (330, 10), (190, 190), (30, 350), (360, 330)], strict=True
        )
    ),
)


@pytest.mark.parametrize("basis", ["wide", "learned"])
@pytest.mark.parametrize(
    "pixels",
    [NOISE, np.full((40, 90), 200, np.uint8), np.asarray(render_mask(SCATTERED))],
    ids=["noise", "blank", "scattered"],
)
def test_upright_leaves_an_image_without_an_angle_unrotated(client, pixels, basis):
    response = client.post("/rotate", params={"theta": "upright", "basis": basis}, content=dump_image(pixels))
    assert (response.headers["x-rotation-angle"], response.headers["x-unrotated-count"]) == ("0", "1")
    assert np.array_equal(Image.open(io.BytesIO(response.content)), pixels)


def test_the_angle_header_is_for_one_image(client):
    assert client.post("/rotate?theta=-12.5", content=dump_image(FIVE)).headers["x-rotation-angle"] == "-12.5"
    assert "x-rotation-angle" not in client.post("/rotate?theta=5", content=dump_npy(np.stack([FIVE] * 2))).headers


@pytest.mark.parametrize("theta", [90, -90, 450])
def test_a_quarter_turn_swaps_the_sides_of_a_file(client, theta):
    pixels = np.asarray(render_mask(draw_digit_mask("7", (300, 200), scale=0.5)))
    response = client.post("/rotate", params={"theta": theta}, content=dump_image(pixels))
    assert np.array_equal(Image.open(io.BytesIO(response.content)), np.rot90(pixels, theta // 90))


@pytest.mark.parametrize("size", [28, 50])
@pytest.mark.parametrize(
    "labels",
    [
        np.uint8([0, 4, 9]),
        np.array([0, 300, 65_535], ">u2"),
        np.int64([-1, 2**40 + 1, 2**40 + 2]),
        np.float64([0, 0.1, 1 / 3]),
        np.array([False, True, True]),
        np.uint8([(255, 0, 0), (0, 255, 0), (0, 0, 255)]),
    ],
    ids=lambda labels: f"{labels.dtype}{labels.shape}",
)
def test_nearest_introduces_no_new_value(rotate, labels, size):
    indices = np.tile(np.arange(size) * 3 // size, (size, 1))
    rotated = rotate(labels[indices], 30, interpolation="nearest")
    assert rotated.dtype == labels.dtype
    assert np.array_equal(np.unique(rotated.reshape(size * size, -1), axis=0), np.unique(labels.reshape(3, -1), axis=0))
    expected = ndimage.rotate(indices + 1, 30, order=0, reshape=False)
    assert (rotated[expected > 0] == labels[expected[expected > 0] - 1]).mean() > 0.99


@pytest.mark.parametrize(
    "shape", [(3, 40_000, 1), (40_000, 3, 4), (2, 40_000, 6), (40_000, 2, 2), (2, 40_000, 3), (1, 1, 2), (2, 4, 3)]
)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_interpolation_takes_any_shape(shape, dtype):
    image = np.random.default_rng(0).integers(200, 256, shape).astype(dtype)
    rotated = rotate_bicubic(image, 180, image[0, 0], expand=True)
    assert np.abs(rotated.astype(float) - image[::-1, ::-1]).max() <= 1
    assert np.array_equal(rotate_nearest(image, 180, expand=True), image[::-1, ::-1])
