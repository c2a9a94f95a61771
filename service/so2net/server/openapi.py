"""OpenAPI descriptions for the routes that parse their own query and body, built from the same pydantic models."""

import base64
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel

from so2net.bundle.registry import Registry
from so2net.io.encode import to_png
from so2net.io.upload import MediaType
from so2net.io.write import ANGLE_HEADER, UNROTATED_HEADER
from so2net.server.schemas import Error, ManyImages, OneImage
from so2net.tasks.queries import Query

BINARY = {"schema": {"type": "string", "format": "binary"}}
_JSON_IMAGES = {"oneOf": [OneImage.model_json_schema(), ManyImages.model_json_schema()]}

ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": Error, "description": description}
    for status, description in {
        400: "The body cannot be parsed.",
        401: "The API key is missing or invalid.",
        404: "The model does not exist.",
        408: "The upload stalled.",
        413: "The request exceeds a limit.",
        415: "The format is not supported.",
        422: "A parameter or an image is invalid or ambiguous.",
        503: "The service is overloaded. Try again after `Retry-After` seconds.",
    }.items()
}


def describe_image_request(query: type[Query], preferred_type: str = "application/json") -> dict[str, Any]:
    """`preferred_type` is listed first, as some code generators support only the first type."""
    schema = query.model_json_schema()
    parameters = [
        {
            "name": name,
            "in": "query",
            "required": name in schema.get("required", ()),
            "description": field.pop("description"),
            "schema": _remove_null(field),
            **({"example": field["examples"][0]} if name in schema.get("required", ()) else {}),
        }
        for name, field in schema["properties"].items()
    ]
    files = {"type": "object", "properties": {"file": {"type": "array", "items": BINARY["schema"]}}}
    content = {
        "application/json": {"schema": _JSON_IMAGES, "examples": _create_json_examples()},
        "multipart/form-data": {"schema": files},
        "application/octet-stream": BINARY,
        "text/csv": {"schema": {"type": "string"}, "example": ",".join(map(str, _draw_seven().ravel()))},
    }
    content = {preferred_type: content[preferred_type]} | content
    description = "JSON, an image file, `.npy`, CSV or a form. The leading bytes set the format, not the content type."
    return {"parameters": parameters, "requestBody": {"required": True, "description": description, "content": content}}


def describe_rotate_response() -> dict[str, Any]:
    """JSON is listed last, as a generated client parses every response as the first type that it supports."""
    headers = {
        "X-Rotation-Method": ("string", "`basis`, `interpolation`, or both for a mixed batch."),
        ANGLE_HEADER: ("number", "The degrees applied, for one image."),
        UNROTATED_HEADER: ("integer", "The number of images for which `theta=upright` found no angle."),
    }
    media_types = ", ".join(f"`{media_type.value}`" for media_type in MediaType)
    return {
        "description": f"The rotated images, as one of {media_types}.",
        "content": {"*/*": BINARY, "application/octet-stream": BINARY, "application/json": {"schema": _JSON_IMAGES}},
        "headers": {
            name: {"schema": {"type": json_type}, "description": text} for name, (json_type, text) in headers.items()
        },
    }


def describe_path_parameters(path: str, registry: Registry, **examples: str) -> dict[str, Any]:
    examples = {"model": registry.default or next(iter(registry.models)), **examples}
    used = {name: example for name, example in examples.items() if f"{{{name}}}" in path}
    common = {"in": "path", "required": True, "schema": {"type": "string"}}
    return {"parameters": [{"name": name, "example": example, **common} for name, example in used.items()]}


def inline_schema(model: type[BaseModel]) -> Any:
    """The model's schema with its references inlined, as they would break inside a larger document."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def resolve_references(node: Any) -> Any:
        if isinstance(node, dict) and "$ref" in node:
            return resolve_references(definitions[node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict):
            return {key: resolve_references(value) for key, value in node.items()}
        return [resolve_references(item) for item in node] if isinstance(node, list) else node

    return resolve_references(schema)


def _remove_null(field: dict[str, Any]) -> dict[str, Any]:
    """A query string has no null: the parameter is omitted instead."""
    schema: dict[str, Any] = field["anyOf"][0] if field.get("default", ...) is None else field
    return schema


def _draw_seven() -> np.typing.NDArray[np.uint8]:
    canvas = Image.new("L", (112, 112))
    ImageDraw.Draw(canvas).line([(28, 30), (82, 28), (50, 98)], fill=255, width=10, joint="curve")
    return np.asarray(canvas.reduce(4))


def _encode_seven_base64(quarter_turns: int = 0) -> str:
    return base64.b64encode(to_png(np.rot90(_draw_seven(), quarter_turns)[..., None])).decode()


def create_inference_example() -> dict[str, Any]:
    """An example that sends an image file, which every model accepts."""
    return {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": [_encode_seven_base64()]}]}


def _create_json_examples() -> dict[str, Any]:
    upright, rotated = ("data:image/png;base64," + _encode_seven_base64(quarter_turns) for quarter_turns in (0, 1))
    return {
        "data-url": {"summary": "A 7 rotated by 90°, as a data URL", "value": {"image": rotated}},
        "rows": {"summary": "A 7, as rows of numbers", "value": {"image": _draw_seven().tolist()}},
        "batch": {"summary": "Two images", "value": {"images": [upright, rotated]}},
    }
