import os
import sys

import bentoml
import graph
import numpy as np

service = bentoml.service(
    workers=graph.WORKERS, logging={"access": {"enabled": False}}, metrics={"enabled": False}, traffic={"timeout": 60}
)

if graph.BATCH > 1:

    @service
    class Classifier:
        def __init__(self):
            self.predict = graph.load_predictor()

        # BentoML batches along the first axis, so each request counts as 28 rows.
        @bentoml.api(batchable=True, max_batch_size=28 * graph.BATCH, max_latency_ms=10_000)
        async def classify(self, image: np.ndarray) -> np.ndarray:
            return np.repeat([int(result["label"]) for result in self.predict(image)], 28)

else:

    @service
    class Classifier:
        def __init__(self):
            self.predict = graph.load_predictor()

        @bentoml.api
        async def classify(self, image: np.ndarray) -> dict:
            return self.predict([image])[0]


if __name__ == "__main__":
    arguments = ["serve", "serve_bentoml:Classifier", "--host", "127.0.0.1", "--port", str(graph.PORT), "--quiet"]
    os.execv(sys.executable, [sys.executable, "-m", "bentoml", *arguments])
