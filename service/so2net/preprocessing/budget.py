"""A deterministic budget on the work whose amount depends on an image's content.

Work is counted, never timed, so a response does not depend on the load. One unit is about a microsecond of CPU time.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from so2net.cancellation import check_cancelled
from so2net.errors import TooLargeError

_REMAINING_UNITS: ContextVar[float] = ContextVar("remaining_units", default=float("inf"))


@contextlib.contextmanager
def limit_work(units: float) -> Iterator[None]:
    token = _REMAINING_UNITS.set(units)
    try:
        yield
    finally:
        _REMAINING_UNITS.reset(token)


def charge_work(units: float) -> None:
    """Call this before the work. It is also a cancellation point. Outside `limit_work` the budget is unlimited."""
    check_cancelled()
    if (remaining := _REMAINING_UNITS.get() - units) < 0:
        raise TooLargeError("The search for objects exceeds its work budget.")
    _REMAINING_UNITS.set(remaining)
