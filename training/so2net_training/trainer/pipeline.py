"""The steps of a training run for any task: train, export, score and report."""

import functools
import time
from pathlib import Path

import torch

from so2net.bundle.storage import MANIFEST, Bundle
from so2net.errors import So2netError
from so2net_training.datasets.tensors import select_device
from so2net_training.export.bundle import write_bundle, write_manifest
from so2net_training.export.staging import STAGING_PREFIX, recover_staging, stage_bundle
from so2net_training.tasks.base import Task
from so2net_training.trainer.checkpoint import Checkpoint, get_checkpoint_path


def build_bundle(task: Task, out: Path, *, resume: bool, force: bool) -> Bundle:
    """Train on CUDA if it is available. The held-out images are scored once, after training."""
    start_time, device, checkpoint_path = time.process_time(), select_device(), get_checkpoint_path(out)
    manifest = task.create_manifest()
    torch.manual_seed(manifest.seed)
    network = task.train_network(device, functools.partial(Checkpoint, checkpoint_path, resume=resume))
    with stage_bundle(out.resolve()) as directory:
        bundle = write_bundle(directory, network, manifest)
        bundle = write_manifest(directory, bundle.manifest.model_copy(update={"scores": task.compute_scores(bundle)}))
        minutes = (time.process_time() - start_time) / 60
        gpu = f", with one {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
        summary = task.write_reports(bundle, f"{minutes:.1f} CPU minutes, summed over all cores{gpu}")
        check_destination(out, resume=True, force=force)  # Another run may have finished in the meantime.
    checkpoint_path.unlink(missing_ok=True)
    print(summary, flush=True)
    return Bundle.open(out)


def check_destination(out: Path, *, resume: bool, force: bool) -> None:
    recover_staging(out)
    if get_checkpoint_path(out).exists() and not (resume or force):
        raise So2netError(f"A run for {out} is unfinished. Continue it with --resume, or restart it with --force.")
    if not out.exists() or (out.is_dir() and all(path.name.startswith(STAGING_PREFIX) for path in out.iterdir())):
        return
    try:
        Bundle.open(out)
    except So2netError as error:
        raise So2netError(f"{out} exists and is not a model bundle with a {MANIFEST}. Choose another --out.") from error
    if not force:
        raise So2netError(f"{out} already contains a model. Choose another --out, or replace it with --force.")
