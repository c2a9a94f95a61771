"""A parallel map over forked processes. Threads would contend for the GIL."""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import cv2

from so2net.errors import So2netError

# On other systems a new process would import everything again, and would have to be sent the model.
CAN_FORK = sys.platform == "linux"

_function: Callable[[Any], Any]
_is_working = _is_cancelled = False


@contextlib.contextmanager
def open_process_map[Item, Output](
    function: Callable[[Item], Output], process_count: int
) -> Iterator[Callable[[Iterable[Item]], Iterator[Output]]]:
    """Yields a function that maps `function` over items, in order. It prefetches two items per process."""
    if process_count == 1:
        yield functools.partial(map, function)
        return
    cv2.setNumThreads(1)  # Its own threads would not survive the fork.
    pool = ProcessPoolExecutor(process_count, multiprocessing.get_context("fork"), _initialize_worker, (function,))
    try:
        pool.submit(int).result()  # Fork now, before the progress bar starts its thread.
        yield functools.partial(pool.map, _process_item, buffersize=2 * process_count)
    except BrokenProcessPool as error:
        raise So2netError("A worker process was killed, possibly because memory ran out.") from error
    finally:
        # Shutdown waits for the items in progress. Killing a worker instead could truncate a result in the pipe,
        # and the pool would then block on it.
        for worker in multiprocessing.active_children():
            assert worker.pid
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGUSR1)
        pool.shutdown(cancel_futures=True)


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    signal.signal(signal.SIGUSR1, _cancel_work)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _cancel_work(*_: object) -> None:
    global _is_cancelled
    _is_cancelled = True
    if _is_working:
        raise KeyboardInterrupt  # Unlike an Exception, this is not reported as a damaged file.


def _process_item(item: Any) -> Any:
    global _is_working
    try:
        _is_working = True
        if _is_cancelled:
            raise CancelledError
        return _function(item)
    finally:
        _is_working = False
