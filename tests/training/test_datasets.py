import dataclasses
import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

from so2net.errors import So2netError
from so2net_training.datasets.public import PUBLIC_DATASETS, load_public_dataset
from tests.training.layouts import IMAGES, LABELS, dump_idx, write_dataset


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server that replaces the dataset's host, and has only a test split."""
    files = {"t10k-images-idx3-ubyte": dump_idx(IMAGES), "t10k-labels-idx1-ubyte": dump_idx(LABELS)}
    directory = write_dataset(tmp_path / "mirror", {f"{name}.gz": content for name, content in files.items()})
    checksums = {name: hashlib.md5(gzip.decompress(content)).hexdigest() for name, content in files.items()}
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setitem(
            PUBLIC_DATASETS, "mnist", dataclasses.replace(PUBLIC_DATASETS["mnist"], url=url, checksums=checksums)
        )
        monkeypatch.delenv("SO2NET_DATA", raising=False)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory
        server.shutdown()


def test_a_download_is_cached(mirror):
    first = load_public_dataset("mnist", "t10k")
    assert np.array_equal(first.images, IMAGES) and np.array_equal(first.labels, LABELS)
    for file in mirror.iterdir():
        file.unlink()
    assert np.array_equal(load_public_dataset("mnist", "t10k").images, first.images)
    with pytest.raises(So2netError, match="Could not download"):
        load_public_dataset("mnist", "train")


@pytest.mark.parametrize(
    "content,message", [(gzip.compress(b"other"), "checksum"), (b"<html>", "corrupt")], ids=["other", "html"]
)
def test_an_invalid_download_is_rejected_and_not_cached(mirror, tmp_path, content, message):
    (mirror / "t10k-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(So2netError, match=message):
        load_public_dataset("mnist", "t10k")
    assert not list((tmp_path / "cache").rglob("*.gz"))


def test_the_error_names_a_file_missing_from_the_data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SO2NET_DATA", str(tmp_path))
    with pytest.raises(So2netError, match=r"train-images-idx3-ubyte\.gz is missing"):
        load_public_dataset("mnist", "train")
