import functools
import io
import itertools
import json
import signal
import subprocess
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import ImageOps
from typer.testing import CliRunner

import so2net
from so2net.cli.commands import app
from so2net.errors import So2netError
from so2net_training import train
from so2net_training.tasks.classification.assessment import evaluate_bundle
from so2net_training.trainer.checkpoint import get_checkpoint_path
from support import servers
from support.drawing import draw_small_digit, dump_image, dump_npy, dump_tiff, generate_noise_images
from support.pages import draw_tray
from support.shapes import SHAPE_DATASETS, draw_shape, measure_rotated_accuracy, write_shape_dataset

CLASSES = {
    "<b>星": {"name": "star", "color": (200, 40, 40)},
    "=étoile": {"name": "star", "color": (40, 130, 40)},
    "ell": {"name": "ell"},
    "mirrored ell": {"name": "mirrored ell"},
}


@pytest.fixture(scope="module")
def parts_bundle(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    data = write_shape_dataset(root / "data", CLASSES, 24)
    for ignored_file in ".DS_Store", "ell/Thumbs.db", "ell/._1.png", "ell/notes.txt":
        (data / ignored_file).write_bytes(b"\0")
    for index in range(8, 24):  # One class is rarer than the others.
        next((data / "=étoile").glob(f"{index}.*")).unlink()
    return train(data, root / "models" / "parts", size=16, steps=300)


def test_colors_and_mirror_images_are_distinguished_at_any_angle(parts_bundle):
    assert (parts_bundle.manifest.channels, parts_bundle.manifest.size, set(parts_bundle.manifest.labels)) == (
        3,
        16,
        set(CLASSES),
    )
    assert parts_bundle.manifest.inputs == {"classify": ["image", "size"]}
    assert measure_rotated_accuracy(so2net.load(parts_bundle.directory), CLASSES, 25) >= 90
    assert evaluate_bundle(parts_bundle, parts_bundle.directory.parents[1] / "data")["scores"]["rotated"] >= 90


def test_out_of_distribution_images_are_unfamiliar(parts_bundle):
    model, rng = so2net.load(parts_bundle.directory), np.random.default_rng(3)
    in_distribution = [
        draw_shape(rng=rng, degrees=rng.uniform(0, 360), **options) for options in [*CLASSES.values()] * 25
    ]
    assert sum(prediction["status"] != "ok" for prediction in model.classify(in_distribution)) <= 2
    for prediction in model.classify([*generate_noise_images(20), *(draw_small_digit(digit) for digit in "0247")]):
        assert (prediction["status"], prediction["label"] in CLASSES, prediction["confidence"] <= 0.5) == (
            "unfamiliar",
            True,
            True,
        )


def test_embeddings_are_normalized_rot90_invariant_and_cluster_by_class(parts_bundle):
    model, rng = so2net.load(parts_bundle.directory), np.random.default_rng(4)
    images = [
        np.asarray(draw_shape(rng=rng, degrees=rng.uniform(0, 360), **options)) for options in [*CLASSES.values()] * 10
    ]
    vectors, rotated = (
        np.array([prediction["embedding"] for prediction in model.classify(batch, include=["embedding"])])
        for batch in (images, [np.rot90(image) for image in images])
    )
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-4)
    assert abs(rotated - vectors).max() < 1e-3
    assert np.mean((vectors @ vectors.T - 2 * np.eye(40)).argmax(axis=1) % 4 == np.arange(40) % 4) >= 0.9
    assert model.classify(np.zeros((30, 30)), include="input, embedding")["embedding"] is None


def test_objects_on_a_tray_are_detected_classified_and_counted(parts_bundle, tmp_path):
    kinds = {"<b>星": ("star", (200, 40, 40)), "=étoile": ("star", (40, 130, 40)), "ell": ("ell", (60, 60, 120))}
    labels = [*kinds] * 3
    objects = [(*kinds[label], complex(110 + i % 3 * 200, 80 + i // 3 * 130), 47 * i) for i, label in enumerate(labels)]
    model, tray = so2net.load(parts_bundle.directory), draw_tray(objects)
    for image in tray, ImageOps.expand(tray, 50, (110, 70, 40)):
        result = model.detect(image)
        assert [prediction["label"] for prediction in result["objects"]] == labels
        assert (result["counts"], result["text"], result["angle"]) == (dict.fromkeys(kinds, 3), None, None)
    several = model.classify(tray)
    assert (several["status"], several["objects"]) == ("several", model.detect(tray)["objects"])

    tray.save(tmp_path / "tray.png")
    output = servers.run_cli(
        "detect", "tray.png", "--model", parts_bundle.directory, "--crops", "crops", "--format", "csv", cwd=tmp_path
    )
    assert output.stdout.count(",'=étoile,") == 3
    for directory, label in {"%3Cb%3E星": "<b>星", "=étoile": "=étoile", "ell": "ell"}.items():
        assert [
            prediction["label"] for prediction in model.classify(list((tmp_path / "crops" / directory).iterdir()))
        ] == [label] * 3


def test_touching_objects_are_separated(parts_bundle):
    red, green = (200, 40, 40), (40, 130, 40)
    model, tray = (
        so2net.load(parts_bundle.directory),
        draw_tray([("star", red, 200 + 200j, -90), ("star", green, 258 + 200j, 90)]),
    )
    assert [prediction["label"] for prediction in model.detect(tray)["objects"]] == ["<b>星", "=étoile"]


def test_warm_start_learns_new_classes_and_reports_mislabeled_images(parts_bundle, tmp_path):
    classes = {name: CLASSES[name] for name in ("mirrored ell", "ell", "=étoile")} | {"Oval": {"name": "oval"}}
    data = write_shape_dataset(tmp_path / "data", classes, 24, seed=7)
    mislabeled = {"ell/wrong.png": "=étoile/1.png", "Oval/wrong.png": "ell/1.png"}
    for new, old in mislabeled.items():
        (data / old).rename(data / new)
    fine_tuned = train(data, tmp_path / "model", start_from=parts_bundle.directory)
    assert (fine_tuned.manifest.size, fine_tuned.manifest.recipe["classifier"]["steps"] < 250) == (16, True)
    assert measure_rotated_accuracy(so2net.load(fine_tuned.directory), classes, 25) >= 90
    suspects = (fine_tuned.directory / "report.html").read_text().partition('id="suspects"')[2]
    assert suspects.count("<figure>") == 10 and all(name in suspects for name in mislabeled)
    with pytest.raises(So2netError, match="keeps the model's --size 16"):
        train(data, tmp_path / "other", start_from=parts_bundle.directory, size=32)
    with pytest.raises(So2netError, match="format 1"):
        train(data, tmp_path / "other", start_from=Path(__file__).parents[1] / "bundles" / "format-1")


def test_evaluation_lists_errors_and_counts_unknown_classes_and_duplicates(parts_bundle, tmp_path):
    rng, kinds = np.random.default_rng(8), {"ell": "ell", "mirrored ell": "mirrored ell", "oval": "oval"}
    images = {f"test/{label}/{i}.png": draw_shape(name, rng) for label, name in kinds.items() for i in range(4)}
    images["test/ell/wrong.png"], images["train/ell/0.png"] = (
        draw_shape("mirrored ell", rng),
        draw_shape("ell", rng),
    )
    images["test/ell/copy.png"] = images["train/ell/0.png"].rotate(90)
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / name)
    command = ["evaluate", str(parts_bundle.directory), "--data", str(tmp_path)]
    result = json.loads(CliRunner().invoke(app, [*command, "--format", "json"]).stdout)
    assert (result["images"], result["unknown"], result["copies_left_out"]) == (13, 4, 1)
    predictions = so2net.load(parts_bundle.directory).classify([tmp_path / name for name in list(images)[:13]])
    predicted = dict(zip(images, (prediction["label"] for prediction in predictions), strict=False))
    misclassified = {name: label for name, label in predicted.items() if label != name.split("/")[1]}
    assert {error["file"]: error["taken_for"] for error in result["mistakes"]} == misclassified
    assert {"label": "ell", "taken_for": "mirrored ell", "images": 1} in result["confusions"]
    classes = {row["label"]: row for row in result["classes"]}
    assert (classes["ell"]["recall"], classes["oval"]["known"], classes["oval"]["recall"]) == (80, False, 0)
    assert classes["ell"]["precision"] == pytest.approx(400 / [*predicted.values()].count("ell"), abs=0.01)
    table = CliRunner().invoke(app, command).stdout
    assert "test/ell/wrong.png: ell, predicted as mirrored ell" in table and "oval (not a class" in table


def draw_stained_cell(rng, level):
    """Five 16-bit channels. The class is the intensity of the last, which is below one 8-bit quantization step."""
    body = 255 - np.asarray(draw_shape("oval", rng, rng.uniform(0, 360), color=(0, 0, 0), size=40).convert("L"))
    strengths = np.array([*rng.uniform(8000, 30_000, 4), level * rng.uniform(0.9, 1.1)])
    return np.rint(100 + (body[..., None] > 128) * strengths + rng.normal(0, 2, (40, 40, 5))).astype(np.uint16)


def test_low_intensity_channel_of_a_16_bit_image_is_learned_and_served(tmp_path):
    rng, levels = np.random.default_rng(0), {"weak": 20, "strong": 45}

    def encode_tiff(image):
        return dump_tiff(image.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})

    with zipfile.ZipFile(tmp_path / "cells.zip", "w") as archive:
        for (label, level), index in itertools.product(levels.items(), range(30)):
            archive.writestr(f"cells/{label}/{index}.tif", encode_tiff(draw_stained_cell(rng, level)))
    model = so2net.load(train(tmp_path / "cells.zip", tmp_path / "model", size=16, steps=60).directory)
    labels = [*levels] * 10
    cells = [draw_stained_cell(rng, levels[label]) for label in labels]
    for images in cells, np.stack(cells), list(map(encode_tiff, cells)):
        assert [prediction["label"] for prediction in model.classify(images)] == labels
    assert {model.classify(cells[0] * factor)["status"] for factor in (100.0, 1 / 65535)} == {"unfamiliar"}
    with pytest.raises(So2netError, match=r"3 channels.* 5"):
        model.classify(draw_shape("oval", rng))
    result = model.detect(np.hstack([np.pad(cell, [(20, 20), (20, 20), (0, 0)], "edge") for cell in cells[:4]]))
    assert [
        prediction["label"] for prediction in sorted(result["objects"], key=lambda prediction: prediction["center"])
    ] == labels[:4]


def test_report_and_model_card_escape_labels(parts_bundle):
    page = (parts_bundle.directory / "report.html").read_text()
    assert "&lt;b&gt;星" in page and "<b>星" not in page
    assert all(part in page for part in ("Confusion", 'alt="Between ', "Most confident errors", "data:image/png"))
    assert "\\<b\\>星" in (parts_bundle.directory / "README.md").read_text()


def test_server_supports_a_custom_rgb_model(parts_bundle):
    image = draw_shape(rng=np.random.default_rng(5), degrees=77, size=16, **CLASSES["<b>星"])
    pixels = np.asarray(image)
    with (
        servers.launch_server("--models", parts_bundle.directory.parent, workers=1) as server,
        server.create_client() as client,
    ):
        response = client.post("/classify?include=input", json={"image": pixels.ravel().tolist()}).json()
        assert (response["label"], response["angle"], np.shape(response["input"])) == ("<b>星", None, (16, 16, 3))
        assert client.post("/classify", content=dump_image(image.reduce(2))).json()["label"] == "<b>星"
        assert client.post("/classify?preprocess=none", content=dump_image(image.reduce(2))).json()["route"] == "direct"
        for path in "/classify?max_tilt=30", "/rotate?theta=upright":
            assert "--upright" in client.post(path, content=dump_image(image)).json()["error"]
        for array in pixels, pixels[..., 0], np.dstack([pixels, pixels[..., 1]]), pixels[::2, ::2]:
            rotated = np.load(io.BytesIO(client.post("/rotate?theta=90", content=dump_npy(array)).content))
            assert np.array_equal(rotated, np.rot90(array))
        assert (
            "no learned basis"
            in client.post("/rotate?theta=9&basis=learned", content=dump_image(image)).json()["error"]
        )
        assert client.get("/models/parts/basis.png").content.startswith(b"\x89PNG")
        assert 'label="<b>星"' in client.get("/metrics").text
        with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as triton_client:
            image = triton.InferInput("image", [1, 16, 16, 3], "UINT8").set_data_from_numpy(
                np.uint8([response["input"]])
            )
            assert (
                parts_bundle.manifest.labels[triton_client.infer("parts", [image]).as_numpy("probabilities").argmax()]
                == "<b>星"
            )


def test_ctrl_c_then_resume(tmp_path):
    data, out = write_shape_dataset(tmp_path / "data", SHAPE_DATASETS["sizes"], 25), tmp_path / "model"
    arguments = ["train", "--data", data, "--out", out, "--size", "16", "--steps", "80", "--upright", "--mirror"]
    checkpoint = get_checkpoint_path(out)
    # A background process inherits an ignored SIGINT.
    restore_sigint = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [*servers.SO2NET, *arguments], stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as process:
        while not checkpoint.exists() or b"Classifier" not in checkpoint.read_bytes()[:50_000]:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        output = process.communicate()[1]
    assert "--resume" in output and "Traceback" not in output
    assert not out.exists()
    with pytest.raises(So2netError, match="unfinished"):
        train(data, out)
    with pytest.raises(So2netError, match="other images or options"):
        train(data, out, size=18, resume=True)
    resumed = CliRunner().invoke(app, [*map(str, arguments), "--resume"], catch_exceptions=False)
    assert resumed.exit_code == 0, resumed.stderr
    assert "Schedule       80 steps" in resumed.stdout and "Accuracy at random angles" in resumed.stdout
    assert "Classifier: 80 of 80" in resumed.stderr
    assert not checkpoint.exists()
    model = so2net.load(out)
    assert measure_rotated_accuracy(model, SHAPE_DATASETS["sizes"], 20) >= 85
    assert model.classify(draw_shape("star", np.random.default_rng(0)), max_tilt=20)["angle"] is not None


def test_data_set_errors_are_reported_before_training(tmp_path):
    data = write_shape_dataset(tmp_path / "data", {"only": {"name": "star"}}, 3)

    def get_training_error():
        with pytest.raises(So2netError) as raised:
            train(data, tmp_path / "model")
        return str(raised.value)

    assert "only the class only" in get_training_error()
    (data / "empty").mkdir()
    assert "class empty has no images" in get_training_error()
    (data / "empty" / "cut.png").write_bytes(dump_image(draw_small_digit("2"))[:60])
    (data / "only" / "photo.heic").write_bytes(b"\0\0\0\x18ftypheic")
    assert (
        "empty/cut.png: The PNG file is damaged" in get_training_error() and "only/photo.heic" in get_training_error()
    )
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize(("size", "options"), [(128, {}), (22, {"normalize": "strokes", "upright": True})])
def test_training_completes_with_two_identical_images_per_class(tmp_path, size, options):
    for digit, name in itertools.product("27", ["a.png", "b.png"]):
        (tmp_path / "data" / digit).mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / digit / name).write_bytes(dump_image(draw_small_digit(digit)))
    bundle = train(tmp_path / "data", tmp_path / "model", size=size, steps=2, **options)
    response = so2net.load(bundle.directory).classify(draw_small_digit("2"), include="embedding")
    assert np.linalg.norm(response["embedding"]) == pytest.approx(1, abs=1e-4)
