"""Maps a function over samples, and reports all unreadable images in one error."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from so2net.errors import So2netError, is_resource_exhaustion
from so2net.progress import track_progress
from so2net_training.datasets.samples import Sample, strip_http_advice

_CHUNK_SIZE = 32
_MAX_THREADS = 8
# Below this time per image, the work is mostly Python code, and threads only contend for the GIL.
_MIN_THREADED_SECONDS = 0.002
_MAX_LISTED_ERRORS = 20


def map_samples[Result](samples: list[Sample], function: Callable[[Sample], Result], title: str) -> Iterator[Result]:
    """Yield the results in order. Read errors are collected, and raised as one error at the end."""

    def try_sample(sample: Sample) -> Result | So2netError:
        try:
            return function(sample)
        except (So2netError, OSError) as error:
            if is_resource_exhaustion(error):
                raise
            return So2netError(f"  {sample.name}: {getattr(error, 'strerror', None) or strip_http_advice(error)}")

    errors, use_threads = [], False
    with (
        ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool,
        track_progress(title, len(samples)) as report_progress,
    ):
        for start in range(0, len(samples), _CHUNK_SIZE):
            chunk, start_time = samples[start : start + _CHUNK_SIZE], time.perf_counter()
            results = list(pool.map(try_sample, chunk) if use_threads else map(try_sample, chunk))
            if not start:
                use_threads = time.perf_counter() - start_time > _MIN_THREADED_SECONDS * len(chunk)
            errors += [str(result) for result in results if isinstance(result, So2netError)]
            yield from (result for result in results if not isinstance(result, So2netError))
            report_progress(start + len(chunk), "")
    if errors:
        listing = "\n".join(errors[:_MAX_LISTED_ERRORS] + ["  ..."] * (len(errors) > _MAX_LISTED_ERRORS))
        raise So2netError(f"{len(errors)} of the images cannot be read. Fix or remove them:\n{listing}")
