"""Inference time of the ONNX graphs on one thread, compared with a CNN, and on a GPU if one is available."""

import contextlib

import numpy as np
import torch
from torch import nn

from benchmarks.common import format_table, publish_section, time_function
from so2net.bundle.storage import find_bundles
from so2net.runtime.cuda import CudaSession, NoCudaError
from so2net.runtime.session import Session
from so2net_training.export.onnx_graph import to_onnx
from so2net_training.models.cnn import create_baseline_cnn
from support.scoring import load_test_set

BASELINE = "A CNN of 29K parameters"


def export_baseline():
    network = nn.Sequential(create_baseline_cnn(), nn.Softmax(1))
    return to_onnx(network, {"image": torch.rand(2, 1, 28, 28)}, ["p"]).SerializeToString()


def time_session(session, batch_size):
    """Return µs per image, with the batch split into chunks as the service splits it."""
    images, chunk_size = load_test_set().images[:batch_size, None] / np.float32(255), session.max_batch_size
    chunks = [{"image": images[start : start + chunk_size]} for start in range(0, batch_size, chunk_size)]
    seconds = time_function(lambda: [session.run(chunk) for chunk in chunks], 7, max(1, 500 // batch_size))
    return 1e6 * seconds / batch_size


def main(write):
    graphs = {f"`{bundle.name}`": bundle.read("classify.onnx") for bundle in find_bundles(None)}
    sessions = {name: Session(graph) for name, graph in ({BASELINE: export_baseline()} | graphs).items()}
    times = {name: [time_session(session, size) for size in (1, 64)] for name, session in sessions.items()}
    rows = [
        [
            name,
            f"{single:.1f}",
            f"{single / times[BASELINE][0]:.2f}×",
            f"{batched:.1f}",
            f"{batched / times[BASELINE][1]:.2f}×",
        ]
        for name, (single, batched) in times.items()
    ]
    header = ["Graph", "µs, batch 1", "of the CNN's", "µs per image, batch 64", "of the CNN's"]
    publish_section("performance.md", "graphs", format_table(header, rows), write)
    with contextlib.suppress(NoCudaError):
        batch_sizes, rows = (1, 64, 1024), []
        for name, graph in graphs.items():
            pair = sessions[name], CudaSession(graph, 0)
            timings = ([time_session(session, size) for size in batch_sizes] for session in pair)
            rows.append([name, *(f"{gpu:.2f} ({cpu / gpu:.1f}×)" for cpu, gpu in zip(*timings, strict=True))])
        header = ["Graph", *(f"Batch {size}" for size in batch_sizes)]
        print(f"CUDA: µs per image, and the speedup over one CPU thread\n{format_table(header, rows)}")
