"""Near-duplicates, label noise and `--from`, on the real data sets: `python -m benchmarks.improving [--write]`.

It shares the cache of `benchmarks.custom`, and reuses any runs in it. Run it on an idle machine.
"""

import functools
import io
import re
import shutil
import sys

import numpy as np
from PIL import Image, ImageOps

from benchmarks.common import format_table, get_data_directory, publish_section
from benchmarks.custom import CACHE_DIRECTORY, train_model
from benchmarks.real_sets import list_split, measure_accuracies, predict_field
from so2net_training.datasets.preprocess import list_classes, preprocess_samples, survey_samples
from so2net_training.datasets.samples import Sample
from so2net_training.datasets.sources import list_samples
from support.drawing import dump_image
from support.pages import estimate_background_color

DUPLICATE_COUNT = 200


def train_relabeled(directory, name, get_label):
    """Train on symlinks to the training split. `get_label(index, label)` gives a new label, or None to omit a file."""
    shutil.rmtree(data := CACHE_DIRECTORY / f"{name}.data", ignore_errors=True)
    for index, (file, label) in enumerate(zip(*list_split(directory, "train"), strict=True)):
        if new_label := get_label(index, label):
            (data / "train" / new_label).mkdir(parents=True, exist_ok=True)
            (data / "train" / new_label / f"{index}{file.suffix}").symlink_to(file)
    train_model(name, data)
    return CACHE_DIRECTORY / name


def train_with_label_noise(directory):
    """Return a bundle trained with 5% of wrong labels, and the percentage of those that its report lists."""
    labels, rng = list_split(directory, "train")[1], np.random.default_rng(0)
    indices = rng.choice(len(labels), len(labels) // 20, replace=False).tolist()
    wrong_labels = {index: rng.choice(np.setdiff1d(labels, labels[index])) for index in indices}
    bundle = train_relabeled(directory, f"{directory.name}-mislabelled", wrong_labels.get)
    section = (bundle / "report.html").read_text().partition('id="suspects"')[2]
    suspects = [int(index) for index in re.findall(r"<br>train/[^/]+/(\d+)", section)]
    assert len(suspects) == len(labels) // 10
    return bundle, 100 * len(wrong_labels.keys() & suspects) / len(wrong_labels)


def train_without_first_class(directory):
    omitted = list_split(directory, "train")[1][0]
    return train_relabeled(directory, f"{directory.name}-less", lambda _, label: None if label == omitted else label)


def measure_warm_start(title, directory, bundle):
    full_model, full_seconds, _ = train_model(f"{directory.name}-0", directory, "--seed", "0")
    warm_model, warm_seconds, _ = train_model(f"{bundle.name}-from", directory, "--from", bundle)
    scores = [
        measure_accuracies(functools.partial(predict_field, model), directory) for model in (full_model, warm_model)
    ]
    return [title, *("{:.1f} / {:.1f}".format(*pair) for pair in scores), f"{warm_seconds / full_seconds:.2f}"]


def measure_duplicate_detection(directory):
    """Each duplicate is rotated at random by one of 3 filters. Half are mirrored, and a quarter JPEG-compressed."""
    samples, rng = [sample for sample in list_samples(directory) if sample.split == "train"], np.random.default_rng(1)
    indices, duplicates = rng.choice(len(samples), DUPLICATE_COUNT, replace=False), []
    for number, sample in enumerate(samples[index] for index in indices):
        image = Image.fromarray(sample.decode_image(3, full_resolution=True).squeeze())
        options = {"expand": directory.name.startswith("plankton"), "fillcolor": estimate_background_color(image)}
        image = ImageOps.mirror(image) if number % 2 else image
        image = image.rotate(rng.uniform(0, 360), (0, 2, 3)[number % 3], **options)
        image = image if number % 4 else Image.open(io.BytesIO(dump_image(image, "JPEG", quality=85)))
        duplicates.append(Sample("", sample.target, "train", np.atleast_3d(image)))
    _, groups = preprocess_samples(samples + duplicates, list_classes(samples), *survey_samples(samples, None, "auto"))
    recall = np.mean(groups[indices] == groups[len(samples) :])
    false_positive_rate = 1 - len(set(groups[: len(samples)])) / len(samples)
    return [f"`{directory.name}`", f"{100 * recall:.0f}", f"{100 * false_positive_rate:.1f}"]


def main(write):
    data = get_data_directory()
    blood, plankton = data / "blood-few", data / "plankton-few"
    noisy_bundle, recall = train_with_label_noise(blood)
    rows = [
        measure_warm_start("`blood-few`, after its 5% of wrong labels are fixed", blood, noisy_bundle),
        measure_warm_start("`plankton-few`, after a class is added", plankton, train_without_first_class(plankton)),
    ]
    header = ["% correct: as given / at random angles", "A full run", "With `--from`", "Fraction of the time"]
    note = f"With 5% of `blood-few`'s labels changed at random, {recall:.0f}% of those are among the report's suspects."
    publish_section("results.md", "improving", f"{format_table(header, rows)}\n\n{note}", write)
    rows = [measure_duplicate_detection(data / name) for name in ("blood-few", "plankton-few", "steel", "wafers")]
    header = ["Set", "% of rotated duplicates detected", "% of originals flagged as duplicates"]
    publish_section("results.md", "copies", format_table(header, rows), write)


if __name__ == "__main__":
    main("--write" in sys.argv)
