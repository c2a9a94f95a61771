"""Runs experiments, and caches each finished run so that an interruption loses only the current one."""

import hashlib
import io
import sys
from pathlib import Path

import numpy as np
import torch

from so2net.errors import So2netError
from so2net.io.atomic import write_atomically
from so2net_training.datasets.tensors import select_device
from so2net_training.reproduce import figures, tables
from so2net_training.reproduce.experiments import EXPERIMENTS, Results, Run
from so2net_training.reproduce.protocol import Protocol


def run_experiments(names: list[str], out: Path, *, quick: bool = False, amat: Path | None = None) -> Path:
    """Run the named experiments, or all. Returns the path of the report, which includes earlier results in `out`."""
    if unknown := set(names) - set(EXPERIMENTS):
        raise So2netError(f"There is no experiment {unknown.pop()}. The experiments are: {', '.join(EXPERIMENTS)}.")
    protocol, results = Protocol(select_device(), quick, amat), out / "results"
    tables.check_protocol(results, "quick" if quick else "original" if amat else "regenerated")
    for name in names or EXPERIMENTS:
        finished = [(run, _load_or_execute(run, protocol, results / "runs")) for run in EXPERIMENTS[name](protocol)]
        if name == "figures":
            figures.draw_bases(finished, results)
        elif name == "translations":
            figures.draw_translations(finished[0][1], results)
        else:
            tables.record_results(finished, results)
        write_atomically(out / "paper.md", tables.render_report(results).encode())
    return out / "paper.md"


def _load_or_execute(run: Run, protocol: Protocol, cache_directory: Path) -> Results:
    parts = run.name, run.dataset, run.basis_samples, run.regime, run.seed
    title = "-".join(str(part) for part in parts if part is not None)
    recipe_hash = hashlib.sha256(run.recipe.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:8]
    path = cache_directory / f"{title}-{recipe_hash}.npz"
    if not path.exists():
        print(title, file=sys.stderr)
        torch.manual_seed(run.seed)
        results = run.execute(run, protocol)
        cache_directory.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(stream := io.BytesIO(), **results)
        write_atomically(path, stream.getvalue())
    with np.load(path) as stored:
        return dict(stored)
