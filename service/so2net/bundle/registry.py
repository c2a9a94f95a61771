"""The registry of loaded models."""

from collections.abc import Collection, Iterable
from typing import Any

from so2net.errors import BadInputError, UnknownModelError
from so2net.runtime.model import Model
from so2net.tasks.queries import Query, parse_query
from so2net.tasks.registry import create_operation

DEFAULT_MODEL = "mnist"
_MAX_CACHED_OPERATIONS = 1024


def choose_default(names: Collection[str], requested: str | None = None) -> str | None:
    if requested is not None and requested not in names:
        raise UnknownModelError(f"The default model {requested!r} is not among the models: {', '.join(names)}.")
    only_name = next(iter(names)) if len(names) == 1 else None
    return requested or (DEFAULT_MODEL if DEFAULT_MODEL in names else only_name)


class Registry:
    """A reload builds a new registry, so every cache that depends on the models belongs here."""

    def __init__(self, models: Iterable[Model[Any]], default: str | None) -> None:
        self.models, self.default = {model.name: model for model in models}, default
        self._operations: dict[tuple[type, bytes], Any] = {}

    def get_model(self, name: str | None) -> Model[Any]:
        name, model_names = self.default if name is None else name, ", ".join(self.models)
        if name is None:
            raise BadInputError(f"Several models are loaded. Choose one with ?model=: {model_names}.")
        if name not in self.models:
            raise UnknownModelError(f"There is no model {name[:100]!r}. The models are: {model_names}.")
        return self.models[name]

    def get_operation(self, schema: type[Query], query_string: bytes) -> Any:
        """Requests with the same query string get the same operation, and so can share a batch."""
        if (operation := self._operations.get((schema, query_string))) is None:
            query = parse_query(schema, query_string)
            if len(self._operations) >= _MAX_CACHED_OPERATIONS:
                self._operations.clear()
            operation = self._operations[schema, query_string] = create_operation(self.get_model(query.model), query)
        return operation
