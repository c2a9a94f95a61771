import dataclasses
import functools
import gzip
import hashlib
import struct

import numpy as np
import pytest
import torch

from so2net_training.datasets.public import PUBLIC_DATASETS
from support.drawing import DIGITS, draw_small_digit


@functools.cache
def create_idx_files():
    rng, files = np.random.default_rng(0), {}
    for split, count in ("train", 400), ("t10k", 60):
        labels = (np.arange(count) % 10).astype(np.uint8)
        images = np.stack([draw_small_digit(DIGITS[label], rng.normal(0, 5)) for label in labels])
        for name, array in ("images-idx3", images), ("labels-idx1", labels):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            files[f"{split}-{name}-ubyte"] = header + array.tobytes()
    return files


@pytest.fixture
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def drawn_data(tmp_path, monkeypatch):
    """Replaces both public data sets with synthetic digits, in their file format and with matching checksums."""
    checksums = {name: hashlib.md5(content).hexdigest() for name, content in create_idx_files().items()}
    for dataset, source in list(PUBLIC_DATASETS.items()):
        (tmp_path / "data" / dataset).mkdir(parents=True)
        for name, content in create_idx_files().items():
            (tmp_path / "data" / dataset / f"{name}.gz").write_bytes(gzip.compress(content))
        monkeypatch.setitem(PUBLIC_DATASETS, dataset, dataclasses.replace(source, checksums=checksums))
    monkeypatch.setenv("SO2NET_DATA", str(tmp_path / "data"))
    return tmp_path / "data"
