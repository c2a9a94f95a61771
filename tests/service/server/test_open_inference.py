import base64

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from support.drawing import draw_digit_mask, draw_small_digit, dump_image, dump_npy, halve_image, render_mask
from support.pages import draw_number

IMAGES = np.stack([draw_small_digit("2", 40), draw_small_digit("7", -100)] * 30)
FILES = [
    dump_image(render_mask(draw_digit_mask("4"))),
    dump_image(render_mask(draw_digit_mask("2")).rotate(90), "JPEG"),
    dump_image(render_mask(0 * draw_digit_mask("2"))),
    dump_image(render_mask(draw_number("42"))),
]


@pytest.fixture(scope="module")
def triton_client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def create_inputs(array, binary=True, name="image"):
    tensor = triton.InferInput(name, list(array.shape), triton.np_to_triton_dtype(array.dtype))
    return [tensor.set_data_from_numpy(array, binary_data=binary)]


def test_health_and_metadata(triton_client):
    assert triton_client.is_server_live() and triton_client.is_server_ready()
    assert triton_client.is_model_ready("mnist") and triton_client.is_model_ready("mnist", "1")
    assert not triton_client.is_model_ready("mnist", "2") and not triton_client.is_model_ready("other")
    assert triton_client.get_server_metadata()["name"] == "so2net"
    assert [output["name"] for output in triton_client.get_model_metadata("mnist")["outputs"]] == [
        "probabilities",
        "angle",
    ]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize(
    "array",
    [
        IMAGES,
        IMAGES[:1, None],
        IMAGES[:2, ..., None] / np.float32(255),
        np.stack([halve_image(image) for image in IMAGES]),
    ],
)
def test_inference_agrees_with_classify(triton_client, classify, array, binary, compression):
    outputs = [triton.InferRequestedOutput(name, binary_data=binary) for name in ("angle", "probabilities")]
    compressed = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    result = triton_client.infer("mnist", create_inputs(array, binary), outputs=outputs, request_id="r1", **compressed)
    expected = classify(dump_npy(array), preprocess="none", max_tilt=180)["predictions"]
    assert result.get_response()["id"] == "r1"
    assert result.as_numpy("probabilities").argmax(axis=1).tolist() == [
        int(prediction["label"]) for prediction in expected
    ]
    assert result.as_numpy("angle") == pytest.approx([prediction["angle"] for prediction in expected], abs=0.06)


def test_all_outputs_are_returned_by_default(triton_client, client):
    assert triton_client.infer("mnist", create_inputs(IMAGES), model_version="1").as_numpy("probabilities").shape == (
        60,
        10,
    )
    nested = {"name": "image", "shape": [1, 28, 28], "datatype": "UINT8", "data": IMAGES[:1].tolist()}
    response = client.post("/v2/models/mnist/infer", json={"model_name": "mnist", "inputs": [nested]}).json()
    assert [len(output["data"]) for output in response["outputs"]] == [10, 1]


@pytest.mark.parametrize(
    "inputs,cause",
    [
        (create_inputs(IMAGES, name="x"), "image"),
        (create_inputs(IMAGES[:, :20]), r"\[n, 1, 28, 28\]"),
        (create_inputs(IMAGES.astype(np.float64)), "FP32"),
        (create_inputs(IMAGES.astype(np.float32)), "between 0 and 1"),
        (create_inputs(IMAGES * np.float32("nan")), "between 0 and 1"),
        ([create_inputs(IMAGES)[0].set_shape([2, 28, 28])], "bytes"),
        (create_inputs(np.array([FILES[0], b"words"], object)), "Image 1: This is not an image"),
        (create_inputs(np.array([FILES[0][:99]], object)), "damaged or cut off"),
        (create_inputs(np.array([FILES[:2]], object)), r"\[n, 1\]"),
        ([create_inputs(np.array(FILES, object))[0].set_shape([2])], "2 files, but got more"),
    ],
)
def test_errors_reach_the_triton_client(triton_client, inputs, cause):
    with pytest.raises(InferenceServerException, match=cause):
        triton_client.infer("mnist", inputs)


def test_the_configuration(triton_client):
    config = triton_client.get_model_config("mnist")
    assert config == triton_client.get_model_config("mnist", "1")
    assert config["input"] == [
        {"name": "image", "data_type": "TYPE_FP32", "dims": [1, 28, 28], "format": "FORMAT_NCHW"}
    ]
    assert [(output["name"], output["dims"]) for output in config["output"]] == [
        ("probabilities", [10]),
        ("angle", [1]),
    ]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("count", [2, 99])
def test_the_classification_extension(triton_client, binary, count):
    result = triton_client.infer(
        "mnist", create_inputs(IMAGES), outputs=[triton.InferRequestedOutput("probabilities", binary, count)]
    )
    entries = np.char.split(result.as_numpy("probabilities").astype(str), ":").tolist()
    probabilities = triton_client.infer("mnist", create_inputs(IMAGES)).as_numpy("probabilities")
    assert [row[0][1:] for row in entries] == [["2", "2"], ["7", "7"]] * 30
    actual = np.array([[float(entry[0]) for entry in row] for row in entries])
    assert actual == pytest.approx(-np.sort(-probabilities)[:, :count], abs=2e-6)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_image_files_as_bytes(triton_client, classify, binary, shape):
    files = FILES if binary else [base64.b64encode(file) for file in FILES]
    result = triton_client.infer("mnist", create_inputs(np.array(files, object).reshape(shape), binary))
    assert result.as_numpy("status").tolist() == [b"ok", b"ok", b"blank", b"several"]
    expected, actual = [classify(file, max_tilt=180) for file in FILES], result.as_numpy("probabilities")
    assert actual.argmax(axis=1)[:2].tolist() == [4, 2]
    assert actual.max(axis=1) == pytest.approx([prediction["confidence"] for prediction in expected], abs=2e-4)
    assert result.as_numpy("angle") == pytest.approx([prediction["angle"] or 0 for prediction in expected], abs=0.11)


def test_parameters_may_be_null(client):
    tensor = {
        "name": "image",
        "shape": [1, 28, 28],
        "datatype": "UINT8",
        "data": IMAGES[:1].tolist(),
        "parameters": None,
    }
    body = {"id": None, "parameters": None, "inputs": [tensor], "outputs": [{"name": "angle", "parameters": None}]}
    assert [output["name"] for output in client.post("/v2/models/mnist/infer", json=body).json()["outputs"]] == [
        "angle"
    ]


RAW_HEADERS = {"Inference-Header-Content-Length": "0"}
FLOATS = IMAGES[1:2] / np.float32(255)


@pytest.mark.parametrize(
    "array",
    [
        FLOATS,
        np.frombuffer(b"\xff\xd8\xff\x3e" + FLOATS.tobytes()[4:], "<f4").reshape(FLOATS.shape),
        np.array(FILES[:1], object),
        np.array([dump_image(render_mask(draw_digit_mask("4", (60, 60)))).ljust(FLOATS.nbytes, b"\0")], object),
    ],
    ids=["tensor", "tensor with a JPEG signature", "file", "file of the tensor's length"],
)
def test_a_raw_binary_request_returns_every_output_as_binary(client, triton_client, array):
    body = array[0] if array.dtype == object else array.tobytes()
    response = client.post("/v2/models/mnist/infer", content=body, headers=RAW_HEADERS)
    assert response.status_code == 200, response.text
    header_length = int(response.headers["Inference-Header-Content-Length"])
    result = triton_client.parse_response_body(response.content, header_length=header_length)
    expected = triton_client.infer("mnist", create_inputs(array))
    assert result.get_response() == expected.get_response()
    for output in expected.get_response()["outputs"]:
        assert np.array_equal(result.as_numpy(output["name"]), expected.as_numpy(output["name"]))


@pytest.mark.parametrize("body", [b"", IMAGES[0].tobytes(), FLOATS.tobytes() * 2], ids=["empty", "UINT8", "two images"])
def test_a_raw_binary_request_of_another_size_is_rejected(client, body):
    response = client.post("/v2/models/mnist/infer", content=body, headers=RAW_HEADERS)
    assert response.status_code == 400
    assert f"3136 bytes, but the body has {len(body)}" in response.json()["error"]
