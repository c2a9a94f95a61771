import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from so2net.bundle.storage import find_bundles
from so2net.runtime import device
from so2net.runtime.cuda import BATCH_SIZES, CUDA, NoCudaError
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.classification.poses import recognize_images
from so2net.tasks.rotation.rotate import Rotate
from support.drawing import DIGITS, draw_small_digit, halve_image
from tests import cuda_stand_in

BUNDLES = {bundle.name: bundle for bundle in find_bundles(None)}


@pytest.fixture(scope="module")
def stub_environment(tmp_path_factory):
    if not (cuda_stand_in.PROVIDER.exists() and shutil.which("cc")):
        pytest.skip("needs onnxruntime-gpu on Linux, and a C compiler")
    return cuda_stand_in.build_libraries(tmp_path_factory.mktemp("cuda"))


def test_every_node_has_a_cuda_kernel_and_the_arenas_stay_small(stub_environment):
    """onnxruntime assigns each node by its kernel registry, which also depends on the opset and the types."""
    command = [sys.executable, "-m", "tests.cuda_stand_in"]
    stdout = subprocess.run(command, env=os.environ | stub_environment, capture_output=True, check=True).stdout
    report = json.loads(stdout.splitlines()[-1])
    assert report["cpu_nodes"] == []
    initial, reloaded, reloaded_twice = report["bytes"]
    assert 1e8 < initial <= reloaded == reloaded_twice < 1e9


def test_a_gpu_with_wrong_outputs_is_not_used(stub_environment, monkeypatch, caplog):
    # Only the subprocess that checks the models loads the stub libraries.
    monkeypatch.setattr(device, "query_gpu_count", lambda: 1)
    for name, value in stub_environment.items():
        monkeypatch.setenv(name, value)
    caplog.set_level("INFO", "so2net")
    assert device.count_gpus("auto", BUNDLES.values()) == 0
    assert "Using the CPU, as fashion/classify.onnx differs from the CPU" in caplog.text


@pytest.fixture(scope="module")
def padded_model(mnist):
    """A CPU model that declares CUDA's batch sizes, and passes verification."""
    model = ClassificationModel(BUNDLES["mnist"])
    model.get_sized_session("classify", 28).batch_sizes = BATCH_SIZES
    device.verify_gpu_outputs(model, mnist)
    return model


@pytest.mark.parametrize("size", BATCH_SIZES)
@pytest.mark.parametrize("fault", ["wrong", "stale"])
def test_each_batch_size_is_verified(padded_model, mnist, size, fault, monkeypatch):
    session, history = padded_model.get_sized_session("classify", 28), []
    run = session.run

    def run_with_fault(inputs):
        if len(inputs["image"]) != size:
            return run(inputs)
        history.append(run(inputs))
        return history[0] if fault == "stale" else [1 - output for output in history[-1]]

    monkeypatch.setattr(session, "run", run_with_fault)
    with pytest.raises(NoCudaError, match=f"in batches of {size}$"):
        device.verify_gpu_outputs(padded_model, mnist)


@pytest.fixture(scope="module", params=BUNDLES)
def models(request):
    return ClassificationModel(BUNDLES[request.param]), ClassificationModel(BUNDLES[request.param], gpu=0)


def draw_images(count, resize):
    rng = np.random.default_rng(count)
    digits = np.stack([resize(draw_small_digit(DIGITS[i % 10], rng.uniform(0, 360))) for i in range(min(count, 40))])
    return (digits[rng.integers(len(digits), size=count)] / np.float32(255))[:, None]


@pytest.mark.gpu
@pytest.mark.parametrize("resize", [lambda image: image, halve_image])
@pytest.mark.parametrize("count", [1, 5, 64, 300, 2500])
def test_cuda_agrees_with_the_cpu_and_is_invariant(models, count, resize):
    cpu, gpu = models
    batch = draw_images(count, resize)
    probabilities = recognize_images(gpu, batch, 180).probabilities
    assert gpu.provider == CUDA
    np.testing.assert_allclose(probabilities, recognize_images(cpu, batch, 180)[0], atol=1e-4)
    np.testing.assert_allclose(recognize_images(gpu, np.rot90(batch, axes=(2, 3)), 180)[0], probabilities, atol=1e-4)
    for basis in "wide", "learned":
        images = batch.transpose(0, 2, 3, 1)
        actual, expected = ([result.pixels for result in Rotate(model, 33, basis)(images)] for model in (gpu, cpu))
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.gpu
def test_no_classifier_node_falls_back_to_the_cpu(models):
    assert models[1].get_sized_session("classify", 28).cpu_nodes == []
