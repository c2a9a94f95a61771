"""Training on custom data sets with the defaults: `python -m benchmarks.custom [PART...] [--write] [--resume]`.

The parts are `real`, which reads its data sets from `SO2NET_DATA` and needs huggingface_hub, and `drawn`. Finished
runs are cached in `.bench/custom`, and `--resume` reuses them. Run it on an idle machine.
"""

import argparse
import contextlib
import functools
import json
import shutil
import subprocess
import sys
import time

import numpy as np
import torch

import so2net
from benchmarks import real_sets, resnet
from benchmarks.common import ROOT, format_table, get_data_directory, publish_section, time_function
from so2net.runtime.session import Session
from so2net_training.datasets.public import load_public_dataset
from so2net_training.datasets.rotation import TEST_SEED, rotate_with_scipy, sample_degrees
from so2net_training.export.onnx_graph import to_onnx
from support.drawing import dump_image
from support.scoring import load_test_set
from support.servers import SO2NET, read_memory_mb
from support.shapes import SHAPE_DATASETS, measure_rotated_accuracy, write_shape_dataset

CACHE_DIRECTORY = ROOT / ".bench" / "custom"
# Small test sets are noisy, so their rows are means of two seeds.
SEED_COUNTS = {"blood-few": 2, "plankton-few": 2, "steel": 2, "wafers": 2, "blood": 1, "plankton": 1}
_WORST_CASE = {
    "minutes": max,
    "changed_labels": max,
    "own_unfamiliar": max,
    "noise_unfamiliar": min,
    "others_unfamiliar": min,
}


def cache_result(name, compute):
    path = CACHE_DIRECTORY / f"{name}.json"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    print(name, path.read_text(), file=sys.stderr, flush=True)
    return json.loads(path.read_text())


def train_model(name, data, *flags):
    """Return the model, the duration of the whole command in seconds, and its peak memory in MB."""

    def run_training():
        command = [*SO2NET, "train", "--data", data, "--out", CACHE_DIRECTORY / name, "--force", *flags]
        start_time, peak_mb = time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=sys.stderr)
        while process.poll() is None:  # Polls VmHWM, because a child's `ru_maxrss` starts from its parent's.
            with contextlib.suppress(TypeError, OSError):
                peak_mb = read_memory_mb(process.pid, "VmHWM")
            time.sleep(0.2)
        assert process.returncode == 0
        return time.perf_counter() - start_time, peak_mb

    seconds, peak_mb = cache_result(f"{name}-training", run_training)
    return so2net.load(CACHE_DIRECTORY / name), seconds, peak_mb


def score_training_run(directory, seed):
    name = f"{directory.name}-{seed}"
    model, seconds, _ = train_model(name, directory, "--seed", str(seed))
    return cache_result(f"{name}-scores", lambda: real_sets.score_model(model, directory)) | {"minutes": seconds / 60}


def score_resnet(directory):
    def measure_accuracies():
        predict_labels = resnet.fine_tune_resnet(*real_sets.list_split(directory, "train"))
        return real_sets.measure_accuracies(predict_labels, directory)

    return cache_result(f"{directory.name}-resnet", measure_accuracies)


def time_graphs(names):
    """Return µs per image, on one thread in batches of 8. Runs are interleaved, so that load affects all alike."""
    shape = 3, resnet.INPUT_SIZE, resnet.INPUT_SIZE
    graph = to_onnx(resnet.create_resnet(), {"image": torch.rand(2, *shape)}, ["scores"])
    graphs = {"resnet": (Session(graph.SerializeToString()), shape)}
    for name in names:
        model = so2net.load(CACHE_DIRECTORY / f"{name}-0").model
        size = model.manifest.size
        graphs[name] = model.get_sized_session("classify", size), (model.manifest.channels, size, size)
    microseconds = dict.fromkeys(graphs, np.inf)
    for _ in range(20):
        for name, (session, shape) in graphs.items():
            run = functools.partial(session.run, {"image": np.random.default_rng(0).random((8, *shape), np.float32)})
            microseconds[name] = min(microseconds[name], time_function(run, 3) * 1e6 / 8)
    return microseconds


def benchmark_real_sets(write):
    data = get_data_directory()
    results = {
        name: [score_training_run(data / name, seed) for seed in range(count)] for name, count in SEED_COUNTS.items()
    }
    resnet_scores = {name: score_resnet(data / name) for name, count in SEED_COUNTS.items() if count > 1}
    costs, accuracy_rows, robustness_rows = time_graphs(SEED_COUNTS), [], []
    for name, runs in results.items():
        mean = {key: np.mean([run[key] for run in runs]) for key in runs[0]}
        worst = {key: select(run[key] for run in runs) for key, select in _WORST_CASE.items()}
        baseline = "{:.1f} / {:.1f}".format(*resnet_scores[name]) if name in resnet_scores else ""
        cost = f"{costs[name]:.0f}", f"{costs['resnet'] / costs[name]:.1f}×"
        accuracy = f"{mean['accuracy']:.1f} / {mean['rotated_accuracy']:.1f}"
        accuracy_rows.append([f"`{name}`", f"{worst['minutes']:.1f}", accuracy, baseline, *cost])
        drop = "" if np.isnan(mean["accuracy_drop"]) else f"{mean['accuracy_drop']:.1f}"
        rates = (f"{worst[key]:.1f}" for key in ("own_unfamiliar", "noise_unfamiliar", "others_unfamiliar"))
        robustness_rows.append([f"`{name}`", worst["changed_labels"], drop, *rates, f"{mean['neighbor_accuracy']:.1f}"])
    header = ["Set", "Minutes", "% correct: as given / at random angles", "The ResNet's", "µs per image", "Cheaper by"]
    publish_section("results.md", "real", format_table(header, accuracy_rows), write)
    header = ["Set", "Labels changed by quarter turns", "Accuracy drop, points", "% `unfamiliar`: its own", "Noise"]
    header += ["The hardest other set", "% whose nearest `embedding` has their class"]
    publish_section("results.md", "robust", format_table(header, robustness_rows), write)


def write_dataset(name, examples):
    directory = CACHE_DIRECTORY / f"{name}.data"
    for index, (image, label) in enumerate(zip(examples.images, examples.labels, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        (directory / str(label) / f"{index}.png").write_bytes(dump_image(image))
    return directory


def measure_mnist_subset():
    train_set, test_set = load_public_dataset("mnist", "train"), load_test_set()
    indices = np.concatenate([np.flatnonzero(train_set.labels == digit)[:100] for digit in range(10)])
    model, _, _ = train_model("digits", write_dataset("digits", train_set[indices]), "--upright")
    rotated = rotate_with_scipy(test_set.images, sample_degrees(len(test_set), TEST_SEED))
    labels = [int(prediction["label"]) for prediction in model.classify(rotated, max_tilt=180)]
    return ["MNIST; 100 a class", f"{100 * np.mean(labels == test_set.labels):.1f}"]


def measure_peak_memory(file_count):
    digits = load_test_set()
    directory = write_dataset(file_count, digits[np.arange(file_count) % len(digits)])
    return train_model(str(file_count), directory, "--steps", "20", "--normalize", "frame")[2]


def benchmark_synthetic_sets(write):
    titles = {
        "shapes": "Five drawn shapes in any colors, two of them mirror images; 40 a class",
        "sizes": "One shape in three sizes; 40 a class",
        "colors": "One shape in three colors; 40 a class",
    }
    rows = [measure_mnist_subset()]
    for name, title in titles.items():
        shutil.rmtree(data := CACHE_DIRECTORY / f"{name}.data", ignore_errors=True)
        model, _, _ = train_model(name, write_shape_dataset(data, SHAPE_DATASETS[name], 40))
        rows.append([title, f"{measure_rotated_accuracy(model, SHAPE_DATASETS[name], 200, seed=2):.1f}"])
    table = format_table(["Trained on upright images of", "At any angle, %"], rows)
    small, large = measure_peak_memory(6000), measure_peak_memory(100_000)
    memory = (
        f"Peak memory is {small:.0f} MB with 6,000 files, and {large:.0f} MB with 100,000, whose pixels take 78 MB."
    )
    publish_section("results.md", "drawn", f"{table}\n\n{memory}", write)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["real", "drawn"])
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    if not arguments.resume:
        shutil.rmtree(CACHE_DIRECTORY, ignore_errors=True)
    for part in arguments.parts:
        {"real": benchmark_real_sets, "drawn": benchmark_synthetic_sets}[part](arguments.write)
