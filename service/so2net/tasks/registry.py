"""Finds a bundle's task. The task NAME is the package `so2net.tasks.NAME`, with the modules `manifest` and `task`."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from so2net.bundle.storage import Bundle
from so2net.errors import So2netError
from so2net.execution.operation import Operation
from so2net.runtime.model import Model
from so2net.tasks.queries import Query


@dataclass(frozen=True)
class Task:
    model_type: type[Model[Any]]
    operations: Mapping[type[Query], Callable[[Any, Any], Operation[Any]]]
    """For each supported route's query type, a function that takes the model and the query."""


def create_model(bundle: Bundle, gpu: int | None = None) -> Model[Any]:
    return _get_task(bundle.manifest.task).model_type(bundle, gpu)


def create_operation(model: Model[Any], query: Query) -> Operation[Any]:
    operations = _get_task(model.manifest.task).operations
    if type(query) not in operations:
        routes = " or ".join(query_type.route for query_type in operations)
        raise So2netError(f"{model.name} is a {model.manifest.task} model, which has no {query.route}. Use {routes}.")
    return operations[type(query)](model, query)


def _get_task(name: str) -> Task:
    task: Task = importlib.import_module(f"so2net.tasks.{name}.task").TASK
    return task
