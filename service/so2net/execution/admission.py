"""The admission budget. It bounds a worker's requests, bytes and queueing delay, so that overload gets a fast 503."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from so2net.errors import OverloadedError, TooLargeError
from so2net.io.limits import MIB

# Requests up to this size are bounded only by their count, so that bulk requests cannot starve them.
SMALL_BODY_BYTES = 128 * 1024
MAX_QUEUE_SECONDS = 5
# Fraction of `max_requests` reserved for requests that are neither slow nor large.
_RESERVED_FRACTION = 0.25


@dataclass(slots=True)
class Budget:
    max_requests: int
    max_bytes: int
    on_change: Callable[[int, int], None]
    """Called with `request_count` and `buffered_bytes`."""
    request_count: int = 0
    slow_request_count: int = 0
    buffered_bytes: int = 0

    def add_usage(self, request_count: int, byte_count: int) -> None:
        self.request_count += request_count
        self.buffered_bytes += byte_count
        self.on_change(self.request_count, self.buffered_bytes)


@dataclass(slots=True)
class Permit:
    """One request's part of the budget.

    A small request holds it only while it is processed, and a slow or large one until its response is sent.
    """

    budget: Budget
    is_acquired: bool = False
    is_slow: bool = False
    buffered_bytes: int = 0

    def acquire(self, queue_seconds: float = 0) -> None:
        """`queue_seconds` is the current delay in the queue that the request is about to enter."""
        if queue_seconds > MAX_QUEUE_SECONDS:
            raise OverloadedError
        if not self.is_acquired:
            if self.budget.request_count >= self.budget.max_requests:
                raise OverloadedError
            self.is_acquired = True
            self.budget.add_usage(1, 0)

    def mark_slow(self) -> None:
        if not self.is_slow:
            max_slow_requests = max(math.floor((1 - _RESERVED_FRACTION) * self.budget.max_requests), 1)
            if self.budget.slow_request_count >= max_slow_requests:
                raise OverloadedError
            self.acquire()
            self.is_slow = True
            self.budget.slow_request_count += 1

    def check_capacity(self, total_bytes: int) -> None:
        if total_bytes <= SMALL_BODY_BYTES:
            return
        other_bytes = self.budget.buffered_bytes - self.buffered_bytes
        if total_bytes > 3 * self.budget.max_bytes:
            raise TooLargeError(f"This request and its response need {total_bytes // MIB} MiB. Send fewer images.")
        # The only request may exceed `max_bytes`, or it could never run.
        if other_bytes and other_bytes + total_bytes > self.budget.max_bytes:
            raise OverloadedError
        self.mark_slow()

    def reserve_bytes(self, total_bytes: int) -> None:
        if total_bytes > SMALL_BODY_BYTES:
            self.check_capacity(total_bytes)
            self.budget.add_usage(0, total_bytes - self.buffered_bytes)
            self.buffered_bytes = total_bytes

    def release_if_small(self) -> None:
        """Called before the response is sent, so that a client that does not read cannot keep the permit."""
        if not self.is_slow:
            self.release()

    def release(self) -> None:
        if self.is_acquired:
            self.budget.slow_request_count -= self.is_slow
            self.budget.add_usage(-1, -self.buffered_bytes)
            self.is_acquired, self.is_slow, self.buffered_bytes = False, False, 0
