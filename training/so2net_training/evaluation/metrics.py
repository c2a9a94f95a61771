"""Metrics that apply to any task."""

import numpy as np

from so2net.types import Array


def compute_calibration_error(confidences: Array, is_correct: Array, bins: int = 15) -> float:
    """The expected calibration error, over bins of equal width."""
    gaps = np.bincount(np.minimum(confidences * bins, bins - 1).astype(int), confidences - is_correct)
    return float(abs(gaps).sum() / len(is_correct))
