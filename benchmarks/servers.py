"""Throughput and latency of so2net and other servers, on the same cores. Needs `SO2NET_DATA`, as `images.py` does."""

import functools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks import resnet, wrk
from benchmarks.common import ROOT, build_json_bodies, format_spread, format_table, post_body, publish_section
from benchmarks.images import read_blood_cells, train_blood_model
from so2net.runtime.cpus import count_usable_cpus
from so2net_training.export.onnx_graph import to_onnx
from support.scoring import load_test_set
from support.servers import find_free_port, launch_command, launch_server

PEER_PACKAGES = {"mosec": ["mosec"], "LitServe": ["litserve"], "BentoML": ["bentoml"]}
COMMON_PACKAGES = ["numpy", "orjson", "pillow", "pysimdjson", "uvloop", "httptools"]
LOAD_SECONDS, ROUND_COUNT = 3, 5


def create_configs(*batch_sizes, **options):
    return [{"WORKERS": count_usable_cpus(), "BATCH": size, **options} for size in batch_sizes]


SINGLE_WORKER = {"WORKERS": 1, "BATCH": 1}
PEER_CONFIGS = {
    "mosec": [SINGLE_WORKER, *create_configs(1, 16, 32, 64)],
    "FastAPI": [*create_configs(1), *create_configs(1, ASYNC=1)],
    "LitServe": [SINGLE_WORKER, *create_configs(64), *create_configs(64, FAST_QUEUE=1)],
    "BentoML": [SINGLE_WORKER, *create_configs(1, 64)],
}


def install_peer(peer):
    """Return the interpreter of the peer's own virtual environment, which has so2net's version of onnxruntime."""
    if peer not in PEER_PACKAGES:
        return sys.executable
    directory = ROOT / ".bench" / peer.lower()
    if not (directory / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        requirements = [*PEER_PACKAGES[peer], *COMMON_PACKAGES, f"onnxruntime=={version('onnxruntime-gpu')}"]
        subprocess.run([directory / "bin" / "pip", "install", "--quiet", *requirements], check=True)
        (directory / "installed").touch()
    return directory / "bin" / "python"


def launch_peer(peer, config, graph):
    port = find_free_port()
    env = {**config, "PORT": port, "GRAPH": graph}
    env |= {"OPENBLAS_NUM_THREADS": 1, "BENTOML_DO_NOT_TRACK": "true", "BENTOML_HOME": ROOT / ".bench" / "home"}
    env = {name: str(value) for name, value in env.items()}
    return launch_command(
        [install_peer(peer), f"serve_{peer.lower()}.py"], port, env, cwd=ROOT / "benchmarks" / "peers"
    )


def create_launchers(peer, configs, graph):
    return {describe_config(config): functools.partial(launch_peer, peer, config, graph) for config in configs}


def describe_config(config):
    parts = [f"{config['WORKERS']} worker" + "s" * (config["WORKERS"] > 1)]
    parts += [f"batches of {config['BATCH']}"] * (config["BATCH"] > 1)
    return ", ".join(parts + ["fast queue"] * ("FAST_QUEUE" in config) + ["async"] * ("ASYNC" in config))


def measure_server(launch, bodies, expected_label, client_counts):
    """Return a `LoadResult` for each client count. `expected_label` is that of the first body, or None."""
    with launch() as server:
        for _ in range(100):  # Some servers accept connections before their model has loaded.
            status, body = post_body(server.port, "/classify", bodies[0])
            if status == 200:
                break
            time.sleep(0.3)
        response = json.loads(body)
        assert expected_label in (None, str(response["label"] if isinstance(response, dict) else response[0]))
        wrk.run_load(server.port, bodies, 64, 1, allow_errors=True)
        time.sleep(0.5)  # Drain the requests that the warm-up left in flight.
        return {
            count: wrk.run_load(server.port, bodies, count, LOAD_SECONDS if count > 1 else 1) for count in client_counts
        }


def compare_servers(servers, bodies, expected_label=None):
    """Return a table and each server's median throughput, from interleaved rounds of its best configurations."""
    best_configs, rounds = {}, {name: [] for name in servers}
    for name, launchers in servers.items():
        trials = {
            config: measure_server(launch, bodies, expected_label, (1, 64)) for config, launch in launchers.items()
        }
        print(name, trials, file=sys.stderr, flush=True)
        best_configs[name] = {
            1: min(trials, key=lambda config: trials[config][1].median_ms),
            64: max(trials, key=lambda config: trials[config][64].requests_per_second),
        }
    for _ in range(ROUND_COUNT):
        for name, configs in best_configs.items():
            rounds[name].append({})
            for config in set(configs.values()):
                client_counts = [count for count in configs if configs[count] == config]
                rounds[name][-1] |= measure_server(servers[name][config], bodies, expected_label, client_counts)
    rates = {name: np.array([results[64].requests_per_second for results in rounds[name]]) for name in servers}
    rows = [
        [
            name,
            format_spread(rates[name], "{:,.0f}"),
            format_spread(rates["so2net"] / rates[name], "{:.2f}", "×") * (name != "so2net"),
            best_configs[name][64],
            format_spread([results[1].median_ms for results in rounds[name]], "{:.2f}"),
            best_configs[name][1],
        ]
        for name in servers
    ]
    header = ["Server", "Requests/s, 64 clients", "so2net's lead", "Best setting", "ms, 1 client", "Best setting"]
    return format_table(header, rows), {name: statistics.median(rates[name]) for name in servers}


def compare_on_blood_cells():
    with tempfile.TemporaryDirectory() as directory:
        network = torch.nn.Sequential(resnet.create_resnet(8), torch.nn.Softmax(1)).eval()
        graph = to_onnx(network, {"image": torch.rand(2, 3, resnet.INPUT_SIZE, resnet.INPUT_SIZE)}, ["probabilities"])
        (path := Path(directory, "resnet.onnx")).write_bytes(graph.SerializeToString())
        models = shutil.copytree(train_blood_model(), Path(directory, "models", "blood")).parent
        servers = {
            "so2net": {"defaults": functools.partial(launch_server, device="cpu", models=models)},
            "mosec, with a ResNet-18": create_launchers("mosec", create_configs(1, 4, 16), path),
        }
        return compare_servers(servers, read_blood_cells(200))[0]


def plot_throughput(rates):
    names = sorted(rates, key=rates.get)
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    colors = ["#b2182b" if name == "so2net" else "#9aa5b1" for name in names]
    axes.bar_label(axes.barh(names, [rates[name] for name in names], color=colors), fmt="{:,.0f}", padding=3)
    axes.set(xlabel="requests per second: one JSON image each, 64 clients", xlim=(0, 1.12 * max(rates.values())))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "results" / "servers.png", dpi=110)


def main(write):
    publish_section("performance.md", "blood", compare_on_blood_cells(), write)
    graph = ROOT / "models" / "mnist" / "classify.onnx"
    servers = {"so2net": {"defaults": functools.partial(launch_server, device="cpu")}}
    servers |= {peer: create_launchers(peer, configs, graph) for peer, configs in PEER_CONFIGS.items()}
    table, rates = compare_servers(servers, build_json_bodies(), str(load_test_set().labels[0]))
    publish_section("performance.md", "servers", table, write)
    if write:
        plot_throughput(rates)
