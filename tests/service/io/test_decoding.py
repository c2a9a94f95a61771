"""The pages of a TIFF, its photometric interpretations, Netpbm's maxval, and the isolation of the HEIC decoder."""

import base64
import io
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from so2net.errors import UnsupportedFormatError
from so2net.io import heic
from so2net.io.files import open_image_file
from so2net.io.limits import UNLIMITED
from so2net.io.read import OPTION_NAMES
from so2net.tasks.queries import ClassifyQuery, DetectQuery, RotateQuery
from support.drawing import draw_digit_mask, dump_image, dump_tiff, render_mask

HEIC = Path(__file__).with_name("seven.heic").read_bytes()


def decode_pages(content, **options):
    return [image for file in open_image_file(content, UNLIMITED) for image in file.decode(None, **options)]


def write_pages(pages):
    """Each page is an image and its options for Pillow."""
    stream = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(stream, new=True) as writer:
        for image, options in pages:
            image.save(writer, "TIFF", **options)
            writer.newFrame()
    return stream.getvalue()


ENCODINGS = [("L", "raw"), ("RGB", "tiff_lzw"), ("RGB", "jpeg"), ("1", "group4"), ("1", "group3"), ("P", "packbits")]


@given(st.lists(st.tuples(st.sampled_from([(64, 48), (48, 64), (20, 20)]), st.sampled_from(ENCODINGS)), min_size=1))
def test_page_order_is_preserved_for_any_size_and_compression(pages):
    images = [
        render_mask(draw_digit_mask(str(index % 10), size)).convert(mode, dither=Image.Dither.NONE)
        for index, (size, (mode, _)) in enumerate(pages)
    ]
    content = write_pages((image, {"compression": page[1][1]}) for image, page in zip(images, pages, strict=True))
    for actual, expected in zip(decode_pages(content), images, strict=True):
        assert abs(actual[..., 0] - np.asarray(expected.convert("L"), float)).mean() < 4


def test_each_page_has_its_own_orientation():
    image = Image.fromarray(np.arange(400, dtype=np.uint8).reshape(20, 20))
    first, second = decode_pages(write_pages([(image, {}), (image, {"tiffinfo": {274: 3}})]))
    assert np.array_equal(first[::-1, ::-1], second)


@pytest.mark.parametrize("options", [{}, {"ome": True}, {"bigtiff": True, "byteorder": ">"}])
@pytest.mark.parametrize("metadata", [None, {}])
def test_pages_of_four_sizes_are_a_batch_of_four(classify, client, options, metadata):
    stream = io.BytesIO()
    with tifffile.TiffWriter(stream, **options) as writer:
        for digit, size in zip("2347", [300, 60, 128, 128], strict=True):
            writer.write(np.asarray(render_mask(draw_digit_mask(digit, (size, size)))), metadata=metadata)
        if not options:
            writer.write(np.zeros((16, 16, 3), np.uint8), subfiletype=tifffile.FILETYPE.REDUCEDIMAGE, metadata=metadata)
    for body in stream.getvalue(), {"image": base64.b64encode(stream.getvalue()).decode()}:
        assert [item["label"] for item in classify(body)["predictions"]] == list("2347")
    assert [item["text"] for item in client.post("/detect", content=stream.getvalue()).json()["predictions"]] == [
        *"2347"
    ]


def test_fax_pages_are_not_read_as_color_channels():
    page = render_mask(draw_digit_mask("7")).convert("1")
    content = dump_image(page, "TIFF", compression="group4", save_all=True, append_images=[page] * 2)
    assert len(open_image_file(content, UNLIMITED, model_channels=3)) == 3


@pytest.mark.parametrize(
    "dtype,white", [("u1", 255), ("u2", 65_535), ("f4", 1), ("f4", 255), ("f8", 1000), ("i2", 255)]
)
def test_miniswhite_inverts_the_gray_values_and_not_alpha(dtype, white):
    gray = (np.linspace(0, 1, 400).reshape(20, 20) * white).astype(dtype)
    assert np.array_equal(decode_pages(dump_tiff(gray, photometric="miniswhite"))[0][..., 0], white - gray)
    pixels = np.dstack([gray, gray.T])
    [image] = decode_pages(dump_tiff(pixels, photometric="miniswhite", extrasamples=["unassalpha"], metadata=None))
    assert np.array_equal(image, np.dstack([white - gray, gray.T]))


@pytest.mark.parametrize("dtype,white", [("u1", 255), ("u2", 65_535), ("f4", 1)])
@pytest.mark.parametrize("photometric,color", [("rgb", [1, 0.6, 0.2]), ("minisblack", [0.8])])
def test_premultiplied_alpha_is_converted_to_straight(dtype, white, photometric, color):
    alpha = np.tile([0, 0.4, 0.8, 1], (20, 5))[..., None]
    pixels = (np.dstack([alpha * color, alpha]) * white).astype(dtype)
    [image] = decode_pages(dump_tiff(pixels, photometric=photometric, extrasamples=["assocalpha"]))
    assert abs(image / white - np.dstack([(alpha > 0) * color, alpha])).max() < 0.01


@given(
    maxval=st.integers(1, 65_535) | st.sampled_from([1, 15, 255, 256, 1023, 65_535]),
    magic=st.sampled_from(["P2", "P3", "P5", "P6"]),
    ending=st.sampled_from([b"", b"\n", b"\r\n"]),
)
def test_netpbm_is_scaled_by_its_maxval(maxval, magic, ending):
    values = np.linspace(0, maxval, 6 * (3 if magic in ("P3", "P6") else 1)).astype(">u2" if maxval > 255 else "u1")
    raster = " ".join(map(str, values)).encode() + ending if magic in ("P2", "P3") else values.tobytes()
    content = f"{magic}\n# comment\n3 2\n{maxval}\n".encode() + raster
    [image] = decode_pages(content)
    assert image.ravel() / np.iinfo(image.dtype).max == pytest.approx(values / maxval, abs=1 / 255)
    assert maxval < 256 or np.array_equal(decode_pages(content, keep_raw_values=True)[0].ravel(), values)


@pytest.mark.parametrize("content", [b"P1 2 1 0 1", b"P1\n2 1\n01\n", b"P4 2 1\n\x40"])
def test_pbm(content):
    assert decode_pages(content)[0].ravel().tolist() == [255, 0]


def test_heic_decoder_inherits_no_secrets(monkeypatch, tmp_path):
    (script := tmp_path / "decoder.py").write_text(
        f"import os, runpy\nopen({str(tmp_path / 'environment')!r}, 'w').write(repr(os.environ))\n"
        f"runpy.run_path({str(heic._DECODER)!r}, run_name='__main__')"
    )
    monkeypatch.setattr(heic, "_DECODER", script)
    monkeypatch.setenv("SO2NET_API_KEY", "hunter2")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    assert decode_pages(HEIC)[0].shape[:2] == (64, 96)
    assert "hunter2" not in (tmp_path / "environment").read_text()


def test_heic_error_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnsupportedFormatError, match=r"\[heic\]"):
        decode_pages(HEIC)


def test_options_in_form_fields_are_rejected(client):
    assert {name for query in (ClassifyQuery, DetectQuery, RotateQuery) for name in query.model_fields} == OPTION_NAMES
    response = client.post(
        "/detect", files={"file": dump_image(render_mask(draw_digit_mask("7")))}, data={"layout": "scattered"}
    )
    assert response.status_code == 422 and "?layout=" in response.text
