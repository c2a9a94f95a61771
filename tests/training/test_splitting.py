"""Duplicates stay in one split, and the holdout selection depends only on each image itself."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from so2net.preprocessing.settings import Normalization
from so2net_training.datasets.preprocess import build_dataset, list_classes
from so2net_training.datasets.samples import Sample
from support.drawing import dump_image


def generate_textures(count, seed=0):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(count, 40, 40)), (0, 2, 2))
    return [Image.fromarray(pixels) for pixels in (128 + 300 * noise).clip(0, 255).astype(np.uint8)]


def create_sample(name, label, image, split="train"):
    return Sample(name, str(label), split, np.asarray(image)[..., None])


def split_samples(samples, seed=0):
    return build_dataset(samples, list_classes(samples), 32, 1, Normalization(kind="frame"), seed)


TRANSFORMS = {
    "identity": lambda image: image,
    "90 degrees": lambda image: image.rotate(90),
    "mirrored": lambda image: image.transpose(Image.Transpose.TRANSVERSE),
    "JPEG": lambda image: Image.open(io.BytesIO(dump_image(image, "JPEG", quality=80))),
    "37 degrees": lambda image: image.rotate(37, Image.Resampling.BICUBIC),
    "upscaled": lambda image: image.resize((70, 70)),
}


def test_duplicates_stay_in_one_split():
    images = enumerate(generate_textures(150))
    dataset = split_samples(
        [create_sample(str(i), i % 3, transform(image)) for i, image in images for transform in TRANSFORMS.values()]
    )
    assert 5 < len({*dataset.validation.names}) < 30 and not {*dataset.validation.names} & {*dataset.training.names}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_duplicates_in_the_test_split_are_excluded_and_counted(transform):
    images = generate_textures(80)
    samples = [create_sample(str(i), i % 2, image, "train" if i < 60 else "test") for i, image in enumerate(images)]
    dataset = split_samples(
        samples + [create_sample("duplicate", i % 2, TRANSFORMS[transform](images[i]), "test") for i in range(7)]
    )
    assert list(dataset.held_out.names) == [str(i) for i in range(60, 80)] and dataset.duplicates_note.endswith(": 7.")


def test_holdout_is_independent_of_other_images_labels_names_and_order():
    images = generate_textures(220)
    samples = [create_sample(str(i), i % 4, image) for i, image in enumerate(images[:200])]
    held_out = {*split_samples(samples).validation.names}
    changed = [create_sample(f"x{i}", 7 if i % 9 == 0 else i % 4, image) for i, image in enumerate(images)][::-1]
    assert {name[1:] for name in split_samples(changed).validation.names if int(name[1:]) < 200} == held_out
    assert 10 <= len(held_out) <= 30 and {*split_samples(samples, seed=1).validation.names} != held_out


def test_a_validation_set_of_only_duplicates_is_reported():
    dataset = split_samples(
        [create_sample("", label, image) for label, image in enumerate(generate_textures(2)) for _ in range(5)]
    )
    assert (
        len(dataset.validation)
        and {*dataset.training.labels} == {0, 1}
        and "All are duplicates" in dataset.duplicates_note
    )
