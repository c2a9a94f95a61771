"""The angle that `theta=upright` undoes, in degrees counter-clockwise, or None where it is unknown."""

from so2net.errors import TooLargeError
from so2net.execution.operation import Files, map_originals
from so2net.io.original import SourceImage
from so2net.tasks.classification.classify import Classify
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.classification.predictions import Prediction
from so2net.tasks.detection.detect import Detect
from so2net.types import Array


def find_angles(model: ClassificationModel, images: Array, files: Files) -> list[float | None]:
    """For each of `images`, the page's angle if it has several characters, and otherwise that of its one object."""
    classify, (height, width) = Classify(model, top_k=1), images.shape[1:3]
    if model.manifest.normalization.kind != "strokes":
        return [_get_angle(prediction) for prediction in classify(images, files)]
    predictions = classify.classify_batch(classify.preprocess_images(images)[1])
    if model.is_input_size(height, width):
        return [_get_angle(prediction) for prediction in predictions]

    def find_page_angle(index: int, original: SourceImage) -> float | None:
        try:
            page = Detect(model).detect_multiple(original, predictions[index])
        except TooLargeError:  # There are too many connected components to search.
            return None
        return page["angle"] if page else _get_angle(predictions[index])

    # Always search the page: the classifier alone can take a whole line of digits for a 1 on its side.
    return list(map_originals(find_page_angle, images, files))


def _get_angle(prediction: Prediction) -> float | None:
    return prediction["angle"] if prediction["status"] == "ok" else None
