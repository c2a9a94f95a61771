"""A new annotation format needs only a module in `datasets/readers/`."""

import json
import sys

import pytest

from so2net.errors import So2netError
from so2net_training.datasets import readers
from so2net_training.datasets.sources import list_samples
from support.drawing import dump_image
from tests.training.layouts import IMAGES, write_dataset

# The example in docs/contributing.md.
READER_MODULE = """
import json

from so2net_training.datasets.samples import Sample
from so2net_training.datasets.readers import DIRECTORY_READERS, DirectorySource


@DIRECTORY_READERS.register()
def read_json_targets(source: DirectorySource) -> list[Sample] | None:
    files = {file.name: file for file in source.directory.files}
    if "targets.json" not in files:
        return None
    targets = json.loads(files["targets.json"].read())
    return [Sample(files[name].path, target, source.split, files[name]) for name, target in targets.items()]
"""
PNG = dump_image(IMAGES[0])
BOXES = [[1, 2, 3, 4]]


def create_files(prefix):
    return {f"{prefix}0.png": PNG, f"{prefix}targets.json": json.dumps({"0.png": BOXES}).encode()}


@pytest.fixture
def json_reader(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("readers")
    (directory / "json_targets.py").write_text(READER_MODULE)
    monkeypatch.setattr(readers, "__path__", [*readers.__path__, str(directory)])
    yield
    del sys.modules[readers.json_targets.__name__], readers.json_targets
    registry = readers.DIRECTORY_READERS
    registry.readers = [entry for entry in registry.readers if entry[1].__name__ != "read_json_targets"]


@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize("prefix,split", [("", "train"), ("export/", "train"), ("export/valid/", "val")])
def test_a_new_module_adds_a_format(tmp_path, capsys, json_reader, prefix, split, as_zip):
    [sample] = list_samples(write_dataset(tmp_path, create_files(prefix) | {f"{prefix}1.png": PNG}, as_zip))
    assert (sample.name, sample.target, sample.split) == (f"{prefix}0.png", BOXES, split)
    assert sample.decode_image(1, full_resolution=True).tobytes() == IMAGES[0].tobytes()
    assert capsys.readouterr().err == f"Skipped 1 image without a label: {prefix}1.png\n"


def test_a_new_reader_precedes_generic_readers_and_can_defer_to_them(tmp_path, json_reader):
    write_dataset(tmp_path, create_files("") | {"_annotations.coco.json": b"{}"})
    assert [sample.target for sample in list_samples(tmp_path)] == [BOXES]
    (tmp_path / "targets.json").unlink()
    with pytest.raises(So2netError, match="boxes"):
        list_samples(tmp_path)
