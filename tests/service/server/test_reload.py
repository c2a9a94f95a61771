"""Swapping models in a running service."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import so2net
from so2net.bundle.storage import Bundle, compute_checksum, get_shipped_directory
from support.drawing import draw_small_digit, dump_npy
from support.servers import launch_server, read_memory_mb, read_metric, wait_until

SEVEN = dump_npy(draw_small_digit("7"))


def reset_models(models):
    """Leaves one bundle in `models`: the shipped mnist, named `mine`."""
    shutil.rmtree(models, ignore_errors=True)
    shutil.copytree(get_shipped_directory() / "mnist", models / "mine")
    return models


@contextlib.contextmanager
def edit_manifest(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    yield manifest
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def rename_label_seven(bundle, name):
    with edit_manifest(bundle) as manifest:
        manifest["labels"][7] = name
    return Bundle.open(bundle).version


@contextlib.contextmanager
def launch_workers(count, models, *flags):
    with launch_server("--workers", count, "--models", models, *flags) as server:
        wait_until(lambda: server.log.read_text().count("startup complete") == count)
        with server.create_client(headers={"connection": "close"}) as client:
            yield server, client
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory):
    models = reset_models(tmp_path_factory.mktemp("models"))
    with launch_workers(2, models) as (server, client):
        yield models, server, client


@pytest.fixture
def service(shared_service):
    """Two workers that serve only `mine`. Their metrics include the counts of earlier tests."""
    models, server, client = shared_service
    reset_models(models)
    reload_models(server, client)
    return shared_service


def reload_models(server, client):
    reload_count = read_metric(client, "so2net_reloads_total")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: read_metric(client, "so2net_reloads_total") > reload_count)


def classify_on_each_worker(server, client, **query):
    """Returns the set of (label, version). The other workers are stopped, so each must accept one request."""
    results, workers = set(), server.get_worker_pids()
    for pid in workers:
        for other in set(workers) - {pid}:
            os.kill(other, signal.SIGSTOP)
        response = client.post("/classify", content=SEVEN, params=query)
        results.add((response.json().get("label"), response.headers.get("x-model-version")))
        for other in workers:
            os.kill(other, signal.SIGCONT)
    return results


def test_a_replacement_worker_serves_the_snapshot_and_not_the_files_on_disk(tmp_path):
    models = reset_models(tmp_path)
    shutil.copytree(models / "mine", models / "deleted")
    version = Bundle.open(models / "mine").version
    with launch_workers(1, models) as (server, client):
        rename_label_seven(models / "mine", "seven")
        shutil.rmtree(models / "deleted")
        os.kill(server.get_worker_pids()[0], signal.SIGKILL)
        wait_until(lambda: server.log.read_text().count("startup complete") == 2)
        for name in "mine", "deleted":
            assert classify_on_each_worker(server, client, model=name) == {("7", version)}
        assert client.get("/models/deleted/basis.png").content.startswith(b"\x89PNG")


def test_sighup_swaps_adds_and_removes_models_and_keeps_the_counts_and_the_default(service):
    models, server, client = service

    def read_counters():
        keys = ("mine", "7"), ("mine", "seven"), ("mnist", "7")
        counts = [read_metric(client, "so2net_predictions_total", model=model, label=label) for model, label in keys]
        return np.array([*counts, read_metric(client, "so2net_reloads_total", result="ok")])

    initial_counters, remote = read_counters(), so2net.Client(server.url)
    assert (remote.classify(SEVEN)["label"], remote.labels[7]) == ("7", "7")
    shutil.copytree(models / "mine", models / "mnist")
    version = rename_label_seven(models / "mine", "seven")
    reload_models(server, client)
    assert classify_on_each_worker(server, client) == {("seven", version)}
    assert (remote.classify(SEVEN)["label"], remote.labels[7], remote.version) == ("seven", "seven", version)
    listing = client.get("/models").json()
    assert (listing["default"], listing["models"][0]["version"]) == ("mine", version)
    assert client.post("/rotate?theta=5", content=SEVEN).headers["x-model-version"] == version
    assert client.post("/classify?model=mnist", content=SEVEN).json()["label"] == "7"
    shutil.rmtree(models / "mnist")
    reload_models(server, client)
    assert classify_on_each_worker(server, client, model="mnist") == {(None, None)}
    assert (read_counters() - initial_counters).tolist() == [1, 3, 1, 2]
    assert read_metric(client, "so2net_model_info") == read_metric(client, "so2net_model_info", version=version) == 1


def truncate_graph(bundle):
    (bundle / "classify.onnx").write_bytes((bundle / "classify.onnx").read_bytes()[:1000])


def write_invalid_graph(bundle):
    (bundle / "rotate.onnx").write_bytes(b"words")
    with edit_manifest(bundle) as manifest:
        manifest["checksums"]["rotate.onnx"] = compute_checksum(b"words")


def remove_files(bundle):
    shutil.rmtree(bundle)
    bundle.mkdir()


def test_a_broken_bundle_keeps_its_old_version_and_the_others_are_reloaded(service):
    models, server, client = service
    shutil.copytree(models / "mine", models / "other")
    old_version = Bundle.open(models / "mine").version
    causes = {
        truncate_graph: "checksum",
        write_invalid_graph: "does not run",
        remove_files: "cannot be read",
        shutil.rmtree: "cannot be",
    }
    for failure_count, (corrupt, cause) in enumerate(causes.items(), 1):
        shutil.copytree(get_shipped_directory() / "mnist", models / "mine", dirs_exist_ok=True)
        corrupt(models / "mine")
        version = rename_label_seven(models / "other", cause)
        reload_models(server, client)
        assert classify_on_each_worker(server, client) == {("7", old_version)}
        assert classify_on_each_worker(server, client, model="other") == {(cause, version)}
        assert read_metric(client, "so2net_reloads_total", result="failed") == failure_count
        errors = [line for line in server.log.read_text().splitlines() if "Not reloaded" in line]
        assert len(errors) == failure_count and cause in errors[-1] and "mine" in errors[-1]


def test_watch_follows_a_symlink_to_one_bundle(tmp_path):
    models, link = reset_models(tmp_path / "models"), tmp_path / "current"
    shutil.copytree(models / "mine", models / "next")
    version = rename_label_seven(models / "next", "seven")
    link.symlink_to(models / "mine")
    with launch_workers(1, link, "--watch") as (server, client):
        link.unlink()
        link.symlink_to(models / "next")
        wait_until(lambda: read_metric(client, "so2net_reloads_total"))
        assert classify_on_each_worker(server, client, model="mine") == {("seven", version)}


def test_reloads_under_load_lose_no_request_and_leak_no_memory(service):
    models, server, client = service
    labels, memory_mb, done = {Bundle.open(models / "mine").version: "7"}, [], threading.Event()

    def send_until_done(_):
        results = set()
        # httpx would use several times the server's CPU time.
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
            while not done.wait(0.2):
                connection.request("POST", "/classify", SEVEN)
                response = connection.getresponse()
                results.add((response.headers["x-model-version"], json.load(response)["label"]))
        return results

    with ThreadPoolExecutor(64) as pool:
        result_sets = pool.map(send_until_done, range(64))
        try:
            for index in range(20):
                labels[rename_label_seven(models / "mine", f"label {index}")] = f"label {index}"
                reload_models(server, client)
                memory_mb.append(sum(map(read_memory_mb, [server.process.pid, *server.get_worker_pids()])))
        finally:
            done.set()
        results = set().union(*result_sets)
    assert len(results) > 15 and results <= labels.items()
    assert min(memory_mb[-5:]) < max(memory_mb[:5]) + 20  # Each leaked copy would add more than 8 MB.
