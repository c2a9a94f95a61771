"""The operations that a classifier offers."""

from so2net.errors import BadInputError
from so2net.tasks.classification.classify import Classify
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.detection.detect import Detect
from so2net.tasks.queries import ClassifyQuery, DetectQuery, RotateQuery
from so2net.tasks.registry import Task
from so2net.tasks.rotation.rotate import Rotate


def _create_classify(model: ClassificationModel, query: ClassifyQuery) -> Classify:
    top_k = min(query.top_k, len(model.manifest.labels))
    included = set() if query.include is None else {word.strip() for word in query.include.split(",")}
    if unknown := included - {"input", "embedding"}:
        raise BadInputError(f"include takes input, embedding or both with a comma, and not {min(unknown)[:50]!r}.")
    return Classify(model, top_k, query.max_tilt, query.preprocess, "input" in included, "embedding" in included)


def _create_detect(model: ClassificationModel, query: DetectQuery) -> Detect:
    return Detect(model, query.layout, query.max_tilt, query.include == "crop")


def _create_rotate(model: ClassificationModel, query: RotateQuery) -> Rotate:
    return Rotate(model, query.theta, query.basis, query.expand, query.interpolation)


TASK = Task(
    ClassificationModel, {ClassifyQuery: _create_classify, DetectQuery: _create_detect, RotateQuery: _create_rotate}
)
