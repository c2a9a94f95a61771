import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from so2net import So2netError, load
from so2net.bundle.manifest import FORMAT_VERSION
from so2net.bundle.storage import (
    BrokenBundleError,
    Bundle,
    compute_checksum,
    find_bundles,
    get_shipped_directory,
)
from so2net.tasks.classification.model import ClassificationModel
from so2net_training.export.bundle import export_bundle
from support.servers import find_free_port, run_cli
from support.shapes import SHAPE_DATASETS, draw_shape


@pytest.fixture
def bundle_copy(tmp_path):
    return shutil.copytree(get_shipped_directory() / "mnist", tmp_path / "mine")


def edit_manifest(directory, change):
    manifest = json.loads((directory / "manifest.json").read_text())
    change(manifest)
    (directory / "manifest.json").write_text(json.dumps(manifest))


def replace_with_a_link(directory):
    (directory / "rotate.onnx").rename(directory.parent / "elsewhere")
    (directory / "rotate.onnx").symlink_to(directory.parent / "elsewhere")


def replace_with_invalid_graph(directory):
    (directory / "rotate.onnx").write_bytes(b"nonsense")
    edit_manifest(
        directory, lambda manifest: manifest["checksums"].update({"rotate.onnx": compute_checksum(b"nonsense")})
    )


DAMAGE = {
    r"classify\.onnx does not match": lambda directory: (directory / "classify.onnx").write_bytes(b"x"),
    r"weights\.safetensors cannot be read": lambda directory: (directory / "weights.safetensors").unlink(),
    r"manifest\.json cannot be read": lambda directory: (directory / "manifest.json").unlink(),
    r"manifest\.json is not a valid": lambda directory: (directory / "manifest.json").write_text("{"),
    r"manifest\.json has format version 99": lambda directory: edit_manifest(
        directory, lambda manifest: manifest.update(format_version=99)
    ),
    r"\.\./x lies outside": lambda directory: edit_manifest(
        directory, lambda manifest: manifest["checksums"].update({"../x": ""})
    ),
    r"rotate\.onnx has no checksum": lambda directory: edit_manifest(
        directory, lambda manifest: manifest["checksums"].pop("rotate.onnx")
    ),
    r"classify\.onnx does not fit": lambda directory: edit_manifest(
        directory, lambda manifest: manifest["labels"].pop()
    ),
    r"classify\.onnx does not have the outputs": lambda directory: edit_manifest(
        directory, lambda manifest: manifest["graphs"]["classify"].pop()
    ),
    "does not have the inputs": lambda directory: edit_manifest(
        directory, lambda manifest: manifest.update(inputs={"classify": ["pixels"]})
    ),
    "has the unknown task future": lambda directory: edit_manifest(
        directory, lambda manifest: manifest.update(task="future")
    ),
    "it needs classify": lambda directory: edit_manifest(
        directory, lambda manifest: manifest["graphs"].pop("classify")
    ),
    r"rotate\.onnx lies outside": replace_with_a_link,
    r"rotate\.onnx does not run": replace_with_invalid_graph,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_the_error_names_the_broken_file(bundle_copy, message):
    DAMAGE[message](bundle_copy)
    with pytest.raises(BrokenBundleError, match=message):
        ClassificationModel(find_bundles(bundle_copy.parent)[0]).warm_up()


@pytest.mark.parametrize("damage", [DAMAGE[r"classify\.onnx does not match"], replace_with_invalid_graph])
def test_a_broken_bundle_stops_the_start(bundle_copy, damage):
    damage(bundle_copy)
    result = run_cli("serve", "--models", bundle_copy.parent, "--port", find_free_port())
    assert result.returncode != 0
    assert ".onnx does not" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_bundle_is_named_after_its_directory(bundle_copy):
    assert Bundle.open(bundle_copy).name == "mine"
    assert [bundle.name for bundle in find_bundles(bundle_copy)] == ["mine"]


def test_warm_up_measures_the_cost_of_every_graph():
    model = load("mnist").model
    model.warm_up()
    assert model.graph_seconds.keys() == model.manifest.graphs.keys()
    assert min(model.graph_seconds.values()) > 0


STORED = sorted((Path(__file__).parents[2] / "bundles").glob("format-*"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_bundle_of_every_format_version_serves_and_exports(stored, tmp_path):
    directory = shutil.copytree(stored, tmp_path / "stored")
    images = [
        draw_shape(rng=np.random.default_rng(0), degrees=40, **options) for options in SHAPE_DATASETS["colors"].values()
    ]

    def classify_images():
        model = load(directory)
        model.model.warm_up()
        assert model.rotate(np.zeros((16, 16, 3)), 30).shape == (16, 16, 3)
        return model.classify(images)

    before = classify_images()
    assert [prediction["label"] for prediction in before] == list(SHAPE_DATASETS["colors"])
    export_bundle(Bundle.open(directory))
    for first, second in zip(before, classify_images(), strict=True):
        assert second["confidence"] == pytest.approx(first["confidence"], abs=1e-3)
        assert second["angle"] == pytest.approx(first["angle"], abs=0.2)


def test_there_is_a_stored_bundle_of_every_format_version():
    assert [Bundle.open(path).manifest.format_version for path in STORED] == list(range(1, FORMAT_VERSION + 1))


def test_format_1_is_migrated_without_loss(tmp_path):
    old, directory = Bundle.open(STORED[0]), shutil.copytree(STORED[0], tmp_path / "stored")
    for _ in range(2):  # The second time it is of format 2 already, and still has no network to be rebuilt from.
        export_bundle(Bundle.open(directory))
    new = Bundle.open(directory)
    changed = {"format_version", "migrated", "checksums", "inputs"}
    assert new.manifest.model_dump(exclude=changed) == old.manifest.model_dump(exclude=changed)
    assert new.manifest.format_version == FORMAT_VERSION
    for path in STORED[0].iterdir():
        assert path.suffix in (".onnx", ".json") or (directory / path.name).read_bytes() == path.read_bytes()
    for graph in old.manifest.graphs:
        assert np.array_equal(
            ClassificationModel(new).check_graph(graph, 3), ClassificationModel(old).check_graph(graph, 3)
        )
    assert load(directory).classify(np.random.default_rng(0).random((16, 16, 3)), preprocess="none")["status"] == "ok"
    with pytest.raises(So2netError, match="trained before models gave embeddings"):
        load(directory).classify(np.eye(16), include="embedding")
    assert_described(new)


def test_a_bare_graph_takes_a_batch_without_sizes():
    session = onnxruntime.InferenceSession(Bundle.open(STORED[1]).read("classify.onnx"))
    images = np.random.default_rng(0).random((5, 3, 16, 16), np.float32)
    with_sizes = session.run(["probabilities"], {"image": images, "size": np.zeros(5, np.float32)})
    assert np.allclose(session.run(["probabilities"], {"image": images}), with_sizes, atol=1e-6)


def assert_described(bundle):
    for graph in bundle.manifest.graphs:
        metadata = onnxruntime.InferenceSession(bundle.read(f"{graph}.onnx")).get_modelmeta().custom_metadata_map
        assert json.loads(metadata["labels"]) == bundle.manifest.labels
        assert "from 0 to 1" in metadata["input.image"]


@pytest.mark.parametrize("bundle", find_bundles(None), ids=lambda bundle: bundle.name)
def test_each_graph_carries_its_labels_and_says_what_it_takes(bundle):
    assert_described(bundle)
