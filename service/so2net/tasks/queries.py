"""The options of classifying, detecting and rotating, validated identically for HTTP, Python and the command line."""

from collections.abc import Mapping
from typing import ClassVar, Literal
from urllib.parse import parse_qsl

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from so2net.errors import BadInputError, format_validation_error

Layout = Literal["auto", "lines", "scattered"]
Expand = Literal["auto", "true", "false"]
Interpolation = Literal["auto", "nearest"]


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid")
    route: ClassVar[str]

    model: str | None = Field(None, description="A name from `/models`. That also names the default.")


class RecognitionQuery(Query):
    max_tilt: FiniteFloat | None = Field(
        None,
        ge=0,
        le=180,
        description="The object is valid_names to be within this many degrees of upright. If omitted, it is probably "
        "about upright, and may be at any angle. At 180 all angles are equally likely.",
    )


class ClassifyQuery(RecognitionQuery):
    route = "/classify"

    top_k: int = Field(3, ge=1, description="The number of classes to list in `top`.")
    preprocess: Literal["auto", "none"] = Field(
        "auto", description="`auto` normalizes any image. `none` takes the model's size or half of it unchanged."
    )
    include: str | None = Field(
        None,
        description="A comma-separated list. `input` adds the pixels that the model saw, and `embedding` a vector for "
        "finding similar images.",
        examples=["input"],
    )


class DetectQuery(RecognitionQuery):
    route = "/detect"

    layout: Layout = Field(
        "auto",
        description="`lines`: all objects have one angle. `scattered`: each has its own. `auto`: the more probable.",
    )
    include: Literal["crop"] | None = Field(None, description="`crop` adds an image of each object alone.")


class RotateQuery(Query):
    route = "/rotate"

    theta: FiniteFloat | Literal["upright"] = Field(
        description="Degrees counter-clockwise, or `upright` to undo the angle of the object or the page.",
        examples=[30],
    )
    basis: Literal["wide", "learned"] = Field(
        "wide", description="`learned` uses the model's own narrow basis, which blurs."
    )
    expand: Expand = Field(
        "auto",
        description="Whether the frame grows to hold the rotated image. `auto`: if a file would lose something.",
    )
    interpolation: Interpolation = Field(
        "auto", description="`nearest` introduces no new pixel value, as a label mask needs."
    )


def parse_query[AnyQuery: Query](schema: type[AnyQuery], query_string: bytes) -> AnyQuery:
    parameters: dict[str, str] = {}
    for name, value in parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True):
        if name not in schema.model_fields:
            valid_names = ", ".join(schema.model_fields)
            raise BadInputError(f"There is no parameter {name[:50]!r}. The parameters are: {valid_names}.")
        if parameters.setdefault(name, value) != value:
            raise BadInputError(f"{name} is given twice, with different values. Give it once.")
    return validate_query(schema, parameters)


def validate_query[AnyQuery: Query](schema: type[AnyQuery], parameters: Mapping[str, object]) -> AnyQuery:
    try:
        return schema.model_validate(parameters)
    except ValidationError as error:
        if error.errors()[0]["loc"][0] == "theta":  # pydantic would give a reason for each side of the union.
            raise BadInputError("Give theta as a finite number of degrees, such as theta=30, or as upright.") from error
        raise BadInputError(format_validation_error(error)) from error
