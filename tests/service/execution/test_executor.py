"""The executor's batching, lanes, preemption and cancellation, with an operation that the tests control."""

import asyncio
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from so2net.cancellation import check_cancelled
from so2net.errors import BadInputError, OverloadedError
from so2net.execution import admission
from so2net.execution.admission import Budget, Permit
from so2net.execution.executor import CHUNK_SECONDS, INLINE_SLICE_SECONDS, Executor, Lane
from so2net.execution.jobs import get_cost_key
from so2net.io.arrays import compute_flat_shapes
from so2net.io.limits import UNLIMITED
from so2net.io.read import read_upload
from so2net.tasks.classification.classify import Classify
from support.drawing import draw_small_digit, dump_image, dump_npy

BLOCKING, INVALID = 255, 254


class Echo:
    """Returns each image's value. A BLOCKING image runs until `release` is set, or until it is interrupted."""

    needs_full_resolution = False

    def __init__(self, name="model", graph_seconds=0.0, calls=None):
        self.model = SimpleNamespace(name=name, sides=(28, 14), keeps_values=False)
        self.graph_seconds, self.calls, self.release = graph_seconds, [] if calls is None else calls, threading.Event()

    def __call__(self, images, files=()):
        values = images[:, 0, 0, 0].tolist()
        self.calls.append(values)
        if INVALID in values:
            raise BadInputError("Invalid.").with_image_index(values.index(INVALID))
        while BLOCKING in values and not self.release.wait(0.002):
            check_cancelled()
        return values


def make_upload(values, size=28, encode=dump_npy):
    pixels = np.uint8(np.multiply.outer(values, np.ones((size, size))))
    return read_upload(encode(pixels), compute_flat_shapes(28, 1), UNLIMITED)


class Harness:
    def __init__(self):
        self.job_counts = dict.fromkeys(Lane, (0, 0))
        self.executor = Executor(1, 1, lambda lane, *counts: self.job_counts.update({lane: counts}))

    def submit(self, operation, upload, lane):
        if lane is Lane.INLINE:
            return self.executor.run_inline(operation, upload, lambda _, results: results)
        permit = Permit(Budget(100, 2**30, lambda *_: None))
        coroutine = self.executor.run_in_threads(operation, upload, lambda _, results: results, lane, permit)
        return asyncio.ensure_future(coroutine)

    async def wait_for_jobs(self, lane, running_count, queued_count):
        async with asyncio.timeout(30):
            while self.job_counts[lane] != (running_count, queued_count):
                await asyncio.sleep(0.001)


@pytest.fixture
def harness():
    harness = Harness()
    yield harness
    harness.executor.close()


@pytest.fixture
def echo():
    operation = Echo()
    yield operation
    operation.release.set()


pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_simultaneous_inline_requests_share_a_batch_without_a_cancelled_one(harness, echo):
    futures = [harness.submit(echo, make_upload(value), Lane.INLINE) for value in range(5)]
    futures.pop(0).cancel()
    assert await asyncio.gather(*futures) == [[[1]], [[2]], [[3]], [[4]]]
    assert echo.calls == [[1, 2, 3, 4]]


async def test_images_that_wait_for_a_thread_share_a_batch(harness, echo):
    uploads = [make_upload(value, 50, dump_image) for value in (1, 2, 4, 5)]
    uploads.insert(2, make_upload(3, 50, lambda pixels: dump_image(pixels)[:50]))
    futures = [harness.submit(echo, upload, Lane.FAST) for upload in uploads]
    outcomes = await asyncio.gather(*futures, return_exceptions=True)
    assert isinstance(outcomes.pop(2), BadInputError)
    assert outcomes == [[[1]], [[2]], [[4]], [[5]]] and echo.calls == [[1], [2, 4, 5]]


async def test_an_invalid_image_fails_only_its_own_request(harness, echo):
    futures = [harness.submit(echo, make_upload(values), Lane.INLINE) for values in (1, [2, INVALID], 3)]
    first, error, last = await asyncio.gather(*futures, return_exceptions=True)
    assert (first, error.image, last) == ([[1]], 1, [[3]])


async def test_an_error_names_its_image_without_a_second_run(harness):
    operation = Echo(graph_seconds=CHUNK_SECONDS / 2)  # Two images make a chunk.
    with pytest.raises(BadInputError, match="Image 3: "):
        await harness.submit(operation, make_upload([1, 2, 3, INVALID]), Lane.SLOW)
    assert operation.calls == [[1, 2], [3, INVALID]]


@pytest.mark.parametrize("options", [{}, {"preprocess": "none"}])
async def test_the_classifier_names_its_invalid_image(harness, mnist, options):
    images = np.float32([draw_small_digit("7")] * 5)
    images[3, 0, 0] = -5 if options else np.nan
    upload = read_upload(dump_npy(images), mnist.flat_shapes, UNLIMITED)
    with pytest.raises(BadInputError, match="Image 3: "):
        await harness.submit(Classify(mnist, **options), upload, Lane.INLINE)


@pytest.mark.parametrize(
    "seconds,count,size,expected",
    [
        (None, 1, 28, Lane.FAST),
        (2e-5, 16, 28, Lane.INLINE),
        (2e-5, 1, 14, Lane.INLINE),
        (2e-5, 1, 100, Lane.FAST),
        (5e-4, 16, 28, Lane.FAST),
        (1, 1, 28, Lane.FAST),
        (1e-2, 16, 28, Lane.SLOW),
        (2e-5, 1, 1100, Lane.SLOW),
    ],
)
async def test_the_measured_cost_and_the_size_choose_the_lane(harness, echo, seconds, count, size, expected):
    upload = make_upload([0] * count, size)
    if seconds:
        harness.executor.costs[get_cost_key(echo, upload)] = seconds
    assert harness.executor.choose_lane(echo, upload) is expected


async def test_the_cost_includes_encoding(harness, echo):
    def encode_slowly(sources, results):
        deadline = time.thread_time() + 0.01
        while time.thread_time() < deadline:
            pass

    upload = make_upload(1)
    await harness.executor.run_inline(echo, upload, encode_slowly)
    assert harness.executor.choose_lane(echo, upload) is Lane.FAST


async def test_a_costly_model_yields_to_the_event_loop_and_to_other_models(harness):
    calls = []
    costly, cheap = Echo("costly", 0.3 * INLINE_SLICE_SECONDS, calls), Echo("cheap", 0, calls)
    futures = [harness.submit(costly, make_upload(1), Lane.INLINE) for _ in range(39)]
    futures.append(harness.submit(cheap, make_upload(2), Lane.INLINE))
    while not all(future.done() for future in futures):
        call_count = len(calls)
        await asyncio.sleep(0)
        assert len(calls) <= call_count + 1
    assert calls == [[1] * 3, [2], *[[1] * 3] * 12]


async def test_slow_jobs_leave_the_fast_lane_and_stop_with_their_clients(harness, echo):
    slow = [harness.submit(echo, make_upload(BLOCKING, 50), Lane.FAST) for _ in range(4)]
    await harness.wait_for_jobs(Lane.SLOW, 2, 2)
    assert await harness.submit(echo, make_upload(1, 50), Lane.FAST) == [[1]]
    for future in slow:
        future.cancel()
    await harness.wait_for_jobs(Lane.SLOW, 0, 0)


async def test_a_slow_image_does_not_delay_its_batch_and_is_decoded_once(harness, echo):
    uploads, decoded = [make_upload(value, 50, dump_image) for value in (1, 2, BLOCKING, 3)], []
    header = uploads[2].sources[0].header
    decode, header.decode = header.decode, lambda size: decoded.append(size) or decode(size)
    futures = [harness.submit(echo, upload, Lane.FAST) for upload in uploads]
    slow = futures.pop(2)
    assert await asyncio.gather(*futures) == [[[1]], [[2]], [[3]]]
    assert [2, BLOCKING, 3] in echo.calls
    echo.release.set()
    assert await slow == [[BLOCKING]] and len(decoded) == 1


async def test_a_long_queue_rejects_new_requests_in_its_lane_only(harness, echo, monkeypatch):
    admitted = [harness.submit(echo, make_upload(BLOCKING), Lane.SLOW) for _ in range(2)]
    await harness.wait_for_jobs(Lane.SLOW, 1, 1)
    monkeypatch.setattr(admission, "MAX_QUEUE_SECONDS", 0)
    with pytest.raises(OverloadedError):
        await harness.submit(echo, make_upload(1), Lane.SLOW)
    assert await harness.submit(echo, make_upload(1), Lane.FAST) == [[1]]
    echo.release.set()
    assert await asyncio.gather(*admitted) == [[[BLOCKING]]] * 2
