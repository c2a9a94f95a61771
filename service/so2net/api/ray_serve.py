"""The same application on Ray Serve: `serve run so2net.api.ray_serve:application replicas=2`."""

import os

from ray import serve
from starlette.middleware import Middleware
from starlette.types import ASGIApp

from so2net.server.transfer import BodyLimiter
from so2net.settings import read_settings


def create_proxy_middleware() -> list[Middleware]:
    """Ray's proxy calls this at startup. It buffers each body without backpressure, so no replica can bound that."""
    return [Middleware(BodyLimiter, max_bytes=read_settings().to_limits().body_bytes)]


def application(arguments: dict[str, str]) -> serve.Application:
    """Reads the `SO2NET_*` variables in the launching process. `gpus` is the GPU fraction per replica."""
    settings = read_settings()
    # `serve run` starts a local cluster after this call, and the cluster's proxy inherits the variable.
    os.environ.setdefault("RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH", f"{__name__}.create_proxy_middleware")

    def build_app() -> ASGIApp:
        # Imported here, as the proxy imports this module too and needs none of them.
        from so2net.server.app import App
        from so2net.server.worker import Worker
        from so2net.server.worker_process import tune_process

        app = App(Worker.create_standalone(settings))
        tune_process()
        return app

    @serve.deployment(
        name="so2net",
        num_replicas=int(arguments.get("replicas", 2)),
        max_ongoing_requests=settings.max_requests,
        max_queued_requests=settings.max_requests,
        backpressure_config={"retry_after_s": 1},
        ray_actor_options={"num_cpus": 1, "num_gpus": float(arguments.get("gpus", 0))},
    )
    @serve.ingress(build_app)
    class Replica:
        pass

    bound_application: serve.Application = Replica.bind()  # type: ignore[attr-defined]
    return bound_application
