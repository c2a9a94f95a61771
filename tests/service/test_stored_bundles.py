"""Stored format-2 bundles of the kinds `strokes`, `object` and `frame` keep returning their recorded results.

Each bundle was trained with `so2net train --data DIRECTORY --normalize KIND --size 16 --steps 150` on generated images,
and the `strokes` bundle also with `--upright`. They stand for users' existing bundles, so do not retrain them.
"""

import functools
import json
from pathlib import Path

import pytest

from so2net import So2netError, load

BUNDLES_DIRECTORY = Path(__file__).parents[1] / "stored_bundles"
IMAGE_PATHS = sorted(BUNDLES_DIRECTORY.glob("cases/*/*.png"))
# Absolute tolerances by field name, for floating-point differences between CPUs. Other fields must be equal.
TOLERANCES = {"confidence": 2e-3, "probability": 2e-3, "angle": 0.5, "center": 0.2}


@functools.cache
def load_model(kind):
    return load(BUNDLES_DIRECTORY / f"format-2-{kind}")


def apply_tolerances(expected, field_name=None):
    """Return `expected` with `pytest.approx` around each number whose field is in `TOLERANCES`."""
    if isinstance(expected, dict):
        return {name: apply_tolerances(value, name) for name, value in expected.items()}
    if isinstance(expected, list):
        return [apply_tolerances(value, field_name) for value in expected]
    if field_name in TOLERANCES and expected is not None:
        return pytest.approx(expected, abs=TOLERANCES[field_name])
    return expected


def test_every_kind_has_cases():
    assert {path.parent.name for path in IMAGE_PATHS} == {"strokes", "object", "frame"}


@pytest.mark.parametrize("method_name", ["classify", "detect"])
@pytest.mark.parametrize("image_path", IMAGE_PATHS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_result_matches_recorded_result(image_path, method_name):
    expected = json.loads(image_path.with_suffix(".json").read_text())[method_name]
    method = getattr(load_model(image_path.parent.name), method_name)
    if "error_status" in expected:
        with pytest.raises(So2netError) as raised:
            method(image_path.read_bytes())
        assert raised.value.status == expected["error_status"]
    else:
        assert method(image_path.read_bytes()) == apply_tolerances(expected)
