"""The playground and the API reference. They load nothing from other hosts."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.openapi.docs import get_redoc_html, get_swagger_ui_html
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

STATIC_PREFIX = "/static/"
_WEB_DIRECTORY = Path(__file__).parents[1] / "web"
_PLAYGROUND_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'"}
# The reference pages have inline scripts and styles, and ReDoc would fetch a logo from its vendor.
_REFERENCE_POLICY = "default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"


def add_playground(app: FastAPI) -> None:
    # The URLs are relative, so the pages also work behind a path prefix.
    swagger = get_swagger_ui_html(
        openapi_url="openapi.json",
        title="so2net API",
        swagger_js_url="static/swagger-ui-bundle.js",
        swagger_css_url="static/swagger-ui.css",
        swagger_favicon_url="static/icon.svg",
    )
    redoc = get_redoc_html(
        openapi_url="openapi.json",
        title="so2net API",
        redoc_js_url="static/redoc.standalone.js",
        redoc_favicon_url="static/icon.svg",
        with_google_fonts=False,
    )
    for page in swagger, redoc:
        page.headers["Content-Security-Policy"] = _REFERENCE_POLICY
    index_path = _WEB_DIRECTORY / "index.html"
    app.add_route("/", lambda _: FileResponse(index_path, headers=_PLAYGROUND_HEADERS), include_in_schema=False)
    app.add_route("/docs", lambda _: swagger, include_in_schema=False)
    app.add_route("/redoc", lambda _: redoc, include_in_schema=False)
    app.mount(STATIC_PREFIX, StaticFiles(directory=_WEB_DIRECTORY, packages=[("fastapi_offline", "static")]))
