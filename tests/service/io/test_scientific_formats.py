"""Microscopy and phone formats keep all their channels and their bit depth."""

import errno
import io
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from starlette.requests import Request

import so2net
from so2net.errors import So2netError
from so2net.io import pillow_formats
from so2net.io.arrays import compute_flat_shapes
from so2net.io.limits import UNLIMITED
from so2net.io.read import read_upload
from so2net.io.upload import decode_images
from so2net.preprocessing.conversion import convert_images
from so2net.preprocessing.settings import Normalization
from so2net.server.gateway import create_error_response
from support import servers
from support.drawing import (
    draw_digit_mask,
    draw_small_digit,
    dump_image,
    dump_npy,
    dump_tiff,
    render_mask,
    simulate_photo,
)

MASK = draw_digit_mask("7", (60, 50))
DIM = np.rint(20 + 200 * MASK).astype(np.uint16)
# A drawn 7 of 96×64 pixels, stored on its side with an orientation.
HEIC = Path(__file__).with_name("seven.heic").read_bytes()


def decode_file(file, channels=1):
    [source] = read_upload(file, compute_flat_shapes(32, channels), UNLIMITED).sources
    return decode_images(source, full_resolution=True)


def generate_pixels(channels, dtype):
    return (np.random.default_rng(channels).random((50, 60, channels)) * 60_000).astype(dtype)


def to_channels_first(image):
    return image.transpose(2, 0, 1)


LAYOUTS = {
    "interleaved": lambda image: dump_tiff(image, photometric="minisblack", planarconfig="contig"),
    "planar": lambda image: dump_tiff(to_channels_first(image), photometric="minisblack", planarconfig="separate"),
    "OME": lambda image: dump_tiff(
        to_channels_first(image), ome=True, photometric="minisblack", metadata={"axes": "CYX"}
    ),
    "pages": lambda image: dump_tiff(to_channels_first(image), photometric="minisblack", metadata=None),
    "NumPy's, channels last": dump_tiff,
    "tiles, LZW, big-endian": lambda image: dump_tiff(image, tile=(16, 16), compression="lzw", byteorder=">"),
    "BigTIFF, Deflate": lambda image: dump_tiff(image, bigtiff=True, compression="zlib"),
}


@pytest.mark.filterwarnings("ignore:.*are stored as RGB")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "float32", "float64"])
def test_tiff_values_are_preserved(layout, channels, dtype):
    image = generate_pixels(channels, dtype)
    actual = decode_file(LAYOUTS[layout](image), channels)
    assert actual.dtype == dtype and np.array_equal(actual, image[None])


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_16_bit_png_values_are_preserved(channels):
    image = generate_pixels(channels, "uint16")
    file = cv2.imencode(".png", image[..., [2, 1, 0, 3][:channels] if channels > 1 else [0]])[1].tobytes()
    assert np.array_equal(decode_file(file), image[None])


SEVENS = {
    "dim 16-bit color TIFF": dump_tiff(np.dstack([DIM] * 3)),
    "dim 16-bit color PNG": cv2.imencode(".png", np.dstack([DIM] * 3))[1].tobytes(),
    "float64": dump_tiff(MASK),
    "signed": dump_tiff((2000 * MASK - 1000).astype(np.int16)),
    "the second of ImageJ's channels": dump_tiff(np.stack([0 * DIM, DIM]), imagej=True, metadata={"axes": "CYX"}),
    "white is zero": dump_tiff(200 * DIM, photometric="miniswhite"),
    "JPEG in a TIFF": dump_image(render_mask(MASK), "TIFF", compression="jpeg"),
    "fax": dump_image(render_mask(MASK).convert("1", dither=Image.Dither.NONE), "TIFF", compression="group4"),
    "HEIC": HEIC,
    "AVIF": dump_image(render_mask(MASK), "AVIF"),
    "PPM": dump_image(render_mask(MASK), "PPM"),
    "PGM": dump_image(DIM.astype(np.uint8), "PPM"),
    "12-bit PGM": b"P5\n# A camera\n60 50\n4095\n" + DIM.astype(">u2").tobytes(),
    "PGM as text": f"P2 60 50 255\n{' '.join(map(str, DIM.ravel()))}\n".encode(),
}


@pytest.mark.parametrize("name", SEVENS)
def test_digit_is_classified_in_each_format(classify, name):
    result = classify(SEVENS[name])
    assert (result["status"], result["label"]) == ("ok", "7") and abs(result["angle"]) < 25


@pytest.mark.parametrize("axes", ["ZYX", "TYX"])
def test_z_or_time_stack_is_a_batch(classify, client, axes):
    stack = np.stack([draw_digit_mask(digit, (50, 50)) * 999 for digit in "247"]).astype(np.uint16)
    file = dump_tiff(stack, imagej=True, metadata={"axes": axes})
    assert [item["label"] for item in classify(file)["predictions"]] == ["2", "4", "7"]
    rotated = tifffile.imread(io.BytesIO(client.post("/rotate?theta=90", content=file).content))
    assert np.array_equal(rotated, np.rot90(stack, axes=(1, 2)))


@pytest.mark.parametrize(
    "status,file,cause",
    [
        (422, dump_tiff(np.zeros((9, 20, 20), np.uint8), imagej=True, metadata={"axes": "CYX"}), "9 channels"),
        (413, dump_tiff(np.zeros((1025, 20, 20), np.uint8)), "1,024 images"),
        (415, dump_tiff(MASK * 1j), "complex"),
        (422, dump_tiff(MASK)[:5000], "cut off"),
        (422, dump_tiff(MASK * np.nan), "NaN"),
        (422, HEIC[:-100], "cut off"),
    ],
    ids=range(6),
)
def test_unreadable_file_error_states_the_cause(post_invalid, status, file, cause):
    assert cause in post_invalid(status, file)


def test_corrupt_heic_does_not_crash_the_server(client):
    for index in range(40, 480, 9):
        damaged = HEIC[:index] + b"\xff\xff\xff\x7f" + HEIC[index + 4 :]
        assert client.post("/classify", content=damaged).status_code in (200, 413, 422)


def rescale_image(image, **settings):
    converted = convert_images(np.atleast_3d(image)[None], Normalization(kind="frame", **settings), 1)
    return converted.images[0, ..., 0], bool(converted.out_of_range)


TWELVE_BITS = {"intensities": (0, 4095), "dimmest": 250}


@pytest.mark.parametrize("peak", [200, 255, 257, 258, 4095])
def test_intensity_scale_comes_from_the_model(peak):
    image, is_out_of_range = rescale_image(np.rint(MASK * peak).astype(np.uint16), **TWELVE_BITS)
    assert image.max() == pytest.approx(peak / 4095) and not is_out_of_range


@pytest.mark.parametrize("image", [MASK * 60_000, MASK, MASK * 4000 - 9000])
def test_out_of_range_values_are_flagged(image):
    assert rescale_image(image, **TWELVE_BITS)[1]


@pytest.mark.parametrize("outlier", [1.001, 1.4, 30, -0.01])
def test_outlier_pixel_does_not_change_the_scale(outlier):
    image = MASK.copy()
    image[0, 0] = outlier
    actual, is_out_of_range = rescale_image(image)
    assert actual[1:] == pytest.approx(MASK[1:], abs=1e-6) and not is_out_of_range


ROW = ",".join(map(str, draw_small_digit("7").ravel()))
HEADER = ",".join(f"pixel{i}" for i in range(784))


@pytest.mark.parametrize("missing", ["nan", "NA", "#N/A", ""])
@pytest.mark.parametrize("header,index", [([], 1), ([HEADER], 0), ([HEADER], 2)])
def test_csv_row_of_missing_values_is_reported(post_invalid, missing, header, index):
    rows = [ROW] * 3
    rows.insert(index, ",".join([missing] * 784))
    assert f"Line {len(header) + index + 1} " in post_invalid(422, "\n".join(header + rows).encode())


@pytest.mark.parametrize("missing", ["nan", "NA"])
def test_first_row_of_missing_values_is_not_a_header(post_invalid, missing):
    assert "Line 1 " in post_invalid(422, f"{','.join([missing] * 784)}\n{ROW}".encode())


def test_empty_csv_line_is_reported(post_invalid):
    assert "Line 3 " in post_invalid(422, f"{ROW}\n{ROW}\n\n{ROW}\n".encode())


def draw_wide_image():
    image = np.full((100, 300), 255, np.uint8)
    image[30:70, 10:50] = image[30:70, 250:290] = 0
    return image


def rotate_file(client, file, theta, **query):
    response = client.post("/rotate", params={"theta": theta, **query}, content=file)
    assert response.status_code == 200, response.text
    return decode_file(response.content)[0]


def test_canvas_expands_to_avoid_clipping(client):
    assert np.array_equal(rotate_file(client, dump_image(draw_wide_image()), 90)[..., 0], np.rot90(draw_wide_image()))
    assert (rotate_file(client, dump_image(draw_wide_image()), 50) < 128).sum() == pytest.approx(3200, rel=0.03)
    assert rotate_file(client, dump_image(draw_wide_image()), 90, expand="false").shape == (100, 300, 1)


@pytest.mark.parametrize(
    "image",
    [render_mask(draw_digit_mask("7", (300, 200), scale=0.7)), simulate_photo(draw_digit_mask("7", scale=0.7))],
)
def test_canvas_does_not_expand_for_background(client, image):
    assert rotate_file(client, dump_image(image), 40).shape[1::-1] == image.size
    assert rotate_file(client, dump_image(image), 40, expand="true").shape[0] > 1.3 * image.height


def test_arrays_expand_only_on_request(client):
    for query, shape in ({}, (100, 300)), ({"expand": "true"}, (300, 100)):
        response = client.post("/rotate", params={"theta": 90, **query}, content=dump_npy(draw_wide_image()))
        assert np.load(io.BytesIO(response.content)).shape == shape
    assert so2net.load().rotate(Image.fromarray(draw_wide_image()), 90).size == (100, 300)


@pytest.mark.parametrize("channels,dtype", [(1, "uint16"), (3, "uint16"), (5, "uint16"), (1, "float64"), (2, "int32")])
def test_rotation_keeps_depth_and_channels(client, tmp_path, channels, dtype):
    image = generate_pixels(channels, dtype)
    file = dump_tiff(image.squeeze())
    assert np.array_equal(rotate_file(client, file, 90), np.rot90(image))
    interpolated = rotate_file(client, file, 20)
    assert (interpolated.dtype, interpolated.shape[2]) == (dtype, channels) and len(np.unique(interpolated)) > 1000
    if channels == 5:
        (tmp_path / "in.tif").write_bytes(file)
        assert "Use .tif" in servers.run_cli("rotate", "in.tif", "--theta", 90, "-o", "out.png", cwd=tmp_path).stderr
        servers.run_cli("rotate", "in.tif", "--theta", 90, "-o", "out.tif", cwd=tmp_path)
        assert np.array_equal(decode_file((tmp_path / "out.tif").read_bytes())[0], np.rot90(image))


@pytest.mark.parametrize("exception", [MemoryError(), OSError(errno.EMFILE, "Too many open files")])
@pytest.mark.parametrize("format_name", ["JPEG", "BMP"])
def test_resource_exhaustion_is_not_an_input_error(monkeypatch, exception, format_name):
    def raise_exception(*_):
        raise exception

    monkeypatch.setattr(pillow_formats, "extract_pixels", raise_exception)
    monkeypatch.setattr(pillow_formats.imagecodecs, "jpeg8_decode", raise_exception)
    with pytest.raises(So2netError, match="ran out") as raised:
        decode_file(dump_image(render_mask(MASK), format_name))
    assert raised.value.status == create_error_response(Request({"type": "http"}), exception).status_code == 503


@pytest.mark.parametrize("format_name,options", [("PNG", {}), ("GIF", {}), ("TIFF", {"compression": "group4"})])
def test_large_valid_image_emits_no_warning(format_name, options):
    file = dump_image(Image.new("1", (10_000, 10_000)), format_name, **options)
    with warnings.catch_warnings(action="error"):
        assert decode_file(file).shape[1:3] == (10_000, 10_000)
