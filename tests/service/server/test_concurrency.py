"""Concurrent clients get the same responses as they would sequential."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.drawing import DIGITS, draw_digit_mask, draw_small_digit, dump_image, dump_npy, halve_image, render_mask


def test_batching_does_not_change_responses(server, client):
    rng, requests = np.random.default_rng(0), []
    for index in range(120):
        image = draw_small_digit(DIGITS[index % 10], rng.uniform(-180, 180))
        body = [image, image / 255, halve_image(image), 255 - image, image * np.nan, np.stack([image] * 300)][index % 6]
        body = dump_image(render_mask(draw_digit_mask(DIGITS[index % 10]))) if index % 11 == 0 else dump_npy(body)
        requests.append((rng.choice(["/classify", "/classify?top_k=1&max_tilt=40", "/classify?preprocess=none"]), body))

    def post_request(connection, request):
        response = connection.post(request[0], content=request[1]).json()
        return response.get("predictions", [response])[-1]

    sequential = [post_request(client, request) for request in requests]

    def run_client(seed):
        with server.create_client() as connection:
            for index in np.random.default_rng(seed).integers(len(requests), size=40):
                actual, expected = post_request(connection, requests[index]), sequential[index]
                assert actual.keys() == expected.keys()
                for key in actual.keys() - {"top"}:
                    assert actual[key] == pytest.approx(expected[key], abs=0.11 if key == "angle" else 1.1e-4)
                body = requests[index][1]
                with server.connect() as aborted:  # It disconnects mid-body, or before its response.
                    headers = b"POST /classify HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
                    aborted.sendall(headers + body[: len(body) - index % 2])

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(run_client, range(24)))
