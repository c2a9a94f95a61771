"""Invalid input gets a 4xx response that states the cause."""

import gzip
import io
import struct
import zlib

import numpy as np
import pytest

from support.drawing import draw_digit_mask, draw_small_digit, dump_image, dump_npy, render_mask
from support.servers import launch_server

SEVEN = draw_small_digit("7")
ROW = ",".join(map(str, SEVEN.ravel()))


def forge_png_size(width, height):
    png = dump_image(SEVEN)
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def forge_npy_shape(*shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return stream.getvalue() + bytes(100)


def build_json_with_pixel(text):
    return b'{"image": [' + text + b",0" * 783 + b"]}"


INVALID_BODIES = {
    "NaN": (400, build_json_with_pixel(b"NaN"), "NaN"),
    "1e999": (400, build_json_with_pixel(b"1e999"), "1e999"),
    "1e300": (422, build_json_with_pixel(b"1e300"), "finite"),
    "null": (422, build_json_with_pixel(b"null"), "null"),
    "text": (422, build_json_with_pixel(b'"secret"'), "text"),
    "ragged": (422, {"image": [[0, 1, 2], [0, 1], [0, 1, 2, 3]]}, "differ in length"),
    "number for a row": (422, {"image": [[0], 1]}, "differ in length"),
    "783 numbers": (422, {"image": [0] * 783}, "784 or 196"),
    "no pixels": (422, {"image": []}, "no pixels"),
    "no images": (422, {"images": []}, "empty"),
    "stack under image": (422, {"image": [SEVEN.tolist()] * 5}, '"images"'),
    "wrong key": (422, {"img": [0]}, '"image"'),
    "option in the body": (422, {"image": SEVEN.tolist(), "top_k": 1}, "query string"),
    "bare array": (422, SEVEN.tolist(), '"image"'),
    "deep nesting": (400, b'{"image":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested"),
    "some nesting": (422, b'{"image":' + b"[" * 50 + b"]" * 50 + b"}", "nested"),
    "URL": (422, {"image": "http://127.0.0.1:1/secret.png"}, "never fetches"),
    "path": (422, {"image": "/home/me/secret/seven"}, "never fetches"),
    "path as the body": (422, b"secret.png", "never fetches"),
    "empty": (400, b"", "empty"),
    "truncated JSON": (400, b'{"image": [[0, 1', "cut off"),
    "truncated PNG": (422, dump_image(render_mask(draw_digit_mask("7")))[:400], "cut off"),
    "truncated JPEG": (422, dump_image(render_mask(draw_digit_mask("7")), "JPEG")[:1200], "cut off"),
    "truncated npy": (422, dump_npy(SEVEN)[:-1], "cut off"),
    "truncated form": (422, b'--x\r\nContent-Disposition: form-data; name="a"\r\n\r\n123', "cut off"),
    "huge PNG": (413, forge_png_size(12_000, 12_000), "megapixels"),
    "huger PNG": (413, forge_png_size(60_000, 60_000), "megapixels"),
    "thin PNG": (413, forge_png_size(1, 100_000_000), "a side"),
    "huge npy": (413, forge_npy_shape(10**6, 10**6), "megapixels"),
    "endless npy": (413, forge_npy_shape(10**12, 28, 28), "100,000"),
    "pickle": (415, dump_npy(np.array([{"a": 1}], object)), "objects"),
    "complex": (415, dump_npy(SEVEN * 1j), "complex"),
    "NaN in npy": (422, dump_npy(SEVEN * np.nan), "NaN"),
    "ambiguous npy": (422, dump_npy(np.zeros((196, 196))), "[196,14,14]"),
    "TGA": (415, dump_image(SEVEN, "TGA"), "PNG, JPEG"),
    "ICO": (415, dump_image(SEVEN, "ICO"), "PNG, JPEG"),
    "PDF": (415, dump_image(SEVEN, "PDF"), "PNG, JPEG"),
    "SVG": (415, b"<svg></svg>", "PNG, JPEG"),
    "UTF-16": (415, ROW.encode("utf-16"), "UTF-8"),
    "short CSV row": (422, f"{ROW}\n\n{ROW[2:]}".encode(), "Line 3"),
    "text in CSV": (422, f"{ROW}\nsecret{ROW}".encode(), "Line 2"),
    "a label and 783 pixels": (422, f"label,{','.join(f'p{i}' for i in range(783))}\n{ROW}".encode(), "header"),
    "783 columns": (422, ROW[2:].encode(), "783 columns"),
}


@pytest.mark.parametrize("path", ["/classify", "/rotate?theta=10"])
@pytest.mark.parametrize("name", INVALID_BODIES)
def test_invalid_bodies(post_invalid, name, path):
    status, body, cause = INVALID_BODIES[name]
    message = post_invalid(status, body, path)
    assert cause in message
    assert "secret" not in message


@pytest.mark.parametrize(
    "path,status,cause",
    [
        ("/classify?topk=2", 422, "top_k"),
        ("/classify?top_k=0", 422, "top_k"),
        ("/classify?top_k=1&top_k=2", 422, "twice"),
        ("/classify?max_tilt=nan", 422, "max_tilt"),
        ("/classify?max_tilt=-1", 422, "max_tilt"),
        ("/classify?preprocess=yes", 422, "'auto' or 'none'"),
        ("/classify?model=other", 404, "mnist"),
        ("/rotate", 422, "theta"),
        ("/rotate?theta=nan", 422, "finite"),
        ("/rotate?theta=1e999", 422, "finite"),
        ("/predict", 404, "/classify"),
    ],
)
def test_invalid_parameters(post_invalid, path, status, cause):
    assert cause in post_invalid(status, dump_image(SEVEN), path)


def test_preprocess_none_requires_model_size_and_range(post_invalid):
    assert "28×28 or 14×14" in post_invalid(
        422, dump_image(render_mask(draw_digit_mask("7"))), "/classify?preprocess=none"
    )
    assert "0–255" in post_invalid(422, dump_npy(SEVEN - 0.5), "/classify?preprocess=none")


@pytest.mark.parametrize("count,invalid_index", [(3, 1), (3000, 2500)])
def test_batch_error_reports_image_index(post_invalid, count, invalid_index):
    stack = np.stack([SEVEN] * count).astype(np.float32)
    stack[invalid_index, 0, 0] = np.inf
    assert post_invalid(422, dump_npy(stack)).startswith(f"Image {invalid_index}: ")
    assert post_invalid(422, {"images": [SEVEN.tolist()] * invalid_index + ["?"]}).startswith(
        f"Image {invalid_index}: "
    )


def test_invalid_multipart_forms(client):
    response = client.post("/classify", files=[("a", dump_image(SEVEN)), ("b", INVALID_BODIES["truncated PNG"][1])])
    assert response.json()["error"].startswith("Image 1: ")
    assert response.headers["X-Image-Index"] == "1"
    response = client.post("/classify", files={"a": dump_image(SEVEN)}, data={"max_tilt": "30"})
    assert "query string" in response.json()["error"]


def test_limits_are_checked_before_allocation():
    with (
        launch_server(workers=1, max_body_mib=1, max_json_mib=0.1, max_images=5) as server,
        server.create_client() as client,
    ):
        with server.connect() as connection:  # No body is sent at all.
            connection.sendall(b"POST /classify HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999999\r\n\r\n")
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
        oversized = [
            {"content": (bytes(2**16) for _ in range(40))},
            {"content": gzip.compress(bytes(2**24)), "headers": {"content-encoding": "gzip"}},
            {"json": {"image": [0] * 250_000}},
            {"json": {"images": [SEVEN.tolist()] * 6}},
            {"content": dump_npy(np.stack([SEVEN] * 6))},
            {"content": f"{ROW}\n" * 6},
            {"files": [("a", dump_image(SEVEN))] * 6},
        ]
        assert [client.post("/classify", **request).status_code for request in oversized] == [413] * len(oversized)
        assert client.post("/classify", content=f"{ROW}\n" * 5).status_code == 200
