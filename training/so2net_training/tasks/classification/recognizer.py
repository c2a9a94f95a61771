"""The classifier's full network, and the ONNX graphs that are exported from it."""

from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from so2net.bundle.storage import BASIS_IMAGE, Bundle
from so2net_training.evaluation.figures import render_gallery
from so2net_training.export.onnx_graph import Graph, GraphInput
from so2net_training.layers.basis import Basis, RotationBasis
from so2net_training.layers.fields import Lift
from so2net_training.layers.fourier_bessel import clip_multiplicities, fourier_bessel
from so2net_training.models.autoencoder import CoupledAutoencoder
from so2net_training.models.centering import Centering
from so2net_training.models.classifier import POSE_ANGLES, Classifier
from so2net_training.models.encoders import BasisEncoder, FieldEncoder
from so2net_training.models.invariants import compute_field_statistics, compute_image_statistics, compute_magnitudes
from so2net_training.models.out_of_distribution import Embedding, MahalanobisScore
from so2net_training.models.rotator import Rotator
from so2net_training.recipe import Bases, Recipe

WEIGHTS = "weights.safetensors"


class Outputs(NamedTuple):
    logits: Tensor
    """[batch, outputs, angles]. With `doubts` in the recipe, the last output is the reject class."""
    head_invariants: Tensor
    """[batch, width]: invariants of the features that the head reads."""
    layer_invariants: Tensor
    """[batch, width]: invariants of the image and of every field layer, or `head_invariants` if there are none."""


class Recognizer(nn.Module):
    """A classifier. If the recipe has bases, it includes a coupled autoencoder and also accepts half-size images."""

    def __init__(self, recipe: Recipe, shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        config, self.shape, self.classes = recipe.classifier, shape, classes
        self.takes_sizes = recipe.normalization.fit is not None
        shapes = shape, (shape[0], shape[1] // 2, shape[2] // 2)
        self.coupled = _create_autoencoder(recipe.bases, shapes) if recipe.bases else None
        encoder: BasisEncoder | FieldEncoder
        if config.fields:
            encoder = FieldEncoder(config.fields, shape, takes_sizes=self.takes_sizes)
        else:
            assert self.coupled
            encoder = BasisEncoder(self.coupled.full_basis)
        self.classifier = Classifier(encoder, config, classes + config.doubts)
        self.centerings = nn.ModuleDict({str(size): Centering(size) for _, size, _ in shapes if config.centring})
        width = encoder.group.types * self.classifier.channels
        self.embedding = Embedding(width)
        if isinstance(encoder, FieldEncoder):
            width = 3 * sum(encoder.widths) + compute_image_statistics(torch.zeros(1, *shape)).shape[1]
        self.unfamiliarity = None if config.doubts else MahalanobisScore(width, classes)

    @property
    def device(self) -> torch.device:
        return self.embedding.mean.device

    def center_images(self, images: Tensor) -> Tensor:
        """Center the images if the recipe sets `centring`, and otherwise return them unchanged."""
        centered: Tensor = self.centerings[str(images.shape[3])](images.float()) if self.centerings else images
        return centered

    def fit_input_scale(self, images: Tensor) -> None:
        """Fit the encoder's input normalization to `images`. Any bases must already be trained."""
        encoder = self.classifier.encoder
        if isinstance(encoder, FieldEncoder):
            encoder.fit_input_scale(images)
        elif self.coupled:
            encoder.fit_input_scale(self.coupled.full_basis, images)

    def compute_outputs(self, images: Tensor, sizes: Tensor | None = None) -> Outputs:
        encoder, images = self.classifier.encoder, self.center_images(images)
        coupled = self.coupled if images.shape[3] != self.shape[1] else None
        if isinstance(encoder, BasisEncoder):
            features = encoder.scale_coefficients(coupled.upsample_features(images)) if coupled else encoder(images)
            statistics = None
        else:
            if coupled:
                images = coupled.full_basis.reconstruct(coupled.upsample_features(images)).clamp(0, 1)
            layers = encoder.compute_feature_maps(images, sizes)
            features = encoder.finish(layers[-1])
            field_statistics = compute_field_statistics(layers, encoder.angles)
            statistics = torch.cat([field_statistics, compute_image_statistics(images)], dim=1)
        features = self.classifier.refine_features(features)
        invariants = compute_magnitudes(features)
        return Outputs(self.classifier.head(features), invariants, invariants if statistics is None else statistics)

    def forward(self, image: Tensor, size: Tensor | None = None) -> tuple[Tensor, ...]:
        """The outputs named in `list_graphs`. `poses` [batch, classes, angles] are also probabilities."""
        result, classes, outputs = self.compute_outputs(image, size), self.classes, self.classifier.head.classes
        poses = result.logits.reshape(-1, outputs * POSE_ANGLES).softmax(dim=1)
        if outputs > classes:  # Distribute the reject probability uniformly over classes and angles.
            poses, rejected = poses[:, :-POSE_ANGLES], poses[:, -POSE_ANGLES:]
            poses = poses + rejected @ rejected.new_full((POSE_ANGLES, 1), 1 / (classes * POSE_ANGLES))
        poses = poses.reshape(-1, classes, POSE_ANGLES)
        unfamiliarity = [self.unfamiliarity(result.layer_invariants)] if self.unfamiliarity else []
        return poses.sum(dim=2), poses, self.embedding(result.head_invariants), *unfamiliarity

    def dump_files(self) -> dict[str, bytes]:
        """The weights, without the bases' unused rows, and the basis image."""
        state = self.state_dict()
        state |= {key: state[key][basis.used] for key, basis in self._find_bases().items()}
        weights = safetensors.torch.save({key: value.contiguous() for key, value in state.items()})
        return {WEIGHTS: weights, BASIS_IMAGE: _render_basis(self)}

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for key, basis in self._find_bases().items():
            basis.weight[basis.used] = weights[key]
        self.load_state_dict(weights | {key: basis.weight for key, basis in self._find_bases().items()})
        self.sync_encoder_basis()

    @torch.no_grad()
    def sync_encoder_basis(self) -> None:
        """Copies the basis into the encoder, whose copy is not saved with the weights."""
        if self.coupled and isinstance(self.classifier.encoder, BasisEncoder):
            self.classifier.encoder.vectors.copy_(self.coupled.full_basis.compute_vectors())

    def _find_bases(self) -> dict[str, Basis]:
        return {f"{name}.weight": module for name, module in self.named_modules() if isinstance(module, Basis)}

    def list_graphs(self) -> dict[str, Graph]:
        outputs = ["probabilities", "poses", "embedding", *(["unfamiliarity"] if self.unfamiliarity else [])]
        size_input = {"size": GraphInput(optional=True)} if self.takes_sizes else {}
        if not self.coupled:
            return {"classify": Graph(self, self.shape, outputs, size_input)}
        graphs, channels = {}, self.shape[0]
        rotator_inputs = {"theta": GraphInput(magnitude=180), "background": GraphInput((channels, 1, 1), optional=True)}
        for suffix, basis in ("", self.coupled.full_basis), ("_coupled", self.coupled.half_basis):
            graphs[f"classify{suffix}"] = Graph(self, basis.shape, outputs, size_input)
            for name, rotator in (
                ("rotate", Rotator(fourier_bessel(basis.shape[1]), channels, keep_residual=True)),
                ("rotate_learned", Rotator(basis, channels, keep_residual=False)),
            ):
                graphs[name + suffix] = Graph(rotator, basis.shape, ["rotated"], rotator_inputs)
        return graphs


def load_recognizer(bundle: Bundle) -> Recognizer:
    manifest = bundle.manifest
    shape = manifest.channels, manifest.size, manifest.size
    recognizer = Recognizer(Recipe.model_validate(manifest.recipe), shape, len(manifest.labels))
    recognizer.load_weights(safetensors.torch.load(bundle.read(WEIGHTS)))
    return recognizer.eval()


def _create_autoencoder(config: Bases, shapes: tuple[tuple[int, int, int], ...]) -> CoupledAutoencoder:
    full, half = (
        RotationBasis(clip_multiplicities(config.multiplicities, shape), shape, disc=config.disc) for shape in shapes
    )
    return CoupledAutoencoder(full, half, config.products)


@torch.no_grad()
def _render_basis(recognizer: Recognizer) -> bytes:
    """A PNG of the first basis vectors of each type (real parts), or else of the lifting filters at each angle."""
    encoder = recognizer.classifier.encoder
    if recognizer.coupled:
        basis = recognizer.coupled.full_basis
        patterns, zoom = basis.compute_vectors()[:10, : min(basis.channels, 4)].unflatten(2, basis.shape), 2
    else:
        assert isinstance(encoder, FieldEncoder)
        lift = next(module for module in encoder.modules() if isinstance(module, Lift))
        patterns, zoom = torch.unflatten(lift.compute_kernels(), 0, (encoder.angles, -1)), 14
    return render_gallery(patterns.sum(dim=2).transpose(0, 1).numpy(), signed=True, zoom=zoom)
