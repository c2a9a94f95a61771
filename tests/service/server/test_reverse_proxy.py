"""The service behind a reverse proxy that strips a path prefix and does not forward it."""

from urllib.parse import urljoin

import pytest

PUBLIC_URL = "https://public.example/prefix"


@pytest.mark.parametrize(
    "method,path,expected",
    [
        ("GET", "/docs/", "/docs"),
        ("GET", "/static", "/static/"),
        ("GET", "/v2/models/mnist/", "/v2/models/mnist"),
        ("GET", "/v2/models/https:a%3Fb%20%C3%A9/", "/v2/models/https%3Aa%3Fb%20%C3%A9"),
        ("POST", "/rotate/?theta=-9&model=a%26b", "/rotate?theta=-9&model=a%26b"),
    ],
)
def test_redirects_keep_the_public_scheme_host_and_prefix(client, method, path, expected):
    headers = {"host": "a.example", "x-forwarded-host": "b.example", "x-forwarded-prefix": "/other"}
    response = client.request(method, path, headers=headers)
    assert response.status_code == 307
    assert urljoin(PUBLIC_URL + path, response.headers["location"]) == PUBLIC_URL + expected


def test_a_redirect_removes_every_trailing_slash(client):
    assert client.get("/docs//").headers["location"] == "../../docs"  # `urljoin` would drop the empty segment.


def test_the_openapi_server_url_keeps_the_prefix(client):
    [server] = client.get("/openapi.json").json()["servers"]
    assert urljoin(PUBLIC_URL + "/openapi.json", server["url"]) == PUBLIC_URL + "/"
