"""Cooperative cancellation of the work in a thread."""

import threading
from contextvars import ContextVar


class InterruptedWork(BaseException):
    """Not an `Exception`, so that no handler for bad input catches it."""


CANCEL_EVENT: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


def check_cancelled() -> None:
    """Call this in every loop whose cost depends on an image's content. Outside the executor it does nothing."""
    if (event := CANCEL_EVENT.get()) and event.is_set():
        raise InterruptedWork
