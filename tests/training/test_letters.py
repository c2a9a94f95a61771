import numpy as np
import pytest

from so2net.runtime.session import Session
from so2net_training.letters import RECIPE, train_letters
from so2net_training.recipe import read_recipe
from support.drawing import draw_small_digit


def test_the_letter_network_is_trained_and_exported(drawn_data):
    recipe = read_recipe(str(RECIPE))
    short_recipe = recipe.model_copy(
        update={"classifier": recipe.classifier.model_copy(update={"steps": 3, "batch": 16})}
    )
    image = draw_small_digit("4")[None, None] / np.float32(255)
    [poses] = Session(train_letters(short_recipe, 200)).run(
        {"image": np.concatenate([image, np.rot90(image, axes=(2, 3))])}
    )
    assert poses.shape == (2, 2, 36)
    assert poses.sum(axis=(1, 2)) == pytest.approx(1, abs=1e-4)
    assert poses[1] == pytest.approx(np.roll(poses[0], 9, axis=1), abs=1e-4)
