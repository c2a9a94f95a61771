"""`so2net.load` and `so2net.Client` behave identically."""

import http.server
import io
import threading

import numpy as np
import pytest
from PIL import Image

import so2net
from so2net.client.local import LocalModel
from so2net.errors import BadInputError, OverloadedError, ServiceError, UnknownModelError
from support.drawing import draw_digit_mask, draw_small_digit, dump_image, halve_image, render_mask
from support.servers import find_free_port, launch_server

DRAWING = render_mask(draw_digit_mask("4", (196, 150), degrees=60))


@pytest.fixture(scope="module", params=["local", "remote"])
def model(request, server):
    return so2net.load("mnist") if request.param == "local" else so2net.Client(server.url)


@pytest.fixture
def images(tmp_path):
    DRAWING.save(tmp_path / "four.png")
    return [
        DRAWING,
        DRAWING.convert("LA"),
        DRAWING.convert("L"),
        dump_image(DRAWING),
        tmp_path / "four.png",
        str(tmp_path / "four.png"),
    ]


def test_all_input_types(model, images, classify):
    expected = {key: value for key, value in classify(dump_image(DRAWING)).items() if key != "model"}
    for image in [*images, np.asarray(DRAWING), np.asarray(DRAWING).tolist()]:
        assert model.classify(image) == expected
    batch = [*images, draw_small_digit("2"), halve_image(draw_small_digit("3"))]
    assert [item["label"] for item in model.classify(batch)] == list("44444423")
    assert len(model.classify([DRAWING])) == 1


def test_pillow_orientation_is_applied_without_mutating_the_image(model):
    exif = Image.Exif()
    exif[0x0112] = 2
    mirrored = Image.open(io.BytesIO(dump_image(DRAWING.transpose(Image.Transpose.FLIP_LEFT_RIGHT), "JPEG", exif=exif)))
    assert model.classify(mirrored)["angle"] == pytest.approx(model.classify(DRAWING)["angle"], abs=2)
    assert mirrored.getexif()[0x0112] == 2


def test_rotate_returns_the_input_type(model, images):
    assert np.array_equal(model.rotate(draw_small_digit("7"), 90), np.rot90(draw_small_digit("7")))
    assert model.rotate(np.stack([draw_small_digit("7") / 255] * 3), 10).shape == (3, 28, 28)
    for rotated in model.rotate(images, "upright"):
        assert rotated.size == DRAWING.size
        assert abs(model.classify(rotated)["angle"]) < 5


@pytest.mark.parametrize("dtype", ["u1", ">u2", "f8", "?"])
@pytest.mark.parametrize("shape", [(28, 28), (784,), (2, 3, 28, 28), (2, 20, 30, 5)])
def test_local_and_remote_rotation_return_equal_arrays(mnist, server, dtype, shape):
    array = np.resize(draw_small_digit("7"), shape).astype(dtype)[..., ::-1]
    for theta in 0, 30:
        actual, expected = LocalModel(mnist).rotate(array, theta), so2net.Client(server.url).rotate(array, theta)
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert type(actual) is np.ndarray and actual.flags.writeable and not np.shares_memory(actual, array)
    assert array.flags.writeable


def test_errors(model):
    with pytest.raises(BadInputError, match="top_k"):
        model.classify(DRAWING, top_k=0)
    with pytest.raises(BadInputError, match="theta"):
        model.rotate(DRAWING, float("nan"))
    with pytest.raises(BadInputError, match=r"^Image 1200: "):
        model.classify([draw_small_digit("1")] * 1200 + [draw_small_digit("1") * np.nan])
    with pytest.raises(BadInputError, match=r"^Image 1000: ") as raised:  # It is alone in the second request.
        model.classify([draw_small_digit("1")] * 1000 + [draw_small_digit("1") * np.nan])
    assert raised.value.image == 1000
    with pytest.raises(BadInputError, match="not an image"):
        model.classify({"image": 1})


def test_unknown_model_error_lists_available_models(server):
    for attempt in lambda: so2net.load("other"), lambda: so2net.Client(server.url, "other").classify(DRAWING):
        with pytest.raises(UnknownModelError, match="mnist"):
            attempt()


def test_batch_over_the_service_limit_is_split(server):
    stack = np.resize(
        np.stack([halve_image(draw_small_digit("2")), halve_image(draw_small_digit("7"))]), (100_196, 196)
    )
    assert [item["label"] for item in so2net.Client(server.url).classify(stack, top_k=1)] == ["2", "7"] * 50_098


def test_client_retries_after_overload_and_sends_api_key():
    with launch_server(workers=1, max_requests=1, stall_seconds=2, api_key="k") as server, server.connect() as stalled:
        retrying_client, single_try_client = (
            so2net.Client(server.url, api_key="k", retries=retries) for retries in (10, 0)
        )
        stalled.sendall(b"POST /classify HTTP/1.1\r\nHost: x\r\nX-API-Key: k\r\nContent-Length: 999999\r\n\r\n")
        with pytest.raises(OverloadedError):
            single_try_client.classify(DRAWING)
        assert retrying_client.classify(DRAWING)["label"] == "4"


def test_wrong_url_raises_service_error():
    with pytest.raises(ServiceError, match="does not respond"):
        so2net.Client(f"127.0.0.1:{find_free_port()}").classify(DRAWING)
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other_server:
        threading.Thread(target=other_server.handle_request, daemon=True).start()
        with pytest.raises(ServiceError, match="not return a so2net response"):
            so2net.Client(f"127.0.0.1:{other_server.server_port}").classify(DRAWING)
