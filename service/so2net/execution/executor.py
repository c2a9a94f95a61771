"""Runs all of a worker's image processing: it admits requests, queues them by model, batches them and cancels them."""

import asyncio
import contextlib
import enum
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from so2net.cancellation import CANCEL_EVENT, InterruptedWork
from so2net.execution.admission import Permit
from so2net.execution.jobs import ChunkJob, CostKey, Encoder, Job, get_cost_key, resolve_job, run_jobs
from so2net.execution.operation import Operation
from so2net.io.upload import MAX_CHUNK_IMAGES, Chunk, Upload, count_pixels, get_image_size


class Lane(enum.StrEnum):
    INLINE = enum.auto()
    """The event loop, for images of a model's size. Passing them to a thread takes longer than the network does."""
    FAST = enum.auto()
    """Threads that a job must leave after `FAST_SECONDS`."""
    SLOW = enum.auto()
    LARGE = enum.auto()
    """One thread, for the jobs that need the most memory."""


# The largest estimated cost of a request on the event loop, and of all those between two reads of the sockets.
INLINE_SECONDS, INLINE_SLICE_SECONDS = 0.003, 0.005
# Long enough to be worth passing to a thread, and short enough to share the threads fairly.
CHUNK_SECONDS = 0.04
# A chunk's inference takes CHUNK_SECONDS, unless its total cost would then exceed this.
MAX_CHUNK_SECONDS = 0.1
FAST_SECONDS = 0.05
# The estimated cost of a shared batch stays well below FAST_SECONDS, so that it is seldom preempted.
SHARED_BATCH_SECONDS = 0.02
MAX_FAST_PIXELS, MAX_SLOW_PIXELS = 1_000_000, 4_000_000
# Larger batches would save little per image, and delay the first request.
FULL_INLINE_BATCH, MAX_THREAD_BATCH = 32, 6


@dataclass(slots=True, eq=False)
class _Queues:
    """A lane's waiting jobs. Each model has a queue, and they are served round-robin."""

    max_running: int
    running_count: int = 0
    by_model: dict[str, deque[Job]] = field(default_factory=dict)

    def get_delay(self) -> float:
        now = time.monotonic()
        return now - min((queue[0].queued_at for queue in self.by_model.values()), default=now)

    def count_jobs(self) -> int:
        return sum(map(len, self.by_model.values()))

    def take_jobs(self, max_seconds: float, max_count: float = math.inf) -> list[Job]:
        """From the next model's queue. Cancelled jobs are dropped, so the list may be empty."""
        name = next(iter(self.by_model))
        queue, jobs = self.by_model.pop(name), list[Job]()
        while queue and len(jobs) < max_count and (queue[0].seconds <= max_seconds or not jobs):
            if not (job := queue.popleft()).future.done():
                jobs.append(job)
                max_seconds -= job.seconds
        if queue:
            self.by_model[name] = queue
        return jobs


@dataclass(slots=True, eq=False)
class _RunningBatch:
    jobs: list[Job]
    lane: Lane
    cancel_event: threading.Event = field(default_factory=threading.Event)

    def cancel_if_abandoned(self, _: object) -> None:
        if all(job.future.done() for job in self.jobs):
            self.cancel_event.set()


class Executor:
    """All methods run on the event loop. `on_change` gets a thread lane, and its running and queued job counts."""

    def __init__(self, fast_threads: int, slow_threads: int, on_change: Callable[[Lane, int, int], None]) -> None:
        limits = {Lane.INLINE: 0, Lane.FAST: fast_threads, Lane.SLOW: slow_threads, Lane.LARGE: 1}
        self._lanes = {lane: _Queues(limit) for lane, limit in limits.items()}
        # Jobs that overrun the fast lane may double the slow lane's threads.
        self._max_slow_running = 2 * slow_threads
        self._pool = ThreadPoolExecutor(fast_threads + self._max_slow_running + 1)
        self._on_change, self._inline_count = on_change, 0
        self.costs: dict[CostKey, float] = {}
        """The measured seconds per image."""

    def choose_lane(self, operation: Operation[Any], upload: Upload) -> Lane:
        # Without a measurement, assume that the work is too slow for the event loop.
        measured = self.costs.get(get_cost_key(operation, upload), math.nextafter(INLINE_SECONDS, 1))
        seconds = upload.count * max(measured, operation.graph_seconds)
        if seconds <= INLINE_SECONDS and _has_model_size(upload, operation.model.sides):
            return Lane.INLINE
        # One image always starts as fast: its cost depends on its content more than on its size.
        return (
            Lane.SLOW
            if upload.pixel_count > MAX_FAST_PIXELS or (upload.count > 1 and seconds > FAST_SECONDS)
            else Lane.FAST
        )

    def call_in_thread[Output](
        self, function: Callable[[], Output], model_name: str, lane: Lane, permit: Permit | None = None
    ) -> asyncio.Future[Output]:
        """Runs `function` in a thread. Without a `permit` it is never rejected, so an admitted request can finish."""
        if permit:
            self._admit_request(permit, lane)
        return self._enqueue_job(Job(function, model_name, math.inf, asyncio.get_running_loop().create_future()), lane)

    def run_inline[Result, Output](
        self, operation: Operation[Result], upload: Upload, encode: Encoder[Result, Output]
    ) -> asyncio.Future[list[Output]]:
        chunk = Chunk(0, upload.sources)
        return self._submit_chunk(operation, upload, chunk, lambda *results: [encode(*results)], Lane.INLINE)

    async def run_in_threads[Result, Output](
        self, operation: Operation[Result], upload: Upload, encode: Encoder[Result, Output], lane: Lane, permit: Permit
    ) -> list[Output]:
        """Returns the output of `encode` for each chunk. A bulk request thus never holds all of its results."""
        measured = self.costs.get(get_cost_key(operation, upload), 0)
        seconds = max(operation.graph_seconds, measured * CHUNK_SECONDS / MAX_CHUNK_SECONDS)
        outputs, pending = list[Output](), deque[asyncio.Future[Output]]()
        try:
            for chunk in upload.split_chunks(math.ceil(CHUNK_SECONDS / max(seconds, CHUNK_SECONDS / MAX_CHUNK_IMAGES))):
                chunk_lane = Lane.LARGE if max(map(count_pixels, chunk.sources)) > MAX_SLOW_PIXELS else lane
                if not chunk.start:
                    self._admit_request(permit, chunk_lane)
                pending.append(self._submit_chunk(operation, upload, chunk, encode, chunk_lane))
                # Only a few chunks are queued at a time, so that later requests are served in between.
                if len(pending) > self._lanes[Lane.SLOW].max_running:
                    outputs.append(await pending.popleft())
            while pending:
                outputs.append(await pending.popleft())
        finally:
            for future in pending:
                future.cancel()
        return outputs

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _admit_request(self, permit: Permit, lane: Lane) -> None:
        permit.acquire(self._lanes[lane].get_delay())
        if lane is not Lane.FAST:
            permit.mark_slow()

    def _submit_chunk(
        self, operation: Operation[Any], upload: Upload, chunk: Chunk, encode: Encoder[Any, Any], lane: Lane
    ) -> asyncio.Future[Any]:
        key, future = get_cost_key(operation, upload), asyncio.get_running_loop().create_future()
        # In a thread, only single images share a batch.
        is_shared = lane is Lane.INLINE or (lane is Lane.FAST and upload.count == 1)
        seconds = upload.count * max(self.costs.get(key, 0), operation.graph_seconds) if is_shared else math.inf
        job = ChunkJob(
            encode, key[1], seconds, future, operation=operation, chunk=chunk, is_batch=upload.is_batch, cost_key=key
        )
        return self._enqueue_job(job, lane)

    def _enqueue_job(self, job: Job, lane: Lane) -> asyncio.Future[Any]:
        queues = self._lanes[lane].by_model
        if lane is Lane.INLINE and not queues:
            job.future.get_loop().call_soon(self._flush_inline)
        if job.model_name not in queues:
            queues[job.model_name] = deque()
        queues[job.model_name].append(job)
        if lane is not Lane.INLINE:
            job.queued_at = time.monotonic()
            self._dispatch_jobs(lane)
        return job.future

    def _flush_inline(self) -> None:
        """Runs what has queued once the event loop has read its sockets. With no timer, a lone request never waits."""
        queues = self._lanes[Lane.INLINE]
        # Under load, read again while that brings more requests: a small batch costs twice as much per image.
        previous_count, self._inline_count = self._inline_count, queues.count_jobs()
        if not max(previous_count, 1) < self._inline_count < FULL_INLINE_BATCH:
            self._inline_count, jobs = 0, queues.take_jobs(INLINE_SLICE_SECONDS)
            run_jobs(jobs, self.costs)
            for job in jobs:
                resolve_job(job)
        if queues.by_model:
            asyncio.get_running_loop().call_soon(self._flush_inline)

    def _dispatch_jobs(self, lane: Lane) -> None:
        """A job starts at once if a thread is free, so only jobs that would have waited anyway share a batch."""
        queues, loop = self._lanes[lane], asyncio.get_running_loop()
        while queues.by_model and queues.running_count < queues.max_running:
            if jobs := queues.take_jobs(SHARED_BATCH_SECONDS, MAX_THREAD_BATCH):
                batch = _RunningBatch(jobs, lane)
                queues.running_count += 1
                for job in jobs:
                    job.future.add_done_callback(batch.cancel_if_abandoned)
                timer = loop.call_later(FAST_SECONDS, self._demote_batch, batch) if lane is Lane.FAST else None
                thread_future = loop.run_in_executor(self._pool, self._run_batch, batch)
                thread_future.add_done_callback(functools.partial(self._complete_batch, batch, timer))
        self._on_change(lane, queues.running_count, queues.count_jobs())

    def _run_batch(self, batch: _RunningBatch) -> None:
        CANCEL_EVENT.set(batch.cancel_event)
        with contextlib.suppress(InterruptedWork):
            run_jobs(batch.jobs, self.costs)

    def _demote_batch(self, batch: _RunningBatch) -> None:
        """Frees a fast thread. The job continues as a slow one if there is capacity, and is otherwise preempted."""
        if len(batch.jobs) > 1 or self._lanes[Lane.SLOW].running_count >= self._max_slow_running:
            batch.cancel_event.set()
            return
        batch.lane = Lane.SLOW
        self._lanes[Lane.FAST].running_count -= 1
        self._lanes[Lane.SLOW].running_count += 1
        for lane in Lane.FAST, Lane.SLOW:
            self._dispatch_jobs(lane)

    def _complete_batch(
        self, batch: _RunningBatch, timer: asyncio.TimerHandle | None, result: asyncio.Future[None]
    ) -> None:
        if timer:
            timer.cancel()
        self._lanes[batch.lane].running_count -= 1
        if result.cancelled():  # The executor is closed.
            return
        for job in batch.jobs:
            # This also breaks a reference cycle, which would keep the decoded images until a garbage collection.
            job.future.remove_done_callback(batch.cancel_if_abandoned)
            if job.is_finished:
                resolve_job(job)
            elif not job.future.done():
                # The jobs of a preempted batch run again separately, which isolates the slow one.
                job.seconds = math.inf
                self._enqueue_job(job, Lane.FAST if len(batch.jobs) > 1 else Lane.SLOW)
        self._dispatch_jobs(batch.lane)


def _has_model_size(upload: Upload, sides: tuple[int, ...]) -> bool:
    for source in upload.sources:
        height, width = get_image_size(source)
        if height != width or height not in sides:
            return False
    return (
        upload.pixel_count <= upload.count * max(sides) ** 2
    )  # Some files cost more to decode than their size suggests.
