import sys

import pytest

from so2net.progress import track_progress


@pytest.mark.parametrize("transient", [False, True])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_uses_only_standard_error(monkeypatch, capsys, is_terminal, transient):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with track_progress("Reading", 2000, transient=transient) as update_progress:
        print("row")
        update_progress(2000, "loss 0.5")
    stdout, stderr = capsys.readouterr()
    assert stdout == "row\n"
    assert ("2000/2000" in stderr) == ("\x1b" in stderr) == is_terminal
    assert stderr.startswith("Reading: 2,000 of 2,000 after ") == (not is_terminal and not transient)
    assert ("loss 0.5" in stderr) == (is_terminal or not transient)
