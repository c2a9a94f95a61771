"""One ONNX graph on onnxruntime. The first axis of every input and output is the batch."""

import onnxruntime

from so2net.types import Array

CPU = "CPUExecutionProvider"
# The graph metadata key of a smaller batch size, whose features fit in a core's cache.
CPU_BATCH_KEY = "cpu_batch"


def create_session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # Workers and their threads use every core. onnxruntime's own pool is sized from the host, and spins when idle.
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return options


class Session:
    """Runs on the CPU, from any number of threads at once."""

    provider = CPU
    max_batch_size = 128
    batch_sizes: tuple[int, ...] = ()
    """The sizes to which batches are padded. Empty if there is no padding."""

    def __init__(self, graph: bytes) -> None:
        options = create_session_options()
        # Planning memory for each new batch size costs more than it saves, and the plans are never freed.
        options.enable_mem_pattern = False
        self._session = onnxruntime.InferenceSession(graph, options, providers=[CPU])
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.max_batch_size = int(metadata.get(CPU_BATCH_KEY, self.max_batch_size))
        self._session._model_bytes = None  # A copy kept for changing providers, which is never done.
        self.outputs = [output.name for output in self._session.get_outputs()]
        self.cpu_nodes: list[str] = []
        """The nodes that fall back from the accelerator to the CPU."""

    def run(self, inputs: dict[str, Array]) -> list[Array]:
        """Takes at most `max_batch_size` images. Larger batches are slower on a CPU, and do not fit on a GPU."""
        outputs: list[Array] = self._session.run(self.outputs, inputs)
        return outputs
