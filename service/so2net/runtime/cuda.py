"""Detects NVIDIA GPUs, and runs graphs on them."""

import bisect
import contextlib
import ctypes
import functools
import io
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import onnxruntime

from so2net.errors import So2netError
from so2net.runtime.session import CPU, Session, create_session_options
from so2net.types import Array

CUDA = "CUDAExecutionProvider"
BATCH_SIZES = (1, 16, 64, 256)
# A graph never frees the memory of its largest batch, so larger images get only the smaller sizes.
MAX_BATCH_PIXELS = 256 * 32 * 32
_PROVIDER_OPTIONS = {
    "enable_cuda_graph": 1,
    "use_tf32": 0,  # It rounds products to 10 bits, which is enough to break the invariance.
    "cudnn_conv_algo_search": "HEURISTIC",
    "cudnn_conv_use_max_workspace": 0,
    "arena_extend_strategy": "kSameAsRequested",  # By default it doubles.
}


class NoCudaError(So2netError):
    """Its message names what is missing."""


def query_gpu_count() -> int:
    """Queries the driver, which uses no GPU memory and loads none of CUDA's large libraries."""
    if CUDA not in onnxruntime.get_available_providers():
        raise NoCudaError("this onnxruntime has no CUDA provider (onnxruntime-gpu has)")
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise NoCudaError("no NVIDIA driver is installed") from error
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        raise NoCudaError("the NVIDIA driver finds no GPU")
    return count.value


@functools.cache
def _load_libraries() -> str:
    """Returns the load errors, which onnxruntime prints instead of raising."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        onnxruntime.preload_dlls()
    return " ".join(line for line in stdout.getvalue().splitlines() if line.startswith("Failed"))


@functools.cache
def _get_gpu_thread() -> ThreadPoolExecutor:
    """A CUDA graph may only be replayed by the thread that captured it."""
    return ThreadPoolExecutor(1, "gpu")


@dataclass
class _CapturedGraph:
    """One batch size, with its buffers at the fixed addresses that a CUDA graph needs."""

    binding: onnxruntime.IOBinding
    options: onnxruntime.RunOptions
    host_buffers: dict[str, Array]
    inputs: dict[str, onnxruntime.OrtValue]
    outputs: list[onnxruntime.OrtValue]


class CudaSession(Session):
    """Pads each batch to one of a few sizes. Each size is captured as a CUDA graph, and replayed in one launch."""

    provider = CUDA

    def __init__(self, graph: bytes, gpu: int) -> None:
        query_gpu_count()
        self._gpu, self._graphs = gpu, dict[int, _CapturedGraph]()
        _get_gpu_thread().submit(self._create_session, graph).result()

    def __del__(self) -> None:
        """Freeing GPU memory from another thread would invalidate a capture in progress during a reload."""
        state = vars(self).copy()
        vars(self).clear()
        with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
            _get_gpu_thread().submit(state.clear)

    def _create_session(self, graph: bytes) -> None:
        load_errors = _load_libraries()
        options = create_session_options()
        options.log_severity_level = 4  # The error raised below explains a failure better than the log does.
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            self._session = onnxruntime.InferenceSession(
                graph, options, providers=[(CUDA, {**_PROVIDER_OPTIONS, "device_id": self._gpu})], enable_fallback=0
            )
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise NoCudaError(f"onnxruntime could not start CUDA ({load_errors or error})") from error
        # Without CUDA's libraries, a session silently falls back to the CPU.
        if CUDA not in self._session.get_providers():
            raise NoCudaError(f"NVIDIA's libraries did not load: install so2net[cuda]. {load_errors}".rstrip(". "))
        self.outputs = [output.name for output in self._session.get_outputs()]
        pixel_count = math.prod(self._session.get_inputs()[0].shape[2:])
        self.batch_sizes = tuple(size for size in BATCH_SIZES if size == 1 or size * pixel_count <= MAX_BATCH_PIXELS)
        self.max_batch_size = self.batch_sizes[-1]
        assignments = self._session.get_provider_graph_assignment_info()
        self.cpu_nodes = [node.name for part in assignments if part.ep_name == CPU for node in part.get_nodes()]

    def run(self, inputs: dict[str, Array]) -> list[Array]:
        return _get_gpu_thread().submit(self._replay_graph, inputs).result()

    def _replay_graph(self, inputs: dict[str, Array]) -> list[Array]:
        if not self._graphs:
            # The largest first, so that the others fit into the memory that it allocates.
            self._graphs = {size: self._capture_graph(size, inputs) for size in reversed(self.batch_sizes)}
        count = len(inputs["image"])
        captured = self._graphs[self.batch_sizes[bisect.bisect_left(self.batch_sizes, count)]]
        for name, array in inputs.items():
            captured.host_buffers[name][:count] = array
            captured.inputs[name].update_inplace(captured.host_buffers[name])
        self._session.run_with_iobinding(captured.binding, captured.options)
        return [output.numpy()[:count] for output in captured.outputs]

    def _capture_graph(self, size: int, sample_inputs: dict[str, Array]) -> _CapturedGraph:
        host_buffers = {name: np.zeros((size, *array.shape[1:]), np.float32) for name, array in sample_inputs.items()}
        captured = _CapturedGraph(self._session.io_binding(), onnxruntime.RunOptions(), host_buffers, {}, [])
        captured.options.add_run_config_entry("gpu_graph_id", str(size))
        for name, array in host_buffers.items():
            captured.inputs[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", self._gpu)
            captured.binding.bind_ortvalue_input(name, captured.inputs[name])
        for output in self._session.get_outputs():
            shape = [size, *output.shape[1:]]
            value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, "cuda", self._gpu)
            captured.outputs.append(value)
            captured.binding.bind_ortvalue_output(output.name, value)
        self._session.run_with_iobinding(captured.binding, captured.options)
        return captured
