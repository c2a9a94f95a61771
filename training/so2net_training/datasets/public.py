"""MNIST and Fashion-MNIST: from `SO2NET_DATA`, or downloaded, verified and cached."""

import gzip
import hashlib
import os
import urllib.request
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from so2net.errors import So2netError
from so2net.io.atomic import write_atomically
from so2net.text import escape_undecodable
from so2net.types import Array


@dataclass(frozen=True)
class PublicDataset:
    """`checksums` are MD5s of the uncompressed files, as mirrors compress them differently."""

    url: str
    labels: tuple[str, ...]
    credit: str
    checksums: dict[str, str]


PUBLIC_DATASETS = {
    "mnist": PublicDataset(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        tuple("0123456789"),
        "MNIST, by LeCun, Cortes and Burges",
        {
            "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
            "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
            "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
            "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
        },
    ),
    "fashion-mnist": PublicDataset(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        "Fashion-MNIST, by Xiao, Rasul and Vollgraf (Zalando, MIT licence)",
        {
            "train-images-idx3-ubyte": "f4a8712d7a061bf5bd6d2ca38dc4d50a",
            "train-labels-idx1-ubyte": "9018921c3c673c538a1fc5bad174d6f9",
            "t10k-images-idx3-ubyte": "8181f5470baa50b63fa0f6fddb340f0a",
            "t10k-labels-idx1-ubyte": "15d484375f8d13e6eb1aabb0c3f46965",
        },
    ),
}


@dataclass(frozen=True)
class Examples:
    images: Array
    """[n, size, size], or [n, size, size, channels], in [0, 255]. uint8, or float32 for high bit depths."""
    labels: NDArray[np.int64]
    """[n], negative for an outlier."""
    sizes: NDArray[np.float32] | None = None
    """[n]: the object sizes, for a model that takes them as input."""
    names: NDArray[np.object_] | None = None
    """[n]: the sample names, for a user's dataset."""

    @property
    def channels_last(self) -> Array:
        """[n, size, size, channels]."""
        return self.images if self.images.ndim == 4 else self.images[..., None]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels_last.shape[3], self.images.shape[1], self.images.shape[2]

    def get_name(self, index: int) -> str:
        return f"test image {index}" if self.names is None else escape_undecodable(self.names[index])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | NDArray[np.int64]) -> Examples:
        sizes = None if self.sizes is None else self.sizes[index]
        names = None if self.names is None else self.names[index]
        return Examples(self.images[index], self.labels[index], sizes, names)

    def __add__(self, other: Examples) -> Examples:
        return Examples(np.concatenate([self.images, other.images]), np.concatenate([self.labels, other.labels]))


def load_public_dataset(name: str, split: Literal["train", "t10k"]) -> Examples:
    images, labels = (read_idx(_fetch_file(name, f"{split}-{part}-ubyte")) for part in ("images-idx3", "labels-idx1"))
    return Examples(images, labels.astype(np.int64))


def _fetch_file(name: str, file_name: str) -> bytes:
    dataset, data_directory = PUBLIC_DATASETS[name], os.environ.get("SO2NET_DATA")
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "so2net"
    path = Path(data_directory or cache_directory) / name / f"{file_name}.gz"
    if path.exists():
        return _decompress_and_verify(path.read_bytes(), dataset.checksums[file_name], str(path))
    if data_directory:
        raise So2netError(f"{path} is missing. Add it, or unset SO2NET_DATA to download it.")
    url = dataset.url + path.name
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            compressed = response.read()
    except OSError as error:
        raise So2netError(f"Could not download {url} ({error}). Set SO2NET_DATA to the parent of {name}/.") from error
    content = _decompress_and_verify(compressed, dataset.checksums[file_name], url)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, compressed)
    return content


def _decompress_and_verify(compressed: bytes, checksum: str, location: str) -> bytes:
    try:
        content = gzip.decompress(compressed)
    except (OSError, EOFError, zlib.error) as error:
        raise So2netError(f"{location} is corrupt: {error}.") from error
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != checksum:
        raise So2netError(f"{location} does not match its checksum, so it is corrupt or a different file.")
    return content


def read_idx(content: bytes) -> NDArray[np.uint8]:
    if content[:3] != b"\0\0\x08":
        raise ValueError("it is not an IDX file of bytes")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist()).copy()
