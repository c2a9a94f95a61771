from types import SimpleNamespace

import numpy as np
import pytest

from so2net.preprocessing.normalization import PreprocessedBatch
from so2net.server.inference_responses import to_output_rows
from so2net.tasks.classification.poses import Recognition
from so2net.tasks.classification.predictions import build_predictions


def predict_unfamiliar(probabilities):
    """Returns the prediction for an unfamiliar image with these probabilities, and its `/v2` probabilities."""
    labels = list("abcd"[: len(probabilities)])
    model = SimpleNamespace(manifest=SimpleNamespace(labels=labels, doubts=False, size=28, upright=True))
    batch = PreprocessedBatch(np.zeros((1, 1, 28, 28), np.float32), {}, [], unreliable=[0])
    recognition = Recognition(np.array([probabilities], np.float32), np.zeros(1), {})
    predictions, _ = build_predictions(model, batch, recognition, len(labels))
    assert predictions[0]["status"] == "unfamiliar"
    return predictions[0], to_output_rows(predictions, model)[0, :-2]


@pytest.mark.parametrize("first", [0, 0.1, 0.499999, 0.500001, 0.9, 1])
def test_an_unfamiliar_prediction_keeps_the_order_of_two_classes(first):
    prediction, row = predict_unfamiliar([first, 1 - first])
    labels = "ab" if first > 0.5 else "ba"
    assert [(score["label"], score["probability"]) for score in prediction["top"]] == [
        (labels[0], 0.5),
        (labels[1], 0.4999),
    ]
    assert (prediction["label"], prediction["confidence"]) == (labels[0], 0.5)
    assert "ab"[row.argmax()] == labels[0]


@pytest.mark.parametrize(
    "probabilities,expected",
    [([0, 0, 1], [0.25, 0.25, 0.5]), ([0.25, 0.75, 0, 0], [0.25, 0.5, 0.125, 0.125]), ([0.3, 0.4, 0.3],) * 2],
)
def test_more_classes_are_mixed_with_a_uniform_distribution(probabilities, expected):
    assert predict_unfamiliar(probabilities)[1] == pytest.approx(expected)
