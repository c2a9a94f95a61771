"""The routes that describe the service: its models, its health and its metrics."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from so2net.bundle.storage import BASIS_IMAGE
from so2net.errors import UnknownModelError
from so2net.server.openapi import BINARY, ERRORS, describe_path_parameters
from so2net.server.schemas import ModelInfo, Models
from so2net.server.worker import Worker


def create_status_router(worker: Worker) -> APIRouter:
    router = APIRouter(tags=["Status"])

    @router.get("/models", name="models", responses={401: ERRORS[401]})
    async def list_models() -> Models:
        """The models, with the execution provider of each."""
        registry = worker.registry
        model_infos = [
            ModelInfo(
                name=model.name,
                version=model.version,
                sizes=list(model.sides),
                examples=len(model.bundle.examples),
                provider=model.provider,
                cpu_nodes=model.cpu_nodes,
                **model.manifest.model_dump(include=set(ModelInfo.model_fields)),
            )
            for model in registry.models.values()
        ]
        return Models(default=registry.default, models=model_infos)

    @router.get(
        "/models/{model}/basis.png",
        name="basis",
        response_class=Response,
        responses={200: {"content": {"image/png": BINARY}}, 401: ERRORS[401], 404: ERRORS[404]},
    )
    def get_basis_image(model: Annotated[str, Path(examples=list(worker.registry.models))]) -> Response:
        """An image of the model's learned basis."""
        return Response(worker.registry.get_model(model).bundle.read(BASIS_IMAGE), media_type="image/png")

    @router.get(
        "/models/{model}/examples/{number}",
        name="example",
        response_class=Response,
        responses={200: {"content": {"application/octet-stream": BINARY}}, 401: ERRORS[401], 404: ERRORS[404]},
        openapi_extra=describe_path_parameters("{model}/{number}", worker.registry, number="0"),
    )
    def get_example_image(request: Request) -> Response:
        """An example image from the model's bundle. `number` starts at 0."""
        examples = worker.registry.get_model(request.path_params["model"]).bundle.examples
        content = {str(index): image for index, image in enumerate(examples)}.get(request.path_params["number"])
        if content is None:
            raise UnknownModelError(f"Unknown example number. The model has {len(examples)} examples.")
        return Response(content, media_type="application/octet-stream", headers={"X-Content-Type-Options": "nosniff"})

    @router.get("/healthz", name="health")
    async def get_liveness() -> dict[str, str]:
        """The worker is alive."""
        return {"status": "ok"}

    @router.get("/readyz", name="readiness")
    async def get_readiness() -> dict[str, str]:
        """Every model is loaded and has run. A worker serves no request before that."""
        return {"status": "ready"}

    @router.get("/metrics", name="metrics", response_class=PlainTextResponse, responses={401: ERRORS[401]})
    async def get_metrics() -> Response:
        """Prometheus metrics, summed over all workers."""
        return Response(generate_latest(worker.metrics), media_type=CONTENT_TYPE_LATEST)

    return router
