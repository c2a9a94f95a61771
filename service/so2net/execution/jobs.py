"""The executor's units of work, and how several run as one batch."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from so2net.errors import So2netError
from so2net.execution.operation import DecodedStack, Operation, decode_chunk, get_batch_key, locate_error, run_stacks
from so2net.io.upload import Chunk, Source, Upload

type CostKey = tuple[type, str, int]

# The weight of the latest measurement in the moving average.
_SMOOTHING = 0.25


@dataclass(slots=True, eq=False)
class Job:
    """Calls `function`, which returns the job's output."""

    function: Callable[..., Any]
    model_name: str
    seconds: float
    """The estimated cost."""
    future: asyncio.Future[Any]
    queued_at: float = 0
    outcome: Any = None
    """The output, or the exception."""
    is_finished: bool = False


@dataclass(slots=True, eq=False, kw_only=True)
class ChunkJob(Job):
    """Runs `operation` on `chunk`, and calls `function` with the sources and the results to encode them."""

    operation: Operation[Any]
    chunk: Chunk
    is_batch: bool
    cost_key: CostKey
    stacks: list[DecodedStack] | None = None
    """Kept, so that a preempted job is not decoded again."""


type Encoder[Result, Output] = Callable[[list[Source], list[Result]], Output]


def get_cost_key(operation: Operation[Any], upload: Upload) -> CostKey:
    """Images within a factor of two in pixel count share a cost estimate."""
    return type(operation), operation.model.name, (upload.pixel_count // upload.count).bit_length()


def run_jobs(jobs: list[Job], costs: dict[CostKey, float]) -> None:
    """Sets each job's outcome. `costs` is updated with the CPU seconds per image, from decoding to encoding."""
    batches: dict[object, list[ChunkJob]] = {}
    for job in jobs:
        if isinstance(job, ChunkJob):
            batches.setdefault((job.operation, job.cost_key), []).append(job)
        else:
            _finish_job(job)
    for batch in batches.values():
        started, key = time.thread_time(), batch[0].cost_key
        if image_count := _run_batch(batch):
            seconds = (time.thread_time() - started) / image_count
            costs[key] = _SMOOTHING * seconds + (1 - _SMOOTHING) * costs.get(key, seconds)


def _run_batch(jobs: list[ChunkJob]) -> int:
    """Returns the number of images decoded."""
    groups: dict[object, list[tuple[ChunkJob, list[DecodedStack]]]] = {}
    for job in jobs:
        try:
            stacks = job.stacks = job.stacks or decode_chunk(job.operation, job.chunk)
            groups.setdefault(get_batch_key(stacks[0]), []).append((job, stacks))
        except Exception as error:
            _fail_job(job, error)
    return sum(map(_run_group, groups.values()))


def _run_group(group: list[tuple[ChunkJob, list[DecodedStack]]]) -> int:
    first_job = group[0][0]
    try:
        results = run_stacks(first_job.operation, [stack for _, stacks in group for stack in stacks])
    except Exception as error:
        if len(group) > 1:  # One client's invalid image must not fail the others.
            return sum(_run_group([member]) for member in group)
        _fail_job(first_job, error)
        return 0
    start = 0
    for job, stacks in group:
        end = start + (len(stacks[0].images) if len(stacks) == 1 else sum(len(stack.images) for stack in stacks))
        _finish_job(job, job.chunk.sources, results[start:end])
        start = end
    return start


def _finish_job(job: Job, *arguments: object) -> None:
    try:
        job.outcome = job.function(*arguments)
    except Exception as error:
        job.outcome = error
    job.is_finished = True


def _fail_job(job: ChunkJob, error: Exception) -> None:
    job.outcome = locate_error(error, job.chunk, is_batch=job.is_batch) if isinstance(error, So2netError) else error
    job.is_finished = True


def resolve_job(job: Job) -> None:
    with contextlib.suppress(asyncio.InvalidStateError):  # The client has disconnected.
        if isinstance(job.outcome, Exception):
            job.future.set_exception(job.outcome)
        else:
            job.future.set_result(job.outcome)
