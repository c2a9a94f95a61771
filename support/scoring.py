"""Accuracy metrics, measured over HTTP. The benchmarks score whole data sets, and the tests every `stride`-th image.

Accuracies and calibration errors are in percent. A directory of files has one subdirectory for each label.
"""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage, special

from so2net.bundle.storage import find_bundle
from so2net_training.datasets.public import load_public_dataset
from so2net_training.evaluation.metrics import compute_calibration_error
from so2net_training.tasks.classification.scores import compute_scores
from support.drawing import dump_image, dump_npy, simulate_photo
from support.pages import compose_mnist_row

PAGE_ANGLES = 0, 90, 143


@functools.cache
def load_test_set(name="mnist"):
    return load_public_dataset(name, "t10k")


def classify_array(client, model, images, **query):
    params = {name: value for name, value in query.items() if value is not None}
    return client.post("/classify", params={"model": model, **params}, content=dump_npy(images)).json()["predictions"]


def score_test_set(client, model, stride=1):
    """Return the metrics that a manifest records, on the test split of the model's data set."""
    manifest = find_bundle(model).manifest
    examples = load_test_set(manifest.recipe["data"]["name"])[::stride]

    def classify_examples(batch, max_tilt):
        return classify_array(client, model, batch.images, max_tilt=max_tilt)

    return compute_scores(classify_examples, examples, manifest)


def score_shifts(client, model, stride=1):
    """Return the largest accuracy drops under integer translations of upright digits, clipped at the frame."""
    digits = load_test_set()[::stride]

    def measure_accuracy(shift, preprocess):
        shifted = ndimage.shift(digits.images, (0, *shift), order=0)
        predictions = classify_array(client, model, shifted, preprocess=preprocess, top_k=1)
        return 100 * np.mean(np.array([prediction["label"] for prediction in predictions]) == digits.labels.astype(str))

    def measure_max_drop(max_shift, preprocess):
        shifts = itertools.product(range(-max_shift, max_shift + 1), repeat=2)
        accuracies = {shift: measure_accuracy(shift, preprocess) for shift in shifts}
        return accuracies[0, 0] - min(accuracies.values())

    return {"shift_drop": measure_max_drop(2, "auto"), "shift_drop_unprocessed": measure_max_drop(1, "none")}


def score_rotation(client, model, count=200):
    """Return the maximum error of `/rotate` at right angles, and its MSE relative to bilinear and bicubic rotation."""
    digits, rng = load_test_set().images[:count] / np.float32(255), np.random.default_rng(0)

    def rotate_images(images, theta):
        query = {"model": model, "theta": theta}
        return np.load(io.BytesIO(client.post("/rotate", params=query, content=dump_npy(images)).content))

    error = bilinear_error = 0
    for digit, theta in zip(digits, rng.uniform(-180, 180, count), strict=True):
        upscaled = special.expit(14 * (ndimage.zoom(digit, 6, order=3, grid_mode=True, mode="grid-constant") - 0.5))
        pair = upscaled, ndimage.rotate(upscaled, theta, reshape=False, order=3)
        source, expected = (image.reshape(28, 6, 28, 6).mean(axis=(1, 3)) for image in pair)
        bilinear = np.asarray(Image.fromarray(source).rotate(theta, Image.Resampling.BILINEAR)).clip(0, 1)
        error += np.mean((rotate_images(source, theta) - expected) ** 2)
        bilinear_error += np.mean((bilinear - expected) ** 2)
    rotated = bicubic = digits
    for _ in range(36):
        rotated, bicubic = rotate_images(rotated, 10), _rotate_bicubic(bicubic, 10)
    return {
        "right_angle_error": max(
            abs(rotate_images(digits, 90 * k) - np.rot90(digits, k, (1, 2))).max() for k in (0, 1)
        ),
        "single_mse_ratio": error / bilinear_error,
        "repeated_mse_ratio": np.mean((rotated - digits) ** 2) / np.mean((bicubic - digits) ** 2),
    }


def _rotate_bicubic(images, theta):
    """Use Catmull–Rom, as scikit-image does. Pillow's and OpenCV's kernels are sharper, and ring when repeated."""
    y, x = np.indices((28, 28)) - 13.5
    source = (x + 1j * y) * np.exp(1j * np.radians(theta)) + 13.5 + 13.5j

    def compute_weights(positions):
        distance = abs(positions.reshape(-1, 1) - np.arange(28))
        near, far = np.polyval([1.5, -2.5, 0, 1], distance), np.polyval([-0.5, 2.5, -4, 2], distance)
        return np.where(distance < 1, near, far * (distance < 2))

    rotated = ((compute_weights(source.imag) @ images) * compute_weights(source.real)).sum(axis=-1)
    return rotated.reshape(images.shape).clip(0, 1)


def _rotate_file(content, degrees):
    """Rotate as an image editor does: expand the canvas, and fill the corners with the median border color."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA")
    pixels = np.asarray(image)
    fill = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0).astype(int)
    rotated = image.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=tuple(fill.tolist()))
    return dump_image(rotated, compress_level=0)


def read_labeled_files(directory, degrees=0, stride=1):
    """Yield each file's label and content, rotated by `degrees`."""
    for path in sorted(directory.glob("*/*"))[::stride]:
        yield path.parent.name, _rotate_file(path.read_bytes(), degrees) if degrees else path.read_bytes()


def classify_files(client, model, files, **query):
    """Return each labeled file's prediction, with the added keys `expected` and `correct`."""
    results = []
    for expected, body in files:
        prediction = client.post("/classify", params={"model": model, **query}, content=body).json()
        label = "empty" if prediction["status"] == "blank" else prediction["label"] or ""
        results.append(prediction | {"expected": expected, "correct": label.replace("/", "-") == expected})
    return results


def _compute_accuracy(results):
    return 100 * np.mean([result["correct"] for result in results])


def _compute_calibration(results):
    confidences, correct = (np.array([result[key] for result in results]) for key in ("confidence", "correct"))
    return 100 * compute_calibration_error(confidences, correct, bins=5)


def score_user_digits(client, model, directory, rotated_stride=1):
    def classify_directory(degrees=0, stride=1, **query):
        return classify_files(client, model, read_labeled_files(directory, degrees, stride), **query)

    upright = classify_directory()
    return {
        "files_upright": _compute_accuracy(upright),
        "files_rotated_90": _compute_accuracy(classify_directory(90, rotated_stride)),
        "files_rotated_37": _compute_accuracy(classify_directory(37, rotated_stride)),
        "files_max_tilt_45": _compute_accuracy(classify_directory(max_tilt=45)),
        "files_confident_errors": sum(not result["correct"] and result["confidence"] >= 0.95 for result in upright),
        "files_unfamiliar": sum(result["status"] == "unfamiliar" for result in upright),
        "files_calibration_error": _compute_calibration(upright),
    }


def score_grid_cells(client, model, directory):
    results = classify_files(client, model, read_labeled_files(directory))
    digits = [result for result in results if result["expected"] != "empty"]
    return {
        "cells_blank": _compute_accuracy([result for result in results if result["expected"] == "empty"]),
        "cells_correct": _compute_accuracy(digits),
        "cells_calibration_error": _compute_calibration(digits),
    }


def score_garments(client, model, directory):
    results = classify_files(client, model, read_labeled_files(directory))
    return {
        "garments_blank": sum(result["status"] == "blank" for result in results),
        "garments_correct": sum(result["correct"] for result in results),
    }


def _compute_digit_accuracy(expected, actual):
    """Return 1 minus the normalized edit distance, in percent. Characters other than digits are ignored."""
    expected, actual = (list(filter(str.isdecimal, text)) for text in (expected, actual))
    distances = list(range(len(actual) + 1))
    for row, expected_digit in enumerate(expected, 1):
        previous, distances = distances, [row]
        for column, digit in enumerate(actual):
            substitution = previous[column] + (expected_digit != digit)
            distances.append(min(distances[-1] + 1, previous[column + 1] + 1, substitution))
    return 100 * max(1 - distances[-1] / len(expected), 0)


def create_text_reader(client):
    return lambda body: client.post("/detect", content=body).json()["text"]


def score_text_reader(read_text, files):
    return np.mean([_compute_digit_accuracy(text, read_text(body)) for text, body in files])


def generate_mnist_rows(count, touching):
    """Yield labeled JPEG files, each a simulated photo of five test digits."""
    rng = np.random.default_rng(1)
    for row in range(count):
        digits = load_test_set()[5 * row : 5 * row + 5]
        image = simulate_photo(compose_mnist_row(digits.images, rng, touching), shadow=0.3, seed=row)
        yield "".join(map(str, digits.labels)), dump_image(image, "JPEG", quality=90)


def count_single_labels(client, directory):
    """Count the files for which `/classify` returns a label."""
    responses = (client.post("/classify", content=body) for _, body in read_labeled_files(directory))
    return sum(response.json()["label"] is not None for response in responses)
