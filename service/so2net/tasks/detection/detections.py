"""`Detections`, which every detector returns and every writer consumes, and its JSON form."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict

import numpy as np
from pydantic import Field

from so2net.tasks.angles import round_angle
from so2net.types import Array

NO_LINE = -1


class DetectedObject(TypedDict):
    label: str
    confidence: float
    angle: float | None
    status: Literal["ok", "unfamiliar"]
    box: Annotated[list[int], Field(description="Left, top, right and bottom, in pixels after EXIF orientation.")]
    center: Annotated[list[float], Field(description="The centroid: x and y.")]
    line: Annotated[int | None, Field(description="The index of its line in `text`. Null if that line has no digit.")]
    crop: NotRequired[Annotated[str, Field(description="The object alone, in base64: a PNG, or else a TIFF.")]]


class Detection(TypedDict):
    text: Annotated[
        str | None, Field(description="For `strokes` models: each line's labels and signs, joined by newlines.")
    ]
    angle: Annotated[float | None, Field(description="The page angle, in degrees counterclockwise. Null if scattered.")]
    counts: Annotated[dict[str, int], Field(description="The number of objects whose status is `ok`, by label.")]
    objects: list[DetectedObject]
    size: Annotated[list[int], Field(description="The image's width and height.")]


@dataclass(frozen=True, eq=False, kw_only=True)
class Detections:
    """The n objects in one image, in reading order. Coordinates are in pixels of the full-resolution image."""

    labels: Sequence[str]
    """All of the model's labels, indexed by class id."""
    image_size: tuple[int, int]
    """Height and width."""
    boxes: Array
    """[n, 4] integers: left, top, right and bottom. The last two are exclusive."""
    centers: Array
    """[n, 2]: x and y."""
    confidence: Array
    class_ids: Array
    angles: Array
    """[n]: degrees counterclockwise, or NaN if unknown."""
    is_familiar: Array
    """[n]: true for the status `ok`, and false for `unfamiliar`."""
    lines: Array
    """[n]: the index of the text line, or `NO_LINE`."""
    signs: Array | None = None
    """[n] strings: the punctuation before each character. None if the objects are not text."""
    page_angle: float | None = None

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, selection: Array) -> Self:
        """Selects objects by a boolean mask or by indices."""
        arrays: dict[str, Any] = {
            name: value[selection] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    @classmethod
    def from_response(cls, response: Detection, labels: Sequence[str]) -> Self:
        """The inverse of `to_response`, except that `signs` is not restored."""
        objects, (width, height) = response["objects"], response["size"]
        return cls(
            labels=labels,
            image_size=(height, width),
            boxes=np.array([item["box"] for item in objects], int).reshape(-1, 4),
            centers=np.array([item["center"] for item in objects], float).reshape(-1, 2),
            confidence=np.array([item["confidence"] for item in objects], float),
            class_ids=np.array([labels.index(item["label"]) for item in objects], int),
            angles=np.array([item["angle"] for item in objects], float),
            is_familiar=np.array([item["status"] == "ok" for item in objects], bool),
            lines=np.array([NO_LINE if item["line"] is None else item["line"] for item in objects], int),
            page_angle=response["angle"],
        )

    def to_response(self) -> Detection:
        familiar = self[self.is_familiar]
        counts = collections.Counter(familiar.class_ids.tolist())
        return {
            "text": familiar._join_text(),
            "angle": round_angle(self.page_angle) if counts and self.page_angle is not None else None,
            "counts": {self.labels[class_id]: counts[class_id] for class_id in sorted(counts)},
            "objects": list(self.to_objects()),
            "size": list(self.image_size[::-1]),
        }

    def to_objects(self) -> Iterator[DetectedObject]:
        """Yields each object's values, rounded as every output format reports them."""
        arrays = self.class_ids, self.confidence, self.angles, self.is_familiar, self.boxes, self.centers, self.lines
        rows = zip(*(array.tolist() for array in arrays), strict=True)
        for class_id, confidence, angle, is_familiar, box, (x, y), line in rows:
            yield {
                "label": self.labels[class_id],
                "confidence": round(confidence, 4),
                "angle": None if math.isnan(angle) else round_angle(angle),
                "status": "ok" if is_familiar else "unfamiliar",
                "box": box,
                "center": [round(x, 1), round(y, 1)],
                "line": None if line == NO_LINE else line,
            }

    def _join_text(self) -> str | None:
        if self.signs is None:
            return None
        texts = collections.defaultdict[int, str](str)
        for line, sign, class_id in zip(self.lines.tolist(), self.signs.tolist(), self.class_ids, strict=True):
            texts[line] += sign + self.labels[class_id]
        return "\n".join(texts.values())
