"""The process of `so2net serve`. It starts the workers, replaces dead ones, and keeps their models in sync."""

import contextlib
import logging
import logging.config
import multiprocessing
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait

from so2net.bundle.snapshot import Snapshot, Watcher
from so2net.errors import So2netError
from so2net.runtime.cpus import count_workers
from so2net.runtime.device import count_gpus
from so2net.server.listener import open_listener, stop_new_connections
from so2net.server.memory import schedule_heap_trim
from so2net.server.metrics import Metrics, Slots, allocate_counters
from so2net.server.worker_process import LOGGING, ControlMessage, Failures, run_worker
from so2net.settings import Settings

# In seconds. A worker that does not reply in time is considered hung, and is replaced.
_PING_TIMEOUT, _LOAD_TIMEOUT = 10, 300
_TICK_SECONDS = 0.1
# The time that a worker gets to exit, in addition to `shutdown_seconds`.
_EXIT_GRACE_SECONDS = 3

logger = logging.getLogger("so2net")


def serve(settings: Settings) -> None:
    logging.config.dictConfig(LOGGING)
    Supervisor(settings).run()


class _WorkerProcess:
    def __init__(self, *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=run_worker, args=(child_pipe, *arguments))
        self.process.start()
        child_pipe.close()

    def send_message(self, message: ControlMessage) -> Failures | None:
        """Returns the worker's reply, or None if it has died."""
        with contextlib.suppress(OSError, EOFError):
            self._pipe.send(message)
            failures: Failures = self._pipe.recv()
            return failures
        return None

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._is_stopping, self._is_reload_requested = settings, False, False
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_is_reload_requested", True))
        self._watcher = Watcher(settings.models_directory) if settings.watch else None
        # Load the models here first, so that an error is reported once and not by every worker.
        self._snapshot = Snapshot.load(settings.models_directory, settings.default_model)
        self._gpu_count = count_gpus(settings.device, self._snapshot.bundles.values())
        self._worker_count = count_workers(settings.workers, self._gpu_count)
        self._counters = allocate_counters(self._worker_count + 1)
        self._metrics = Metrics(self._counters, self._worker_count)
        self._metrics.slots = Slots().add_models(self._snapshot)
        self._workers: dict[int, _WorkerProcess] = {}
        self._message_pool = ThreadPoolExecutor(self._worker_count)

    def run(self) -> None:
        if self._settings.metrics_port:
            self._metrics.start_server(self._settings.host, self._settings.metrics_port)
        for name in signal.Signals.__members__.keys() & {"SIGINT", "SIGTERM", "SIGBREAK"}:
            signal.signal(signal.Signals[name], lambda *_: setattr(self, "_is_stopping", True))
        listener = open_listener(self._settings.host, self._settings.port)
        try:
            if error := self._start_missing_workers(listener):
                raise So2netError(error)
            while not self._is_stopping:
                if self._is_reload_requested or (self._watcher and self._watcher.has_changed()):
                    self._is_reload_requested = False
                    self._reload_models()
                self._broadcast("ping", _PING_TIMEOUT)
                if error := self._start_missing_workers(listener):
                    logger.error("%s Retrying.", error)
                time.sleep(2 * _TICK_SECONDS)
        finally:
            self._stop_workers(listener)

    def _start_missing_workers(self, listener: socket.socket) -> str | None:
        """Starts any missing workers. Returns the reason if one fails to start."""
        missing = [] if self._is_stopping else sorted(set(range(self._worker_count)) - self._workers.keys())
        for index in missing:
            self._workers[index] = _WorkerProcess(self._settings, listener, self._counters, index, self._gpu_count)
        replies = self._broadcast((self._snapshot, self._metrics.slots), _LOAD_TIMEOUT, missing)
        error = None
        for index, failures in replies.items():
            if failures:
                self._workers.pop(index).kill()
                error = next(iter(failures.values()))
        return error or ("A worker exited during startup." if None in replies.values() else None)

    def _broadcast(
        self, message: ControlMessage, timeout: float, indices: list[int] | None = None
    ) -> dict[int, Failures | None]:
        """Sends `message` to the workers in parallel, and kills those that do not reply within `timeout` seconds."""
        indices = list(self._workers) if indices is None else indices
        pending = {index: self._message_pool.submit(self._workers[index].send_message, message) for index in indices}
        # Count ticks and not seconds, as the clock keeps running while a container is paused.
        for _ in range(round(timeout / _TICK_SECONDS)):
            if self._is_stopping or not wait(pending.values(), _TICK_SECONDS).not_done:
                break
        if self._is_stopping:
            return {}
        replies = {index: future.result() if future.done() else None for index, future in pending.items()}
        for index in (index for index, reply in replies.items() if reply is None):
            worker = self._workers.pop(index)
            worker.kill()
            logger.warning("Worker %s died or hung, with exit code %s", worker.process.pid, worker.process.exitcode)
        return replies

    def _reload_models(self) -> None:
        """No worker serves a new version until every one has loaded it and run it."""
        snapshot, errors = self._snapshot.reload(self._settings.models_directory)
        while not self._is_stopping:
            changed = {name for name, _ in snapshot.versions.items() - self._snapshot.versions.items()}
            slots = self._metrics.slots.add_models(snapshot)
            replies = self._broadcast((snapshot, slots), _LOAD_TIMEOUT).values()
            failures = {name: reason for reply in replies for name, reason in (reply or {}).items()}
            if None in replies or not replies:
                failures = {name: f"A worker exited while loading {name}." for name in changed} | failures
            if not failures:
                self._broadcast("swap", _PING_TIMEOUT)
                schedule_heap_trim()
                self._snapshot, self._metrics.slots = snapshot, slots
                for error in errors:
                    logger.error("Not reloaded: %s", error)
                self._metrics.count_reload(has_failed=bool(errors))
                logger.info("Reloaded. Serving %s", ", ".join(map(" ".join, snapshot.versions.items())))
                return
            errors += failures.values()
            snapshot = snapshot.revert_bundles(failures, self._snapshot)

    def _stop_workers(self, listener: socket.socket) -> None:
        with listener, contextlib.suppress(OSError):  # Some sandboxes have no packet filters.
            stop_new_connections(listener)
        for worker in self._workers.values():
            worker.process.terminate()
        deadline = time.monotonic() + self._settings.shutdown_seconds + _EXIT_GRACE_SECONDS
        for worker in self._workers.values():
            worker.process.join(max(deadline - time.monotonic(), 0))
            worker.kill()
