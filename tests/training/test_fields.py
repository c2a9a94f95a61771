"""Field layers and networks: exactly equivariant at multiples of 90°, and approximately at other angles."""

import functools
import math

import pytest
import torch
from scipy import ndimage

from so2net_training.layers.field_norm import FieldNorm
from so2net_training.layers.fields import (
    FieldConvolution,
    FieldPool,
    FieldProduct,
    Lift,
    MeanOverPositions,
    PositionFilters,
)
from so2net_training.layers.group import rotations
from so2net_training.models.classifier import POSE_ANGLES
from so2net_training.recipe import Recipe
from so2net_training.tasks.classification.recognizer import Recognizer
from tests.training.commuting import assert_commutes, randomize_parameters

pytestmark = pytest.mark.usefixtures("float64")

SIZE, FIELDS = 48, 3


def sample_smooth_noise(channels, size=SIZE):
    """Low-pass noise that fades to zero well inside the frame."""
    steps = torch.arange(size) / size - (size - 1) / 2 / size
    noise = torch.from_numpy(ndimage.gaussian_filter(torch.randn(4, channels, size, size), (0, 0, 2.5, 2.5)))
    return noise / noise.std() * torch.exp(-((torch.hypot(steps[:, None], steps) / 0.33) ** 6))


def rotate_values(kind, values, degrees, angles):
    if kind == "typed":
        return rotations(len(values) - 1).act(values, torch.full((values.shape[2], 1), math.radians(degrees)))
    if kind == "fields":
        values = values.unflatten(1, (angles, -1)).roll(round(degrees * angles / 360), dims=1).flatten(1, 2)
    if degrees % 90 == 0:
        return values.rot90(degrees // 90, dims=(2, 3))
    return torch.from_numpy(ndimage.rotate(values.detach(), degrees, (2, 3), reshape=False, mode="nearest"))


# Each layer's factory, input kind, output kind and tolerance at sampled angles, relative to the output's deviation.
LAYERS = {
    "lift": (lambda angles: Lift(FIELDS, 2, 4, 2, angles), "image", "fields", 0.08),
    "fine lift": (lambda angles: Lift(FIELDS, 2, 3, 1, angles), "image", "fields", 0.08),
    "convolution": (lambda angles: FieldConvolution(FIELDS, 2, angles), "fields", "fields", 0.15),
    "product": (lambda angles: FieldProduct(), "fields", "fields", 0.01),
    "norm in training": (lambda angles: randomize_parameters(FieldNorm(FIELDS)), "fields", "fields", 0.01),
    "norm": (lambda angles: randomize_parameters(FieldNorm(FIELDS)).eval(), "fields", "fields", 0.01),
    "pool": (lambda angles: FieldPool(), "fields", "fields", 0.08),
    "mean": (lambda angles: MeanOverPositions(FIELDS, angles), "fields", "typed", 0.01),
    "mean and peak": (lambda angles: MeanOverPositions(FIELDS, angles, peaks=True), "fields", "typed", 0.02),
    "position filters": (lambda angles: PositionFilters(FIELDS, 2, SIZE, angles), "fields", "typed", 0.02),
}


@functools.cache
def create_layer(name, angles):
    """Cached, as position filters are slow to construct."""
    with torch.random.fork_rng(devices=[]):  # The test's inputs must not depend on a cache hit.
        return LAYERS[name][0](angles)


def assert_rotation_equivariant(name, degrees, angles, tolerance=1e-9, size=SIZE):
    _, input_kind, output_kind, _ = LAYERS[name]
    inputs = sample_smooth_noise(FIELDS * (angles if input_kind == "fields" else 1), size)
    transforms = (
        lambda values, kind=kind: rotate_values(kind, values, degrees, angles) for kind in (input_kind, output_kind)
    )
    assert_commutes(create_layer(name, angles), inputs, *transforms, tolerance)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("angles", [4, 8, 12])
@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_layers_are_exactly_equivariant_at_multiples_of_90_degrees(name, angles, degrees):
    assert_rotation_equivariant(name, degrees, angles)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("angles", "degrees"), [(8, 45), (12, 30), (12, 150)])
def test_layers_are_within_tolerance_at_other_angles(name, angles, degrees):
    assert_rotation_equivariant(name, degrees, angles, tolerance=LAYERS[name][3])


def test_pooling_is_exactly_equivariant_at_odd_sizes():
    assert_rotation_equivariant("pool", 90, 8, size=15)


def test_ordinary_convolution_exceeds_the_largest_tolerance():
    def rotate_fields(values):
        return rotate_values("fields", values, 45, 8)

    with pytest.raises(AssertionError):
        assert_commutes(
            torch.nn.Conv2d(8, 8, 3, padding=1), sample_smooth_noise(8), rotate_fields, rotate_fields, tolerance=0.5
        )


def test_product_is_quadratic_near_zero_and_bounded_by_its_input():
    small, large = torch.linspace(-3, 3, 50), 1e6 * torch.randn(50)
    torch.testing.assert_close(FieldProduct()(small), small / 2 + small * small / 6)
    assert (FieldProduct()(large).abs() <= large.abs()).all()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_field_norm_matches_batch_norm_with_angles_in_the_batch_axis(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU that Torch can use")
    norm = randomize_parameters(FieldNorm(FIELDS)).to(device)
    fields = (1 + 3 * torch.randn(4, 8 * FIELDS, 5, 5, device=device)).requires_grad_()
    folded = fields.reshape(-1, FIELDS, 5, 5)
    reference = torch.nn.functional.batch_norm(folded, None, None, norm.gain, norm.shift, True).view_as(fields)
    output_grad, inputs = torch.randn_like(fields), (fields, norm.gain, norm.shift)
    actual, expected = (
        [tensor, *torch.autograd.grad(tensor, inputs, output_grad)] for tensor in (norm(fields), reference)
    )
    torch.testing.assert_close(actual, expected)


STAGES = [{"fields": 2, "layers": 2}, {"fields": 3}]
NETWORKS = {
    "the paper's": {"blocks": 2},
    "mean": {"fields": {"disc": True, "lift": {"fields": 2}, "stages": STAGES}},
    "positions": {"blocks": 2, "fields": {"lift": {"fields": 2}, "stages": STAGES, "positions": 2}},
    "wrapped": {"fields": {"wrap": True, "lift": {"fields": 2, "size": 3, "stride": 1}, "stages": STAGES}},
}


def create_network(name, channels):
    schedule = {"steps": 1, "learning_rate": 1}
    classifier = {"channels": 4, "products": 4, **schedule, **NETWORKS[name]}
    recipe = Recipe(name="", description="", bases={"multiplicities": [3, 3, 2, 2], **schedule}, classifier=classifier)
    recognizer, images = Recognizer(recipe, (channels, 20, 20), 3).eval(), torch.rand(7, channels, 20, 20)
    recognizer.fit_input_scale(images)
    randomize_parameters(recognizer.classifier)
    return recognizer, images


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", NETWORKS)
def test_networks_are_rot90_equivariant_and_distinguish_mirror_images(name, channels):
    recognizer, images = create_network(name, channels)
    classifier, rotate_90 = recognizer.classifier, lambda tensor: tensor.rot90(1, dims=(2, 3))
    assert_commutes(classifier, images, rotate_90, lambda logits: logits.roll(POSE_ANGLES // 4, dims=2))
    for index in 2, 3:  # The embedding and the out-of-distribution score.
        assert_commutes(lambda tensor, i=index: recognizer(tensor)[i], images, rotate_90, lambda output: output)
    assert (classifier(images.flip(3)).logsumexp(dim=2) - classifier(images).logsumexp(dim=2)).abs().max() > 1e-5


@pytest.mark.parametrize("shift", [(3, -7), (1, 0), (2, 9)])
def test_a_wrapped_network_is_invariant_to_circular_shifts(shift):
    recognizer, images = create_network("wrapped", 1)
    assert_commutes(
        recognizer.classifier, images, lambda tensor: tensor.roll(shift, dims=(2, 3)), lambda output: output
    )
