import sys

import graph
import mosec
import orjson


class Classifier(mosec.Worker):
    def __init__(self):
        self.predict = graph.load_predictor()

    def deserialize(self, data):
        return graph.parse_body(data)

    def forward(self, data):
        return self.predict(data) if graph.BATCH > 1 else self.predict([data])[0]

    def serialize(self, data):
        return orjson.dumps(data)


if __name__ == "__main__":
    sys.argv += ["--address", "127.0.0.1", "--port", str(graph.PORT), "--log-level", "error"]
    server = mosec.Server()
    server.append_worker(Classifier, num=graph.WORKERS, max_batch_size=graph.BATCH, max_wait_time=1, route="/classify")
    server.run()
