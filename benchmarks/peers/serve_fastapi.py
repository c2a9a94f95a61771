"""A typical FastAPI route."""

import os

import graph
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

app, predict = FastAPI(), graph.load_predictor()


class Body(BaseModel):
    image: list[list[float]]


def classify(body: Body):
    return predict([body.image])[0]


async def classify_async(body: Body):
    return classify(body)


app.post("/classify")(classify_async if "ASYNC" in os.environ else classify)


if __name__ == "__main__":
    uvicorn.run("serve_fastapi:app", port=graph.PORT, workers=graph.WORKERS, access_log=False)
