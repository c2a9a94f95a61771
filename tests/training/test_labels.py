"""Every image gets its own label, or a message that names it."""

import base64
import os
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from so2net.bundle.storage import Bundle
from so2net.cli.crops import save_crop
from so2net.errors import So2netError
from so2net_training.datasets.sources import list_samples
from so2net_training.tasks.classification.assessment import evaluate_bundle
from so2net_training.tasks.classification.recognizer import load_recognizer
from so2net_training.tasks.classification.warm_start import WarmStart
from support.drawing import draw_small_digit, dump_image
from tests.training.layouts import IMAGES, create_pixel_table, dump_npz, write_dataset

PNG = dump_image(draw_small_digit("2"))
NFC, NFD = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
CLASSES = {"a/0.png": PNG, "b/0.png": PNG}
TABLE_IMAGES = {f"p{index}.png": PNG for index in range(3)}
STORED_BUNDLE = Path(__file__).parents[1] / "bundles" / "format-2"
parametrize_as_zip = pytest.mark.parametrize("as_zip", [False, True])


def read_labels(path):
    return {sample.name: sample.target for sample in list_samples(path)}


@parametrize_as_zip
def test_file_name_rules_do_not_skip_class_directories_or_images(tmp_path, capsys, as_zip):
    labels = ["passport", "license", "id_card", "readme", "oak.log", ".22", "50%50", "a%20b"]
    expected = {f"{label}/{name}": label for label in labels for name in ("0.png", "scan.log", "LICENSE")}
    metadata = dict.fromkeys(["readme/README", "readme/._0.png", "readme/notes.txt", ".DS_Store"], b"\0\5\26\7")
    tool_files = dict.fromkeys([".git/lfs/0", ".22/.ipynb_checkpoints/0.png", "__MACOSX/0.png", "@eaDir/0.png"], PNG)
    assert (
        read_labels(write_dataset(tmp_path, dict.fromkeys(expected, PNG) | metadata | tool_files, as_zip)) == expected
    )
    assert capsys.readouterr().err == ""


@parametrize_as_zip
@pytest.mark.parametrize(
    "name,reported", [(".old/1.png", ".old/"), ("a/.old/1.png", "a/.old/"), ("a/.1.png",) * 2, ("loose.png",) * 2]
)
def test_a_skipped_image_is_reported(tmp_path, capsys, name, reported, as_zip):
    assert read_labels(write_dataset(tmp_path, CLASSES | {name: PNG}, as_zip)) == {"a/0.png": "a", "b/0.png": "b"}
    assert reported in capsys.readouterr().err


@pytest.mark.parametrize("argument", [".", "labels.csv"])
def test_an_image_without_a_row_is_reported(tmp_path, capsys, argument):
    write_dataset(tmp_path, TABLE_IMAGES | {"labels.csv": b"p0.png,\np1.png,bolt\np2.png,nut\n"})
    assert read_labels(tmp_path / argument) == {"p1.png": "bolt", "p2.png": "nut"}
    assert "p0.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    "table,line",
    [
        ("file,label\np0.png,bolt, M4\np1.png,bolt, M5\np2.png,nut\n", 2),
        ("file,label,\np0.png,nut,\np1.png,bolt, M5\np2.png,nut,\n", 3),
        ("file,label,note\np0.png,nut,\np1.png,bolt, M5,\np2.png,nut,\n", 3),
        ("p0.png,nut\np1.png,bolt, M5\np2.png,nut\n", 2),
        ('file,label\np0.png,nut\np1.png,"bolt\np2.png,nut\n', 3),
        ('file,label\np0.png,"bolt\np1.png,bolt"\np2.png,nut\n', 2),
        ('file,label\np0.png,nut\np1.png,bolt\np2.png,"bolt\nM4\n', 4),
        ('file,label,note\np0.png,nut,\np1.png,bolt,"bent\np2.png,nut,\n', 3),
        ('file,"label\np0.png,nut\np1.png,bolt\np2.png,nut\n', 1),
        pytest.param('file,label\np0.png,"nut\n' + "p1.png,bolt\n" * 20_000, 2, id="over the field size limit"),
    ],
)
def test_a_malformed_row_is_named(tmp_path, table, line):
    with pytest.raises(So2netError, match=f"Line {line} of labels.csv .*quote"):
        list_samples(write_dataset(tmp_path, TABLE_IMAGES | {"labels.csv": table.encode()}))


def test_quoted_delimiters_and_multiline_notes_are_read(tmp_path):
    table = b'file,label,note\np0.png,"bolt, M4","bent,\nrusty, old"\np1.png,"bolt, M5",\np2.png,1/2" nut\n'
    labels = read_labels(write_dataset(tmp_path, TABLE_IMAGES | {"labels.csv": table}))
    assert labels == {"p0.png": "bolt, M4", "p1.png": "bolt, M5", "p2.png": '1/2" nut'}


def test_control_characters_do_not_create_classes(tmp_path):
    write_dataset(tmp_path, TABLE_IMAGES | {"labels.csv": b"p0.png,bolt\0\np1.png,bolt\n"})
    assert read_labels(tmp_path) == {"p0.png": "bolt", "p1.png": "bolt"}
    (tmp_path / "labels.csv").write_bytes(b"p0.png,bolt\np1.png,\x1b[32mbolt\n")
    with pytest.raises(So2netError, match=r"Line 2 .* control character"):
        list_samples(tmp_path)


def test_conflicting_tables_are_rejected(tmp_path):
    tables = {"labels.csv": b"p0.png,bolt\np1.png,nut\n", "old.csv": b"p0.png,nut\np1.png,nut\n"}
    with pytest.raises(So2netError, match=r"old\.csv labels p0\.png 'nut'.*'bolt'"):
        list_samples(write_dataset(tmp_path, TABLE_IMAGES | tables))


@pytest.mark.parametrize(
    "contents,message",
    [
        ({os.fsdecode(name): PNG for name in (b"caf\xe9/0.png", b"caf\xe8/0.png")}, r"caf\\xe8/"),
        ({"set.npz": dump_npz(x=IMAGES[:3], y=np.array([b"tea", b"caf\xe9", b"caf\xe8"]))}, r"x\[1\]"),
        ({"set.csv": create_pixel_table(range(2)).replace(b"\n1,", b"\ncaf\xe9,")}, r"set\.csv\[1\]"),
    ],
)
def test_a_latin_1_label_is_rejected(tmp_path, contents, message):
    with pytest.raises(So2netError, match=f"{message} .*UTF-8"):
        list_samples(write_dataset(tmp_path, contents))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("entry", ["../a/1.png", "a/../b/1.png", "a/0.png", "./a/0.png", "a/./0.png", "a\\0.png"])
def test_an_ambiguous_zip_entry_is_named(tmp_path, entry):
    path = write_dataset(tmp_path, CLASSES, as_zip=True)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(entry, dump_image(draw_small_digit("7")))
    with pytest.raises(So2netError) as raised:
        list_samples(path)
    assert entry in str(raised.value)


def test_redundant_separators_in_zip_entries_are_ignored(tmp_path):
    entries = {"./": b"", "././a/0.png": PNG, "a/./1.png": PNG, "/b//0.png": PNG}
    labels = read_labels(write_dataset(tmp_path, entries, as_zip=True))
    assert labels == {"a/0.png": "a", "a/1.png": "a", "b/0.png": "b"}


@pytest.mark.parametrize(
    "contents",
    [
        {f"{NFC}/0.png": PNG, f"{NFD}/1.png": PNG, "tea/0.png": PNG},
        TABLE_IMAGES | {"labels.csv": f"file,label\np0.png,{NFC}\np1.png,{NFD}\np2.png,tea".encode()},
        TABLE_IMAGES | {"labels.csv": f"file,{NFD},tea\np0.png,1,0\np1.png,1,0\np2.png,0,1".encode()},
        {"set.npz": dump_npz(x=IMAGES[:3], y=np.array([NFC, NFD, "tea"]))},
    ],
    ids=["directories", "table", "one-hot table", "arrays"],
)
def test_nfc_and_nfd_are_one_label(tmp_path, contents):
    assert sorted(read_labels(write_dataset(tmp_path, contents)).values()) == [NFC, NFC, "tea"]


@pytest.fixture
def nfd_bundle():
    bundle = Bundle.open(STORED_BUNDLE)
    labels = [NFD, *bundle.manifest.labels[1:]]
    return Bundle(bundle.directory, bundle.manifest.model_copy(update={"labels": labels}), bundle.version)


def test_evaluation_matches_a_models_nfd_label(tmp_path, nfd_bundle):
    assessment = evaluate_bundle(
        nfd_bundle, write_dataset(tmp_path, {f"{NFC}/0.png": PNG, "tea/0.png": dump_image(draw_small_digit("7"))})
    )
    assert {entry["label"]: entry["known"] for entry in assessment["classes"] if entry["images"]} == {
        NFD: True,
        "tea": False,
    }


def test_a_warm_start_matches_a_models_nfd_label(nfd_bundle):
    start, recognizer = WarmStart.from_bundle(nfd_bundle), load_recognizer(nfd_bundle)
    head = {name: value.zero_() for name, value in recognizer.state_dict().items() if "head.linear." in name}
    start.transfer_weights(recognizer, [NFC, *nfd_bundle.manifest.labels[1:]])
    assert head and all(torch.equal(value, start.weights[name]) for name, value in head.items())


def save_test_crop(directory, label, labels, status="ok"):
    detection = {"label": label, "status": status, "box": [1, 2, 3, 4], "crop": base64.b64encode(PNG)}
    return save_crop(directory, "tray.png", detection, labels)


def test_crop_directories_round_trip_to_their_labels(tmp_path):
    labels = ["a/b", "a:b", "a-b", "a%2Fb", "a", "A", "aB", "Ab", "a.", "a ", "..", ".git", ".22", "__MACOSX"]
    labels += ["license", "NUL", "unfamiliar", "Unfamiliar", "ß", "ss", "50%", "星", "x" * 100 + "1", "x" * 100 + "2"]
    paths = {label: save_test_crop(tmp_path, label, labels) for label in labels}
    assert read_labels(tmp_path) == {path.relative_to(tmp_path).as_posix(): label for label, path in paths.items()}
    # Windows ignores case, and trailing dots and spaces.
    names = {path.parent.name.casefold().rstrip(". ") for path in paths.values()}
    assert len(names - {"unfamiliar", "nul"}) == len(labels)


def test_unfamiliar_crops_do_not_merge_with_a_class_of_that_name(tmp_path):
    for status in "ok", "unfamiliar":
        save_test_crop(tmp_path, "unfamiliar", ["unfamiliar"], status)
    with pytest.raises(So2netError, match="%75nfamiliar/ and unfamiliar/"):
        list_samples(tmp_path)


def test_truncated_crop_directories_are_distinct(tmp_path):
    labels = ["星" * 100 + suffix for suffix in "12"]
    assert len({save_test_crop(tmp_path, label, labels).parent for label in labels}) == 2
