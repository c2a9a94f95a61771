"""The options that Ray Serve is given, with a mock in place of Ray."""

import asyncio
import os
import pkgutil
import sys
from unittest import mock

import pytest

MIB = 2**20


@pytest.fixture
def serve():
    ray = mock.MagicMock()
    with (
        mock.patch.dict(os.environ, SO2NET_MAX_REQUESTS="7", SO2NET_MAX_BODY_MIB="2"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setitem(sys.modules, "ray", ray)
        pkgutil.resolve_name("so2net.api.ray_serve:application")({})
        yield ray.serve
        del sys.modules["so2net.api.ray_serve"]


def test_the_queue_is_bounded(serve):
    assert serve.deployment.call_args.kwargs["max_queued_requests"] == 7


@pytest.mark.parametrize("sent_mib,expected_mib", [(2, 2), (3, 3), (50, 3)])
def test_the_proxy_buffers_at_most_one_chunk_past_the_body_limit(serve, sent_mib, expected_mib):
    chunk, disconnect = {"type": "http.request", "body": bytes(MIB), "more_body": True}, {"type": "http.disconnect"}
    buffered = []

    async def buffer_body(scope, receive, send):
        while (message := await receive()) != disconnect:
            buffered.append(len(message["body"]))

    [middleware] = pkgutil.resolve_name(os.environ["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"])()
    receive = mock.AsyncMock(side_effect=[chunk] * sent_mib + [disconnect])
    asyncio.run(middleware.cls(buffer_body, **middleware.kwargs)({"type": "http"}, receive, None))
    assert sum(buffered) == expected_mib * MIB
    assert receive.await_count == sent_mib + 1  # The rest is drained, so that the client can read the response.
