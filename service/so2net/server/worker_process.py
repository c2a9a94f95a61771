"""A worker process: uvicorn runs in the main thread, and another thread handles the supervisor's control messages."""

import contextlib
import gc
import logging.config
import os
import signal
import socket
import sys
import threading
import time
import warnings
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Literal

import cv2
import uvicorn
from PIL import Image
from starlette.types import ASGIApp
from uvicorn.config import LOGGING_CONFIG

from so2net.bundle.snapshot import Snapshot
from so2net.server.memory import schedule_heap_trim
from so2net.server.metrics import Counters, Metrics, Slots
from so2net.settings import Settings

if TYPE_CHECKING:
    from so2net.server.worker import Worker

# Load a snapshot, swap to the one last loaded, or only reply.
type ControlMessage = tuple[Snapshot, Slots] | Literal["swap", "ping"]
# The error message of each model that failed to load, by model name.
type Failures = dict[str, str]

LOGGING: dict[str, Any] = {
    **LOGGING_CONFIG,
    "loggers": {**LOGGING_CONFIG["loggers"], "so2net": {"handlers": ["default"], "level": "INFO"}},
}


def run_worker(
    pipe: Connection, settings: Settings, listener: socket.socket, counters: Counters, index: int, gpu_count: int
) -> None:
    # A terminal sends these to every process. Only the supervisor handles them.
    for name in signal.Signals.__members__.keys() & {"SIGHUP", "SIGINT"}:
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    # Imported here, as the supervisor does not need them and starts faster without them.
    from so2net.server.app import App
    from so2net.server.worker import Worker

    logging.config.dictConfig(LOGGING)
    worker = Worker(settings, Metrics(counters, index), index, gpu_count)
    try:
        failures = worker.load_models(*pipe.recv())
        pipe.send(failures)
    except EOFError, OSError:
        return
    if failures:
        return
    worker.swap_models()
    server = uvicorn.Server(create_server_config(App(worker).build_asgi_app(), settings))
    threading.Thread(target=_handle_control_messages, args=(pipe, worker, server), daemon=True).start()
    tune_process()
    server.run([listener])


def create_server_config(app: ASGIApp, settings: Settings) -> uvicorn.Config:
    from so2net.server.protocol import FastHttpProtocol  # The supervisor does not need it.

    class ConfiguredProtocol(FastHttpProtocol):
        stall_seconds, shutdown_seconds = settings.stall_seconds, settings.shutdown_seconds

    return uvicorn.Config(
        app,
        interface="asgi3",
        http=ConfiguredProtocol,
        ws="none",
        # uvicorn only tests `workers > 1`. On Windows it then duplicates the listener and avoids the Proactor loop,
        # which binds a socket to one process permanently. The replacement of a single worker needs that too.
        workers=2,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # Longer than a load balancer's typical 60, so that the balancer closes first.
        # On SIGTERM, keep-alive connections are told to close before they are closed, so none loses a request.
        timeout_lame_duck=0.5,  # type: ignore[arg-type]
    )


def _handle_control_messages(pipe: Connection, worker: Worker, server: uvicorn.Server) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            if (message := pipe.recv()) == "swap":
                worker.swap_models()
                schedule_heap_trim()
            pipe.send(worker.load_models(*message) if isinstance(message, tuple) else {})
    # The supervisor was killed. Exit, or this process would keep the port bound.
    server.should_exit = True
    time.sleep(worker.settings.shutdown_seconds + 1)
    os._exit(1)


def tune_process() -> None:
    cv2.setNumThreads(1)  # The workers already have a core each.
    # The operator cannot act on warnings about clients' files.
    warnings.filterwarnings("ignore", module=Image.__package__ or "")
    sys.setswitchinterval(0.001)  # Bulk work must release the GIL to small requests quickly.
    gc.collect()
    gc.freeze()  # Collections would otherwise traverse every object created at startup.
    gc.set_threshold(20_000)
