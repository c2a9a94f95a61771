"""Exports a Torch module as a small, self-contained ONNX graph."""

import logging
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, DeduplicateHashedInitializersPass
from torch import Tensor, nn

from so2net.errors import So2netError
from so2net.runtime.session import CPU_BATCH_KEY, Session
from so2net_training.models.encoders import FieldEncoder

# The highest opset for which CUDA has kernels for every operator in the graphs.
OPSET = 18
# The fields for about this many input pixels fit in one core's cache.
_CACHE_SIZE_PIXELS = 16_000


class GraphInput(NamedTuple):
    """`shape` excludes the batch axis. An `optional` input defaults to 0. The export check samples ±`magnitude`."""

    shape: tuple[int, ...] = ()
    magnitude: float = 1
    optional: bool = False


class Graph(NamedTuple):
    """`module` takes `image` [batch, *shape], then `extra_inputs` in order."""

    module: nn.Module
    shape: tuple[int, int, int]
    outputs: list[str]
    extra_inputs: Mapping[str, GraphInput] = {}


def to_onnx(module: nn.Module, examples: dict[str, Tensor], outputs: list[str]) -> onnx.ModelProto:
    """Export with a dynamic batch axis. Expressions that depend only on the weights are constant-folded."""
    batch = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            tuple(examples.values()),
            input_names=list(examples),
            output_names=outputs,
            dynamic_shapes=tuple({0: batch} for _ in examples),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    onnxscript.optimizer.optimize(program.model, input_size_limit=2**31, output_size_limit=2**31)
    DeduplicateHashedInitializersPass()(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # It contains stack traces with local paths.
    return program.model_proto


def export_graph(name: str, graph: Graph) -> onnx.ModelProto:
    """Export `graph`, and verify that its outputs match Torch's at several batch sizes."""
    (module, shape, outputs, extra_inputs), generator = graph, torch.Generator().manual_seed(0)

    def sample_inputs(batch_size: int) -> dict[str, Tensor]:
        inputs = {"image": torch.rand(batch_size, *shape, generator=generator) ** 4}
        for key, spec in extra_inputs.items():
            inputs[key] = spec.magnitude * (2 * torch.rand(batch_size, *spec.shape, generator=generator) - 1)
        return inputs

    model = to_onnx(module, sample_inputs(3), outputs)  # The exporter would treat a batch size of 1 as a constant.
    for key, spec in extra_inputs.items():
        if spec.optional:
            _set_input_default(model, key, np.zeros((1, *spec.shape), np.float32))
    if any(isinstance(submodule, FieldEncoder) for submodule in module.modules()):
        onnx.helper.set_model_props(model, {CPU_BATCH_KEY: str(max(2, _CACHE_SIZE_PIXELS // shape[1] ** 2))})
    onnx.checker.check_model(model, full_check=True)
    session = Session(model.SerializeToString())
    for batch_size in 1, 2, 7, 64:
        batch = sample_inputs(batch_size)
        with torch.no_grad():
            result = module(*batch.values())
        onnx_outputs = session.run({key: value.numpy() for key, value in batch.items()})
        for expected, actual in zip(result if isinstance(result, tuple) else [result], onnx_outputs, strict=True):
            if actual.shape != expected.shape or not np.allclose(actual, expected.numpy(), rtol=1e-3, atol=2e-4):
                raise So2netError(f"{name}.onnx differs from Torch on a batch of {batch_size}, so nothing was written.")
    return model


def _set_input_default(model: onnx.ModelProto, name: str, default: np.typing.NDArray[np.float32]) -> None:
    """In ONNX, an input is optional if an initializer has its name."""
    declared = next(value for value in model.graph.input if value.name == name)
    declared.type.tensor_type.shape.dim[0].dim_param = "one_or_batch"
    del model.graph.value_info[:]  # It declares that values derived from this input have the full batch size.
    model.graph.initializer.append(onnx.numpy_helper.from_array(default, name))
