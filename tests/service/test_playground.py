"""The playground, in real Chromium."""

import base64
import io
import json
import os
import re
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from so2net.bundle.storage import get_shipped_directory
from support.drawing import (
    STROKES,
    draw_digit_mask,
    draw_small_digit,
    dump_image,
    dump_tiff,
    generate_scribbles,
    render_mask,
)
from support.pages import compose_sheet, draw_garments, draw_number
from support.servers import SO2NET, launch_command, launch_server

expect.set_options(timeout=30_000)

MOBILE = {"viewport": {"width": 390, "height": 720}, "has_touch": True, "is_mobile": True}
with_mouse_and_touch = pytest.mark.parametrize("has_touch", [False, True], ids=["mouse", "touch"])


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser):
    errors = []

    def open_url(server, path="/", **options):
        page = browser.new_context(**options).new_page()
        page.on("pageerror", errors.append)
        external_urls = re.compile(
            f"^(?!.*{re.escape(server.url)})"
        )  # Unlike a callable, this is matched in the driver.
        page.route(external_urls, lambda route: (errors.append(route.request.url), route.abort()))
        page.goto(server.url + path)
        return page

    yield open_url
    for context in browser.contexts:
        context.close()
    assert not errors


def wait_until_idle(page):
    expect(page.locator("#prediction")).to_have_attribute("aria-busy", "false")


def wait_for_angle(page):
    """Waits until no update is in flight, and returns the displayed angle in degrees."""
    wait_until_idle(page)
    return int(re.match(r"-?\d+", page.inner_text("#angle"))[0])


def test_draw_rotate_and_set_upright(open_page, server):
    page = open_page(server)
    box = page.locator("#pad").bounding_box()
    for index, (x, y) in enumerate(STROKES["2"][0][::3] + STROKES["2"][0][-2:]):
        page.mouse.move(box["x"] + x / 100 * box["width"], box["y"] + y / 100 * box["height"])
        if index == 0:
            page.mouse.down()
    expect(page.locator("#label")).to_have_text("2")  # The button is still down.
    page.mouse.up()
    angle = wait_for_angle(page)

    dial = page.locator("#dial").bounding_box()
    page.mouse.click(dial["x"] + 10, dial["y"] + dial["height"] / 2)
    expect(page.locator("#theta")).to_have_text("Rotated 90°")
    assert wait_for_angle(page) == pytest.approx(angle + 90, abs=1)
    assert page.inner_text("#label") == "2"
    page.click("#upright")
    expect(page.locator("#theta")).to_have_text("Rotated 0°")
    assert abs(wait_for_angle(page)) <= 2

    page.click("text=14×14")
    wait_for_angle(page)
    prediction = json.loads(subprocess.run(page.inner_text("#curl"), shell=True, capture_output=True).stdout)
    assert (prediction["label"], prediction["route"]) == ("2", "coupled")
    assert page.locator("#basis").evaluate("image => image.naturalWidth") > 0
    page.select_option("#model", "fashion")
    expect(page.locator("#bars")).to_contain_text("Sneaker")


def test_keyboard_only_operation(open_page, server):
    page = open_page(server)
    expect(page.locator("#example")).to_be_enabled()
    page.locator("#example").press("Enter")
    expect(page.locator("#label")).to_have_text("7")
    angle = wait_for_angle(page)
    for key in "Tab", "Tab", "Tab", "Tab", "PageUp", "ArrowLeft":
        page.keyboard.press(key)
    expect(page.locator("#dial")).to_have_attribute("aria-valuenow", "50")
    assert wait_for_angle(page) == pytest.approx(angle + 50, abs=3)


def test_a_curled_nine_stays_a_nine_on_the_dial_and_a_scribble_is_unfamiliar(open_page, server):
    page = open_page(server)
    page.evaluate(
        DISPATCH_FILE_EVENT,
        ["drop", base64.b64encode(dump_image(render_mask(draw_digit_mask("6", degrees=180)))).decode()],
    )
    expect(page.locator("#label")).to_have_text("9")
    page.locator("#dial").press("ArrowRight")
    wait_for_angle(page)
    assert page.inner_text("#label") == "9"
    page.evaluate(DISPATCH_FILE_EVENT, ["drop", base64.b64encode(dump_image(next(generate_scribbles(1)))).decode()])
    expect(page.locator("#confidence")).to_contain_text("Unfamiliar")


DISPATCH_FILE_EVENT = """([kind, encoded]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0))], "a.png"));
  const Kind = kind === "drop" ? DragEvent : ClipboardEvent;
  document.dispatchEvent(new Kind(kind, {dataTransfer: data, clipboardData: data}));
}"""


def test_files_are_dropped_pasted_and_photographed(open_page, server):
    page = open_page(server)
    for kind, digit in ("drop", "3"), ("paste", "4"):
        page.evaluate(
            DISPATCH_FILE_EVENT, [kind, base64.b64encode(dump_image(render_mask(draw_digit_mask(digit)))).decode()]
        )
        expect(page.locator("#label")).to_have_text(digit)
    page.set_input_files(
        "#camera",
        {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": dump_image(render_mask(draw_digit_mask("5")), "JPEG")},
    )
    expect(page.locator("#label")).to_have_text("5")
    page.evaluate(DISPATCH_FILE_EVENT, ["drop", "AAAA"])
    expect(page.locator("#error")).to_contain_text("That is not an image")


def test_mobile_dark_mode_with_an_api_key_and_html_in_labels(open_page, tmp_path):
    manifest = shutil.copytree(get_shipped_directory() / "mnist", tmp_path / "it's") / "manifest.json"
    html_labels = [f"<img src=x onerror=alert({digit})>" for digit in range(10)]
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"labels": html_labels}))
    with launch_server("--models", tmp_path, workers=1, api_key="sesame") as server:
        page = open_page(
            server, viewport={"width": 360, "height": 740}, has_touch=True, is_mobile=True, color_scheme="dark"
        )
        for key in "wrong", "\N{LEFT SINGLE QUOTATION MARK}sesame", "sesame":
            page.fill("#key", key)
            page.press("#key", "Enter")
            wait_until_idle(page)
            message = page.get_by_text("The API key is incorrect")
            expect(message).to_be_visible(visible=key != "sesame")
            if key != "sesame":
                field = page.locator("#key").bounding_box()
                assert 0 <= message.bounding_box()["y"] - field["y"] - field["height"] < 20
        box, touches = page.locator("#pad").bounding_box(), page.context.new_cdp_session(page)
        for index, (x, y) in enumerate(STROKES["7"][0]):
            finger = {"x": box["x"] + x / 100 * box["width"], "y": box["y"] + y / 100 * box["height"]}
            touches.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if index else "touchStart", "touchPoints": [finger]}
            )
        expect(page.locator("#label")).to_have_text(html_labels[7])
        assert page.locator("#prediction img").count() == 0
        assert "sesame" not in page.inner_text("#curl")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 27)"


def drop_file(page, content):
    page.evaluate(DISPATCH_FILE_EVENT, ["drop", base64.b64encode(content).decode()])


def to_viewport(page, points):
    """Converts `points` from percentages of the pad's size to viewport coordinates."""
    box = page.locator("#pad").bounding_box()
    return [{"x": box["x"] + x / 100 * box["width"], "y": box["y"] + y / 100 * box["height"]} for x, y in points]


def drag_mouse(page, points):
    first, *rest = to_viewport(page, points)
    page.mouse.move(**first)
    page.mouse.down()
    for point in rest:
        page.mouse.move(**point)
    page.mouse.up()


def draw_digit(page, digit):
    for stroke in STROKES[digit]:
        drag_mouse(page, stroke[:1] + stroke[1 :: len(stroke) // 15 + 1] + stroke[-1:])


def test_a_number_keeps_its_text_and_boxes_on_the_dial_and_is_saved_upright(open_page, server):
    page = open_page(server)
    drop_file(page, dump_image(render_mask(draw_number("4273")).rotate(40, expand=True, fillcolor="white")))
    expect(page.locator("#label")).to_have_text("4273")
    expect(page.locator("#confidence")).to_have_text("Several objects: 4 found")
    expect(page.locator("#pad-boxes text")).to_have_text(list("4273"))
    angle = wait_for_angle(page)
    page.locator("#dial").press("PageUp")
    assert wait_for_angle(page) == pytest.approx(angle + 45, abs=5)
    expect(page.locator("#model-input-boxes text")).to_have_text(list("4273"))
    page.click("#upright")
    expect(page.locator("#theta")).to_have_text("Rotated 0°")
    assert abs(wait_for_angle(page)) <= 5
    with page.expect_download() as download:
        page.click("#save")
    with server.create_client() as client:
        detection = client.post("/detect", content=download.value.path().read_bytes()).json()
    assert (download.value.suggested_filename, detection["text"]) == ("image.png", "4273")
    assert abs(detection["angle"]) <= 5


def test_a_tray_keeps_its_boxes_on_the_dial(open_page, server):
    page = open_page(server)
    page.select_option("#model", "fashion")
    drop_file(page, dump_image(compose_sheet(draw_garments(), columns=2)[0]))
    expect(page.locator("#confidence")).to_contain_text("Several objects: 4 found")
    expect(page.locator("#pad-boxes rect")).to_have_count(4)
    page.locator("#dial").press("PageUp")
    expect(page.locator("#theta")).to_have_text("Rotated 45°")
    wait_until_idle(page)
    expect(page.locator("#model-input-boxes rect")).to_have_count(4)


def test_a_curled_nine_shows_both_alternatives_and_the_switch_reorders_them(open_page, server):
    page = open_page(server)
    drop_file(page, dump_image(render_mask(draw_digit_mask("6", degrees=180))))
    expect(page.locator("#alternatives")).to_have_text("9 upright, or 6 upside down")
    page.check("#any-angle")
    expect(page.locator("#alternatives")).to_have_text("6 upside down, or 9 upright")
    expect(page.locator("#curl")).to_contain_text("max_tilt=180")
    drop_file(page, dump_image(render_mask(draw_digit_mask("3"))))
    expect(page.locator("#label")).to_have_text("3")
    expect(page.locator("#alternatives")).to_be_empty()


def test_each_model_has_examples_of_its_own_kind(open_page, server):
    page = open_page(server)
    for model, labels in ("mnist", ["7", "2", "427", "3", "5"]), ("fashion", ["T-shirt/top", "Trouser", "Dress"]):
        page.select_option("#model", model)
        for label in labels:
            page.click("#example")
            expect(page.locator("#label")).to_have_text(label)
            expect(page.locator("#confidence")).not_to_contain_text("Unfamiliar")
    expect(page.locator("#model-description")).to_contain_text("Garments")


def test_a_bundle_exposes_only_its_own_example_images(open_page, tmp_path):
    for name in "empty", "populated":
        manifest = shutil.copytree(get_shipped_directory() / "mnist", tmp_path / "models" / name) / "manifest.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"labels": list("abcdefghij")}))
    (tmp_path / "private.png").write_bytes(dump_image(draw_small_digit("5")))
    (tmp_path / "models" / "empty" / "example.png").symlink_to(tmp_path / "private.png")
    (tmp_path / "models" / "empty" / "example-notes.txt").write_text("private")
    (tmp_path / "models" / "populated" / "example-1.png").write_bytes(dump_image(render_mask(draw_digit_mask("2"))))
    with launch_server("--models", tmp_path / "models", workers=1) as server, server.create_client() as client:
        assert client.get("/models/empty/examples/0").status_code == 404
        page = open_page(server)
        expect(page.locator("#example")).to_have_attribute("title", "This model has no examples")
        page.select_option("#model", "populated")
        page.click("#example")
        expect(page.locator("#label")).to_have_text("c")


def test_files_that_the_browser_cannot_decode(open_page, server):
    page = open_page(server)
    row = ",".join(map(str, draw_small_digit("4").ravel())).encode()
    for content, label in (row, "4"), (dump_tiff(np.asarray(render_mask(draw_digit_mask("5")))), "5"):
        drop_file(page, content)
        expect(page.locator("#label")).to_have_text(label)
        assert np.asarray(Image.open(io.BytesIO(page.locator("#pad").screenshot())).convert("L")).min() < 50
    initial_box = page.locator("#pad").bounding_box()
    for content in b"Dear all,\nthe meeting is at ten.\n", b"hello", b"%PDF-1.7":
        page.click("#clear")
        expect(page.locator("#error")).to_be_hidden()
        drop_file(page, content)
        expect(page.locator("#error")).to_contain_text("That is not an image")
    assert page.locator("#pad").bounding_box() == initial_box
    draw_digit(page, "3")
    expect(page.locator("#label")).to_have_text("3")
    expect(page.locator("#error")).to_be_hidden()


def test_the_error_persists_and_requests_are_retried_until_the_service_recovers(open_page, server):
    page, api_routes = open_page(server), re.compile("/(models|classify|rotate)")
    page.route(api_routes, lambda route: route.abort())
    page.reload()
    draw_digit(page, "7")
    page.locator("#dial").press("PageUp")
    page.click("#undo")
    wait_until_idle(page)
    assert "is not responding" in page.locator("#error:visible").inner_text()
    draw_digit(page, "7")
    page.unroute(api_routes)
    expect(page.locator("#label")).to_have_text("7")
    expect(page.locator("#error")).to_be_hidden()


def test_a_drawing_is_classified_after_the_server_restarts(open_page):
    with launch_server("--workers", 1) as server:
        page = open_page(server)
        expect(page.locator("#example")).to_be_enabled()
    draw_digit(page, "7")
    expect(page.locator("#error")).to_contain_text("is not responding")
    with launch_command([*SO2NET, "serve", "--port", str(server.port), "--workers", "1"], server.port):
        expect(page.locator("#label")).to_have_text("7")
        expect(page.locator("#error")).to_be_hidden()


def test_nothing_stale_is_shown_while_the_service_is_paused(open_page):
    with launch_server("--workers", 1) as server:
        page = open_page(server)
        page.clock.install()
        draw_digit(page, "3")
        expect(page.locator("#label")).to_have_text("3")
        os.killpg(server.process.pid, signal.SIGSTOP)
        page.click("#clear")
        draw_digit(page, "7")
        page.select_option("#model", "fashion")
        expect(page.locator("#confidence")).to_have_text("Waiting for the service…")
        assert page.inner_text("#label") == "–"
        expect(page.locator("#basis")).to_be_hidden()
        page.clock.fast_forward(15_000)  # Past the request timeout.
        expect(page.locator("#error")).to_contain_text("is not responding")
        os.killpg(server.process.pid, signal.SIGCONT)
        expect(page.locator("#error")).to_be_hidden()
        expect(page.locator("#bars")).to_contain_text("Sneaker")


def test_on_mobile_one_finger_draws_and_a_photo_scrolls(open_page, server):
    page = open_page(server, **MOBILE)
    session = page.context.new_cdp_session(page)

    def send_touches(*steps):
        for index, fingers in enumerate(steps):
            points = [{**finger, "id": touch_id} for touch_id, finger in enumerate(fingers)]
            kind = "touchMove" if index and len(fingers) == len(steps[index - 1]) else "touchStart"
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    seven = to_viewport(page, STROKES["7"][0])
    send_touches(seven[:1], *([point, *to_viewport(page, [(10 + index, 90)])] for index, point in enumerate(seven)))
    expect(page.locator("#label")).to_have_text("7")
    dial, alternatives = (page.locator(name).bounding_box() for name in ("#dial", "#alternatives"))
    assert 0 < alternatives["y"] + alternatives["height"] - dial["y"] < 640
    for target in page.locator("button, select, a, fieldset span, .switch").filter(visible=True).all():
        assert min(target.bounding_box()["width"], target.bounding_box()["height"]) >= 44, target.inner_text()

    drop_file(page, dump_image(render_mask(draw_digit_mask("5"))))
    expect(page.locator("#label")).to_have_text("5")
    page.click("#pad", button="right")
    send_touches(*[to_viewport(page, [(50, y)]) for y in range(90, 10, -10)])
    page.wait_for_function("() => scrollY > 0")
    assert page.inner_text("#label") == "5"
    page.click("#undo")
    expect(page.locator("#label")).to_have_text("7")
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text(re.compile("Copied|Selected"))


class Pointer:
    """Sends real input events to a new page: touches on a mobile viewport, or else mouse events."""

    def __init__(self, open_page, server, has_touch):
        self.page = open_page(server, **(MOBILE if has_touch else {}))
        self.touch_session = self.page.context.new_cdp_session(self.page) if has_touch else None
        expect(self.page.locator("#example")).to_be_enabled()

    def press_button(self, selector):
        (self.page.tap if self.touch_session else self.page.click)(selector)

    def draw_stroke(self, *points):
        """`points` are percentages of the pad's size. A single point is a click or a tap."""
        self.page.locator("#pad").evaluate("pad => pad.scrollIntoView({block: 'center'})")
        if not self.touch_session:
            drag_mouse(self.page, points)
            return
        first, *rest = to_viewport(self.page, points)
        for kind, touches in ("touchStart", [first]), *(("touchMove", [point]) for point in rest), ("touchEnd", []):
            self.touch_session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})

    def write_digits(self, digits, centers, degrees=0):
        """`centers` are the digits' x percentages, before the line is rotated about the pad's center."""
        for digit, center in zip(digits, centers, strict=True):
            for stroke in STROKES[digit]:
                offsets = (np.array(stroke[:-1][:: len(stroke) // 9 + 1] + stroke[-1:]) - 50) @ [1, 1j]
                points = (0.4 * offsets + center - 50) * np.exp(-1j * np.radians(degrees)) + (50 + 50j)
                self.draw_stroke(*((point.real, point.imag) for point in points))


def get_pad_pixels(page):
    data_url = page.locator("#pad").evaluate("canvas => canvas.toDataURL()")
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data_url.split(",")[1]))).convert("L"))


@with_mouse_and_touch
def test_a_click_draws_a_decimal_point(open_page, server, has_touch):
    pointer = Pointer(open_page, server, has_touch)
    pointer.write_digits("3", [18])
    pointer.draw_stroke((38, 62))
    pointer.write_digits("14", [53, 76])
    expect(pointer.page.locator("#label")).to_have_text("3.14")


@with_mouse_and_touch
def test_a_drawing_can_be_extended_after_set_upright(open_page, server, has_touch):
    pointer = Pointer(open_page, server, has_touch)
    page = pointer.page
    pointer.write_digits("24", [22, 50], degrees=25)
    assert wait_for_angle(page) > 15
    tilted_pixels = get_pad_pixels(page)
    pointer.press_button("#upright")
    assert abs(wait_for_angle(page)) <= 5
    pointer.draw_stroke((76, 43), (75, 56), (74, 69))
    expect(page.locator("#label")).to_have_text("241")
    for _ in range(2):
        pointer.press_button("#undo")
    assert np.array_equal(get_pad_pixels(page), tilted_pixels)


def test_a_tap_directly_after_a_fast_stroke_is_not_ignored(open_page, server):
    pointer = Pointer(open_page, server, has_touch=True)
    start_time = time.time()
    for index, y in enumerate(range(10, 100, 20)):  # Explicit timestamps make the velocity independent of CPU load.
        event = {"touchPoints": to_viewport(pointer.page, [(50, y)]), "timestamp": start_time + index / 100}
        pointer.touch_session.send(
            "Input.dispatchTouchEvent", {"type": "touchMove" if index else "touchStart", **event}
        )
    pointer.touch_session.send("Input.dispatchTouchEvent", {**event, "type": "touchEnd", "touchPoints": []})
    pointer.press_button("#clear")
    expect(pointer.page.locator("#hint")).to_be_visible()


def test_set_upright_fits_a_diagonal_drawing_into_the_pad(open_page, server):
    pointer = Pointer(open_page, server, has_touch=False)
    pointer.write_digits("7447", [5, 35, 65, 95], degrees=45)
    assert wait_for_angle(pointer.page) > 30
    pointer.press_button("#upright")
    assert abs(wait_for_angle(pointer.page)) <= 5
    assert pointer.page.inner_text("#label") == "7447"
    assert get_pad_pixels(pointer.page)[:, [0, -1]].min() == 255


@with_mouse_and_touch
def test_a_click_keeps_an_uploaded_file(open_page, server, has_touch):
    pointer = Pointer(open_page, server, has_touch)
    page = pointer.page
    drop_file(page, dump_image(render_mask(draw_digit_mask("5"))))
    expect(page.locator("#label")).to_have_text("5")
    photo_pixels = get_pad_pixels(page)
    pointer.draw_stroke((50, 50))
    pointer.draw_stroke((50, 50), (51, 51))  # The pointer drifts by a few pixels during a click.
    assert np.array_equal(get_pad_pixels(page), photo_pixels)
    assert page.inner_text("#label") == "5"
    if not has_touch:
        draw_digit(page, "7")
        expect(page.locator("#label")).to_have_text("7")


def test_the_layout_keeps_the_label_in_view_and_clips_no_control(open_page, server):
    page = open_page(server)
    draw_digit(page, "7")
    expect(page.locator("#label")).to_have_text("7")
    for width, height in (360, 640), (390, 720), (660, 720), (844, 390), (1024, 768), (1400, 900):
        page.set_viewport_size({"width": width, "height": height})
        page.locator("#pad").evaluate("pad => pad.scrollIntoView({block: 'nearest'})")
        pad, label = (page.locator(selector).bounding_box() for selector in ("#pad", "#label"))
        assert 0 <= label["y"] <= height - label["height"], width
        assert label["y"] >= pad["y"] + pad["height"] or label["x"] >= pad["x"] + pad["width"], width
        clipped_controls = page.locator("html, section, button, fieldset span, output").evaluate_all(
            "nodes => nodes.filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.id)"
        )
        assert clipped_controls == [], width


def test_save_during_set_upright_downloads_the_rotated_file(open_page, server, client):
    page, blocked_routes = open_page(server), []
    drop_file(page, dump_image(render_mask(draw_digit_mask("4", degrees=60))))
    expect(page.locator("#label")).to_have_text("4")
    assert wait_for_angle(page) > 45
    page.route("**/rotate?*", lambda route: blocked_routes.append(route))
    with page.expect_download() as download:
        for selector in "#upright", "#save", "#upright":
            page.click(selector)
        while not blocked_routes:
            page.wait_for_timeout(10)
        blocked_routes[0].continue_()
    assert abs(client.post("/classify", content=download.value.path().read_bytes()).json()["angle"]) <= 5


def test_client_errors_are_explained_and_only_server_errors_are_retried(open_page, server):
    page, response, requests = open_page(server), {}, []
    expect(page.locator("#example")).to_be_enabled()
    page.clock.install()
    page.route("**/classify?*", lambda route: (requests.append(route.request), route.fulfill(**response)))
    heic_message = "This format is not supported without the extra: pip install 'so2net[heic]'."
    for status, body, expected_message in [
        (413, "<html><h1>413 Request Entity Too Large</h1></html>", "The image is too large"),
        (401, "<html>Sign in</html>", "rejected with HTTP 401"),
        (403, '{"detail": "Forbidden"}', "rejected with HTTP 403"),
        (404, "", "rejected with HTTP 404"),
        (415, json.dumps({"error": heic_message}), heic_message),
        (415, '{"error": "The TIFF holds complex numbers."}', "The TIFF holds complex numbers."),
        (502, "<html>Bad Gateway</html>", "is not responding"),
    ]:
        response.update(status=status, body=body)
        requests.clear()
        page.click("#example")
        expect(page.locator("#error:visible")).to_contain_text(expected_message)
        wait_until_idle(page)
        page.clock.fast_forward(5000)
        wait_until_idle(page)
        assert (len(requests) > 1) == (status == 502), status
        expect(page.locator("#unlock")).to_be_hidden()


def test_the_prediction_is_shown_when_no_png_preview_is_available(open_page, server):
    page = open_page(server)
    page.route("**/rotate?*", lambda route: route.fulfill(status=406, json={"error": "A PNG cannot store this image."}))
    for image, label in (render_mask(draw_digit_mask("5")), "5"), (render_mask(draw_number("42")), "42"):
        drop_file(page, dump_tiff(np.asarray(image)))
        expect(page.locator("#label")).to_have_text(label)
        expect(page.locator("#error")).to_be_hidden()


def test_the_reference_needs_no_other_host_and_its_examples_run(open_page, server):
    expect(open_page(server, "/redoc").get_by_role("heading", name="Classify")).to_be_visible()
    page = open_page(server, "/docs")
    for name in "classify", "detect", "rotate", "infer":
        operation = page.locator(f".opblock-post[id$='-{name}']")
        operation.locator(".opblock-summary-control").first.click()
        operation.get_by_role("button", name="Try it out").click()
        if name == "rotate":
            file = {"name": "blank.pgm", "mimeType": "image/x-portable-graymap", "buffer": b"P2 2 1 255 0 0"}
            operation.locator("input[type=file]").set_input_files(file)
        operation.get_by_role("button", name="Execute").click()
        expect(operation.locator(".live-responses-table .response .response-col_status")).to_have_text("200")
        operation.locator(".opblock-summary-control").first.click()  # Expanded operations slow every later render.
