"""Inference code shared by the peers: the same graph, session options and JSON parser as so2net."""

import io
import os

import numpy as np
import onnxruntime
import simdjson
from PIL import Image, ImageOps

PORT, WORKERS, BATCH = (int(os.environ[name]) for name in ("PORT", "WORKERS", "BATCH"))
RESNET_SIZE = 128, 128


def load_predictor():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False
    session = onnxruntime.InferenceSession(os.environ["GRAPH"], options, providers=["CPUExecutionProvider"])

    shape = session.get_inputs()[0].shape[1:]

    def predict_batch(images):
        batch = np.asarray(images, np.float32).reshape(-1, *shape) / 255
        [probabilities] = session.run(["probabilities"], {"image": batch})
        best = zip(probabilities.argmax(axis=1).tolist(), probabilities.max(axis=1).tolist(), strict=True)
        return [{"label": str(label), "confidence": confidence} for label, confidence in best]

    return predict_batch


def parse_body(body):
    if body.startswith(b"\xff\xd8"):
        image = Image.open(io.BytesIO(body))
        image.draft("RGB", RESNET_SIZE)
        return np.asarray(ImageOps.pad(image, RESNET_SIZE, Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    return np.frombuffer(simdjson.Parser().parse(body)["image"].as_buffer(of_type="d")).astype(np.float32)
