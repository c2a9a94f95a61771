"""A loaded classifier, with its preprocessing."""

import numpy as np

from so2net.bundle.storage import MANIFEST, BrokenBundleError, Bundle
from so2net.errors import BadInputError
from so2net.io.arrays import compute_flat_shapes
from so2net.preprocessing.conversion import ConvertedImages, convert_images
from so2net.preprocessing.normalization import PreprocessedBatch, normalize_images
from so2net.runtime.model import Model
from so2net.runtime.session import Session
from so2net.tasks.classification.manifest import ClassificationManifest
from so2net.tasks.numbers.heuristics.letters import is_a_digit_model, letter_session
from so2net.types import Array


class ClassificationModel(Model[ClassificationManifest]):
    def __init__(self, bundle: Bundle[ClassificationManifest], gpu: int | None = None) -> None:
        super().__init__(bundle, gpu)
        manifest = self.manifest
        self.sides = manifest.size, manifest.size // 2
        self.keeps_values = manifest.normalization.intensities is not None
        self.flat_shapes = compute_flat_shapes(manifest.size, manifest.channels)
        self.is_coupled = "classify_coupled" in manifest.graphs
        self.takes_sizes = manifest.normalization.fit is not None
        self.reads_digits = is_a_digit_model(manifest)
        self.twins = list(manifest.twins or ())

    def get_sized_session(self, graph: str, side: int) -> Session:
        return self.get_session(self._get_graph_name(graph, side))

    def has_graph(self, graph: str, side: int) -> bool:
        return side in self.sides and self._get_graph_name(graph, side) in self.manifest.graphs

    def _get_graph_name(self, graph: str, side: int) -> str:
        return graph if side == self.manifest.size else f"{graph}_coupled"

    def convert_images(self, images: Array) -> ConvertedImages:
        return convert_images(images, self.manifest.normalization, self.manifest.channels)

    def normalize_images(self, converted: ConvertedImages) -> PreprocessedBatch:
        size, settings, channels = self.manifest.size, self.manifest.normalization, self.manifest.channels
        batch = normalize_images(converted.images, size, settings, channels, keep_half_size=self.is_coupled)
        if converted.out_of_range:
            batch.unreliable += converted.out_of_range
            batch.blank = sorted({*batch.blank}.difference(converted.out_of_range))
        return batch

    def require_upright(self, option: str) -> None:
        if not self.manifest.upright:
            raise BadInputError(
                f"{option} needs a model that knows which way is up, and {self.name} was trained without --upright."
            )

    def warm_up(self) -> None:
        super().warm_up()
        if max(self.twins, default=0) >= len(self.manifest.labels):
            raise BrokenBundleError(f"{self.bundle.directory / MANIFEST} has twins that are not indices of its labels.")
        if self.reads_digits:
            letter_session()

    def make_test_inputs(self, graph: str, count: int, seed: int) -> tuple[dict[str, Array], tuple[int, ...]]:
        side = self.sides[graph.endswith("_coupled")]
        image = np.random.default_rng(seed).random((count, self.manifest.channels, side, side), np.float32)
        if graph.startswith("rotate"):
            return {"image": image, "theta": 360 * image[:, 0, 0, 0], "background": image[..., :1, :1]}, image.shape
        sizes = {"size": image[:, 0, 0, 0].copy()} if self.takes_sizes else {}
        return {"image": image, **sizes}, (count, len(self.manifest.labels))
