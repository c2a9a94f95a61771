"""A new task is one package: nothing outside it has to change."""

import json
import sys

import httpx
import numpy as np
import onnx.parser
import pytest

import so2net
import so2net.tasks
from so2net.bundle.storage import compute_checksum
from so2net.server.app import App
from so2net.server.worker import Worker
from so2net.settings import Settings
from support.drawing import dump_image

GRAPH = """<ir_version: 10, opset_import: ["": 18]>
total (float[batch, pixels] image) => (float[batch] total) <int64[1] axes = {1}> {
    total = ReduceSum<keepdims = 0>(image, axes)
}"""
MANIFEST_MODULE = """
from so2net.bundle.manifest import Manifest

class SumManifest(Manifest):
    offset: float

MANIFEST_TYPE = SumManifest
"""
TASK_MODULE = """
import httpx
import numpy as np
from so2net.runtime.model import Model
from so2net.tasks.queries import DetectQuery
from so2net.tasks.registry import Task

class SumModel(Model):
    def make_test_inputs(self, graph, count, seed):
        return {"image": np.zeros((count, 4), np.float32)}, (count,)

class Sum:
    needs_full_resolution, graph_seconds, include_crops = True, 0, False

    def __init__(self, model, query):
        self.model = model

    def __call__(self, images, files=()):
        [totals] = self.model.get_session("sum").run({"image": np.float32(images).reshape(len(images), -1)})
        return [{"total": total + self.model.manifest.offset} for total in totals.tolist()]

TASK = Task(SumModel, {DetectQuery: Sum})
"""
IMAGE = dump_image(np.ones((10, 20), np.uint8))


@pytest.fixture
def bundle_directory(tmp_path, monkeypatch):
    package, directory = tmp_path / "tasks" / "summation", tmp_path / "adder"
    package.mkdir(parents=True)
    (package / "manifest.py").write_text(MANIFEST_MODULE)
    (package / "task.py").write_text(TASK_MODULE)
    monkeypatch.setattr(so2net.tasks, "__path__", [*so2net.tasks.__path__, str(package.parent)])
    directory.mkdir()
    files = {"sum.onnx": onnx.parser.parse_model(GRAPH).SerializeToString(), "basis.png": IMAGE}
    manifest = {"format_version": 2, "task": "summation", "description": "", "labels": ["pixel"], "channels": 1}
    manifest |= {"graphs": {"sum": ["total"]}, "inputs": {"sum": ["image"]}, "seed": 0, "recipe": {}, "offset": 0.5}
    manifest["checksums"] = {name: compute_checksum(content) for name, content in files.items()}
    for name, content in (files | {"manifest.json": json.dumps(manifest).encode()}).items():
        (directory / name).write_bytes(content)
    yield directory
    for name in [name for name in sys.modules if name.startswith("so2net.tasks.summation")]:
        del sys.modules[name]


def test_a_new_task_runs_in_python(bundle_directory):
    model = so2net.load(bundle_directory)
    assert model.detect(IMAGE) == {"total": 200.5}
    with pytest.raises(so2net.So2netError, match="Use /detect"):
        model.classify(IMAGE)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_new_task_is_served(bundle_directory, anyio_backend):
    app = App(Worker.create_standalone(Settings(models=bundle_directory, device="cpu")))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
        assert (await client.post("/detect", content=IMAGE)).json() == {"model": "adder", "total": 200.5}
        assert (await client.get("/models")).json()["models"][0]["labels"] == ["pixel"]
        for path in "/classify", "/v2/models/adder/infer":
            assert (await client.post(path, content=IMAGE)).status_code == 400
