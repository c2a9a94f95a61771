"""Recognize small images at any rotation, and rotate them.

>>> so2net.load("mnist").classify("seven.png")["label"]
>>> so2net.Client("http://localhost:8000").rotate("seven.png", 30)
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from so2net.client.local import load
    from so2net.client.remote import Client
    from so2net.errors import So2netError
    from so2net.tasks.classification.predictions import Prediction
    from so2net.tasks.detection.detections import Detection

__all__ = ["Client", "Detection", "Prediction", "So2netError", "load"]

# Must be set before onnxruntime is imported, or it sends telemetry to Microsoft and writes files for it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `so2net --help` does not wait for onnxruntime.
_MODULES = {
    "Client": "client.remote",
    "Detection": "tasks.detection.detections",
    "Prediction": "tasks.classification.predictions",
    "So2netError": "errors",
    "load": "client.local",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'so2net' has no attribute {name!r}")
    return getattr(importlib.import_module(f"so2net.{_MODULES[name]}"), name)
