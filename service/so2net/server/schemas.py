"""Request and response schemas. The class names are public: generated clients take them from `openapi.json`."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from so2net.preprocessing.settings import Normalization
from so2net.tasks.classification.predictions import Prediction
from so2net.tasks.detection.detections import Detection

JsonImage = Annotated[
    list[list[float]] | list[float] | list[list[list[float]]] | str,
    Field(description="Rows of numbers, a flat list, rows of RGB or RGBA pixels, or an image file in base64."),
]


class OneImage(BaseModel):
    model_config = ConfigDict(extra="forbid")

    image: JsonImage


class ManyImages(BaseModel):
    model_config = ConfigDict(extra="forbid")

    images: list[JsonImage] = Field(min_length=1)


class OneAnswer(Prediction):
    model: str


class BatchAnswer(BaseModel):
    model: str
    predictions: list[Prediction]


class OneDetection(Detection):
    model: str


class BatchDetections(BaseModel):
    model: str
    predictions: list[Detection]


class Error(BaseModel):
    error: str = Field(description="The cause of the error, and how to correct the request.")


class ModelInfo(BaseModel):
    name: str
    version: str = Field(description="A short checksum of its bundle, as in the header `X-Model-Version`.")
    description: str
    labels: list[str]
    sizes: list[int] = Field(description="The input size, and half of it, which uses the coupled graph if any.")
    channels: int
    upright: bool = Field(False, description="Whether it returns angles, and accepts `max_tilt` and `theta=upright`.")
    twins: tuple[int, int] | None = Field(None, description="The indices in `labels` of a 180° class pair.")
    examples: int = Field(description="The number of images at `/models/{model}/examples/{number}`.")
    normalization: Normalization | None = None
    scores: dict[str, float]
    provider: str = Field(description="The onnxruntime provider that runs the model.")
    cpu_nodes: list[str] = Field(description="The graph nodes that fall back from the GPU to the CPU.")


class Models(BaseModel):
    default: str | None
    models: list[ModelInfo]
