"""`results/paper.csv`, and the report that is generated from it."""

import collections
import csv
import io
import statistics
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from so2net.errors import So2netError
from so2net.io.atomic import write_atomically
from so2net_training.reproduce.experiments import Results, Run

COLUMNS = ["dataset", "row", "basis_samples", "regime", "mean", "sd", "seeds", "parameters"]
REGIMES = ("R/R", "R/NR", "NR/NR", "NR/R")

type Key = tuple[str, ...]

# The paper's Tables 1 and 2, in the order of REGIMES.
PAPER: dict[Key, tuple[float, ...]] = {
    ("mnist", "cnn", ""): (91.06, 91.73, 99.32, 43.28),
    ("mnist", "spherical-cnn", ""): (88.73, 90.83, 95.95, 91.62),
    ("mnist", "ours", "12000"): (96.94, 97.01, 98.15, 99.43),
    ("mnist", "centred", "12000"): (),
    ("mnist", "coupled", "12000"): (96.17, 96.51, 97.10, 97.51),
    ("mnist", "scaled", "12000"): (94.79, 95.56, 93.86, 91.66),
    ("mnist", "scaled-bicubic", "12000"): (),
    ("mnist", "ours", "500"): (96.40, 96.64, 97.41, 98.24),
    ("mnist", "coupled", "500"): (95.78, 95.98, 96.53, 97.03),
    ("mnist", "scaled", "500"): (94.37, 95.34, 92.67, 89.62),
    ("mnist", "scaled-bicubic", "500"): (),
    ("fashion", "cnn", ""): (80.86, 79.83, 90.68, 20.86),
    ("fashion", "ours", "20000"): (86.34, 84.67, 86.70, 85.42),
}

_SHIFT_TESTS = {
    "NR": "Upright (the paper has 88.8)",
    "shifted": "The same, shifted circularly by (9, −13), then rotated by 90°",
    "R": "Rotated by any angle",
    "R-shifted": "The same, shifted and rotated by 90° likewise",
    "R-spline": "Rotated by any angle, by spline",
}

_PROTOCOLS = {
    "regenerated": "The original MNIST-rot is not used: every R set here is regenerated, as described under Protocol.",
    "original": "R for MNIST is the original MNIST-rot. The other R sets are regenerated, as described under Protocol.",
    "quick": "**These figures come from `--quick`, which only tries the code. They mean nothing.**",
}


def check_protocol(directory: Path, protocol: str) -> None:
    """Record the directory's protocol, and reject a different one, so that a table never mixes protocols."""
    directory.mkdir(parents=True, exist_ok=True)
    marker = directory / "protocol.txt"
    if marker.exists() and (recorded := marker.read_text().strip()) != protocol:
        raise So2netError(
            f"{directory} contains results of the protocol '{recorded}', not '{protocol}'. Choose another --out."
        )
    write_atomically(marker, f"{protocol}\n".encode())


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def write_csv(path: Path, header: list[str], rows: Sequence[Sequence[object]]) -> None:
    rounded = [[f"{cell:.5g}" if isinstance(cell, float) else cell for cell in row] for row in rows]
    csv.writer(stream := io.StringIO(), lineterminator="\n").writerows([header, *rounded])
    write_atomically(path, stream.getvalue().encode())


def read_cells(directory: Path) -> dict[Key, dict[str, str]]:
    return {tuple(row[column] for column in COLUMNS[:4]): row for row in read_rows(directory / "paper.csv")}


def record_results(finished: list[tuple[Run, Results]], directory: Path) -> None:
    cells, accuracies, parameters = read_cells(directory), collections.defaultdict(list), {}
    for run, results in finished:
        for name in results.keys() - {"parameters"}:
            row, test = name.split()
            key = run.dataset, row, str(run.basis_samples or ""), f"{run.regime}/{test}"
            accuracies[key].append(float(results[name]))
            parameters[key] = str(results["parameters"])
    for key, values in accuracies.items():
        deviation = f"{statistics.stdev(values):.2f}" if len(values) > 1 else ""
        summary = f"{statistics.mean(values):.2f}", deviation, str(len(values)), parameters[key]
        cells[key] = dict(zip(COLUMNS, (*key, *summary), strict=True))
    write_csv(directory / "paper.csv", COLUMNS, [[cells[key][name] for name in COLUMNS] for key in sorted(cells)])


def render_report(directory: Path) -> str:
    cells = read_cells(directory)

    def format_cell(*key: str) -> str:
        cell = cells.get(key)
        return "not run" if cell is None else f"**{cell['mean']}**" + (f" ± {cell['sd']}" if cell["sd"] else "")

    def format_table(dataset: str) -> str:
        lines = [
            "| Row | Samples for W | Parameters | " + " | ".join(REGIMES) + " | R/R, NR/R by spline |",
            "|---" * 8 + "|",
        ]
        for key, published in ((key, published) for key, published in PAPER.items() if key[0] == dataset):
            size = cells.get((*key, "R/R"), {}).get("parameters", "")
            quoted = [f" ({value:.2f})" for value in published] or [""] * 4
            measured = [format_cell(*key, regime) if key[1] != "spherical-cnn" else "" for regime in REGIMES]
            splines = (cell["mean"] for regime in ("R", "NR") if (cell := cells.get((*key, f"{regime}/R-spline"))))
            scores = map(str.__add__, measured, quoted, strict=True)
            lines.append(f"| {' | '.join([*key[1:], size, *scores, ', '.join(splines)])} |")
        return "\n".join(lines)

    def format_lead_range(row: str) -> str:
        pairs = ((cell, cells.get((key[0], row, *key[2:]))) for key, cell in cells.items() if key[1] == "coupled")
        leads = [float(first["mean"]) - float(second["mean"]) for first, second in pairs if second]
        return f"{min(leads):+.2f} to {max(leads):+.2f} points" if leads else "(not run)"

    def format_shifts_table() -> str:
        rows = "shift-invariant", "shift-invariant-turned"
        lines = (
            f"| {title} | " + " | ".join(format_cell("fashion", row, "", f"NR/{test}") for row in rows) + " |"
            for test, title in _SHIFT_TESTS.items()
        )
        return "\n".join(["| Test images | No augmentation | Trained with random rotations |", "|---|---|---|", *lines])

    energies = [100 * float(row["fourier_share"]) for row in read_rows(directory / "translations.csv")]
    return Template((files(__package__) / "paper.md").read_text(encoding="utf-8")).substitute(
        protocol=_PROTOCOLS[(directory / "protocol.txt").read_text().strip()],
        table_1=format_table("mnist"),
        table_2=format_table("fashion"),
        lead_on_bilinear=format_lead_range("scaled"),
        lead_on_bicubic=format_lead_range("scaled-bicubic"),
        fourier=f"{statistics.mean(energies):.1f}% on average, and {min(energies):.1f}% at least"
        if energies
        else "not run",
        shifts=format_shifts_table(),
        large=format_cell("mnist", "large", "12000", "R/R"),
        large_by_spline=format_cell("mnist", "large", "12000", "R/R-spline"),
    )
