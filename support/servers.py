"""Real servers on loopback, for tests and benchmarks."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def create_client(self, **options):
        return httpx.Client(base_url=self.url, timeout=120, trust_env=False, **options)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def get_worker_pids(self):
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        return [int(pid) for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def launch_command(command, port, env=None, ready_path="/readyz", timeout=120, **options):
    """Start `command`, wait for any HTTP response from `ready_path`, and stop the process on exit."""
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w") as log:
        process = subprocess.Popen(
            command, env={**os.environ, **(env or {})}, stdout=log, stderr=log, start_new_session=True, **options
        )
        server, deadline = Server(process, port, Path(log.name)), time.monotonic() + timeout
        try:
            with server.create_client() as client:
                while True:
                    assert process.poll() is None and time.monotonic() < deadline, server.log.read_text()
                    with contextlib.suppress(httpx.TransportError):
                        client.get(ready_path)
                        break
                    time.sleep(0.02)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Some servers orphan their workers.


SO2NET = [sys.executable, "-m", "so2net"]


def launch_server(*flags, **settings):
    """Launch `so2net serve`. Keyword arguments become `SO2NET_*` variables."""
    port = find_free_port()
    env = {f"SO2NET_{name.upper()}": str(value) for name, value in settings.items()}
    return launch_command([*SO2NET, "serve", "--port", str(port), *map(str, flags)], port, env)


def run_cli(*arguments, env=None, **options):
    command, env = [*SO2NET, *map(str, arguments)], {**os.environ, **(env or {})}
    return subprocess.run(command, env=env, capture_output=True, encoding="utf-8", timeout=600, **options)


def build_post_headers(length, path="/classify", extra=b""):
    return b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n%s\r\n" % (path.encode(), length, extra)


def read_metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def read_memory_mb(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6
