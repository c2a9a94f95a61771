import numpy as np
import torch
from scipy import ndimage

from so2net_training.datasets.augment import augment_batch
from so2net_training.recipe import Augmentation
from support.drawing import DIGITS, draw_small_digit

DISTORTION = {"scale": 0.07, "shear": 0.06, "elastic": 0.8, "stroke": 0.25, "untouched": 0}


def measure_centroid_offsets(images):
    """Each centroid's offset from the image center, as right + i·up, in pixels."""
    down, right = (np.array([ndimage.center_of_mass(image[0].numpy()) for image in images]) - 13.5).T
    return right - 1j * down


def measure_drift(centred=0, **settings):
    torch.manual_seed(0)
    images = (
        torch.from_numpy(np.stack([draw_small_digit(digit) for digit in DIGITS] * 10))[:, None].roll(1, dims=3) / 255
    )
    augmented, angles, _ = augment_batch(images, Augmentation(**DISTORTION, centred=centred, **settings), "zeros")
    expected = (1 - centred) * measure_centroid_offsets(images) * np.exp(1j * angles[:, 0].numpy())
    return np.median(abs(measure_centroid_offsets(augmented) - expected))


def test_keep_centre_preserves_the_centroid_under_distortion():
    assert measure_drift(keep_centre=True) < 0.06 < 0.15 < measure_drift()


def test_centred_moves_an_offset_centroid_to_the_center():
    assert measure_drift(centred=1, keep_centre=True) < 0.15
