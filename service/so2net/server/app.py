"""The FastAPI application."""

import contextlib
from collections.abc import AsyncIterator, Awaitable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from so2net.errors import IMAGE_HEADER, So2netError
from so2net.io.write import ANGLE_HEADER, UNROTATED_HEADER
from so2net.server.gateway import PUBLIC_PATHS, Gateway, create_error_response
from so2net.server.image_routes import create_image_router
from so2net.server.open_inference import create_open_inference_router
from so2net.server.playground import add_playground
from so2net.server.status import create_status_router
from so2net.server.worker import Worker


class App(FastAPI):
    def __init__(self, worker: Worker) -> None:
        super().__init__(
            title="so2net",
            summary="Recognizes small images at any rotation, and rotates them.",
            version=version("so2net"),
            servers=[{"url": "."}],  # Relative to openapi.json, which keeps a reverse proxy's path prefix.
            docs_url=None,
            redoc_url=None,
            lifespan=self._manage_lifespan,
            generate_unique_id_function=lambda route: route.name,
            # Checking whether OpenTelemetry is configured would add 10% to every request.
            telemetry={"tracing": False, "metrics": False, "logs": False},
        )
        self._worker = worker
        image_router = create_image_router(worker)
        self._direct_endpoints = {
            route.path: route.endpoint for route in image_router.routes if isinstance(route, APIRoute)
        }
        for router in image_router, create_status_router(worker), create_open_inference_router(worker):
            self.include_router(router)
        add_playground(self)
        for error_type in So2netError, HTTPException, ClientDisconnect:
            self.add_exception_handler(error_type, create_error_response)

    def build_middleware_stack(self) -> ASGIApp:
        gateway = Gateway(super().build_middleware_stack(), self._worker, self._direct_endpoints)
        if not (origins := self._worker.settings.cors_origins):
            return gateway
        exposed = ["X-Model-Version", "X-Rotation-Method", "Retry-After", ANGLE_HEADER, UNROTATED_HEADER, IMAGE_HEADER]
        return CORSMiddleware(gateway, origins, ["GET", "POST"], allow_headers=["*"], expose_headers=exposed)

    def build_asgi_app(self) -> ASGIApp:
        """The middleware stack for our own server, without FastAPI's entry point, which only sets `scope["app"]`."""
        stack = self.middleware_stack = self.build_middleware_stack()

        def call_stack(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            scope["app"] = self
            return stack(scope, receive, send)

        return call_stack

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        if self._worker.settings.api_key:
            document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            for path in document["paths"].keys() - PUBLIC_PATHS:
                for operation in document["paths"][path].values():
                    operation["security"] = [{"key": []}]
        return document

    @contextlib.asynccontextmanager
    async def _manage_lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        yield
        self._worker.executor.close()
