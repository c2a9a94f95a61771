"""How `classify` and `detect` walk directories, write output and stop."""

import base64
import errno
import json
import os
import signal
import subprocess
import sys

import pytest

from so2net.cli.crops import save_crop
from so2net.cli.files import InputFiles
from support.drawing import draw_small_digit, dump_image
from support.servers import run_cli

PNG = dump_image(draw_small_digit("2"))


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_all(names, content=PNG):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)

    return write_all


def test_no_image_is_skipped_without_a_message(write_files, capsys):
    expected = ["in/.22/0.png", "in/license/0.png", "in/oak.log/0.png", "in/readme", "in/scan.txt"]
    write_files([*expected, "in/.hidden.png", "in/.old/0.png", "in/.git/lfs/0", "in/.ipynb_checkpoints/0.png"])
    write_files(["in/._0.png", "in/notes.txt", "in/Thumbs.db"], b"\0\5\26\7")
    files = InputFiles(["in"])
    assert (files.names, files.is_successful) == (expected, True)
    assert [line.split(": ")[1] for line in capsys.readouterr().err.splitlines()] == ["in/.hidden.png", "in/.old"]


def test_an_unreadable_directory_is_reported_and_the_rest_are_listed(write_files, monkeypatch, capsys):
    write_files(["in/a/0.png", "in/b/0.png", "in/c/0.png"])
    scandir = os.scandir

    def deny_access(path):  # File modes do not restrict root.
        if path == "in/b":
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_access)
    files = InputFiles(["in"])
    assert (files.names, files.is_successful) == (["in/a/0.png", "in/c/0.png"], False)
    assert capsys.readouterr().err == "so2net: in/b: Permission denied.\n"


def test_a_symlink_loop_is_reported_and_output_is_utf_8(write_files, tmp_path):
    write_files(["in/é星.png", os.fsdecode(b"in/\xe8.png"), os.fsdecode(b"in/\xe9.png")])
    (tmp_path / "in" / "環").symlink_to("環")
    (tmp_path / "in" / "parent").symlink_to(".")
    result = run_cli("classify", "in", "--format", "jsonl", env={"PYTHONIOENCODING": "cp1252"})
    names = [json.loads(line)["file"] for line in result.stdout.splitlines()]
    assert names == ["in/é星.png", r"in/\xe8.png", r"in/\xe9.png"]
    assert (result.returncode, result.stderr) == (1, f"so2net: in/環: {os.strerror(errno.ELOOP)}.\n")


def test_a_failed_crop_leaves_no_file(tmp_path, monkeypatch):
    def fail_to_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_to_sync)
    detection = {"label": "2", "status": "ok", "box": [1, 2, 3, 4], "crop": base64.b64encode(PNG)}
    with pytest.raises(OSError, match="No space"):
        save_crop(tmp_path, "page.png", detection)
    assert list((tmp_path / "2").iterdir()) == []


# Inference on the image files never returns, so the command exits only if it abandons the work in progress.
BLOCKING_COMMAND = """
import os, signal, threading
from so2net.cli import commands, files
from so2net.io.files import ImageFile
from so2net.client import local

def block_on_files(operation, chunk, is_batch, run_chunk=local.run_chunk):
    if not isinstance(chunk.sources[0], ImageFile):
        return run_chunk(operation, chunk, is_batch=is_batch)
    os.write(2, b"\\n")
    threading.Event().wait()

local.run_chunk = block_on_files
files.count_workers = lambda *arguments, **options: 2
signal.signal(signal.SIGINT, signal.default_int_handler)
commands.main()
"""


@pytest.mark.parametrize("command", ["detect", "classify"])
def test_ctrl_c_abandons_the_work_in_progress(write_files, command):
    write_files([f"in/{index}.png" for index in range(40)])
    arguments = [sys.executable, "-c", BLOCKING_COMMAND, command, "in"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stderr.readline() == b"\n"
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=60)  # Returns once the workers have closed the pipes too.
        finally:
            process.kill()
    assert (process.returncode, output.split()[:1], errors.strip()) == (130, [b"file"], b"")
