import asyncio
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import uvicorn.loops.asyncio
from prometheus_client import CollectorRegistry
from starlette.testclient import TestClient

from so2net.bundle.snapshot import Snapshot
from so2net.bundle.storage import get_shipped_directory
from so2net.errors import So2netError
from so2net.execution.executor import Lane
from so2net.runtime.cpus import count_usable_cpus
from so2net.server import metrics
from so2net.server.app import App
from so2net.server.supervisor import Supervisor
from so2net.server.worker import Worker
from so2net.server.worker_process import create_server_config
from so2net.settings import Settings, read_settings
from support.drawing import draw_small_digit, dump_npy
from support.servers import build_post_headers, find_free_port, launch_server, read_metric, run_cli, wait_until

MNIST = get_shipped_directory() / "mnist"
SEVEN = dump_npy(draw_small_digit("7"))


def test_models_and_probes(client, server):
    listing = client.get("/models").json()
    mnist = next(model for model in listing["models"] if model["name"] == listing["default"] == "mnist")
    assert (mnist["sizes"], mnist["labels"]) == ([28, 14], list("0123456789"))
    assert f"mnist runs on {mnist['provider']}" in server.log.read_text()
    assert [client.get(path).status_code for path in ("/healthz", "/readyz", "/classify")] == [200, 200, 405]


def test_the_service_never_loads_torch(server):
    for pid in server.process.pid, *server.get_worker_pids():
        assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()


def create_metrics_reader(collector):
    registry = CollectorRegistry()
    registry.register(collector)
    return lambda name, **labels: registry.get_sample_value(f"so2net_{name}", labels)


def test_a_replacement_worker_keeps_its_counters_and_resets_its_gauges():
    counters = metrics.allocate_counters(2)
    for index in range(2):
        recorder = metrics.Metrics(counters, index)
        recorder.count_request("/rotate", 200, 0.5 + index)
        recorder.record_load(1 + index, 10 + index)
        recorder.set_job_counts(Lane.SLOW, 3 + index, 5 + index)
    read = create_metrics_reader(recorder)

    def read_gauges():
        jobs = (read("jobs", lane="slow", state=state) for state in ("running", "queued"))
        return read("queue_depth"), read("held_bytes"), *jobs

    assert read_gauges() == (3, 21, 7, 11)
    metrics.Metrics(counters, 0)
    assert read_gauges() == (2, 11, 4, 6)
    assert read("requests_total", route="/rotate", status="200") == read("request_seconds_sum", route="/rotate") == 2
    buckets = [read("request_seconds_bucket", route="/rotate", le=bound) for bound in ("0.25", "0.5", "1.0", "+Inf")]
    assert buckets == [0, 1, 1, 2]


@pytest.mark.parametrize("limit,value", [("MAX_MODELS", 1), ("MAX_LABELS", 19)])
def test_a_model_without_metric_slots_does_not_affect_other_counts(limit, value, monkeypatch, caplog):
    monkeypatch.setattr(metrics, limit, value)
    recorder, snapshot = metrics.Metrics(metrics.allocate_counters(1), 0), Snapshot.load(MNIST.parent, None)
    recorder.slots = metrics.Slots().add_models(snapshot).add_models(snapshot)
    assert "no free slots for the new labels of mnist" in caplog.text
    assert "fashion" not in caplog.text
    labels = {name: bundle.manifest.labels for name, bundle in snapshot.bundles.items()}
    for name in labels:
        recorder.create_batch_counter(name, labels[name])([0, 0, 9])
    read = create_metrics_reader(recorder)
    assert [read("predictions_total", model="fashion", label=labels["fashion"][index]) for index in (0, 9)] == [2, 1]
    assert (read("batch_size_sum", model="fashion"), read("batch_size_sum", model="mnist")) == (3, None)


def test_the_jobs_gauge_reports_running_and_queued_jobs():
    worker, unblock = Worker.create_standalone(Settings(models=MNIST, device="cpu")), threading.Event()
    read = create_metrics_reader(worker.metrics)

    def read_job_counts(lane):
        return [read("jobs", lane=lane, state=state) for state in ("running", "queued")]

    async def run_blocked_jobs():
        jobs = [worker.executor.call_in_thread(unblock.wait, "mnist", Lane.LARGE) for _ in range(3)]
        counts = {lane: read_job_counts(lane) for lane in ("fast", "slow", "large")}
        unblock.set()
        await asyncio.gather(*jobs)
        return counts

    assert asyncio.run(run_blocked_jobs()) == {"fast": [0, 0], "slow": [0, 0], "large": [1, 2]}
    assert read_job_counts("large") == [0, 0]
    worker.executor.close()


@pytest.mark.parametrize("workers", [None, 1, 4])
def test_windows_workers_use_the_selector_loop(workers, monkeypatch):
    monkeypatch.setattr(uvicorn.loops.asyncio, "sys", SimpleNamespace(platform="win32"))
    config = create_server_config(None, Settings(workers=workers))
    config.loop = "asyncio"  # Windows has no uvloop.
    assert config.get_loop_factory() is asyncio.SelectorEventLoop


def test_overload_is_rejected_and_stalled_uploads_release_their_permits():
    with (
        launch_server(workers=1, models=MNIST, max_requests=3, max_held_mib=1, stall_seconds=3) as server,
        server.create_client() as client,
    ):
        bulk = dump_npy(np.stack([draw_small_digit("7")] * 800))
        with server.connect() as first, server.connect() as second:
            first.sendall(build_post_headers(900_000) + bytes(800_000))
            wait_until(lambda: read_metric(client, "so2net_held_bytes") == 800_000)
            assert client.post("/classify", content=bulk).status_code == 503
            assert client.post("/classify", content=SEVEN).status_code == 200
            second.sendall(build_post_headers(10))
            wait_until(lambda: read_metric(client, "so2net_queue_depth") == 2)
            # The byte budget has capacity for this batch, but the limit on slow requests is reached.
            rejected = client.post("/classify", content=dump_npy(np.stack([draw_small_digit("7")] * 200)))
            assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
            assert client.post("/classify", content=SEVEN).status_code == 200
            assert client.get("/readyz").status_code == 200
            assert first.recv(100).startswith(b"HTTP/1.1 408")
            assert second.recv(100).startswith(b"HTTP/1.1 408")
        assert client.post("/classify", content=bulk).status_code == 200
        assert read_metric(client, "so2net_held_bytes") == 0


def test_sigterm_finishes_every_accepted_request():
    def send_until_refused(_):
        count = 0
        # A refused connection was never accepted, so it loses no request.
        with server.create_client() as connection, pytest.raises(httpx.ConnectError):
            while count < 100_000:
                assert connection.post("/classify", content=SEVEN).json()["label"] == "7"
                count += 1
                time.sleep(0.2 * (server.log.read_text().count("Shutting down") and count % 2))
        return count

    with launch_server(workers=1, models=MNIST) as server, server.create_client() as client, server.connect() as slow:
        slow.sendall(build_post_headers(len(SEVEN)) + SEVEN[:100])
        with ThreadPoolExecutor(2) as pool:
            counts = pool.map(send_until_refused, range(2))
            wait_until(lambda: read_metric(client, "so2net_predictions_total") > 20)
            server.process.terminate()
            wait_until(lambda: "Waiting for connections" in server.log.read_text())
            slow.sendall(SEVEN[100:])
            assert slow.recv(100).startswith(b"HTTP/1.1 200")
            assert min(counts) > 0
        assert server.process.wait(30) == 0


def test_api_key_cors_and_access_log(monkeypatch, capfd, caplog):
    variables = {"API_KEY": "sesame", "CORS_ORIGINS": "https://a.example, https://b.example/", "ACCESS_LOG": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SO2NET_{name}", value)
    caplog.set_level("INFO")
    with TestClient(App(Worker.create_standalone(read_settings(models=MNIST, device="cpu")))) as client:
        for path in "/", "/docs", "/openapi.json", "/healthz", "/readyz", "/v2/health/ready":
            assert client.get(path, follow_redirects=True).status_code == 200
        for path in "/models", "/metrics", "/v2", "/v2/models/mnist", "/healthz/../models":
            assert client.get(path).status_code == 401
        header_sets = [{}, {"x-api-key": "sesam"}, {"x-api-key": "é".encode()}, {"x-api-key": "sesame"}]
        header_sets += [{"authorization": "Bearer sesame", "origin": "https://b.example"}]
        responses = [client.post("/classify?top_k=1", content=SEVEN, headers=headers) for headers in header_sets]
        assert [response.status_code for response in responses] == [401, 401, 401, 200, 200]
        assert responses[-1].headers["access-control-allow-origin"] == "https://b.example"
        assert "X-Rotation-Angle" in responses[-1].headers["access-control-expose-headers"]
        preflight = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        for origin, status in ("https://a.example", 200), ("https://c.example", 400):
            assert client.options("/classify", headers={"origin": origin, **preflight}).status_code == status
    stdout, stderr = capfd.readouterr()
    entry = json.loads(stdout.splitlines()[-1])
    assert entry.keys() == {"time", "client", "method", "path", "status", "ms"}
    assert (entry["path"], entry["status"]) == ("/classify", 200)
    assert "sesame" not in stdout + stderr + caplog.text


def test_cors_is_off_by_default(client):
    assert "access-control-allow-origin" not in client.get("/models", headers={"origin": "https://a.example"}).headers


@pytest.mark.parametrize(
    "name,value,cause",
    [
        ("SO2NET_APIKEY", "x", "Did you mean SO2NET_API_KEY?"),
        ("SO2NET_WORKERS", "many", "workers"),
        ("SO2NET_MODELS", "nowhere", "no model bundle in nowhere"),
        ("SO2NET_DEFAULT_MODEL", "mist", "'mist' is not among the models: fashion, mnist"),
    ],
)
def test_an_invalid_setting_raises_a_one_line_error(name, value, cause, monkeypatch):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(So2netError) as raised:
        Supervisor(read_settings())
    [message] = str(raised.value).splitlines()
    assert cause in message


def test_a_startup_error_exits_with_one_line():
    result = run_cli("serve", "--port", find_free_port(), env={"SO2NET_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 1
    [message] = result.stderr.splitlines()
    assert "Cannot run on CUDA: " in message


def test_startup_fails_if_the_port_is_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_cli("serve", "--port", listener.getsockname()[1], "--models", MNIST, "--device", "cpu")
    assert result.returncode != 0
    assert "in use" in result.stderr


@pytest.mark.parametrize(
    "files,expected",
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({}, 64),
    ],
)
def test_cpu_quota_of_cgroup_v1_and_v2(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert count_usable_cpus(tmp_path) == expected
