"""Progress reports on standard error, for the command line and for training."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from so2net.text import sanitize_text

# A log gets a line for each 10% of the work, and at least one in this interval.
_MAX_LOG_INTERVAL_SECONDS = 60
# Fewer steps finish in less time than it takes to import rich.
_MIN_TRANSIENT_TOTAL = 20


def log_message(message: str) -> None:
    print(sanitize_text(message), file=sys.stderr, flush=True)


@contextmanager
def track_progress(
    title: str, total: int, completed: int = 0, *, transient: bool = False
) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(completed, status)`, which draws a bar on a terminal and otherwise logs lines.

    A `transient` display leaves no output: its bar is erased, and it logs nothing.
    """
    if not sys.stderr.isatty() or (transient and total < _MIN_TRANSIENT_TOTAL):
        yield (lambda count, status: None) if transient else _create_logger(title, total, completed)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[status]}")
    # Standard output is printed above the bar only if it is a terminal too. Otherwise it must reach its file.
    with Progress(
        *columns,
        console=Console(stderr=True, soft_wrap=True),
        refresh_per_second=2,
        transient=transient,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(title, total=total, completed=completed, status="")
        yield lambda count, status: bar.update(task, completed=count, status=status)


def _create_logger(title: str, total: int, logged_count: int) -> Callable[[int, str], None]:
    start_time = logged_time = time.monotonic()

    def log_progress(count: int, status: str) -> None:
        nonlocal logged_count, logged_time
        elapsed = time.monotonic() - logged_time
        min_interval = 1 if 10 * (count - logged_count) >= total else _MAX_LOG_INTERVAL_SECONDS
        if count == total or elapsed > min_interval:
            logged_count, logged_time = count, time.monotonic()
            suffix = f", {status}" if status else ""
            log_message(f"{title}: {count:,} of {total:,} after {logged_time - start_time:.0f} s{suffix}")

    return log_progress
