"""Rotation preserves a file's color profile, resolution, calibration, pages, frames and palette."""

import base64
import io
import resource
import struct

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, ImageSequence

import so2net
from support import servers
from support.drawing import draw_digit_mask, dump_image, dump_tiff, render_mask

IMAGE = render_mask(draw_digit_mask("7", (90, 60), scale=0.6), (200, 30, 30))
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture
def rotate(client):
    def post(body, theta=90, accept="*/*", **query):
        response = client.post("/rotate", params={"theta": theta, **query}, content=body, headers={"accept": accept})
        assert response.status_code == 200, response.text
        return response.content

    return post


def open_image(content):
    return Image.open(io.BytesIO(content))


def open_tiff(content):
    return tifffile.TiffFile(io.BytesIO(content))


@pytest.mark.parametrize("source_format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("accept", ["image/png", "image/jpeg", "image/tiff"])
@pytest.mark.parametrize("theta,dpi", [(90, (150, 300)), (30, (300, 150))])
def test_the_profile_and_the_resolution_are_kept(rotate, source_format, accept, theta, dpi):
    info = open_image(rotate(dump_image(IMAGE, source_format, icc_profile=PROFILE, dpi=(300, 150)), theta, accept)).info
    assert info["icc_profile"] == PROFILE
    assert [float(value) for value in info["dpi"]] == pytest.approx(dpi, abs=0.02)


def encode_heic(image):
    stream = io.BytesIO()
    pillow_heif.from_pillow(image).save(stream, icc_profile=PROFILE)
    return stream.getvalue()


@pytest.mark.parametrize(
    "body",
    [
        dump_image(IMAGE, "WEBP", icc_profile=PROFILE),
        dump_image(IMAGE, "AVIF", icc_profile=PROFILE),
        encode_heic(IMAGE),
        dump_tiff(np.asarray(IMAGE) * np.uint16(257), iccprofile=PROFILE),
    ],
    ids=["WebP", "AVIF", "HEIC", "16 bits"],
)
def test_every_format_keeps_its_profile(rotate, client, body):
    assert open_image(rotate(body)).info["icc_profile"] == PROFILE
    encoded = client.post("/rotate?theta=5", json={"image": base64.b64encode(body).decode()}).json()["image"]
    assert open_image(base64.b64decode(encoded)).info["icc_profile"] == PROFILE


def make_cmyk_profile():
    """A printer profile that maps every mixture without black ink to a neutral lightness of 50."""
    identity, ramp = b"".join(struct.pack(">i", 65536 * (i % 4 == 0)) for i in range(9)), bytes(range(256))
    grid = bytes([128, 128, 128, 0, 128, 128]) * 8
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + ramp * 4 + grid + ramp * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp").ljust(128, b"\0")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_cmyk_is_converted_through_its_profile(rotate):
    ink = Image.new("CMYK", (40, 30), (200, 0, 0, 0))
    rotated = open_image(rotate(dump_image(ink, "JPEG", icc_profile=make_cmyk_profile())))
    assert "icc_profile" not in rotated.info
    assert abs(np.asarray(rotated, int) - 119).max() <= 2


@pytest.mark.parametrize("source_format", ["JPEG", "PNG", "TIFF"])
def test_an_exif_orientation_swaps_the_resolutions(rotate, source_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = open_image(rotate(dump_image(IMAGE, source_format, exif=exif, dpi=(300, 150)), 0))
    assert rotated.size == (60, 90) and rotated.info["dpi"] == pytest.approx((150, 300), abs=0.02)


def test_a_circle_stays_round_when_pixels_are_not_square(rotate):
    y, x = np.indices((100, 200))
    circle = (np.hypot((x - 99.5) / 2, y - 49.5) < 40).astype(np.uint8) * 255
    assert abs(np.asarray(open_image(rotate(dump_image(circle, dpi=(200, 100)), 40)), int) - circle).mean() < 2


FAX_PAGES = [
    render_mask(draw_digit_mask(digit, (1728, 2200), 0.01)).convert("1", dither=Image.Dither.NONE) for digit in "247"
]


@pytest.mark.parametrize("theta", [90, 3])
@pytest.mark.parametrize("page_count", [1, 3])
def test_a_fax_stays_a_fax(rotate, theta, page_count):
    first, *others = FAX_PAGES[:page_count]
    body = dump_image(first, "TIFF", compression="group4", save_all=True, append_images=others, dpi=(200, 200))
    content = rotate(body, theta, "image/tiff")
    assert len(content) < 2 * len(body)
    for page, source in zip(ImageSequence.Iterator(open_image(content)), FAX_PAGES[:page_count], strict=True):
        assert (page.mode, page.info["compression"], page.info["dpi"]) == ("1", "group4", (200, 200))
        assert (~np.asarray(page)).sum() == pytest.approx((~np.asarray(source)).sum(), rel=0.02)
        assert theta != 90 or np.array_equal(page, np.rot90(source))
    assert len(rotate(body, theta)) < 5 * len(body)


HYPERSTACK = np.random.default_rng(0).integers(4096, size=(2, 3, 2, 20, 30), dtype=np.uint16)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_an_imagej_hyperstack_keeps_its_axes_and_calibration(rotate, compression):
    calibration = {"unit": "um", "spacing": 2.5, "finterval": 0.1}
    metadata = {"axes": "TZCYX", "Info": "Objective 40x", **calibration}
    file = open_tiff(
        rotate(dump_tiff(HYPERSTACK, imagej=True, resolution=(4, 2), metadata=metadata, compression=compression))
    )
    assert (file.series[0].axes, file.pages.first.resolution) == ("TZCYX", (2, 4))
    assert file.imagej_metadata.items() >= (calibration | {"Info": "Objective 40x"}).items()
    assert (file.pages.first.compression == 1) == (compression is None)
    assert np.array_equal(file.asarray(), np.rot90(HYPERSTACK, axes=(3, 4)))


@pytest.mark.parametrize(
    "axes,stack", [("TZCYX", HYPERSTACK), ("CZYX", HYPERSTACK[:, :, 0]), ("YX", HYPERSTACK[0, 0, 0])]
)
def test_an_ome_tiff_keeps_its_axes_calibration_and_channel_names(rotate, axes, stack):
    names = ["DAPI", "GFP <2>"][: 1 + ("C" in axes)]
    metadata = {"axes": axes, "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "Channel": {"Name": names}}
    body = dump_tiff(stack, ome=True, photometric="minisblack", metadata=metadata)
    file = open_tiff(rotate(body, accept="image/tiff"))
    assert (file.series[0].axes, file.series[0].mpp) == (axes, (0.25, 0.5))
    channels = np.ravel(tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]["Channel"])
    assert [channel["Name"] for channel in channels] == names
    assert np.array_equal(file.asarray(), np.rot90(stack, axes=(-2, -1)))


@pytest.mark.parametrize(
    "accept,colormap", [("*/*", None), ("image/tiff", np.tile(np.arange(256, dtype="u2"), (3, 1)))]
)
def test_a_micrograph_s_pixel_size_becomes_a_resolution(rotate, accept, colormap):
    pixels = HYPERSTACK[0, 0, 0].astype(np.uint8)
    body = dump_tiff(pixels, imagej=True, resolution=(4, 4), colormap=colormap, metadata={"unit": "um"})
    assert open_image(rotate(body, accept=accept)).info["dpi"] == pytest.approx((101_600, 101_600))


def test_a_profile_that_inflates_far_beyond_its_file_is_rejected(post_invalid):
    assert "ICC profile" in post_invalid(413, dump_image(IMAGE, icc_profile=PROFILE + bytes(2**23)), "/rotate?theta=5")


def test_pages_of_different_sizes_stay_pages(rotate):
    pages = [IMAGE, IMAGE.convert("L").resize((20, 35)), IMAGE.rotate(180)]
    content = rotate(dump_image(pages[0], "TIFF", save_all=True, append_images=pages[1:]))
    for rotated, page in zip(open_tiff(content).pages, pages, strict=True):
        assert np.array_equal(rotated.asarray(), np.rot90(page))


FRAMES = [render_mask(draw_digit_mask(digit, (90, 60), supersampling=1)) for digit in "247"]


@pytest.mark.parametrize("source_format", ["GIF", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("accept", ["*/*", "image/gif", "image/webp"])
def test_every_frame_of_an_animation_is_rotated(rotate, source_format, accept):
    body = dump_image(
        FRAMES[0], source_format, save_all=True, append_images=FRAMES[1:], duration=[50, 100, 200], loop=0
    )
    animation = open_image(rotate(body, accept=accept))
    for frame, source, duration in zip(ImageSequence.Iterator(animation), FRAMES, [50, 100, 200], strict=True):
        assert abs(np.asarray(frame.convert("RGB"), int) - np.rot90(source)).mean() < 3
        assert (frame.info["duration"], frame.info["loop"]) == (duration, 0)


@pytest.mark.parametrize("accept", ["image/png", "image/gif"])
def test_transparent_frames_do_not_accumulate(rotate, accept):
    frames = [np.dstack([0 * np.asarray(frame), 255 - np.asarray(frame)[..., 0]]) for frame in FRAMES]
    first, *others = map(Image.fromarray, frames)
    animation = open_image(rotate(dump_image(first, save_all=True, append_images=others), accept=accept))
    for frame, source in zip(ImageSequence.Iterator(animation), frames, strict=True):
        assert np.array_equal(frame.convert("RGBA").getchannel("A"), np.rot90(source[..., 3]))


def test_an_animation_is_never_reduced_to_one_frame(client, rotate, post_invalid):
    body = dump_image(FRAMES[0], "GIF", save_all=True, append_images=FRAMES[1:])
    assert np.load(io.BytesIO(rotate(body, accept="application/x-npy"))).shape == (3, 90, 60, 3)
    assert "loop" not in open_image(rotate(body, accept="image/gif")).info
    encoded = client.post("/rotate?theta=5", json={"image": base64.b64encode(body).decode()}).json()["image"]
    assert open_image(base64.b64decode(encoded)).n_frames == 3
    assert client.post("/rotate?theta=5", content=body, headers={"accept": "image/jpeg"}).status_code == 406
    assert "animation" in post_invalid(422, body, "/rotate?theta=upright")


def make_palette_mask():
    """Two of its labels have the same color."""
    mask = Image.fromarray(np.uint8([0, 4, 9])[np.tile(np.arange(60) // 20, (40, 1))], "P")
    mask.putpalette([0, 0, 0] * 4 + [128, 0, 0] * 6)
    return mask


@pytest.mark.parametrize("source_format", ["PNG", "TIFF", "BMP"])
@pytest.mark.parametrize("accept", ["image/png", "image/tiff", "image/gif"])
def test_nearest_keeps_the_indices_of_a_palette(rotate, source_format, accept):
    mask = open_image(rotate(dump_image(make_palette_mask(), source_format), 30, accept, interpolation="nearest"))
    assert mask.mode == "P" and np.unique(mask).tolist() == [0, 4, 9]
    assert mask.getpalette()[12:15] == [128, 0, 0]


@pytest.fixture(params=["local", "client"])
def model(request, server):
    return so2net.load() if request.param == "local" else so2net.Client(server.url)


def test_python_keeps_what_http_keeps(model):
    body = dump_image(IMAGE, "JPEG", icc_profile=PROFILE, dpi=(300, 150))
    for source in body, open_image(body):
        assert model.rotate(source, 90).info == {"icc_profile": PROFILE, "dpi": (150, 300), "rotation_angle": 90}
    assert model.rotate(dump_image(FRAMES[0], "GIF", save_all=True, append_images=FRAMES[1:]), 90).n_frames == 3
    assert np.unique(model.rotate(make_palette_mask(), 30, interpolation="nearest")).tolist() == [0, 4, 9]
    assert model.rotate(Image.new("L", (50, 40)), "upright").info["rotation_angle"] is None
    pages = model.rotate(dump_image(IMAGE, "TIFF", save_all=True, append_images=[IMAGE.resize((20, 35))]), 90)
    assert [page.shape for page in pages] == [(90, 60, 3), (20, 35, 3)]


def test_the_command_keeps_metadata_and_reports_an_unknown_angle(tmp_path):
    (tmp_path / "blank.png").write_bytes(dump_image(Image.new("RGB", (50, 40)), icc_profile=PROFILE, dpi=(300, 300)))
    result = servers.run_cli("rotate", "blank.png", "--theta", "upright", "-o", "out.jpg", cwd=tmp_path)
    assert result.returncode == 0 and "unrotated" in result.stderr
    assert Image.open(tmp_path / "out.jpg").info.items() >= {"icc_profile": PROFILE, "dpi": (300, 300)}.items()


def test_the_command_does_not_reduce_16_bits_to_8(tmp_path):
    cv2.imwrite(tmp_path / "deep.png", np.asarray(IMAGE) * np.uint16(257))
    assert "16 bits" in servers.run_cli("rotate", "deep.png", "--theta", 5, "-o", "out.jpg", cwd=tmp_path).stderr


def test_a_failed_write_leaves_the_input_intact(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    (path := tmp_path / "a.png").write_bytes(content := dump_image(IMAGE))
    options = {"env": {"PYTHONDONTWRITEBYTECODE": "1"}, "preexec_fn": limit_file_size}
    result = servers.run_cli("rotate", path, "--theta", 30, "-o", path, **options)
    assert result.returncode == 1 and f"File too large: {path}" in result.stderr
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content
