"""A worker's state, and the steps that all image routes share: receive, parse and run."""

import functools
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any, Self

from starlette.requests import Request

from so2net.bundle.registry import Registry
from so2net.bundle.snapshot import Snapshot
from so2net.errors import So2netError
from so2net.execution.admission import SMALL_BODY_BYTES, Budget, Permit
from so2net.execution.executor import Executor, Lane
from so2net.execution.jobs import Encoder
from so2net.execution.operation import Operation
from so2net.io.files import load_decoders
from so2net.io.limits import MIB
from so2net.io.upload import Upload, estimate_buffered_bytes
from so2net.runtime.cpus import MAX_THREADS, count_usable_cpus, count_workers
from so2net.runtime.device import count_gpus, load_model
from so2net.runtime.model import Model
from so2net.server.metrics import Metrics, Slots, allocate_counters
from so2net.server.transfer import cancel_on_disconnect, decompress_body, receive_body
from so2net.settings import Settings

PERMIT = "so2net.permit"
# One image as JSON floats is half of this, and parses in microseconds.
_MAX_INLINE_PARSE_BYTES = 32 * 1024
# Parsing text takes 14 times its size in memory, so bodies above this are parsed one at a time.
_LARGE_BODY_BYTES = 4 * MIB

logger = logging.getLogger("so2net")


class Worker:
    """Serves no model until `load_models` and `swap_models` have been called."""

    def __init__(self, settings: Settings, metrics: Metrics, index: int, gpu_count: int) -> None:
        self.settings, self.limits, self.metrics = settings, settings.to_limits(), metrics
        self._gpu, self._logs_providers = index % gpu_count if gpu_count else None, index < max(gpu_count, 1)
        self.registry = self._next_registry = Registry([], None)
        self._next_slots = metrics.slots
        load_decoders()
        cpu_count = count_usable_cpus()
        cpus_per_worker = math.ceil(cpu_count / count_workers(settings.workers, gpu_count))
        # Single images are spread over the workers, so more fast threads than `cpus_per_worker` would gain nothing.
        fast_threads, slow_threads = min(cpus_per_worker, MAX_THREADS), min(max(cpu_count, 2), MAX_THREADS)
        self.executor = Executor(fast_threads, slow_threads, metrics.set_job_counts)
        self.budget = Budget(settings.max_requests, int(settings.max_held_mib * MIB), metrics.record_load)

    @classmethod
    def create_standalone(cls, settings: Settings) -> Self:
        """A worker with no supervisor, for running under another server such as Ray."""
        snapshot = Snapshot.load(settings.models_directory, settings.default_model)
        gpu_count = count_gpus(settings.device, snapshot.bundles.values())
        worker = cls(settings, Metrics(allocate_counters(1), 0), 0, gpu_count)
        if failures := worker.load_models(snapshot, Slots().add_models(snapshot)):
            raise So2netError(next(iter(failures.values())))
        worker.swap_models()
        return worker

    def load_models(self, snapshot: Snapshot, slots: Slots) -> dict[str, str]:
        """Builds the next registry while the current one serves. Returns the error of each model that failed."""
        registries = self.registry, self._next_registry
        cache = {(model.name, model.version): model for registry in registries for model in registry.models.values()}
        models, failures = list[Model[Any]](), {}
        for name, bundle in snapshot.bundles.items():
            try:
                model = cache.get((name, bundle.version)) or load_model(bundle, self._gpu)
            except So2netError as error:
                failures[name] = str(error)
            else:
                model.bundle = bundle.drop_graphs()
                models.append(model)
        self._next_registry, self._next_slots = Registry(models, snapshot.default), slots
        return failures

    def swap_models(self) -> None:
        """Requests in progress finish with the previous models, which are then freed."""
        self.metrics.slots = self._next_slots
        for model in self._next_registry.models.values():
            model.on_classified = self.metrics.create_batch_counter(model.name, model.manifest.labels)
            if self._logs_providers and model is not self.registry.models.get(model.name):
                suffix = f", with these nodes on the CPU: {', '.join(model.cpu_nodes)}" if model.cpu_nodes else ""
                logger.info("Model %s runs on %s%s", model.name, model.provider, suffix)
        self.registry = self._next_registry

    async def receive_upload[Output](
        self, request: Request, model: Model[Any], parse: Callable[[bytes], Output]
    ) -> Output:
        permit: Permit = request.scope[PERMIT]
        body, encoding = await receive_body(request, permit, self.limits, self.settings.stall_seconds)
        permit.acquire()
        if encoding:
            decompress = functools.partial(decompress_body, body, encoding, self.limits)
            body = await self.executor.call_in_thread(decompress, model.name, Lane.LARGE, permit)
        if len(body) <= _MAX_INLINE_PARSE_BYTES:
            return parse(body)
        permit.reserve_bytes(len(body))
        lane = Lane.LARGE if len(body) > _LARGE_BODY_BYTES else Lane.SLOW if len(body) > SMALL_BODY_BYTES else Lane.FAST
        return await self.executor.call_in_thread(functools.partial(parse, body), model.name, lane, permit)

    def run[Result, Output](
        self,
        request: Request,
        operation: Operation[Result],
        upload: Upload,
        encode: Encoder[Result, Output],
        response_bytes: int,
    ) -> Awaitable[list[Output]]:
        permit: Permit = request.scope[PERMIT]
        if (lane := self.executor.choose_lane(operation, upload)) is Lane.INLINE:
            return self.executor.run_inline(operation, upload, encode)
        decoded_bytes = sum(map(estimate_buffered_bytes, upload.sources))
        permit.reserve_bytes(max(permit.buffered_bytes, decoded_bytes) + response_bytes)
        return cancel_on_disconnect(request, self.executor.run_in_threads(operation, upload, encode, lane, permit))
