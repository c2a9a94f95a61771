"""A bundle with its graphs loaded, whatever its task."""

import abc
import time
from collections.abc import Callable

from so2net.bundle.manifest import Manifest
from so2net.bundle.storage import BrokenBundleError, Bundle
from so2net.errors import So2netError
from so2net.io.arrays import FlatShapes
from so2net.runtime.cuda import CudaSession, NoCudaError
from so2net.runtime.session import Session
from so2net.types import Array

# A graph's cost is the minimum of a few runs at this batch size. The first run loads the graph.
_TIMED_BATCH_SIZE, _TIMED_RUN_COUNT = 8, 3


class Model[TaskManifest: Manifest](abc.ABC):
    """Runs on the GPU with the index `gpu`, or on the CPU. A graph is loaded when it is first used."""

    sides: tuple[int, ...] = ()
    """The sizes of the square images that the graphs take without resizing."""
    keeps_values = False
    """Whether pixel values are measurements, which decoding must not rescale."""

    def __init__(self, bundle: Bundle[TaskManifest], gpu: int | None = None) -> None:
        self.bundle, self.name, self.version, self.gpu = bundle, bundle.name, bundle.version, gpu
        self.manifest: TaskManifest = bundle.manifest
        self.flat_shapes: FlatShapes = {}
        self.sessions: dict[str, Session] = {}
        self.graph_seconds: dict[str, float] = {}
        """The cost of one image in each graph. `warm_up` measures it."""
        self.on_classified: Callable[[list[int]], None] = lambda class_indices: None
        """Called for each batch, to update the metrics."""

    @abc.abstractmethod
    def make_test_inputs(self, graph: str, count: int, seed: int) -> tuple[dict[str, Array], tuple[int, ...]]:
        """Seeded inputs for `count` images, and the expected shape of the graph's first output."""

    def is_input_size(self, height: int, width: int) -> bool:
        return height == width and height in self.sides

    def get_session(self, graph: str) -> Session:
        if graph not in self.sessions:
            content = self.bundle.read(f"{graph}.onnx")
            self.sessions[graph] = Session(content) if self.gpu is None else CudaSession(content, self.gpu)
        return self.sessions[graph]

    @property
    def provider(self) -> str:
        return self.get_session(next(iter(self.manifest.graphs))).provider

    @property
    def cpu_nodes(self) -> list[str]:
        return [f"{graph}/{node}" for graph, session in self.sessions.items() for node in session.cpu_nodes]

    def warm_up(self) -> None:
        """Verifies the bundle and runs every graph, so that no request waits for one to load, or finds it broken."""
        self.bundle.verify()
        for graph in self.manifest.graphs:
            self.graph_seconds[graph] = min(self._time_graph(graph) for _ in range(_TIMED_RUN_COUNT))

    def _time_graph(self, graph: str) -> float:
        started = time.perf_counter()
        self.check_graph(graph, _TIMED_BATCH_SIZE)
        return (time.perf_counter() - started) / _TIMED_BATCH_SIZE

    def check_graph(self, graph: str, count: int = 1, seed: int = 0) -> Array:
        """Runs a graph on seeded noise, checks it against the manifest, and returns its first output."""
        path = self.bundle.directory / f"{graph}.onnx"
        inputs, expected_shape = self.make_test_inputs(graph, count, seed)
        try:
            session = self.get_session(graph)
            output = session.run(inputs)[0]
        except So2netError:
            raise
        except Exception as error:  # onnxruntime's exceptions share no narrower base.
            raise (BrokenBundleError if self.gpu is None else NoCudaError)(f"{path} does not run: {error}") from error
        if output.shape != expected_shape:
            raise BrokenBundleError(f"{path} does not fit the labels or the size in the manifest.")
        if session.outputs != self.manifest.graphs[graph]:
            raise BrokenBundleError(f"{path} does not have the outputs that the manifest declares.")
        if {*self.manifest.inputs.get(graph, inputs)} != inputs.keys():
            raise BrokenBundleError(f"{path} does not have the inputs that the manifest declares.")
        return output
