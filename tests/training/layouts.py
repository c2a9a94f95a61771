"""Builds small datasets in each layout."""

import gzip
import io
import struct
import zipfile

import numpy as np

from support.drawing import draw_small_digit, dump_image

IMAGES = np.stack([draw_small_digit("27"[index % 2], 20 * index) for index in range(10)])
LABELS = np.uint8([0, 1] * 5)
SPLITS = ["train"] * 6 + ["test"] * 4
TRAIN, TEST, ALL = range(6), range(6, 10), range(10)


def create_image_files(pattern, indices=ALL, **names):
    """`names` maps `train` and `test` to their directory names."""
    return {
        pattern.format(i=i, label=LABELS[i], split=names.get(SPLITS[i], SPLITS[i])): dump_image(IMAGES[i])
        for i in indices
    }


def create_label_table(header, row, indices=ALL, end="\n"):
    rows = [row.format(i=i, label=LABELS[i], other=1 - LABELS[i], split=SPLITS[i]) for i in indices]
    return end.join([header, *rows, ""]).lstrip("\n").encode()


def create_pixel_table(indices, labels="%d"):
    stream, header = io.BytesIO(), ",".join(["label"] * bool(labels) + [f"pixel{i}" for i in range(784)])
    rows = np.column_stack([LABELS[indices]] * bool(labels) + [IMAGES[indices].reshape(-1, 784)])
    np.savetxt(stream, rows, [labels] * bool(labels) + ["%d"] * 784, ",", header=header, comments="")
    return stream.getvalue()


def dump_npz(**create_split_arrays):
    stream = io.BytesIO()
    np.savez(stream, **create_split_arrays)
    return stream.getvalue()


def dump_idx(array):
    return gzip.compress(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes())


def create_split_arrays(images_name, labels_name, images=IMAGES, labels=LABELS):
    splits = {"train": TRAIN, "test": TEST}
    templates = (images_name, images), (labels_name, labels)
    return {name.format(split): array[indices] for split, indices in splits.items() for name, array in templates}


def write_dataset(directory, contents, as_zip=False):
    """Returns the dataset path, which is the file itself if there is only one."""
    if as_zip:
        with zipfile.ZipFile(directory / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in contents.items():
                archive.writestr(name, content)
        return directory / "set.zip"
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory if len(contents) > 1 else directory / name
