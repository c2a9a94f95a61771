from pathlib import Path

import numpy as np
import pytest

from so2net.errors import So2netError
from so2net_training.reproduce import tables
from so2net_training.reproduce.protocol import read_amat
from so2net_training.reproduce.runner import run_experiments
from support.drawing import draw_small_digit

DOCS = Path(__file__).parents[2] / "docs"
PAPER_PARAMETER_LIMITS = {"mnist": 32_000, "fashion": 100_000}


def test_quick_mode_runs_every_experiment_and_resumes(drawn_data, tmp_path):
    out = tmp_path / "out"
    report = run_experiments([], out, quick=True).read_text()
    assert "not run" not in report.replace("and was not run", "")
    assert {path.name for path in (out / "results").glob("*.png")} == {
        path.name for path in (DOCS / "results").glob("*.png")
    } - {"servers.png"}
    cells = tables.read_cells(out / "results")
    for key in (key for key, published in tables.PAPER.items() if published and "cnn" not in key[1]):
        assert int(cells[*key, "R/R"]["parameters"]) <= PAPER_PARAMETER_LIMITS[key[0]]
    runs = sorted((out / "results" / "runs").iterdir())
    runs[0].unlink()
    modification_times = [run.stat().st_mtime_ns for run in runs[1:]]
    assert run_experiments(["table1", "figures"], out, quick=True).read_text() == report
    assert runs[0].exists()
    assert [run.stat().st_mtime_ns for run in runs[1:]] == modification_times
    with pytest.raises(So2netError, match="another --out"):
        run_experiments(["table1"], out)


def test_amat_files_are_read_in_column_order(tmp_path):
    np.savetxt(
        tmp_path / "mnist_all_rotation_normalized_float_train_valid.amat", [[*draw_small_digit("7").T.ravel() / 255, 7]]
    )
    examples = read_amat(tmp_path, "train")
    assert np.array_equal(examples.images, [draw_small_digit("7")])
    assert examples.labels.tolist() == [7]


def test_paper_page_is_up_to_date_with_its_template_and_results():
    assert tables.render_report(DOCS / "results") == (DOCS / "paper.md").read_text()
