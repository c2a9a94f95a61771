"""Cold-start time of the command line."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import CLI_PATH, format_table, publish_section, time_function
from support.drawing import dump_image
from support.scoring import load_test_set

_PILLOW = "import os, sys\nfrom PIL import Image\nfor file in os.scandir(sys.argv[1]): Image.open(file.path).load()"


def time_command(*command):
    return time_function(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


def main(write):
    with tempfile.TemporaryDirectory() as directory:
        for index, image in enumerate(load_test_set().images):
            Path(directory, f"{index}.png").write_bytes(dump_image(image))
        single = time_command(CLI_PATH, "classify", Path(directory, "0.png"))
        bulk = time_command(CLI_PATH, "classify", directory)
        pillow = time_command(sys.executable, "-c", _PILLOW, directory)
    rows = [
        ["One PNG", f"{single:.2f} s"],
        ["10,000 PNGs of 28×28", f"{bulk:.2f} s, {bulk / pillow:.2f}× a script that only loads them with Pillow"],
    ]
    publish_section("performance.md", "commands", format_table(["`so2net classify`", "Time"], rows), write)
