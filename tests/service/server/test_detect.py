import base64
import copy
import io
import re
import threading
import tracemalloc

import hypothesis
import numpy as np
import pytest
from fastapi.testclient import TestClient
from hypothesis import strategies
from PIL import Image, ImageDraw, ImageOps

import so2net
from so2net.io.original import SourceImage
from so2net.preprocessing.settings import Normalization
from so2net.server.app import App
from so2net.server.worker import Worker
from so2net.settings import Settings
from so2net.tasks.angles import round_angle
from so2net.tasks.detection.detect import Detect
from so2net.tasks.numbers.heuristics.writing import find_writing
from support.drawing import (
    DIGITS,
    draw_digit_mask,
    draw_small_digit,
    dump_image,
    dump_npy,
    generate_scribbles,
    render_mask,
    simulate_photo,
)
from support.pages import (
    compose_page,
    compose_row,
    compose_sheet,
    draw_garments,
    draw_number,
    draw_printed_text,
    draw_tray,
    rotate_mask,
)

TEXT = "4096\n1573\n28"


@pytest.fixture(scope="module")
def detect(client):
    def post_image(image, **query):
        body = image if isinstance(image, bytes) else dump_image(image)
        response = client.post("/detect", params=query, content=body)
        assert response.status_code == 200, response.text
        return response.json()

    return post_image


def draw_mask(callback, size=(100, 100)):
    canvas = Image.new("L", size)
    callback(ImageDraw.Draw(canvas))
    return np.asarray(canvas) / 255


@pytest.mark.parametrize("degrees", [0, 31, 90, 143, 180, -70])
def test_a_page_is_read_in_order_at_any_angle(detect, degrees):
    result = detect(simulate_photo(rotate_mask(draw_number(TEXT), degrees)))
    assert result["text"] == TEXT
    assert round_angle(result["angle"] - degrees) == pytest.approx(0, abs=5)
    assert result["counts"] == dict.fromkeys(DIGITS, 1)
    assert [(item["line"], item["label"]) for item in result["objects"]] == [
        (index, digit) for index, line in enumerate(TEXT.split()) for digit in line
    ]


def test_page_angle_distinguishes_6_from_9(detect):
    """The 6 is the mask of the 9, rotated by 180°."""
    nine = draw_digit_mask("9", (80, 80))
    row = compose_row(
        [draw_digit_mask("4", (80, 80)), nine, draw_digit_mask("7", (80, 80)), nine[::-1, ::-1]], [20] * 3
    )
    assert [detect(render_mask(np.rot90(row, k)))["text"] for k in range(4)] == ["4976"] * 4


def test_scattered_digits_each_have_their_own_angle(detect):
    angles = {"2": 170, "3": -80, "4": 50, "5": -140, "7": 100}
    masks = [
        (draw_digit_mask(digit, (90, 90), degrees=angle), (30 + 150 * i, 40))
        for i, (digit, angle) in enumerate(angles.items())
    ]
    image = render_mask(compose_page((780, 180), *masks))
    result = detect(image)
    assert result == detect(image, layout="scattered")
    assert (result["text"], result["angle"]) == ("23457", None)
    assert {item["label"]: item["angle"] for item in result["objects"]} == pytest.approx(angles, abs=25)
    assert sum(detect(image, layout="lines")["counts"].values()) < 5


def place_on_desk(page):
    photo = ImageOps.expand(page, 120, (95, 60, 35)).rotate(12, Image.Resampling.BICUBIC, fillcolor=(95, 60, 35))
    ImageDraw.Draw(photo).rounded_rectangle((photo.width - 260, 200, photo.width - 110, 520), 20, (15, 15, 18))
    return photo


@pytest.mark.parametrize(
    "render_page",
    [
        lambda mask: simulate_photo(mask, ruling=3),
        lambda mask: simulate_photo(mask, ruling=(0, 90)),
        lambda mask: place_on_desk(simulate_photo(mask)),
        lambda mask: simulate_photo(mask, color=(135, 135, 135), shadow=0.3),
        lambda mask: render_mask(mask, (235, 235, 225), (30, 65, 45)),
    ],
    ids=["ruled", "squared", "on a desk, with a phone", "pencil", "chalk"],
)
def test_text_is_independent_of_the_background(detect, render_page):
    mask = compose_page((900, 700), (draw_number(TEXT), (100, 120)))
    assert detect(dump_image(render_page(mask), "JPEG"))["text"] == TEXT


@pytest.mark.parametrize("background", [(235, 230, 220), (25, 25, 30)])
def test_strokes_of_several_colors_are_read(detect, background):
    page = np.full((500, 700, 3), background, float)
    for line, (text, color) in enumerate({"409": (230, 30, 30), "157": (30, 60, 220), "283": (30, 200, 40)}.items()):
        page += compose_page((700, 500), (draw_number(text), (100, 20 + 130 * line)))[..., None] * np.subtract(
            color, background
        )
    image = Image.fromarray(page.astype(np.uint8))
    assert detect(place_on_desk(image) if background[0] > 128 else image)["text"] == "409\n157\n283"


def test_line_on_the_image_edge_does_not_invert_polarity(detect):
    mask = compose_page(
        (340, 520),
        (draw_digit_mask("5", (240, 240), 0.1), (60, 20)),
        (draw_digit_mask("3", (240, 240), 0.1), (50, 270)),
    )
    mask[:3] = mask[-1:] = 1
    assert detect(render_mask(mask, (255, 255, 255), (0, 0, 0)))["text"] == "5\n3"


def test_noise_is_not_read(detect):
    assert detect(np.random.default_rng(0).integers(256, size=(300, 400), dtype=np.uint8))["objects"] == []


def test_digits_of_several_sizes_are_read(detect):
    mask = compose_page((900, 620), (draw_number("25", 220), (0, 0)), (draw_number("3847", 50), (90, 430)))
    assert detect(simulate_photo(mask))["text"] == "25\n3847"


def test_boxes_use_full_resolution_coordinates_after_exif_orientation(detect, classify):
    mask = compose_page((4000, 3000), (draw_number("2735", 50), (3000, 400)))
    exif = Image.Exif()
    exif[0x0112] = 6
    body = dump_image(np.rot90((220 - 170 * mask).astype(np.uint8)), "JPEG", exif=exif)
    result = detect(body)
    assert (result["text"], result["size"]) == ("2735", [4000, 3000])
    rows, columns = np.nonzero(mask > 0.5)
    boxes = np.array([item["box"] for item in result["objects"]])
    expected = columns.min(), rows.min(), columns.max(), rows.max()
    assert (*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)) == pytest.approx(expected, abs=8)
    assert classify(body)["objects"] == result["objects"]


DISCONNECTED_DIGITS = {
    "5": draw_mask(
        lambda draw: (
            draw.line([(46, 15), (78, 13)], 255, 6),
            draw.line([(34, 22), (33, 47)], 255, 6),
            draw.arc((22, 42, 72, 86), 230, 510, 255, 6),
        )
    ),
    "4": draw_mask(
        lambda draw: (draw.line([(36, 16), (24, 58), (52, 58)], 255, 6), draw.line([(63, 18), (61, 86)], 255, 6))
    ),
    "8": draw_mask(
        lambda draw: (draw.ellipse((34, 12, 68, 46), None, 255, 5), draw.ellipse((30, 50, 70, 88), None, 255, 5))
    ),
}


@pytest.mark.parametrize("digit", DISCONNECTED_DIGITS)
def test_disconnected_strokes_are_merged(detect, classify, digit):
    row = compose_row(
        [draw_digit_mask("2", (100, 100)), DISCONNECTED_DIGITS[digit], draw_digit_mask("3", (100, 100))], [25, 25]
    )
    assert detect(render_mask(rotate_mask(row, 60)))["text"] == f"2{digit}3"
    prediction = classify(dump_image(render_mask(np.pad(DISCONNECTED_DIGITS[digit], 20))))
    assert (prediction["status"], prediction["label"]) == ("ok", digit)


@pytest.mark.parametrize("text", ["42", "308", "5736"])
@pytest.mark.parametrize("degrees", [0, 120])
def test_touching_digits_are_split(detect, classify, text, degrees):
    image = render_mask(rotate_mask(draw_number(text, 100, gap=0), degrees))
    assert detect(image)["text"] == text
    assert classify(dump_image(image))["status"] == "several"


def test_digits_that_touch_at_two_points_are_split(detect):
    images = (render_mask(rotate_mask(draw_number("5620", 100, gap=0), degrees)) for degrees in (0, 120))
    assert [detect(image)["text"] for image in images] == ["5620"] * 2


def test_words_and_scribbles_are_unfamiliar_and_not_counted(detect):
    scribble = 1 - np.asarray(list(generate_scribbles(3))[2].resize((120, 120))) / 255
    mask = compose_page(
        (760, 420),
        (draw_printed_text("Extra homework", 56), (40, 20)),
        (draw_number("2048\n573"), (20, 110)),
        (scribble, (560, 200)),
    )
    result = detect(simulate_photo(mask))
    assert (result["text"], sum(result["counts"].values())) == ("2048\n573", 7)
    unfamiliar = [item for item in result["objects"] if item["status"] == "unfamiliar"]
    assert len(unfamiliar) > 8 and max(item["confidence"] for item in unfamiliar) <= 0.5
    assert result["objects"][0]["line"] is None


def test_single_digit_is_read_and_blank_image_has_no_objects(detect):
    assert [detect(draw_small_digit(digit))["text"] for digit in DIGITS] == list(DIGITS)
    for blank in render_mask(np.zeros((300, 400))), simulate_photo(np.zeros((600, 800)), ruling=0):
        assert [detect(blank)[key] for key in ("text", "angle", "counts", "objects")] == ["", None, {}, []]


@pytest.mark.parametrize("seed", range(12))
def test_thick_scribble_is_not_several_digits(classify, seed):
    canvas = Image.new("L", (200, 200), 255)
    ImageDraw.Draw(canvas).line(np.random.default_rng(seed).uniform(35, 165, 30).tolist(), 0, 20, "curve")
    assert classify(dump_image(canvas))["status"] != "several"


@pytest.mark.parametrize("text", ["11", "111"])
def test_a_number_of_ones_is_several_digits(classify, text):
    assert classify(dump_image(render_mask(draw_number(text))))["text"] == text


def test_classify_returns_no_label_for_several_objects(detect, classify):
    body = dump_image(render_mask(draw_number("42")))
    result = classify(body, include="embedding")
    assert [result[key] for key in ("status", "label", "confidence", "angle", "top", "embedding", "text")] == [
        "several", None, 0, None, [], None, "42",
    ]  # fmt: skip
    assert result["objects"] == detect(body)["objects"]


@pytest.mark.parametrize("stray", [[(20, 250), (45, 262)], [(296, 60), (290, 240)], [(240, 40), (243, 44)]])
def test_single_digit_with_a_stray_stroke_is_one_object(classify, stray):
    mask = np.maximum(
        draw_digit_mask("3", (300, 300), 0.04, 0.7), draw_mask(lambda draw: draw.line(stray, 255, 7), (300, 300))
    )
    result = classify(dump_image(render_mask(mask)))
    assert (result["status"], result["label"], "objects" in result) == ("ok", "3", False)


def test_convex_objects_of_an_unknown_class_are_split_and_cropped(detect):
    centers = 100 + 100j, 130 + 100j, 400 + 300j, 400 + 353j, 500 + 90j
    result = detect(
        draw_tray([("oval", (120, 80, 30), center, 0) for center in centers]), model="fashion", include="crop"
    )
    positions = sorted(
        (item["center"] for item in result["objects"]), key=lambda position: (round(position[0], -1), position[1])
    )
    assert np.array(positions) @ [1, 1j] == pytest.approx(np.array(centers), abs=3)
    for item in result["objects"]:
        crop = np.asarray(Image.open(io.BytesIO(base64.b64decode(item["crop"]))))
        assert (crop[..., 2] < 130).sum() == pytest.approx(np.pi * 15 * 27, rel=0.1)  # One seed, without its neighbor.


@pytest.mark.parametrize("shape", [(40, 40, 1), (300, 701, 3)])
def test_canonical_orientation_is_invariant_to_90_degree_rotations(shape):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    first, *others = (
        SourceImage(np.rot90(image, k)).to_canonical_orientation().decode_full_resolution() for k in range(4)
    )
    assert all(np.array_equal(first, other) for other in others)
    assert any(np.array_equal(first, np.rot90(image, k)) for k in range(4))


def test_detected_labels_match_those_of_the_crops(detect, classify):
    crops = draw_garments()
    sheet = compose_sheet(crops, columns=2)[0]
    labels = [classify(dump_image(crop), model="fashion")["label"] for crop in crops]
    assert len(set(labels)) > 1
    assert [item["label"] for item in detect(sheet, model="fashion")["objects"]] == labels
    assert classify(dump_image(sheet), model="fashion")["status"] == "several"


def test_batches_and_python_api_match_single_requests(detect, client, server):
    images = [dump_image(render_mask(draw_number(text))) for text in ("42", "7", "305")]
    expected = [{key: value for key, value in detect(image).items() if key != "model"} for image in images]
    assert client.post("/detect", files=[("f", image) for image in images]).json()["predictions"] == expected
    for model in so2net.load("mnist"), so2net.Client(server.url):
        assert model.detect(images) == expected
    assert 'so2net_requests_total{route="/detect",status="200"}' in client.get("/metrics").text


def test_png_response_draws_the_boxes(detect, client):
    image, png = render_mask(draw_number("42")), {"Accept": "image/png"}
    annotated = np.asarray(
        Image.open(io.BytesIO(client.post("/detect", content=dump_image(image), headers=png).content))
    )
    assert annotated.shape == np.shape(image)
    for left, _, right, bottom in (item["box"] for item in detect(image)["objects"]):
        assert (np.ptp(annotated[bottom - 1, left:right], axis=1) > 100).all()
    assert client.post("/detect", content=dump_npy(np.zeros((2, 30, 30))), headers=png).status_code == 406


@pytest.mark.parametrize(
    ("query", "cause"),
    [("layout=rows", "layout"), ("model=fashion&layout=lines", "strokes model"), ("top_k=1", "top_k")],
)
def test_error_names_the_invalid_option(post_invalid, query, cause):
    assert cause in post_invalid(422, dump_image(draw_small_digit("7")), f"/detect?{query}")


def tile_digit(rows, columns):
    return np.tile(255 - draw_small_digit("3")[2:26, 2:26], (rows, columns))


def test_many_objects_are_counted_and_too_many_rejected(detect, post_invalid):
    assert detect(tile_digit(40, 40))["counts"] == {"3": 1600}
    assert "20,000" in post_invalid(413, dump_image(tile_digit(145, 145)), "/detect")


def test_a_long_strip_is_read(detect):
    assert detect(tile_digit(1, 900))["text"] == "3" * 900


def test_memory_is_bounded_for_hatching():
    hatched = np.uint8(255 * (np.add.outer(np.arange(1500), np.arange(1500)) % 6 > 1))
    tracemalloc.start()
    so2net.load("mnist").detect(hatched)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * hatched.size


def test_frame_model_is_rejected(mnist):
    frame_model = copy.copy(mnist)
    frame_model.manifest = mnist.manifest.model_copy(update={"normalization": Normalization(kind="frame")})
    with pytest.raises(so2net.So2netError, match="classifies whole images"):
        Detect(frame_model)


@pytest.mark.parametrize("path", ["/detect", "/classify"])
def test_small_image_is_searched_off_the_event_loop(monkeypatch, path):
    threads = []

    def record_thread(*args, **options):
        threads.append(threading.current_thread().name)
        return find_writing(*args, **options)

    monkeypatch.setattr("so2net.tasks.detection.detect.find_writing", record_thread)
    with TestClient(App(Worker.create_standalone(Settings(device="cpu")))) as local:
        assert local.post(path, content=dump_image(render_mask(draw_number("42", 30)))).json()["text"] == "42"
    assert [name.partition("-")[0] for name in threads] == ["ThreadPoolExecutor"]


@pytest.fixture(scope="module", params=["mnist", "fashion"])
def model(request):
    return so2net.load(request.param)


@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 2)
@hypothesis.given(
    strategies.tuples(strategies.integers(1, 72), strategies.integers(1, 72), strategies.sampled_from([1, 3, 4])),
    strategies.integers(1, 20),
    strategies.sampled_from([0.03, 0.3, 0.9]),
    strategies.sampled_from([1, 255, 65535, -3.5]),
)
def test_response_is_consistent_for_any_image(model, shape, block, density, white):
    height, width, _ = shape
    blocks = np.random.default_rng(block).random(shape) < density
    image = blocks.repeat(block, 0)[:height].repeat(block, 1)[:, :width] * np.float32(white)
    result = model.detect(image, include="crop")
    labels = [item["label"] for item in result["objects"] if item["status"] == "ok"]
    assert result["counts"] == {label: labels.count(label) for label in labels}
    line_ends_and_signs = r"\n|(-\.|[-+.,:/])(?=\d)"
    assert result["text"] is None or re.sub(line_ends_and_signs, "", result["text"]) == "".join(labels)
    for item in result["objects"]:
        (left, top, right, bottom), (x, y) = item["box"], item["center"]
        assert 0 <= left <= x <= right <= width and 0 <= top <= y <= bottom <= height
    assert model.classify(image)["status"] in ("ok", "blank", "several", "unfamiliar")
