import csv
import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from so2net.cli import commands
from so2net.cli.crops import save_crop
from so2net.io.directories import walk_files
from support.drawing import (
    draw_digit_mask,
    draw_small_digit,
    dump_image,
    dump_npy,
    dump_tiff,
    generate_scribbles,
    render_mask,
)
from support.pages import draw_number
from support.servers import find_free_port, run_cli


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Like `run_cli`, but in this process, which saves the imports."""
    monkeypatch.setattr(commands, "gc", mock.Mock())
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

    def run_main(*arguments, cwd="."):
        monkeypatch.chdir(cwd)
        monkeypatch.setattr(sys, "argv", ["so2net", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            commands.main()
        (stdout, stderr), code = capsys.readouterr(), raised.value.code
        if isinstance(code, str):  # The interpreter prints it, and exits with status 1.
            code, stderr = 1, f"{stderr}{code}\n"
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)

    return run_main


@pytest.fixture(params=["local", "remote"])
def url_flags(request, server):
    return [] if request.param == "local" else ["--url", server.url]


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "in" / "deeper").mkdir(parents=True)
    files = {
        "a.png": dump_image(render_mask(draw_digit_mask("2", degrees=90))),
        "b.png": dump_image(draw_small_digit("5"))[:70],
        "c.npy": dump_npy(np.stack([draw_small_digit("3"), draw_small_digit("4")])),
        "deeper/d.jpg": dump_image(draw_small_digit("7"), "JPEG"),
        ".DS_Store": b"\0",
    }
    for name, content in files.items():
        (tmp_path / "in" / name).write_bytes(content)
    return tmp_path


def test_invalid_files_are_reported_and_the_rest_are_classified(run_command, directory, url_flags, classify):
    result = run_command("classify", "in", "missing.png", "--format", "jsonl", *url_flags, cwd=directory)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    expected = {"in/a.png": "2", "in/c.npy[0]": "3", "in/c.npy[1]": "4", "in/deeper/d.jpg": "7"}
    assert {row["file"]: row["label"] for row in rows} == expected
    assert rows[0] == {"file": "in/a.png", **classify((directory / "in" / "a.png").read_bytes())}
    assert result.returncode == 1
    assert sorted(line.split(": ")[1] for line in result.stderr.splitlines()) == ["in/b.png", "missing.png"]


def test_each_format_reports_status_and_max_tilt_is_optional(run_command, tmp_path, url_flags):
    images = {
        "a.png": render_mask(draw_digit_mask("6", degrees=180)),
        "b.png": render_mask(np.zeros((50, 50))),
        "c.png": next(generate_scribbles(1)),
    }
    for name, image in images.items():
        image.save(tmp_path / name)
    rows = list(
        csv.DictReader(
            run_command("classify", *images, "--format", "csv", *url_flags, cwd=tmp_path).stdout.splitlines()
        )
    )
    assert [row["status"] for row in rows] == ["ok", "blank", "unfamiliar"]
    assert rows[0]["label"] == "9"
    table = run_command("classify", *images, "--max-tilt", "180", *url_flags, cwd=tmp_path).stdout.splitlines()
    assert [line.split()[-1] for line in table[1:]] == ["6", "(blank)", "(unfamiliar)"]


def test_formulas_and_control_characters_are_escaped(run_command, tmp_path):
    names = ["=1+1,.png", "@x\x1b[2J\n.png"]
    for name in names:
        (tmp_path / name).write_bytes(dump_image(draw_small_digit("7", -40)))
    rows = list(csv.DictReader(run_command("classify", *names, "--format", "csv", cwd=tmp_path).stdout.splitlines()))
    assert [row["file"] for row in rows] == ["'=1+1,.png", "'@x?[2J?.png"]
    assert (rows[0]["label"], float(rows[0]["angle"])) == ("7", pytest.approx(-40, abs=15))
    assert "\x1b" not in run_command("classify", *names, cwd=tmp_path).stdout


def test_multi_page_and_invalid_files_in_one_batch_get_their_own_rows(run_command, tmp_path, url_flags):
    png, pages = dump_image(draw_small_digit("7")), np.stack([draw_small_digit("2"), draw_small_digit("3")])
    tiff = dump_tiff(pages, imagej=True, metadata={"axes": "ZYX"})
    for name, content in zip("abcdef", [png, tiff, png[:70], png[:70], png, png[:70]], strict=True):
        (tmp_path / name).write_bytes(content)
    result = run_command("classify", *"abcdef", "--format", "jsonl", *url_flags, cwd=tmp_path)
    labels = {row["file"]: row["label"] for row in map(json.loads, result.stdout.splitlines())}
    assert labels == {"a": "7", "b[0]": "2", "b[1]": "3", "e": "7"}
    assert [line.split(": ")[1] for line in result.stderr.splitlines()] == ["c", "d", "f"]


def test_standard_input():
    result = run_cli("classify", input=",".join(map(str, draw_small_digit("4").ravel())))
    assert (result.returncode, result.stdout.split()[-1]) == (0, "4")


def test_rotate(run_command, directory, url_flags):
    for output in "out.png", "out.jpg":
        assert (
            run_command("rotate", "in/a.png", "--theta", -90, "-o", output, *url_flags, cwd=directory).returncode == 0
        )
        actual = np.asarray(Image.open(directory / output), float)
        assert abs(actual - np.asarray(render_mask(draw_digit_mask("2")))).mean() < 3
    run_command("rotate", "in/c.npy", "--theta", 180, "-o", "out.npy", *url_flags, cwd=directory)
    assert np.array_equal(np.load(directory / "out.npy")[0], np.rot90(draw_small_digit("3"), 2))


def test_models(run_command, url_flags):
    assert "Ankle boot" in run_command("models", *url_flags).stdout


@pytest.mark.parametrize(
    "arguments,cause",
    [
        (["classify", "in", "--model", "other"], "mnist"),
        (["classify", "in", "--top-k", "0"], "top_k"),
        (["classify", "in", "--url", f"127.0.0.1:{find_free_port()}"], "does not respond"),
        (["rotate", "in/a.png", "--theta", "left", "-o", "out.png"], "theta"),
        (["rotate", "in/a.png", "--theta", "9", "-o", "out.doc"], ".png"),
        (["rotate", "in/a.png", "--theta", "9", "-o", "no/out.png"], "No such file"),
        (["rotate", "in/c.npy", "--theta", "9", "-o", "out.png"], ".npy"),
        (["train"], "--data"),
    ],
)
def test_usage_error_prints_one_line(run_command, directory, arguments, cause):
    result = run_command(*arguments, cwd=directory)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    assert cause in result.stderr


def test_embeddings_require_jsonl(run_command, directory, url_flags):
    arguments = "classify", "in/a.png", "--include", "embedding", *url_flags
    assert len(json.loads(run_command(*arguments, "--format", "jsonl", cwd=directory).stdout)["embedding"]) == 64
    assert "--format jsonl" in run_command(*arguments, cwd=directory).stderr


def test_detect_in_each_format(run_command, directory, url_flags):
    render_mask(draw_number("42\n7")).save(directory / "in" / "page.png")

    def run_detect(*flags):
        result = run_command("detect", "in/page.png", "in/b.png", *flags, *url_flags, cwd=directory)
        assert (result.returncode, result.stderr.split(": ")[1]) == (1, "in/b.png")
        return result.stdout

    assert run_detect().splitlines()[1].split() == ["in/page.png", "3", "42", "7"]
    detection = json.loads(run_detect("--format", "jsonl", "--crops", "crops"))
    assert detection["text"] == "42\n7" and "crop" not in detection["objects"][0]
    rows = list(csv.DictReader(run_detect("--format", "csv", "--crops", "crops").splitlines()))
    assert [(row["label"], row["line"]) for row in rows] == [("4", "0"), ("2", "0"), ("7", "1")]
    coco = json.loads(run_detect("--format", "coco"))
    names = {category["id"]: category["name"] for category in coco["categories"]}
    left, top, right, bottom = detection["objects"][0]["box"]
    assert [names[item["category_id"]] for item in coco["annotations"]] == ["4", "2", "7"]
    assert coco["annotations"][0]["bbox"] == [left, top, right - left, bottom - top]
    crops = [
        json.loads(line)
        for line in run_command("classify", "crops", "--format", "jsonl", cwd=directory).stdout.splitlines()
    ]
    assert [(row["file"].split("/")[1], row["label"]) for row in crops] == [("2", "2"), ("4", "4"), ("7", "7")]


def test_crop_stays_in_its_directory_and_overwrites_nothing(tmp_path):
    def save_labeled_crop(label, content):
        return save_crop(tmp_path, "../.x.png", {"label": label, "status": "ok", "box": [1, 2, 3, 4], "crop": content})

    paths = [
        save_labeled_crop("..", "AAAA"),
        save_labeled_crop("../a", "AAAA"),
        save_labeled_crop("a", "AAAA"),
        save_labeled_crop("a", "BBBB"),
    ]
    assert len(set(paths)) == 4
    assert sorted(walk_files(tmp_path)) == sorted(map(str, paths))


@pytest.mark.parametrize("command", ["classify", "detect"])
def test_worker_processes_preserve_order_and_report_the_invalid_file(tmp_path, command):
    for index in range(60):
        (tmp_path / f"{index:02}.png").write_bytes(
            dump_image(render_mask(draw_digit_mask("2357"[index % 4], (100, 100))))
        )
    (tmp_path / "31.png").write_bytes(dump_image(draw_small_digit("3"))[:90])
    result = run_cli(command, "--format", "jsonl", tmp_path)
    actual = [row.get("label") or row["text"] for row in map(json.loads, result.stdout.splitlines())]
    assert actual == ["2357"[index % 4] for index in range(60) if index != 31]
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "31.png: The PNG file is damaged" in result.stderr
