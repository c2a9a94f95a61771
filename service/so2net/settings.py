"""The service's settings. Each is a `SO2NET_*` variable, and the most common are also flags of `so2net serve`."""

import difflib
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from so2net.bundle.storage import get_shipped_directory
from so2net.errors import So2netError, format_validation_error
from so2net.io.limits import MIB, Limits

ENV_PREFIX = "SO2NET_"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    workers: PositiveInt | None = None
    models: Path | None = None
    default_model: str | None = None
    watch: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"

    api_key: SecretStr | None = None
    cors_origins: Annotated[list[str], NoDecode] = []
    access_log: bool = False
    metrics_port: int | None = Field(None, ge=1, le=65535)

    max_body_mib: PositiveFloat = Limits.body_bytes / MIB
    max_json_mib: PositiveFloat = Limits.json_bytes / MIB
    max_images: PositiveInt = Limits.images
    max_megapixels: float = Field(Limits.image_pixels / 1e6, gt=0, le=175)  # Pillow's own limit.
    max_requests: PositiveInt = 512
    max_held_mib: PositiveFloat = 512
    stall_seconds: PositiveFloat = 15
    shutdown_seconds: PositiveFloat = 20

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split_origins(cls, origins: Any) -> Any:
        if not isinstance(origins, str):
            return origins
        return [origin.rstrip("/") for origin in origins.replace(",", " ").split()]

    @property
    def models_directory(self) -> Path:
        return self.models or get_shipped_directory()

    def to_limits(self) -> Limits:
        body_bytes, json_bytes = int(self.max_body_mib * MIB), int(self.max_json_mib * MIB)
        return Limits(body_bytes, json_bytes, self.max_images, int(self.max_megapixels * 1e6))


def read_settings(**flags: Any) -> Settings:
    """Flags that are not None override variables. A misspelled variable is an error: it could be the API key."""
    valid_names = [ENV_PREFIX + name.upper() for name in (*Settings.model_fields, "data")]
    for name in map(str.upper, os.environ):
        if name.startswith(ENV_PREFIX) and name not in valid_names:
            suggestion = difflib.get_close_matches(name, valid_names, n=1, cutoff=0)[0]
            raise So2netError(f"{name} is not a setting. Did you mean {suggestion}?")
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        raise So2netError(f"A flag or a {ENV_PREFIX}* variable is invalid. {format_validation_error(error)}") from error
