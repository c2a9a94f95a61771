"""Timing, HTTP and reporting utilities for the benchmarks."""

import http.client
import json
import os
import statistics
import sys
import time
from pathlib import Path

from support.scoring import load_test_set

ROOT = Path(__file__).parents[1]
CLI_PATH = Path(sys.executable).with_name("so2net")


def get_data_directory():
    return Path(os.environ["SO2NET_DATA"])


def build_json_bodies(count=200):
    return [json.dumps({"image": image.tolist()}).encode() for image in load_test_set().images[:count]]


def post_body(port, path, body, connection=None):
    """Uses http.client, because higher-level clients spend more time on a request than the service does."""
    connection = connection or http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    connection.request("POST", path, body, {"content-type": "application/json"})
    response = connection.getresponse()
    return response.status, response.read()


def time_function(function, repeats=5, call_count=1):
    """Return the seconds per call in the fastest of `repeats` runs of `call_count` calls."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        durations.append((time.perf_counter() - start_time) / call_count)
    return min(durations)


def format_spread(values, template, unit=""):
    """Format `values` as "median (minimum–maximum)"."""
    median, minimum, maximum = (template.format(statistic(values)) for statistic in (statistics.median, min, max))
    return f"{median}{unit} ({minimum}–{maximum})"


def format_table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def publish_section(page, name, text, write):
    """Print `text`. If `write` is set, also insert it between the two `<!-- name -->` markers of docs/`page`."""
    print(f"\n{text}\n", flush=True)
    if write:
        path, marker = ROOT / "docs" / page, f"<!-- {name} -->"
        before, _, after = path.read_text().split(marker)
        path.write_text(f"{before}{marker}\n{text}\n{marker}{after}")
