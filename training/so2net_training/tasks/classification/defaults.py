"""Derives a recipe from a custom data set. The rules were tuned on held-out images of several real data sets."""

import math

import torch
from torch import Tensor

from so2net.preprocessing.settings import Normalization
from so2net_training.datasets.color_jitter import measure_color_jitter, measure_contrast
from so2net_training.datasets.preprocess import Dataset
from so2net_training.datasets.rotation import compute_pixel_centers
from so2net_training.datasets.subjects import compute_explained_variance
from so2net_training.datasets.tensors import to_tensors
from so2net_training.datasets.value_range import describe_channels
from so2net_training.recipe import Augmentation, ClassifierConfig, Fields, LiftConfig, Recipe, Stage

# Above this number of images, overfitting is less likely.
LARGE_DATASET_SIZE = 5000
LARGE_CLASS_COUNT = 20
# Up to this size a single pixel may matter, such as one die of a wafer, so the lift has stride 1.
MAX_UNSTRIDED_SIZE = 40
# The stages pool until the feature map size is below twice this value.
MIN_FEATURE_MAP_SIZE = 3.5
# Corners are empty if their standard deviation across images is below this fraction of the disc's.
MAX_CORNER_VARIATION = 0.35
# If the class explains this fraction of the variance in object size, the network may rely on the size.
MIN_SIZE_VARIANCE_EXPLAINED = 0.9


def derive_recipe(
    dataset: Dataset, normalization: Normalization, *, mirror: bool, upright: bool, steps: int | None
) -> Recipe:
    image_count, class_count, size = len(dataset.training), len(dataset.labels), dataset.training.shape[1]
    is_large = image_count > LARGE_DATASET_SIZE
    sample_budget = min(3500 * math.sqrt(image_count) * max(class_count / LARGE_CLASS_COUNT, 1) ** 0.2, 2e6)
    sample_budget *= 1.15 if is_large else 1
    batch = 64 if sample_budget > 400_000 else 32
    is_object = normalization.kind != "frame"
    # The parts of an upright object have fixed positions, such as a digit's loop, which position filters can use.
    has_layout = upright and is_object
    images, labels, sizes = to_tensors(dataset.training[:: image_count // 1000 + 1], torch.device("cpu"))
    disc = not is_object and not _has_empty_corners(images / 255)
    is_high_depth = normalization.intensities is not None
    fields = _derive_fields(size, class_count, is_large=is_large, disc=disc, positions=3 * has_layout)
    size_variance_explained = 0 if sizes is None else compute_explained_variance(sizes.numpy(), labels.numpy())
    is_size_predictive = size_variance_explained > MIN_SIZE_VARIANCE_EXPLAINED
    return Recipe(
        name="",
        description="",
        upright=upright,
        normalization=normalization,
        augmentation=_derive_augmentation(images / 255, labels, is_large, is_object, is_high_depth),
        classifier=ClassifierConfig(
            handed=not mirror,
            fields=fields.model_copy(update={"contrast_by_channel": is_high_depth}),
            blocks=int(has_layout),
            steps=steps or max(round(sample_budget / batch / 100) * 100, 1000),
            batch=batch,
            learning_rate=5e-3 if is_large else 3e-3,
            muon_rate=0.015 if is_large else 0.03,
            weight_decay=0.05,
            label_smoothing=0.05,
            angle_weight=0.3 * upright,
            balance=0 if is_large else 0.25,
            wrong_sizes=0.01 if is_size_predictive else 0.02 if is_large else 0.1,
        ),
    )


def _derive_fields(size: int, class_count: int, *, is_large: bool, disc: bool, positions: int) -> Fields:
    is_small = size <= MAX_UNSTRIDED_SIZE
    lift = LiftConfig(fields=4, size=3, stride=1) if is_small else LiftConfig(fields=4, size=4, stride=2)
    angles, poolings = 8, int(math.log2(size / lift.stride / MIN_FEATURE_MAP_SIZE))
    middle, last = (14, 48) if class_count > LARGE_CLASS_COUNT and is_large else (12, 24)
    stages = [
        *[Stage(fields=4)] * (poolings - 3),
        Stage(fields=6, layers=2, pool=poolings >= 3),
        Stage(fields=middle, layers=2),
        Stage(fields=last, pool=not positions or poolings > 3),
    ]
    if is_large and not positions:
        # Half the angles with twice the fields cost the same but have twice the weights, which a large set can fit.
        angles, lift = 4, lift.model_copy(update={"fields": 2 * lift.fields})
        stages = [stage.model_copy(update={"fields": 2 * stage.fields}) for stage in stages]
    peaks = is_small and not positions
    return Fields(angles=angles, disc=disc, lift=lift, stages=stages, positions=positions, peaks=peaks)


def _has_empty_corners(images: Tensor) -> bool:
    """Whether the subject is round. Rotation then crops nothing, so the input needs no disc mask."""
    variation, size = images.std(dim=0).mean(dim=0), images.shape[-1]
    radii = compute_pixel_centers(images).norm(dim=1).reshape(size, size)
    return bool(variation[radii > 1.15].mean() < MAX_CORNER_VARIATION * variation[radii < 1].mean())


def _derive_augmentation(
    images: Tensor, labels: Tensor, is_large: bool, is_object: bool, is_high_depth: bool
) -> Augmentation:
    """`images` is a sample of the training set."""
    _, channels, size, _ = images.shape
    return Augmentation(
        # The network gets an object's size as a separate input, so scaling does not hide it.
        scale=0.08 if is_object else 0.05,
        shear=0.06 if is_object else 0.03,
        elastic=0.02 * size if is_object else 0,
        shift=0.025 * size,
        shifted=1,
        tints=measure_color_jitter(images, labels) if channels > 1 and not is_high_depth else None,
        contrast=measure_contrast(images, labels) * (0.4 if is_large else 1),
        # Input images may be sharp, or blurred by an earlier rotation. Small whole images reach the network without
        # resampling, so the client's interpolation is visible in them.
        interpolations=["nearest", "bilinear"] + ["bicubic"] * (not is_object and size <= MAX_UNSTRIDED_SIZE),
        mirror=True,
        untouched=0,
    )


def describe_recipe(recipe: Recipe, shape: tuple[int, int, int]) -> str:
    """Summarize the derived settings for the user."""
    (channels, size, _), settings, config = shape, recipe.normalization, recipe.classifier
    assert recipe.augmentation
    if settings.fit:
        unit = "in pixels" if settings.fit.in_pixels else "relative to the image"
        crop = f"the object on its uniform background, with its size {unit} as an extra input"
    elif settings.subject_colours:
        crop = f"{settings.view:.0%} of the image, centered on the object (located by color)"
    else:
        crop = "none" if settings.kind == "frame" else f"{settings.kind} normalization"
    lines = {
        "Crop": crop,
        "Size": f"{size}×{size}, {describe_channels(channels)}",
        "Values": "{:g} to {:g}".format(*settings.intensities) if settings.intensities else "8-bit, or 0 to 1",
    }
    if fields := config.fields:
        layers, mean = 1 + sum(stage.layers for stage in fields.stages), f"mean{' and maximum' * fields.peaks}"
        lines["Depth"] = f"{layers} layers, ending with {fields.stages[-1].fields} fields"
        lines["Pooling"] = "position filters" if fields.positions else f"{mean} over positions"
    lines["Interpolation"] = ", ".join(recipe.augmentation.interpolations)
    lines["Schedule"] = f"{config.steps:,} steps, batch size {config.batch}"
    return "\n".join(f"{name:<15}{value}" for name, value in lines.items())
