"""The paper's Figures 4 to 8, and the translation basis."""

import collections
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from so2net.io.atomic import write_atomically
from so2net_training.evaluation.figures import render_gallery, render_plot
from so2net_training.reproduce.experiments import Results, Run
from so2net_training.reproduce.tables import write_csv

_CURVES = {
    "reconstruction": "Figure 6: reconstruction error (MSE)",
    "rotation": "Figure 7: rotation error (MSE)",
    "accuracy": "Figure 8: accuracy, R/R (%)",
}


def draw_bases(finished: list[tuple[Run, Results]], directory: Path) -> None:
    example = next(results for run, results in finished if (run.basis_samples, run.regime) == (500, "AE"))
    write_atomically(directory / "basis.png", render_gallery(example["gallery"][:8, :8], signed=True))
    write_atomically(directory / "rotation.png", render_gallery(example["series"], signed=False))
    by_seed = collections.defaultdict(list)
    for run, results in finished:
        by_seed[run.regime, run.basis_samples].append([float(results[name]) for name in _CURVES])
    # The quick mode's single seed has no deviation.
    rows = [
        (*cell, *np.mean(values, axis=0), *np.std(values, axis=0, ddof=int(len(values) > 1)), len(values))
        for cell, values in by_seed.items()
    ]
    deviations = (f"{name}_sd" for name in _CURVES)
    write_csv(directory / "samples.csv", ["autoencoder", "basis_samples", *_CURVES, *deviations, "seeds"], rows)

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for column, (axes, title) in enumerate(zip(figure.subplots(1, 3), _CURVES.values(), strict=True), start=1):
        for kind in "AE", "CAE":
            points = np.array([row[1:] for row in rows if row[0] == kind]).T
            axes.errorbar(points[0], points[column], points[column + len(_CURVES)], marker="o", capsize=3, label=kind)
        axes.set(title=title, xscale="log", xlabel="samples used to learn the basis")
        axes.grid(alpha=0.3)
        axes.legend()
    write_atomically(directory / "samples.png", render_plot(figure))


def draw_translations(results: Results, directory: Path) -> None:
    frequencies = results["frequencies"].astype(int)
    low_frequencies = results["gallery"][(frequencies < 8).all(axis=1)].reshape(8, 8, 16, 16)
    write_atomically(directory / "translations.png", render_gallery(low_frequencies, signed=True))
    rows = [(*pair, energy) for pair, energy in zip(frequencies.tolist(), results["shares"].tolist(), strict=True)]
    write_csv(directory / "translations.csv", ["down", "right", "fourier_share"], rows)
