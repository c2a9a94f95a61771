"""Chooses between CUDA and the CPU, and loads models on either."""

import logging
import multiprocessing
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Literal

import numpy as np

from so2net.bundle.storage import Bundle
from so2net.runtime.cuda import NoCudaError, query_gpu_count
from so2net.runtime.model import Model
from so2net.tasks.registry import create_model

logger = logging.getLogger("so2net")


def count_gpus(device: Literal["auto", "cpu", "cuda"], bundles: Collection[Bundle]) -> int:
    """The number of GPUs to use. It is 0 unless all of `bundles` load together on one GPU and run correctly."""
    if device == "cpu":
        return 0
    try:
        count = query_gpu_count()
        # In a subprocess, whose exit frees the GPU memory, and which a faulty driver may crash.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(_load_all_on_gpu, list(bundles)).result()
    except (NoCudaError, BrokenProcessPool) as error:
        reason = error if isinstance(error, NoCudaError) else "onnxruntime crashed while starting CUDA"
        if device == "cuda":
            raise NoCudaError(f"Cannot run on CUDA: {reason}.") from error
        logger.info("Using the CPU, as %s", reason)
        return 0
    return count


def _load_all_on_gpu(bundles: list[Bundle]) -> int:
    return len([load_model(bundle, gpu=0) for bundle in bundles])  # The list keeps them all in memory at once.


def load_model(bundle: Bundle, gpu: int | None) -> Model[Any]:
    """A model that is ready to serve. On a GPU, its results have been checked against the CPU's."""
    model = create_model(bundle, gpu)
    model.warm_up()
    if gpu is not None:
        verify_gpu_outputs(model, create_model(bundle))
    return model


def verify_gpu_outputs(gpu_model: Model[Any], cpu_model: Model[Any]) -> None:
    """Each batch size is a separate CUDA graph. Each runs on two different inputs, to detect stale outputs."""
    for graph, session in gpu_model.sessions.items():
        for count in session.batch_sizes:
            for seed in range(2):
                actual, expected = (model.check_graph(graph, count, seed) for model in (gpu_model, cpu_model))
                if not np.allclose(actual, expected, atol=1e-3):
                    raise NoCudaError(f"{gpu_model.name}/{graph}.onnx differs from the CPU in batches of {count}")
