"""Accuracy of `mnist` on words, signs, forms and tight crops: `python -m benchmarks.writing [--write]`.

Needs `chars74k/char74k.json` under `SO2NET_DATA`: the stroke trajectories of Chars74K's 55 writers, by character.
"""

import json
import sys

import cv2
import numpy as np

import so2net
from benchmarks.common import format_table, get_data_directory, publish_section
from support.drawing import DIGITS, dump_image, render_mask, render_tight_crop, simulate_photo
from support.pages import add_grid_lines, compose_form, compose_row, draw_symbol, rotate_mask
from support.scoring import load_test_set

# The thresholds were tuned on the other writers, and on other words.
WRITERS = range(27, 55)
WORDS = [
    "AMOUNT",
    "BATCH",
    "CASH",
    "DUE",
    "FLOOR",
    "GROSS",
    "NET",
    "ORDER",
    "PAID",
    "QTY",
    "SEAT",
    "TAX",
    "UNITS",
    "Year",
]
PATTERNS = "##.##", "#,###", "-##.#", "##:##", "###-###", "##/##/##"
MASK_SIZE, PAGE_COUNT = 84, 280


class Handwriting:
    def __init__(self, file):
        self._trajectories = json.loads(file.read_text())

    def draw_character(self, character, writer):
        """Return a square mask of `MASK_SIZE`. Lowercase letters without ascenders or descenders have x-height."""
        if character not in self._trajectories:
            return draw_symbol(character, MASK_SIZE)
        strokes = [np.array(stroke, float) for stroke in self._trajectories[character][writer] if stroke]
        points, height = np.concatenate(strokes), MASK_SIZE * (0.42 if character in "acemnorsuvwxz" else 0.68)
        scale = height / max(np.ptp(points[:, 1]), np.ptp(points[:, 0]) / 1.35)
        origin = (points[:, 0].min() + points[:, 0].max()) / 2, points[:, 1].max()
        paths = [np.int32(4 * ((stroke - origin) * scale + (MASK_SIZE / 2, 0.84 * MASK_SIZE))) for stroke in strokes]
        canvas = cv2.polylines(np.zeros((4 * MASK_SIZE, 4 * MASK_SIZE), np.uint8), paths, False, 255, 20)
        return cv2.resize(canvas / 255, (MASK_SIZE, MASK_SIZE), interpolation=cv2.INTER_AREA)

    def draw_text(self, text, writer, rng):
        words = text.split()
        gaps = [rng.uniform(6, 16) + 45 * (index == 0) for word in words for index in range(len(word))]
        return compose_row([self.draw_character(character, writer) for character in "".join(words)], gaps[1:])


def score_model(model, handwriting):
    rng = np.random.default_rng(0)

    def sample_number(pattern):
        return "".join(str(rng.integers(10)) if character == "#" else character for character in pattern)

    def score_pages(draw_page):
        """`draw_page(index, writer)` returns the expected text and a mask."""
        correct = []
        for index in range(PAGE_COUNT):
            text, mask = draw_page(index, WRITERS[index % len(WRITERS)])
            mask = rotate_mask(mask, rng.uniform(0, 360)) if index % 3 == 2 else mask
            image = simulate_photo(mask, shadow=0.3, seed=index)
            correct.append(model.detect(dump_image(image, "JPEG", quality=90))["text"] == text)
        return 100 * np.mean(correct)

    def draw_digits(index, writer, pattern="#####"):
        return (text := sample_number(pattern)), handwriting.draw_text(text, writer, rng)

    def draw_punctuated_number(index, writer):
        return draw_digits(index, writer, PATTERNS[index // 3 % len(PATTERNS)])

    def draw_word(index, writer):
        return "", handwriting.draw_text(rng.choice(WORDS), writer, rng)

    def draw_word_and_number(index, writer):
        return (text := sample_number("####")), handwriting.draw_text(f"{rng.choice(WORDS)} {text}", writer, rng)

    def draw_form(index, writer):
        drops = [rng.integers(-2, 5) if rng.random() < 0.5 else None for _ in range(5)]
        text = sample_number("#####")
        return text, compose_form(
            [handwriting.draw_character(digit, writer) for digit in text], 14 * (index % 2), drops
        )

    def draw_faint_digits(index, writer):
        text, mask = draw_digits(index, writer)
        return text, add_grid_lines(mask, 0.25)

    def measure_unfamiliar_rate(characters):
        masks = (handwriting.draw_character(character, writer) for character in characters for writer in WRITERS)
        predictions = model.classify(list(map(render_mask, masks)))
        return 100 * np.mean([prediction["status"] == "unfamiliar" for prediction in predictions])

    return {
        "Five digits": score_pages(draw_digits),
        "A number with signs": score_pages(draw_punctuated_number),
        "A word, which should give no text": score_pages(draw_word),
        "A word and a number": score_pages(draw_word_and_number),
        "Five digits in a form's boxes, half of them touching a line": score_pages(draw_form),
        "Five digits in pencil as faint as the paper's squares": score_pages(draw_faint_digits),
        "`/classify`: capitals called `unfamiliar`": measure_unfamiliar_rate("ABCDEFGHIJKLMNOPQRSTUVWXYZ"),
        "`/classify`: digits called `unfamiliar`": measure_unfamiliar_rate(DIGITS),
        "`/classify`: bold MNIST digits with no margin, correct": score_tight_crops(model),
    }


def score_tight_crops(model):
    digits = load_test_set()[:1000]
    masks = (cv2.dilate(cv2.resize(image / 255, None, fx=6, fy=6), np.ones((9, 9))) for image in digits.images)
    labels = [prediction["label"] for prediction in model.classify(list(map(render_tight_crop, masks)))]
    return 100 * np.mean(np.array(labels) == digits.labels.astype(str))


if __name__ == "__main__":
    scores = score_model(so2net.load("mnist"), Handwriting(get_data_directory() / "chars74k" / "char74k.json"))
    rows = [[title, f"{percent:.1f}"] for title, percent in scores.items()]
    publish_section("results.md", "writing", format_table(["", "%"], rows), "--write" in sys.argv)
