from dataclasses import replace

import numpy as np

from so2net.tasks.detection.detections import NO_LINE, Detections

DETECTIONS = Detections(
    labels=["a", "b", "c"],
    image_size=(50, 80),
    boxes=np.arange(16).reshape(4, 4),
    centers=np.full((4, 2), (1.26, 2.04)),
    confidence=np.float32([0.3, 0.98766, 0.9, 0.8]),
    class_ids=np.array([1, 2, 0, 2]),
    angles=np.array([np.nan, -180, 12.34, 190]),
    is_familiar=np.array([False, True, True, True]),
    lines=np.array([NO_LINE, 0, 0, 1]),
    signs=np.array(["", "-", ".", ""]),
    page_angle=270.04,
)


def test_response_rounds_values_and_counts_only_familiar_objects():
    response = DETECTIONS.to_response()
    assert (response["text"], response["angle"], response["size"]) == ("-c.a\nc", -90, [80, 50])
    assert list(response["counts"].items()) == [("a", 1), ("c", 2)]
    assert [list(item.values()) for item in response["objects"]] == [
        ["b", 0.3, None, "unfamiliar", [0, 1, 2, 3], [1.3, 2.0], None],
        ["c", 0.9877, 180, "ok", [4, 5, 6, 7], [1.3, 2.0], 0],
        ["a", 0.9, 12.3, "ok", [8, 9, 10, 11], [1.3, 2.0], 0],
        ["c", 0.8, -170, "ok", [12, 13, 14, 15], [1.3, 2.0], 1],
    ]


def test_page_without_familiar_objects_has_no_angle():
    response = DETECTIONS[~DETECTIONS.is_familiar].to_response()
    assert (response["text"], response["angle"], response["counts"], len(response["objects"])) == ("", None, {}, 1)


def test_response_round_trips_with_and_without_objects():
    for count in 0, 4:
        response = replace(DETECTIONS, signs=None)[np.arange(count)].to_response()
        assert (response["text"], len(response["objects"])) == (None, count)
        assert Detections.from_response(response, DETECTIONS.labels).to_response() == response
