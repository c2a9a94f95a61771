import os

import graph
import litserve
import numpy as np
from starlette.requests import Request


async def parse_json(request):
    return {"image": graph.parse_body(await request.body()).tobytes()}


# LitServe has no setting for its parser. Bytes also reach its inference process faster than lists.
Request.json = parse_json


class Classifier(litserve.LitAPI):
    def setup(self, device):
        self.run = graph.load_predictor()

    def decode_request(self, request):
        return np.frombuffer(request["image"], np.float32)

    def predict(self, x):
        return self.run(x) if graph.BATCH > 1 else self.run([x])[0]


if __name__ == "__main__":
    api = Classifier(max_batch_size=graph.BATCH, batch_timeout=0.001 if graph.BATCH > 1 else 0, api_path="/classify")
    fast_queue = "FAST_QUEUE" in os.environ
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=graph.WORKERS, fast_queue=fast_queue)
    server.run("127.0.0.1", graph.PORT, graph.WORKERS, log_level="error", generate_client_file=False)
