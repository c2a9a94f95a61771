import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)


@pytest.fixture(scope="module")
def document(server):
    return schemathesis.openapi.from_url(server.url + "/openapi.json")


@pytest.mark.parametrize("path,query", [("/classify", {"include": "input"}), ("/rotate", {"theta": 30})])
def test_the_examples_get_responses_that_match_the_schema(client, document, path, query):
    assert client.get("/docs").status_code == 200
    content = client.get("/openapi.json").json()["paths"][path]["post"]["requestBody"]["content"]
    for example in content["application/json"]["examples"].values():
        response = client.post(path, params=query, json=example["value"])
        assert response.status_code == 200
        document[path]["POST"].validate_response(response)
    assert client.post(path, params=query, content=content["text/csv"]["example"]).status_code == 200


def test_the_rotate_response_is_declared_as_binary(client):
    content = client.get("/openapi.json").json()["paths"]["/rotate"]["post"]["responses"]["200"]["content"]
    assert list(content).index("application/octet-stream") < list(content).index("application/json")
    assert next(iter(content.values()))["schema"]["format"] == "binary"


def test_generated_requests_get_documented_responses(document):
    checks = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]

    @hypothesis.given(document.as_strategy() | document.as_strategy(schemathesis.GenerationMode.NEGATIVE))
    def validate_case(case):
        case.call_and_validate(checks=checks)

    validate_case()
