"""The part of a bundle's manifest that all tasks share."""

import importlib
from typing import Any

from pydantic import BaseModel, Field

from so2net.io.pixels import MAX_CHANNELS

FORMAT_VERSION = 2


class ManifestHeader(BaseModel):
    """The fields that decide how the rest is read."""

    format_version: int
    task: str = Field("classification", pattern=r"^[a-z_]+$")
    """The name of a package in `so2net.tasks`."""


class Manifest(ManifestHeader):
    description: str
    labels: list[str] = Field(min_length=1)
    channels: int = Field(ge=1, le=MAX_CHANNELS)
    graphs: dict[str, list[str]]
    """The names of each graph's outputs, in order."""
    inputs: dict[str, list[str]] = {}
    """The names of each graph's inputs, in order. Bundles that lack them gain them from `so2net export`."""
    seed: int
    recipe: dict[str, Any]
    scores: dict[str, float] = {}
    checksums: dict[str, str] = {}
    """SHA-256, by file name."""


def find_manifest_type(task: str) -> type[Manifest]:
    """Raises `ModuleNotFoundError` for an unknown task."""
    manifest_type: type[Manifest] = importlib.import_module(f"so2net.tasks.{task}.manifest").MANIFEST_TYPE
    return manifest_type
