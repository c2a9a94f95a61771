"""The interface between a task and the task-independent code in `trainer` and `export`.

To add a task, implement `Task` in `tasks/NAME/task.py`, assign the class to `TASK_TYPE`, and pass an instance to
`trainer.pipeline.build_bundle`. `NAME` is the manifest's `task`.
"""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from so2net.bundle.manifest import Manifest
from so2net.bundle.storage import Bundle
from so2net_training.export.onnx_graph import Graph
from so2net_training.trainer.checkpoint import CheckpointFactory


class Network(Protocol):
    """A trained network on the CPU, in evaluation mode."""

    def list_graphs(self) -> dict[str, Graph]:
        """The graphs to export, by name."""

    def dump_files(self) -> dict[str, bytes]:
        """The weights and any other checksummed files, by file name."""


class Task(Protocol):
    """An instance is one training run, with its recipe and data set. The static methods work on stored bundles."""

    def create_manifest(self) -> Manifest:
        """The pipeline fills in `graphs`, `inputs`, `checksums` and `scores`."""

    def train_network(self, device: torch.device, open_checkpoint: CheckpointFactory) -> Network:
        """Create the network, and pass its loss to `optimize_network`. Torch is already seeded."""

    def compute_scores(self, bundle: Bundle) -> dict[str, float]:
        """The metrics of the exported graphs on the held-out images."""

    def write_reports(self, bundle: Bundle, training_cost: str) -> str:
        """Write the report and the model card into `bundle`, and return a summary to print."""

    @staticmethod
    def load_network(bundle: Bundle) -> Network: ...

    @staticmethod
    def create_graph_metadata(manifest: Any, inputs: list[str]) -> dict[str, str]:
        """The ONNX metadata that makes a graph with these `inputs` usable without its bundle."""

    @staticmethod
    def evaluate_bundle(bundle: Bundle, data: Path | None) -> tuple[Mapping[str, object], str]:
        """The output of `so2net evaluate`, as a JSON object and as a text table."""


def find_task_type(manifest: Manifest) -> type[Task]:
    task_type: type[Task] = importlib.import_module(f"so2net_training.tasks.{manifest.task}.task").TASK_TYPE
    return task_type
