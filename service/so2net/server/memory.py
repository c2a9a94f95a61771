"""Returns the memory that a reload has freed to the operating system."""

import ctypes
import gc
import sys
import threading

# Requests that use the old models have normally completed by then.
_TRIM_DELAY_SECONDS = 0.5


def schedule_heap_trim() -> None:
    timer = threading.Timer(_TRIM_DELAY_SECONDS, _trim_heap)
    timer.daemon = True
    timer.start()


def _trim_heap() -> None:
    gc.collect()
    # glibc retains free blocks in a fragmented heap, so each reload would increase the resident size.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
