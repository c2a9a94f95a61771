"""Saves the state of an unfinished training run, for `--resume`."""

import hashlib
import json
import time
from collections.abc import Buffer, Callable, Iterable
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import nn

from so2net.errors import So2netError
from so2net.io.atomic import write_atomically
from so2net_training.export.staging import wrap_write_errors

# An epoch of a small data set can take less time than saving a checkpoint.
_MIN_SAVE_INTERVAL_SECONDS = 1.0

# Takes the `network` and the `inputs` of `Checkpoint`.
type CheckpointFactory = Callable[[nn.Module, Iterable[Buffer]], Checkpoint]


def get_checkpoint_path(out: Path) -> Path:
    return out.resolve().with_name(f".{out.resolve().name}.checkpoint")


class Checkpoint:
    """With `resume`, restores `network` from any file at `path`. Its `inputs` (data and settings) must be the same."""

    def __init__(self, path: Path, network: nn.Module, inputs: Iterable[Buffer], *, resume: bool = False) -> None:
        digest = hashlib.sha256()
        for buffer in inputs:
            digest.update(buffer)
        self._path, self._network, self._fingerprint, self._saved_at = path, network, digest.hexdigest(), 0.0
        self._optimizer_state: dict[str, torch.Tensor] = {}
        self.completed_steps: dict[str, int] = {}
        """By the title of the training stage."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if resume and path.exists():
            self._restore_network()

    def _restore_network(self) -> None:
        try:
            with safetensors.safe_open(self._path, "pt") as file:
                metadata, tensors = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise So2netError(f"{self._path} is corrupt. Restart with --force.") from error
        if metadata["fingerprint"] != self._fingerprint:
            raise So2netError("The unfinished run had other images or options. Use the same, or restart with --force.")
        self.completed_steps = json.loads(metadata["done"])
        self._network.load_state_dict({key: tensors.pop(key) for key in self._network.state_dict()})
        self._optimizer_state = tensors

    def restore_optimizers(self, optimizers: list[torch.optim.Optimizer]) -> None:
        """Copies in place, as a CUDA graph may have captured the tensors' addresses."""
        for key, value in _flatten_optimizer_state(optimizers).items():
            value.copy_(self._optimizer_state[key])

    def save(self, stage: str, step_count: int, optimizers: list[torch.optim.Optimizer], *, force: bool) -> None:
        if not force and time.monotonic() < self._saved_at + _MIN_SAVE_INTERVAL_SECONDS:
            return
        self.completed_steps[stage] = step_count
        state = self._network.state_dict() | _flatten_optimizer_state(optimizers)
        tensors = {key: value.contiguous() for key, value in state.items()}
        metadata = {"fingerprint": self._fingerprint, "done": json.dumps(self.completed_steps)}
        with wrap_write_errors(self._path):
            write_atomically(self._path, safetensors.torch.save(tensors, metadata))
        self._saved_at = time.monotonic()


def _flatten_optimizer_state(optimizers: list[torch.optim.Optimizer]) -> dict[str, torch.Tensor]:
    return {
        f"{type(optimizer).__name__}.{index}.{name}": value
        for optimizer in optimizers
        for index, state in optimizer.state_dict()["state"].items()
        for name, value in state.items()
    }
