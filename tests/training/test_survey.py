"""The settings chosen from a user's images, and the invariances of the resulting preprocessing."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from so2net.io.limits import UNLIMITED
from so2net.io.read import read_upload
from so2net.io.upload import decode_images
from so2net.preprocessing.conversion import convert_images
from so2net.preprocessing.normalization import normalize_images
from so2net.preprocessing.settings import Fit, Normalization
from so2net_training.datasets.preprocess import survey_samples
from so2net_training.datasets.samples import Sample
from so2net_training.datasets.survey import Observation, choose_settings
from support.drawing import dump_image
from support.shapes import SHAPE_DATASETS, draw_shape

IN_PIXELS = Normalization(kind="centered", fit=Fit(radii=(5, 2000), in_pixels=True))


def choose_auto_settings(images):
    return choose_settings(
        [Observation.from_image(np.atleast_3d(image), label) for label, image in images], None, "auto"
    )


def preprocess_image(image, settings, size=32, channels=3):
    normalized = normalize_images(
        convert_images(np.atleast_3d(image)[None], settings, channels).images, size, settings, channels
    )
    return normalized.images[0], normalized.sizes


def draw_blood_smear(rng, radius, neighbor_color=(225, 170, 165)):
    """A stained cell at the center, among pale cells."""
    canvas = Image.new("RGB", (200, 200), (250, 225, 200))
    for center in rng.uniform(0, 200, (45, 2)).tolist():
        ImageDraw.Draw(canvas).circle(center, 14, neighbor_color)
    ImageDraw.Draw(canvas).circle(rng.normal(100, 3, 2).tolist(), radius, (90, 30, 130))
    return np.asarray(canvas)


def test_a_small_cluttered_image_is_not_cropped():
    noise = np.random.default_rng(0).integers(256, size=(25, 25), dtype=np.uint8)
    assert choose_auto_settings([("a", noise)] * 4) == (24, 1, Normalization(kind="frame"))


def test_object_size_is_in_pixels_unless_resolutions_vary():
    rng = np.random.default_rng(0)
    labeled_images = [
        (label, np.asarray(draw_shape(rng=rng, **options)))
        for label, options in list(SHAPE_DATASETS["sizes"].items()) * 10
    ]
    _, channels, settings = choose_auto_settings(labeled_images)
    assert (channels, settings.kind, settings.fit.in_pixels) == (3, "centered", False)
    for sizes in (30, 60), (50, 50):
        crops = [(str(i % 2), np.asarray(draw_shape("star", rng, size=size))) for i, size in enumerate(sizes * 10)]
        assert choose_auto_settings(crops)[2].fit.in_pixels


def survey_images(images):
    return survey_samples([Sample("", label, "train", np.atleast_3d(image)) for label, image in images], None, "frame")


@pytest.mark.parametrize("dtype,peak", [("uint16", 4000), ("uint16", 240), ("float64", 1e-4), ("int32", 10**7)])
def test_high_bit_depth_images_share_one_intensity_range(dtype, peak):
    rng = np.random.default_rng(0)
    images = [(str(i % 2), rng.uniform(0, peak * (0.05, 1)[i % 2], (20, 20)).astype(dtype)) for i in range(60)]
    settings = survey_images(images)[2]
    assert [preprocess_image(image, settings, 20, 1)[0].max() for _, image in images[:2]] == pytest.approx(
        [0.05, 1], abs=0.01
    )


def test_hot_pixels_do_not_set_the_range_and_small_objects_do():
    images = np.random.default_rng(0).integers(90, 110, (40, 200, 200)).astype(np.uint16)
    images[:, 50:53, 50:53], images[:, 9, 9] = 3000, 65535
    assert 3000 <= survey_images([(str(i % 2), image) for i, image in enumerate(images)])[2].intensities[1] < 6000


def test_categorical_images_get_a_range_and_standard_images_do_not():
    codes = np.random.default_rng(0).integers(3, size=(20, 20), dtype=np.uint8)
    assert survey_images([("a", codes)])[2].intensities == (0, 2)
    assert [survey_images([("a", image)])[2].intensities for image in (codes * 127, codes * 127.0, codes / 2)] == [
        None
    ] * 3


def test_a_fourth_channel_is_alpha_only_if_mostly_opaque():
    image = np.random.default_rng(0).integers(256, size=(20, 20, 4), dtype=np.uint8)
    assert survey_images([("a", image)])[1] == 4
    image[..., 3] = 255
    assert survey_images([("a", image)])[1] == 3


def test_the_crop_is_centered_on_the_subject():
    rng = np.random.default_rng(0)
    settings = choose_auto_settings([(str(radius), draw_blood_smear(rng, radius)) for radius in (10, 25) * 20])[2]
    assert settings.subject_colours and 0.25 < settings.view < 0.4
    image = draw_blood_smear(rng, 10)
    assert (
        abs(
            preprocess_image(np.roll(image, (33, -20), (0, 1)), settings)[0] - preprocess_image(image, settings)[0]
        ).mean()
        < 0.01
    )
    rotated = np.rot90(preprocess_image(image[:, 3:], settings)[0], axes=(1, 2))
    assert abs(preprocess_image(np.rot90(image[:, 3:]), settings)[0] - rotated).max() < 1e-4


def test_the_image_is_not_cropped_if_the_surroundings_determine_the_class():
    rng, colors = np.random.default_rng(0), {"pink": (225, 170, 165), "green": (150, 200, 150)}
    assert choose_auto_settings([(name, draw_blood_smear(rng, 20, colors[name])) for name in [*colors] * 20])[
        2
    ] == Normalization(kind="frame")


def draw_plankton(seed, size=60):
    outline = np.random.default_rng(seed).uniform(0.05, 0.95, (6, 2)) * size
    canvas = Image.new("L", (size, size), 255)
    ImageDraw.Draw(canvas).line(outline.ravel().tolist(), 60, width=max(2, size // 30))
    return canvas


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("margin", [40, (0, 7, 300, 90), 900])
def test_padding_and_90_degree_rotation_preserve_the_crop_and_size(seed, margin):
    normalized, size = preprocess_image(draw_plankton(seed), IN_PIXELS)
    transformed = np.rot90(ImageOps.expand(draw_plankton(seed), margin, 255))
    other_normalized, other_size = preprocess_image(transformed, IN_PIXELS)
    assert abs(other_normalized - np.rot90(normalized, axes=(1, 2))).max() < 2e-3
    assert other_size == pytest.approx(size, abs=1e-4)


@pytest.mark.parametrize("color", ["white", "black"])
def test_padding_of_another_color_is_not_foreground(color):
    gray_images = [ImageOps.expand(draw_plankton(seed), 8, 255).point(lambda value: 0.8 * value) for seed in range(5)]
    settings = choose_auto_settings([("a", np.asarray(image)) for image in gray_images])[2]
    for image in gray_images:
        unpadded = image.rotate(30, Image.Resampling.BICUBIC, expand=True, fillcolor=204)
        rotated = image.rotate(30, Image.Resampling.BICUBIC, expand=True, fillcolor=color)
        for padded, expected in (ImageOps.expand(image, 40, color), image), (rotated, unpadded):
            assert (
                abs(
                    preprocess_image(padded, settings, 32, 1)[0] - preprocess_image(expected, settings, 32, 1)[0]
                ).mean()
                < 0.002
            )


@pytest.mark.parametrize("settings", [IN_PIXELS, Normalization(kind="centered", view_pixels=3000)])
def test_a_large_jpeg_and_png_give_the_same_crop_and_size(settings):
    def preprocess_file(file):
        [source] = read_upload(file, {}, UNLIMITED).sources
        return preprocess_image(decode_images(source, settings.requires_full_resolution)[0], settings)

    (png, png_size), (jpeg, jpeg_size) = (
        preprocess_file(dump_image(draw_plankton(0, 2000), file_format)) for file_format in ("PNG", "JPEG")
    )
    assert abs(jpeg - png).mean() < 0.005
    assert jpeg_size == pytest.approx(png_size, abs=0.01)
