import os
from pathlib import Path

import hypothesis
import pytest

from so2net.bundle.storage import find_bundle
from so2net.runtime.cuda import NoCudaError, query_gpu_count
from so2net.tasks.classification.model import ClassificationModel
from support.servers import launch_server

# Deterministic by default. `--hypothesis-profile=long` runs many more examples, with a random seed.
_COMMON_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("fast", derandomize=True, max_examples=150, **_COMMON_SETTINGS)
hypothesis.settings.register_profile("long", derandomize=False, max_examples=5000, **_COMMON_SETTINGS)
hypothesis.settings.load_profile("fast")

# Longest first, so that no xdist worker starts a slow file while the others run out of work.
SLOW_PATH_PREFIXES = [
    "tests/training/test_custom",
    "tests/training/test_train",
    "tests/test_docs",
    "tests/service/test_playground",
    "tests/test_shipped_models",
    "tests/service/server/",
    "tests/training/",
    "tests/service/io/",
    "tests/service/preprocessing/",
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def get_priority(item):
        matches = (index for index, prefix in enumerate(SLOW_PATH_PREFIXES) if item.nodeid.startswith(prefix))
        return next(matches, len(SLOW_PATH_PREFIXES))

    items.sort(key=get_priority)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            query_gpu_count()
        except NoCudaError as reason:
            pytest.skip(f"needs a GPU, and {reason}")


@pytest.fixture(scope="session")
def data_directory():
    if not os.environ.get("SO2NET_DATA"):
        pytest.skip("needs the full data sets: set SO2NET_DATA to a directory with mnist/ and fashion-mnist/")
    return Path(os.environ["SO2NET_DATA"])


@pytest.fixture(scope="session")
def mnist():
    return ClassificationModel(find_bundle("mnist"))


@pytest.fixture(scope="session")
def server():
    with launch_server("--workers", 1) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="session")
def client(server):
    with server.create_client() as client:
        yield client


@pytest.fixture(scope="session")
def classify(client):
    """Posts bytes unchanged, and any other body as JSON. Asserts status 200, and returns the parsed response."""

    def post_body(body, **query):
        response = client.post("/classify", params=query, **{"content" if isinstance(body, bytes) else "json": body})
        assert response.status_code == 200, response.text
        return response.json()

    return post_body


@pytest.fixture(scope="session")
def post_invalid(client):
    """Posts a body, asserts that it is rejected with `status`, and returns the error message."""

    def post_body(status, body, path="/classify"):
        response = client.post(path, **{"content" if isinstance(body, bytes) else "json": body})
        assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
        assert list(response.json()) == ["error"]
        assert len(response.text) < 500
        return response.json()["error"]

    return post_body
