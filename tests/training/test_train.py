import numpy as np
import onnxruntime
import pytest
import torch
from typer.testing import CliRunner

from so2net.bundle.storage import Bundle
from so2net.cli.commands import app
from so2net.errors import So2netError
from so2net_training.datasets.public import load_public_dataset
from so2net_training.datasets.tensors import to_tensors
from so2net_training.models.autoencoder import halve_resolution
from so2net_training.recipe import SHIPPED_RECIPES, read_recipe
from so2net_training.tasks.classification import fit as fitting
from so2net_training.tasks.classification.fit import fit_encoder, fit_recognizer
from so2net_training.tasks.classification.recognizer import Recognizer
from so2net_training.tasks.classification.train import train_recipe
from support.drawing import draw_small_digit, dump_npy, halve_image
from support.servers import launch_server

TINY_RECIPE = """
name = "tiny"
description = "For a test."
data = {name = "mnist", validation = 50, restyled = 20, synthetic = 20, printed = 20, outliers = 16}
normalization = {kind = "strokes"}
augmentation = {shift = 0.3, stroke = 0.2}
bases = {multiplicities = [6, 6, 5, 5, 4], steps = 30, batch = 32, learning_rate = 1e-3}
classifier = {channels = 8, products = 12, blocks = 2, steps = 250, batch = 64, learning_rate = 2e-2}
"""
CLASSIFY_GRAPHS = "classify", "classify_coupled"


@pytest.fixture
def recipe_file(tmp_path, drawn_data):
    (tmp_path / "tiny.toml").write_text(TINY_RECIPE)
    return tmp_path / "tiny.toml"


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_train_export_evaluate_and_serve(recipe_file, tmp_path):
    recipe_file.write_text(TINY_RECIPE.replace("channels = 8", "centring = true, doubts = true, channels = 8"))
    out = tmp_path / "models" / "tiny"
    invoke_cli("train", recipe_file, "--out", out)
    trained = Bundle.open(out)
    assert min(trained.manifest.scores[name] for name in ("rotated", "rotated_coupled")) > 90
    assert list(out.parent.iterdir()) == [out]
    assert trained.manifest.inputs["classify"] == ["image"]

    with pytest.raises(So2netError, match="--force"):
        invoke_cli("train", recipe_file, "--out", out)
    weights = trained.read("weights.safetensors")
    (out / "classify.onnx").unlink()
    (out / "notes.txt").write_text("mine")
    invoke_cli("export", out)
    Bundle.open(out).verify()
    assert Bundle.open(out).read("weights.safetensors") == weights
    assert (out / "notes.txt").read_text() == "mine"
    assert f"random angles (max_tilt=180): {trained.manifest.scores['rotated']:.1f}%" in invoke_cli("evaluate", out)

    with launch_server("--models", out.parent, "--workers", 1) as server, server.create_client() as client:
        for image in draw_small_digit("3", 70), halve_image(draw_small_digit("3", 70)):
            response = client.post("/classify", content=dump_npy(image)).json()
            assert (response["model"], response["label"]) == ("tiny", "3")
            assert response["angle"] == pytest.approx(70, abs=20)

    # The graphs are self-contained, and need only their required inputs.
    image = draw_small_digit("3")[None, None].astype(np.float32) / 255
    rotate = onnxruntime.InferenceSession((out / "rotate.onnx").read_bytes(), providers=["CPUExecutionProvider"])
    [rotated] = rotate.run(None, {"image": image, "theta": np.float32([90])})
    assert abs(rotated - np.rot90(image, axes=(2, 3))).max() < 1e-3


def test_finishing_disables_distortions(recipe_file, monkeypatch):
    shifts, augment = [], fitting.augment_batch
    monkeypatch.setattr(
        fitting, "augment_batch", lambda *arguments: shifts.append(arguments[1].shift) or augment(*arguments)
    )
    recipe_file.write_text(
        TINY_RECIPE.replace("steps = 250", "steps = 3") + "finishing = {steps = 2, learning_rate = 1e-3}"
    )
    recipe = read_recipe(str(recipe_file))
    fit_recognizer(
        Recognizer(recipe, (1, 28, 28), 10),
        recipe,
        load_public_dataset("mnist", "train"),
        load_public_dataset("mnist", "t10k"),
    )
    assert shifts == [0.3, 0.3, 0.3, 0, 0]


def fit_from_recipe(recipe_file):
    recipe, data = read_recipe(str(recipe_file)), load_public_dataset("mnist", "train")
    torch.manual_seed(recipe.seed)
    recognizer = Recognizer(recipe, data.shape, 10)
    fit_encoder(recognizer, recipe, data)
    fit_recognizer(recognizer, recipe, data, data[:50])
    return recognizer


def test_field_network_learns_and_is_exported(recipe_file, tmp_path, monkeypatch):
    # The rotation graphs do not depend on the classifier, and the test above exports them.
    list_graphs = Recognizer.list_graphs
    monkeypatch.setattr(
        Recognizer, "list_graphs", lambda self: {name: list_graphs(self)[name] for name in CLASSIFY_GRAPHS}
    )
    fields = "muon_rate = 0.03, fields = {lift = {fields = 2}, stages = [{fields = 4, layers = 2}], positions = 3}"
    recipe_file.write_text(
        TINY_RECIPE.replace("channels = 8", f"{fields}, channels = 8").replace("batch = 64", "batch = 32")
    )
    invoke_cli("train", recipe_file, "--out", tmp_path / "fields", "--seed", 3)
    manifest = Bundle.open(tmp_path / "fields").manifest
    assert manifest.seed == 3
    assert manifest.graphs["classify_coupled"] == ["probabilities", "poses", "embedding", "unfamiliarity"]
    assert manifest.scores["rotated"] > 90
    assert manifest.scores["labels_changed_by_quarter_turns"] == 0


def test_the_same_seed_gives_the_same_weights(recipe_file):
    recipe_file.write_text(TINY_RECIPE.replace("steps = 250", "steps = 5"))
    first, second = (fit_from_recipe(recipe_file).state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_bases_and_coupling_are_learned_from_a_random_start(recipe_file):
    random_start = 'steps = 500, batch = 32, start = "random", learning_rate = 1e-2'
    recipe_file.write_text(
        TINY_RECIPE.replace("steps = 30, batch = 32, learning_rate = 1e-3", random_start).replace("250", "1")
    )
    coupled = fit_from_recipe(recipe_file).coupled
    images = to_tensors(load_public_dataset("mnist", "t10k"), torch.device("cpu"))[0] / 255
    for features in coupled.full_basis(images), coupled.upsample_features(halve_resolution(images)):
        assert (coupled.full_basis.reconstruct(features) - images).square().mean() < 0.35 * images.square().mean()


def test_non_bundle_directory_is_never_replaced(recipe_file, tmp_path):
    with pytest.raises(So2netError, match="not a model bundle"):
        train_recipe(read_recipe(str(recipe_file)), tmp_path, force=True)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("blocks", "blokcs", r"classifier\.blokcs"),
        ("blocks", "regions = {products = 2}, blocks", "now stages of classifier.fields"),
        (
            "blocks",
            "fields = {lift = {fields = 2, size = 3}, stages = [{fields = 2}]}, blocks",
            "both even or both odd",
        ),
        ("bases =", "# bases =", "bases are needed"),
        ("shift", "centred = 0.1, shift", "needs keep_centre"),
    ],
)
def test_invalid_recipe_reports_the_cause(recipe_file, old, new, cause):
    recipe_file.write_text(TINY_RECIPE.replace(old, new))
    with pytest.raises(So2netError, match=cause):
        read_recipe(str(recipe_file))


@pytest.mark.parametrize("name", [path.stem for path in SHIPPED_RECIPES.glob("*.toml")])
def test_shipped_recipes_are_valid(name):
    assert read_recipe(name).name == name
