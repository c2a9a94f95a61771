"""The deployment files agree with the service. `scripts/check-deployment.sh` has the checks that need other tools."""

import os
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from so2net.settings import ENV_PREFIX, Settings
from support.servers import launch_server, wait_until

ROOT = Path(__file__).parents[1]


def test_compose_forwards_every_setting_except_the_address():
    names = re.findall(rf"^ +- {ENV_PREFIX}(\w+)$", (ROOT / "docker-compose.yml").read_text(), re.MULTILINE)
    assert {name.lower() for name in names} == Settings.model_fields.keys() - {"host", "port"}


def test_the_documented_compose_command_reloads_without_a_kill_binary():
    [command] = re.findall(r"^docker compose exec so2net (.*)", (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
    with launch_server(workers=1) as server:
        program, *arguments = shlex.split(re.sub(r"\b1\b", str(server.process.pid), command))
        subprocess.run([shutil.which(program), *arguments], env={"PATH": os.devnull}, check=True)
        wait_until(lambda: "Reloaded" in server.log.read_text())


@pytest.mark.parametrize("platform,machine", [("linux", "x86_64"), ("win32", "AMD64")])
def test_the_cuda_libraries_are_pinned_once(platform, machine):
    environment = {"sys_platform": platform, "platform_machine": machine}
    pins = map(Requirement, (ROOT / "constraints.txt").read_text().splitlines())
    pinned = [pin.name for pin in pins if not pin.marker or pin.marker.evaluate(environment)]
    for library in "cublas", "cuda-nvrtc", "cuda-runtime", "cudnn-cu13", "cufft", "curand", "nvjitlink":
        assert pinned.count(f"nvidia-{library}") == 1


def test_opencv_4_is_excluded():
    dependencies = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    [opencv] = (dependency for dependency in dependencies if dependency.name == "opencv-python-headless")
    assert "4.14.0.94" not in opencv.specifier  # Its `warpAffine` fails at a width or height of 32,768.
