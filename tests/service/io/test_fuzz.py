"""Any input produces either a valid result or a So2netError."""

import base64
import contextlib
import json

import httpx
import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from so2net.errors import So2netError
from so2net.execution.operation import run_chunk
from so2net.io.limits import Limits
from so2net.io.read import read_upload
from so2net.io.upload import MediaType, decode_images
from so2net.io.write import Writer
from so2net.tasks.classification.classify import Classify
from so2net.tasks.rotation.rotate import Rotate
from support.drawing import draw_digit_mask, draw_small_digit, dump_image, dump_npy, dump_tiff, halve_image, render_mask

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:::PIL")

TINY = halve_image(draw_small_digit("7"))
IMAGE = render_mask(draw_digit_mask("7", (40, 30)))
BILEVEL = IMAGE.convert("1", dither=Image.Dither.NONE)
FORM = httpx.Request(
    "POST", "/", files={"a": dump_image(TINY)}, headers={"content-type": "multipart/form-data; boundary=x"}
)
SEEDS = [
    *(dump_image(IMAGE, format_name) for format_name in ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")),
    dump_image(TINY.astype(np.uint16)),
    dump_image(TINY.astype(np.float32), "TIFF"),
    dump_tiff(np.stack([TINY] * 2).astype(np.uint16), imagej=True, metadata={"axes": "CYX"}),
    dump_tiff(np.stack([TINY] * 5), compression="lzw", ome=True, metadata={"axes": "ZYX"}),
    dump_image(IMAGE, "TIFF", save_all=True, append_images=[BILEVEL.rotate(90, expand=True)], dpi=(204, 98)),
    dump_image(BILEVEL, "TIFF", compression="group4", save_all=True, append_images=[BILEVEL]),
    *(
        dump_image(IMAGE, format_name, save_all=True, append_images=[IMAGE.rotate(9)])
        for format_name in ("GIF", "PNG", "WEBP")
    ),
    dump_image(IMAGE.convert("P", dither=Image.Dither.NONE), dpi=(300, 150), transparency=100),
    b"P2 3 2 15\n0 4 9 15 9 4",
    dump_npy(TINY),
    dump_npy(np.stack([TINY] * 2) / 255),
    json.dumps({"images": [TINY.tolist(), base64.b64encode(dump_image(TINY)).decode()]}).encode(),
    "\n".join(",".join(map(str, row)) for row in TINY).encode(),
    ("label," + ",".join(f"p{i}" for i in range(196)) + "\n7," + ",".join(map(str, TINY.ravel()))).encode(),
    FORM.read(),
]


LIMITS = Limits(image_pixels=200_000)
RECOGNIZED_IMAGES = set()


def check_body(model, body):
    operations, key = [Rotate(model, 30, interpolation="nearest"), Rotate(model, 0)], None
    with contextlib.suppress(So2netError):
        upload = read_upload(body, model.flat_shapes, LIMITS)
        stacks = [decode_images(source, full_resolution=False) for source in upload.sources]
        # Recognition is slow, and many mutations decode to the same pixels.
        key = hash(tuple((stack.shape, stack.dtype, type(stack), stack.tobytes()) for stack in stacks))
        if key not in RECOGNIZED_IMAGES:
            operations[1] = Rotate(model, "upright")
            check_classification(Classify(model, include_input=True), upload)
    for operation in operations:
        with contextlib.suppress(So2netError):
            check_rotation(operation, operation.read_upload(body, LIMITS))
    RECOGNIZED_IMAGES.add(key)  # Only after success, so that Hypothesis can reproduce a failure.


def check_classification(operation, upload):
    for chunk in upload.split_chunks():
        predictions = json.loads(orjson.dumps(run_chunk(operation, chunk, is_batch=upload.is_batch)))
        assert all(0 <= prediction["confidence"] <= 1 for prediction in predictions)


def check_rotation(operation, upload):
    for chunk in upload.split_chunks():
        results = run_chunk(operation, chunk, is_batch=upload.is_batch)
        assert all(np.isfinite(result.pixels).all() for result in results)
        for media_type in MediaType:
            with contextlib.suppress(So2netError):
                writer = Writer(upload, media_type)
                assert b"".join(writer.assemble_body([writer.encode_chunk(chunk.sources, results)]))


fragments = st.binary(max_size=4) | st.sampled_from(
    [b"\xff\xff\xff\x7f", b"\r\n", b'"', b",", b"[", b"-", b"e99", b";"]
)
edits = st.lists(st.tuples(st.integers(0, 200) | st.integers(0, 5000), st.integers(0, 4), fragments), max_size=4)


@pytest.mark.parametrize("seed", range(len(SEEDS)))
@given(edits=edits, overwrite=st.booleans())
def test_corrupt_files(mnist, seed, edits, overwrite):
    body = bytearray(SEEDS[seed])
    for position, length, replacement in edits:
        position %= len(body)
        body[position : position + (len(replacement) if overwrite else length)] = replacement
    check_body(mnist, bytes(body))


numbers = (
    arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes()
)
sizes = st.sampled_from([0, 1, 2, 3, 4, 14, 21, 28, 50])


@given(arrays.arrays(numbers, st.lists(sizes, max_size=3).map(tuple)))
def test_any_array(mnist, array):
    check_body(mnist, dump_npy(array))


@given(
    size=st.tuples(st.integers(1, 420), st.integers(1, 420)),
    background=st.integers(0, 255),
    boxes=st.lists(
        st.tuples(*[st.integers(0, 420)] * 2, *[st.sampled_from([1, 2, 9, 60, 420])] * 2, st.integers(0, 255))
    ),
    channels=st.sampled_from([1, 3, 4]),
)
def test_any_arrangement_of_rectangles(mnist, size, background, boxes, channels):
    image = np.full((*size, channels), background, np.uint8)
    for y, x, height, width, value in boxes:
        image[y % size[0] :, x % size[1] :][:height, :width] = value
    [prediction] = Classify(mnist)(image[None])
    assert 0 <= prediction["confidence"] <= 1


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner))


@given(st.sampled_from(["image", "images"]), values)
def test_any_json(mnist, key, value):
    check_body(mnist, json.dumps({key: value}).encode())


@given(st.text('0123456789,,,;\t\r\n" .-#ex\x0b\u0663'))
def test_any_text(mnist, text):
    check_body(mnist, text.encode())
