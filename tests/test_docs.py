"""The documentation's examples run, and its links resolve."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from so2net.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, server, tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in extract_examples(page):
        code = code.replace("localhost:8000", f"127.0.0.1:{server.port}").replace("curl ", "curl --fail ")
        code = code.replace("so2net train ", "so2net train --steps 5 --size 16 ")
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, code + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_every_setting_is_documented():
    documentation = "".join(page.read_text() for page in PAGES)
    assert [name for name in Settings.model_fields if f"{name.upper()}`" not in documentation] == []
