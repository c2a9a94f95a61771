import contextlib
import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from so2net.bundle.storage import BrokenBundleError, Bundle
from so2net.errors import So2netError
from so2net_training.export.bundle import export_bundle
from so2net_training.export.staging import recover_staging, stage_bundle
from so2net_training.reproduce import figures, tables
from so2net_training.trainer.checkpoint import Checkpoint
from so2net_training.trainer.pipeline import check_destination

DISK_FULL = OSError(errno.ENOSPC, "No space left on device")
# The old bundle has five graphs that the new one lacks.
OLD, NEW = (Path(__file__).parents[1] / "bundles" / f"format-{version}" for version in (1, 2))
USER_FILES = dict.fromkeys(["example1.png", "notes.txt", "mine.onnx", "data/a/0.png", ".git/HEAD"], b"mine")


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def write_new_bundle(destination):
    with stage_bundle(destination) as directory:
        shutil.copytree(NEW, directory, dirs_exist_ok=True)


@pytest.fixture
def destination(tmp_path):
    directory = shutil.copytree(OLD, tmp_path / "model")
    for name, content in USER_FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


@contextlib.contextmanager
def intercept_renames(callback):
    """Calls `callback` before each rename of a file into its destination."""
    replace = Path.replace
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", lambda source, target: (callback(), replace(source, target))[1])
        yield


def test_only_the_bundles_files_are_replaced(destination, monkeypatch):
    monkeypatch.chdir(destination)
    Path("link").symlink_to("data")
    Path("README.md").unlink()
    Path("README.md").symlink_to("notes.txt")
    inode = Path("data/a/0.png").stat().st_ino
    write_new_bundle(destination)
    assert read_files(Path()) == read_files(NEW) | USER_FILES
    assert (Path("link").readlink(), Path("data/a/0.png").stat().st_ino) == (Path("data"), inode)
    assert list_names(destination.parent) == ["model"]


def test_export_neither_copies_nor_moves_other_files(destination):
    inodes = {name: (destination / name).stat().st_ino for name in [".", *USER_FILES]}
    export_bundle(Bundle.open(destination))
    assert {name: (destination / name).stat().st_ino for name in inodes} == inodes
    assert Bundle.open(destination).load_into_memory().manifest.migrated


def test_export_adds_graph_inputs_to_a_stored_manifest(destination):
    assert Bundle.open(destination).manifest.inputs == {}
    export_bundle(Bundle.open(destination))
    manifest = Bundle.open(destination).manifest
    assert manifest.inputs.keys() == manifest.graphs.keys()
    assert manifest.inputs["rotate"] == ["image", "theta", "background"]


def test_kill_at_any_rename_loses_no_file_and_never_loads_a_mixed_bundle(destination, tmp_path):
    snapshots = []
    with intercept_renames(lambda: snapshots.append(shutil.copytree(destination, tmp_path / str(len(snapshots))))):
        write_new_bundle(destination)
    assert len(snapshots) == len(read_files(NEW))
    for snapshot in snapshots[1:]:
        assert USER_FILES.items() <= read_files(snapshot).items()
        with pytest.raises(BrokenBundleError):
            Bundle.open(snapshot).verify()
    restored = shutil.copytree(snapshots[1], tmp_path / "restored")
    shutil.copytree(OLD, restored, dirs_exist_ok=True)
    for snapshot in *snapshots, restored:
        recover_staging(snapshot)
        assert read_files(snapshot) == read_files(OLD if snapshot in (snapshots[0], restored) else NEW) | USER_FILES


def test_ctrl_c_between_renames_completes_the_update(destination):
    counter = itertools.count()

    def interrupt_third_rename():
        if next(counter) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), intercept_renames(interrupt_third_rename):
        write_new_bundle(destination)
    assert read_files(destination) == read_files(NEW) | USER_FILES


@pytest.mark.parametrize("failure,raised", [(KeyboardInterrupt(), KeyboardInterrupt), (DISK_FULL, So2netError)])
def test_a_failed_write_leaves_the_old_bundle(destination, failure, raised):
    with pytest.raises(raised) as caught, stage_bundle(destination) as directory:
        shutil.copytree(NEW, directory, dirs_exist_ok=True)
        raise failure
    assert read_files(destination) == read_files(OLD) | USER_FILES
    assert raised is KeyboardInterrupt or f"{destination} could not be written: No space" in str(caught.value)


def test_a_directory_with_a_bundle_files_name_is_rejected(destination):
    (destination / "report.html").unlink()
    (destination / "data").rename(destination / "report.html")
    expected = read_files(destination)
    with pytest.raises(So2netError, match=r"report\.html is a directory"):
        write_new_bundle(destination)
    assert read_files(destination) == expected


@pytest.mark.parametrize("exists", [False, True])
def test_stale_staging_is_removed_and_live_staging_is_kept(tmp_path, exists):
    (tmp_path / ".model-mybackup").mkdir()
    (tmp_path / ".model-mybackup" / "mine").touch()
    if exists:
        (tmp_path / "model").mkdir()
    with stage_bundle(tmp_path / "model") as directory:
        shutil.copytree(NEW, directory, dirs_exist_ok=True)
        shutil.copytree(directory.parent, f"{str(directory.parent)[:-8]}killed_1")
        check_destination(tmp_path / "model", resume=False, force=False)
    assert list_names(tmp_path) == [".model-mybackup", "model"]
    assert list_names(tmp_path / "model") == list_names(NEW)


@pytest.fixture
def full_disk(monkeypatch):
    def fail_to_sync(descriptor):
        raise DISK_FULL

    monkeypatch.setattr(os, "fsync", fail_to_sync)


def test_checkpoint_on_a_full_disk_reports_its_path_and_leaves_no_file(tmp_path, full_disk):
    with pytest.raises(So2netError, match=r"\.model\.checkpoint could not be written"):
        Checkpoint(tmp_path / ".model.checkpoint", torch.nn.Linear(1, 1), []).save("Stage", 1, [], force=True)
    assert list_names(tmp_path) == []


def test_reproduction_results_survive_a_full_disk(tmp_path, full_disk):
    expected = {"paper.csv": b"old", "protocol.txt": b"quick", "translations.png": b"old"}
    for name, content in expected.items():
        (tmp_path / name).write_bytes(content)
    results = {"frequencies": np.zeros((64, 2)), "gallery": np.ones((64, 16, 16)), "shares": np.ones(64)}
    for write in (
        lambda: tables.record_results([], tmp_path),
        lambda: tables.check_protocol(tmp_path, "quick"),
        lambda: figures.draw_translations(results, tmp_path),
    ):
        with pytest.raises(OSError, match="No space"):
            write()
    assert read_files(tmp_path) == expected
