"""The `/detect` operations of a classifier."""

import base64
from dataclasses import dataclass

import numpy as np

from so2net.errors import BadInputError, TooLargeError
from so2net.execution.operation import Files, map_originals
from so2net.io.encode import encode_lossless, to_png
from so2net.io.original import SourceImage
from so2net.io.pixels import to_bands
from so2net.preprocessing.intensities import rescale_intensities, to_model_units
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.classification.predictions import Prediction
from so2net.tasks.detection.detections import Detection
from so2net.tasks.detection.drawing import draw_detections
from so2net.tasks.detection.finders import SearchResult, find_characters, find_objects
from so2net.tasks.detection.instance_selection import InstanceSelector
from so2net.tasks.detection.multiplicity import has_many_components, has_multiple_objects, is_single_character
from so2net.tasks.detection.segmentation import segment_objects
from so2net.tasks.numbers.heuristics.page import may_hold_digits
from so2net.tasks.numbers.heuristics.readings import Reader
from so2net.tasks.numbers.heuristics.writing import Writing, find_lone_figure, find_writing
from so2net.tasks.queries import Layout
from so2net.types import Array


@dataclass(frozen=True, eq=False)
class Detect:
    model: ClassificationModel
    layout: Layout = "auto"
    max_tilt: float | None = None
    include_crops: bool = False

    def __post_init__(self) -> None:
        name, kind = self.model.name, self.model.manifest.normalization.kind
        if kind == "frame":
            raise BadInputError(
                f"{name} classifies whole images, because its training images had no plain background, so it cannot "
                "detect objects. Use classify, or train a model on crops of single objects."
            )
        if self.max_tilt not in (None, 180):
            self.model.require_upright("max_tilt")
        if self.layout == "lines":
            self.model.require_upright("layout=lines")
            if kind != "strokes":
                raise BadInputError(f"layout=lines requires a strokes model, which {name} is not. Omit layout.")

    @property
    def needs_full_resolution(self) -> bool:
        return self.model.manifest.normalization.kind != "strokes"

    @property
    def graph_seconds(self) -> float:
        return self.model.graph_seconds.get("classify", 0)

    def __call__(self, images: Array, files: Files = ()) -> list[Detection]:
        def detect_image(index: int, source: SourceImage) -> Detection:
            return self._build_response(self.search_image(source))

        return list(map_originals(detect_image, self.convert_images(images), files))

    def convert_images(self, images: Array) -> Array:
        images, out_of_range = self.model.convert_images(images)
        if out_of_range:
            black, white = self.model.manifest.normalization.intensities or (0, 255)
            error = BadInputError(f"The image's values are far from the {black:g} to {white:g} that the model learned.")
            raise error.with_image_index(min(out_of_range))
        return images

    def search_image(self, source: SourceImage) -> SearchResult:
        if self.model.manifest.normalization.kind != "strokes":
            return find_objects(self._create_selector(source), source)
        return self._retry_as_single_character(self._read_page(find_writing(source), source), source)

    def detect_multiple(self, source: SourceImage, prediction: Prediction) -> Detection | None:
        """Returns the response if `source` has several objects. `prediction` classifies it as a single object.

        Raises `TooLargeError` if there are too many components to search, or for `prediction` to be true.
        """
        if self.model.manifest.normalization.kind == "strokes":
            result = self._find_multiple_characters(source, prediction)
        else:
            result = self._find_multiple_objects(source, prediction)
        return None if result is None else self._build_response(result)

    def _find_multiple_objects(self, source: SourceImage, prediction: Prediction) -> SearchResult | None:
        # Segmentation depends slightly on the orientation. With a uniform angle prior the status must not, so it is
        # decided in a canonical orientation.
        is_invariant = self.max_tilt == 180 or not self.model.manifest.upright
        oriented = source.to_canonical_orientation() if is_invariant else source
        selector, is_familiar = self._create_selector(oriented), prediction["status"] == "ok"
        if prediction["status"] == "blank" and has_many_components(selector.segmentation.components, is_blank=True):
            raise TooLargeError("The image has too many connected components to be blank.")
        if not (is_familiar or selector.may_have_familiar_objects()):
            return None
        result = find_objects(selector, oriented)
        if not has_multiple_objects(result, is_familiar=is_familiar):
            return None
        return self.search_image(source) if is_invariant else result

    def _find_multiple_characters(self, source: SourceImage, prediction: Prediction) -> SearchResult | None:
        writing, status = find_writing(source), prediction["status"]
        is_crowded = has_many_components(writing.marks, is_blank=status == "blank")
        try:
            result = self._read_multiple_characters(
                writing, source, prediction["confidence"], is_familiar=status == "ok"
            )
        except TooLargeError:
            if is_crowded or status != "blank":
                raise
            return None  # Squared paper is one component, too large to split.
        if result is None and is_crowded:
            raise TooLargeError("The image has too many connected components to be blank or one character.")
        return result

    def _read_multiple_characters(
        self, writing: Writing, source: SourceImage, confidence: float, *, is_familiar: bool
    ) -> SearchResult | None:
        if not (is_familiar or may_hold_digits(Reader(self.model, self.max_tilt), writing.marks)):
            return None
        result = self._read_page(writing, source)
        if not has_multiple_objects(result, is_familiar=is_familiar):
            return None
        result = self._retry_as_single_character(result, source)
        is_multiple = has_multiple_objects(result, is_familiar=is_familiar)
        return result if is_multiple and not is_single_character(result, confidence, is_familiar=is_familiar) else None

    def _create_selector(self, source: SourceImage) -> InstanceSelector:
        settings, image = self.model.manifest.normalization, source.decode_full_resolution()
        if not settings.keeps_brightness and image.dtype != np.uint8:  # Such a model accepts any range of values.
            source = SourceImage(rescale_intensities(image[None], settings)[0][0])
        return InstanceSelector(self.model, segment_objects(source, self.model.manifest.channels), self.max_tilt)

    def _read_page(self, writing: Writing, source: SourceImage) -> SearchResult:
        return find_characters(Reader(self.model, self.max_tilt), writing, self.layout, source)

    def _retry_as_single_character(self, result: SearchResult, source: SourceImage) -> SearchResult:
        """Unless `result` is clearly a number, tries the foreground extraction that `/classify` uses."""
        if np.any(result.detections.signs != "") or has_multiple_objects(result, is_familiar=False):
            return result
        instances = find_lone_figure(source)
        return result if instances is None else self._read_page(Writing(instances, []), source)

    def _build_response(self, result: SearchResult) -> Detection:
        detections, response = result.detections, result.detections.to_response()
        if self.include_crops:
            for item, instance in zip(response["objects"], result.instances, strict=True):
                item["crop"] = base64.b64encode(self._encode_crop(result.crop_instance(instance))).decode()
        self.model.on_classified(detections.class_ids[detections.is_familiar].tolist())
        return response

    def _encode_crop(self, crop: Array) -> bytes:
        settings = self.model.manifest.normalization
        return encode_lossless(to_bands(to_model_units(crop, settings))) if settings.keeps_brightness else to_png(crop)


@dataclass(frozen=True)
class Annotate:
    """Returns each image with the detections of `detect` drawn on it."""

    detect: Detect

    @property
    def model(self) -> ClassificationModel:
        return self.detect.model

    @property
    def needs_full_resolution(self) -> bool:
        return self.detect.needs_full_resolution

    @property
    def graph_seconds(self) -> float:
        return self.detect.graph_seconds

    def __call__(self, images: Array, files: Files = ()) -> list[Array]:
        return list(map_originals(self._annotate_image, self.detect.convert_images(images), files))

    def _annotate_image(self, index: int, source: SourceImage) -> Array:
        detections, image = self.detect.search_image(source).detections, source.decode_full_resolution()
        self.model.on_classified(detections.class_ids[detections.is_familiar].tolist())
        return draw_detections(to_bands(image) if image.shape[2] == self.model.manifest.channels else image, detections)
