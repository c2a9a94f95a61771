"""Prometheus metrics, aggregated over all workers.

Each process writes its own record in shared memory, and a scrape sums the records. prometheus-client's multiprocess
mode needs files for that, and its locks and lookups would take a fifth of a small request's time.
"""

import bisect
import ctypes
import itertools
import logging
import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from so2net.bundle.snapshot import Snapshot
from so2net.errors import So2netError
from so2net.execution.executor import Lane
from so2net.types import Array

type Counters = ctypes.Array[ctypes.c_double]

ROUTES = "/classify", "/detect", "/rotate", "/v2/infer", "other"
LANES = Lane.FAST, Lane.SLOW, Lane.LARGE
LATENCY_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
MAX_MODELS, MAX_LABELS = 1000, 60_000

# A histogram has a count for each bucket, one for +Inf, and the sum.
_RECORD = np.dtype(
    [
        ("load", float, 2),  # requests, buffered bytes
        ("reloads", float, 2),  # ok, failed
        ("jobs", float, (len(LANES), 2)),  # running, queued
        ("requests", float, (len(ROUTES), 600)),  # by HTTP status
        ("latencies", float, (len(ROUTES), len(LATENCY_BUCKETS) + 2)),
        # The last slot of these two takes the counts of models that have no slot, and is not reported.
        ("batches", float, (MAX_MODELS + 1, len(BATCH_BUCKETS) + 2)),
        ("predictions", float, MAX_LABELS + 1),
    ]
)

logger = logging.getLogger("so2net")


def allocate_counters(process_count: int) -> Counters:
    """Shared memory with no file to delete. It is allocated eagerly, so a disk that fills later cannot affect it."""
    return multiprocessing.RawArray(ctypes.c_double, process_count * _RECORD.itemsize // 8)


@dataclass(frozen=True)
class Slots:
    """The index of each model's and label's counters. Slots are never reused, so counts outlive a reload."""

    batches: dict[str, int] = field(default_factory=dict)
    predictions: dict[tuple[str, str], int] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    def add_models(self, snapshot: Snapshot) -> Slots:
        batches, predictions = dict(self.batches), dict(self.predictions)
        for name, bundle in snapshot.bundles.items():
            keys = [(name, label) for label in bundle.manifest.labels if (name, label) not in predictions]
            if len(batches.keys() | {name}) > MAX_MODELS or len(predictions) + len(keys) > MAX_LABELS:
                logger.warning("The metrics have no free slots for the new labels of %s until a restart", name)
                continue
            batches.setdefault(name, len(batches))
            for key in keys:
                predictions.setdefault(key, len(predictions))
        return Slots(batches, predictions, snapshot.versions)


class Metrics:
    """A prometheus-client collector that writes the record `process_index` of `counters`, and reads all of them."""

    def __init__(self, counters: Counters, process_index: int) -> None:
        self.slots, self._records, self._lock = Slots(), np.frombuffer(counters, _RECORD), threading.Lock()
        self._record = record = self._records[process_index]
        # A replacement worker resets its predecessor's gauges, and keeps the counters, which must never decrease.
        record["load"] = record["jobs"] = 0
        # A memoryview is much faster than an array for single elements.
        self._load = record["load"].data
        self._jobs = {lane: record["jobs"][index].data for index, lane in enumerate(LANES)}
        self._routes = {
            route: (record["requests"][index].data, record["latencies"][index].data)
            for index, route in enumerate(ROUTES)
        }

    def count_request(self, route: str, status: int, seconds: float) -> None:
        statuses, histogram = self._routes[route]
        statuses[status] += 1
        histogram[bisect.bisect_left(LATENCY_BUCKETS, seconds)] += 1
        histogram[-1] += seconds

    def count_reload(self, *, has_failed: bool) -> None:
        self._record["reloads"][int(has_failed)] += 1

    def record_load(self, request_count: int, buffered_bytes: int) -> None:
        self._load[0], self._load[1] = request_count, buffered_bytes

    def set_job_counts(self, lane: Lane, running_count: int, queued_count: int) -> None:
        self._jobs[lane][0], self._jobs[lane][1] = running_count, queued_count

    def create_batch_counter(self, model: str, labels: list[str]) -> Callable[[list[int]], None]:
        """Returns a thread-safe function that takes the predicted class index of each image in a batch."""
        histogram = self._record["batches"][self.slots.batches.get(model, -1)].data
        predictions = self._record["predictions"].data
        slots = [self.slots.predictions.get((model, label), -1) for label in labels]

        def count_batch(class_indices: list[int]) -> None:
            with self._lock:
                histogram[bisect.bisect_left(BATCH_BUCKETS, len(class_indices))] += 1
                histogram[-1] += len(class_indices)
                for index in class_indices:
                    predictions[slots[index]] += 1

        return count_batch

    def collect(self) -> Iterator[Metric]:
        slots, totals = self.slots, {name: self._records[name].sum(axis=0) for name in _RECORD.names or ()}
        requests = CounterMetricFamily("so2net_requests", "Completed requests.", labels=["route", "status"])
        for index, status in np.argwhere(totals["requests"]):
            requests.add_metric([ROUTES[index], str(status)], totals["requests"][index, status])
        predictions = CounterMetricFamily("so2net_predictions", "Images by label.", labels=["model", "label"])
        for key, slot in slots.predictions.items():
            predictions.add_metric(key, totals["predictions"][slot])
        reloads = CounterMetricFamily("so2net_reloads", "Reloads of the models directory.", labels=["result"])
        for result, count in zip(("ok", "failed"), totals["reloads"], strict=True):
            reloads.add_metric([result], count)
        versions = GaugeMetricFamily("so2net_model_info", "The bundles being served.", labels=["model", "version"])
        for key in slots.versions.items():
            versions.add_metric(key, 1)
        jobs = GaugeMetricFamily("so2net_jobs", "Jobs in the executor's thread lanes.", labels=["lane", "state"])
        for key, count in zip(itertools.product(LANES, ("running", "queued")), totals["jobs"].flat, strict=True):
            jobs.add_metric(key, count)
        latencies = HistogramMetricFamily("so2net_request_seconds", "Request latency.", labels=["route"])
        _add_histograms(latencies, ROUTES, LATENCY_BUCKETS, totals["latencies"])
        batches = HistogramMetricFamily("so2net_batch_size", "Images per classified batch.", labels=["model"])
        _add_histograms(batches, slots.batches, BATCH_BUCKETS, totals["batches"])
        yield from (requests, predictions, reloads, versions, jobs, latencies, batches)
        yield GaugeMetricFamily("so2net_queue_depth", "Admitted requests in progress.", totals["load"][0])
        yield GaugeMetricFamily("so2net_held_bytes", "Decoded bytes buffered for large requests.", totals["load"][1])

    def start_server(self, host: str, port: int) -> None:
        """Serves the metrics on a separate port, from a thread."""
        registry = CollectorRegistry()
        registry.register(self)
        try:
            start_http_server(port, host, registry)
        except OSError as error:
            raise So2netError(f"The metrics cannot be served on port {port}: {error.strerror}.") from error


def _add_histograms(family: HistogramMetricFamily, keys: Iterable[str], buckets: Sequence[float], rows: Array) -> None:
    bounds = [*(str(float(bound)) for bound in buckets), "+Inf"]
    for key, row in zip(keys, rows, strict=False):
        family.add_metric([key], list(zip(bounds, row[:-1].cumsum(), strict=True)), row[-1])
