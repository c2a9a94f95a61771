"""Every supported layout yields the same samples, and every other layout raises a descriptive error."""

import numpy as np
import pytest

from so2net.errors import So2netError
from so2net_training import train
from so2net_training.datasets.preprocess import build_dataset, list_classes, survey_samples
from so2net_training.datasets.samples import normalize_label
from so2net_training.datasets.sources import list_samples
from support.drawing import dump_image, dump_npy, dump_tiff
from tests.training.layouts import (
    ALL,
    IMAGES,
    LABELS,
    SPLITS,
    TEST,
    TRAIN,
    create_image_files,
    create_label_table,
    create_pixel_table,
    create_split_arrays,
    dump_idx,
    dump_npz,
    write_dataset,
)

DIRECTORY_PATTERN = "{split}/{label}/{i}.png"
METADATA_FILES = {"__MACOSX/train/._0.png": b"\0", ".DS_Store": b"\0", "README.md": b"Mine"}
LAYOUTS_WITH_TEST_SPLIT = {
    "directories": create_image_files(DIRECTORY_PATTERN) | METADATA_FILES,
    "training_set": create_image_files(DIRECTORY_PATTERN, train="training_set", test="test_set"),
    "Training": create_image_files(DIRECTORY_PATTERN, train="Training", test="TestData"),
    "wrappers": create_image_files("archive/cells/" + DIRECTORY_PATTERN) | METADATA_FILES,
    "doubled": create_image_files("{split}/" + DIRECTORY_PATTERN, train="seg_train", test="seg_test")
    | create_image_files("seg_pred/seg_pred/{i}.png"),
    "splits within classes": create_image_files("{label}/{split}/{i}.png"),
    "a split column": create_image_files("images/{i}.png")
    | {"labels.csv": create_label_table("file,label,split", "{i}.png,{label},{split}")},
    "a table for each split": create_image_files("{split}/{i}.png")
    | {
        f"{split}.csv": create_label_table("id,class", "{i},{label}", indices)
        for split, indices in (("train", TRAIN), ("test", TEST))
    },
    "Roboflow": create_image_files("{split}/{i}_png.rf.1a.png")
    | {
        f"{split}/_classes.csv": create_label_table("filename, 0, 1", "{i}_png.rf.1a.png, {other}, {label}", indices)
        for split, indices in (("train", TRAIN), ("test", TEST))
    },
    "MedMNIST": {"set.npz": dump_npz(**create_split_arrays("{}_images", "{}_labels", labels=LABELS[:, None]))},
    "Keras": {"mnist.npz": dump_npz(**create_split_arrays("x_{}", "y_{}"))},
    "one-hot, channels first": {
        "set.npz": dump_npz(**create_split_arrays("X_{}", "Y_{}", IMAGES[:, None], np.eye(2)[LABELS]))
    },
    ".npy": {name: dump_npy(array) for name, array in create_split_arrays("x_{}.npy", "y_{}.npy").items()},
    "IDX": {
        name.replace("test", "t10k"): dump_idx(array)
        for name, array in create_split_arrays("{}-images-idx3-ubyte.gz", "{}-labels-idx1-ubyte.gz").items()
    },
    "CSVs of pixels": {
        "mnist_train.csv": create_pixel_table(TRAIN),
        "mnist_test.csv": create_pixel_table(TEST, "%.0E"),
    },
}
FLAT = create_image_files("images/{i}.png", TRAIN)
CLASSES = create_image_files("{label}/{i}.png", TRAIN)
LAYOUTS_WITHOUT_TEST_SPLIT = {
    "classes": CLASSES,
    "classes, and old predictions": CLASSES
    | {"answers.csv": create_label_table("file,label", "{i}.png,{other}", TRAIN)},
    "Kaggle": create_image_files("{split}/{i}.png")
    | {
        "train_labels.csv": create_label_table("id,label", "{i},{label}", TRAIN),
        "test.csv": create_label_table("id", "{i}", TEST),
        "sample_submission.csv": create_label_table("id,label", "{i},0", TEST),
    },
    "an unlabeled test directory": create_image_files(DIRECTORY_PATTERN, TRAIN)
    | create_image_files("test/{i}.png", TEST),
    "no header": FLAT | {"labels.csv": create_label_table("", "{i}.png,{label}", TRAIN)},
    "pandas": FLAT | {"labels.csv": create_label_table(",label,path", "{i},{label}.0,./images/{i}.png", TRAIN)},
    "Excel": FLAT
    | {"labels.csv": create_label_table("\ufeffsep=;\r\nBild;Art;", "C:\\x\\{i}.PNG;{label};", TRAIN, "\r\n")},
    "one-hot with remarks": FLAT
    | {"labels.csv": create_label_table("id,0,1,remark", "{i},{other},{label},fine", TRAIN)},
    "tabs": FLAT | {"labels.tsv": create_label_table("name\twidth\tClass", "{i}.png\t28\t{label}", TRAIN)},
    "a CSV of pixels": {"train.csv": create_pixel_table(TRAIN)},
    "an unlabeled test CSV of pixels": {
        "train.csv": create_pixel_table(TRAIN),
        "test.csv": create_pixel_table(TEST, ""),
    },
}


def read_samples(path):
    return sorted(
        (sample.split, sample.target, sample.decode_image(3, full_resolution=True).astype(np.uint8).tobytes())
        for sample in list_samples(path)
    )


def list_expected_samples(indices):
    return sorted((SPLITS[i], str(LABELS[i]), IMAGES[i].tobytes()) for i in indices)


@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize("name", LAYOUTS_WITH_TEST_SPLIT | LAYOUTS_WITHOUT_TEST_SPLIT)
def test_every_layout_yields_the_same_samples(tmp_path, name, as_zip):
    path = write_dataset(tmp_path, (LAYOUTS_WITH_TEST_SPLIT | LAYOUTS_WITHOUT_TEST_SPLIT)[name], as_zip)
    assert read_samples(path) == list_expected_samples(TRAIN if name in LAYOUTS_WITHOUT_TEST_SPLIT else ALL)


@pytest.mark.parametrize("name", ["directories", "MedMNIST", "IDX", "CSVs of pixels"])
def test_preprocessing_preserves_pixels_and_labels(tmp_path, name):
    samples = list_samples(write_dataset(tmp_path, LAYOUTS_WITH_TEST_SPLIT[name]))
    for sample in samples:
        sample.target = ["9", "10"][int(sample.target)]
    dataset = build_dataset(samples, list_classes(samples), *survey_samples(samples, None, "frame"))
    assert dataset.labels == ["9", "10"] and len(dataset.training) + len(dataset.validation) == len(TRAIN)
    labels = {image.tobytes(): label for image, label in zip(IMAGES, LABELS, strict=True)}
    for examples in dataset.training, dataset.validation, dataset.held_out:
        assert len(examples) and [labels[image.tobytes()] for image in examples.images] == examples.labels.tolist()


def test_the_path_may_be_a_label_table(tmp_path):
    write_dataset(
        tmp_path,
        create_image_files("part{i}/{i}.png", TRAIN)
        | {"meta.csv": create_label_table("id,age,dx", "{i},40,{label}", TRAIN)},
    )
    assert read_samples(tmp_path / "meta.csv") == list_expected_samples(TRAIN)


@pytest.mark.parametrize("classes", [("car", "train"), ("test_tube", "test_strip"), ("valid", "invalid")])
def test_a_class_may_be_named_like_a_split(tmp_path, classes):
    samples = list_samples(write_dataset(tmp_path, {f"{name}/0.png": dump_image(IMAGES[0]) for name in classes}))
    assert {(sample.target, sample.split) for sample in samples} == {(name, "train") for name in classes}


def create_table_layout(header, row):
    return FLAT | {"labels.csv": create_label_table(header, row, TRAIN)}


VOLUMES = np.zeros((10, 28, 28, 28), np.uint8)
REJECTED_LAYOUTS = {
    "flat splits": (create_image_files("{split}/{i}.png"), "train/ has no labels"),
    "flat splits by other names": (
        create_image_files("{split}/{i}.png", train="training_set", test="test_set"),
        "has no labels",
    ),
    "flat": (create_image_files("{i}.png"), "has no labels"),
    "YOLO": (create_image_files("{split}/images/{i}.png") | {"train/labels/0.txt": b"0 .5 .5 .2 .2"}, "boxes"),
    "COCO": (create_image_files("{split}/{i}.png") | {"train/_annotations.coco.json": b"{}"}, "boxes"),
    "a table of boxes": (create_table_layout("filename,class,xmin,ymin", "{i}.png,{label},3,4"), "boxes"),
    "multi-hot": (create_table_layout("filename,a,b", "{i}.png,1,{label}"), "line 3, gives an image several labels"),
    "tags": (FLAT | {"labels.csv": b"file,tags\n0.png,rust\n1.png,scab\n2.png,rust scab"}, "several labels"),
    "a missing file": (
        create_table_layout("file,label", "{i}.png,{label}") | {"more.csv": b"0.png,0\n77.png,1"},
        "Line 2 of more",
    ),
    "a missing label": (create_table_layout("file,label", "{i}.png,NA"), "Line 2 of labels.csv has no label"),
    "a non-numeric one-hot cell": (
        FLAT | {"t.csv": create_label_table("id,a,b", "{i},{other},{label}", range(5)) + b"5,x,1"},
        "Line 7",
    ),
    "two spellings": (FLAT | {"labels.csv": b"file,label\n0.png,cell\n1.png,Cell"}, "both 'Cell' and 'cell'"),
    "ambiguous columns": (create_table_layout("file,age,site", "{i}.png,40,arm"), "which column"),
    "directories that contradict a table": (
        create_image_files("part{split}x/{i}.png") | {"meta.csv": create_label_table("id,dx", "{i},{label}")},
        "different classes",
    ),
    "several labels": (
        {"set.npz": dump_npz(**create_split_arrays("x_{}", "y_{}", labels=np.ones((10, 14))))},
        "several labels",
    ),
    "3D": ({"set.npz": dump_npz(**create_split_arrays("{}_images", "{}_labels", VOLUMES))}, "3D volumes"),
    "no labels": ({"set.npz": dump_npz(x_train=IMAGES)}, "in pairs"),
    "rar": ({"set.rar": b"Rar!\x1a\x07\0"}, "Extract it"),
    "truncated zip": ({"set.zip": b"PK\x03\x04"}, "truncated"),
    "one image": ({"seven.png": dump_image(IMAGES[0])}, "not a dataset"),
    "prose": ({"notes.csv": b"Hello, there"}, "names no images"),
    "a stack in depth": (
        CLASSES | {"0/z.tif": dump_tiff(IMAGES[:5], imagej=True, metadata={"axes": "ZYX"})},
        "0/z.tif: It is a stack of 5 images in depth",
    ),
    "not images": (CLASSES | {"0/a.pdf": b"%PDF", "0/b.png": b"", "0/c.csv": b"a,b"}, "3 of the images"),
}


@pytest.mark.parametrize("name", REJECTED_LAYOUTS)
def test_an_invalid_layout_is_rejected_without_http_advice(tmp_path, name):
    contents, message = REJECTED_LAYOUTS[name]
    with pytest.raises(So2netError, match=message) as raised:
        train(write_dataset(tmp_path / "data", contents), tmp_path / "model", steps=1)
    assert not any(word in str(raised.value).replace(str(tmp_path), "") for word in ("Send", "body", "service"))


def test_numeric_labels_are_normalized():
    labels = ["0E+00", "7.000000000000000000e+00", "1.0E+01", "7,0", 7.0, b"7", "007", "7e1", "2.5", "7,000"]
    assert list(map(normalize_label, labels)) == ["0", "7", "10", "7", "7", "7", "007", "7e1", "2.5", "7,000"]
