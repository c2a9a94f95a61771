"""Reads tables that map image files to labels, as exported by Kaggle and Roboflow."""

import collections
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from so2net.errors import So2netError
from so2net.io.read_csv import detect_delimiter
from so2net.progress import log_message
from so2net.text import sanitize_text
from so2net_training.datasets.samples import (
    MISSING_LABELS,
    Sample,
    Split,
    create_detection_error,
    create_multilabel_error,
    normalize_label,
    parse_split,
    split_words,
)
from so2net_training.datasets.tree import File

# In order of priority.
LABEL_HEADINGS = ["label", "labels", "class", "class name", "label name", "category", "target", "y", "species"]
LABEL_HEADINGS += ["diagnosis", "dx", "breed", "class id", "label id", "category id", "classes", "type"]
_SPLIT_HEADINGS = "split", "set", "subset", "usage", "data set", "dataset", "partition"
_NUMBERING_HEADINGS = "", "unnamed", "index", "id"
_BOX_HEADINGS = {"xmin", "x min", "bbox", "bbox x", "box", "boxes", "x center", "encoded pixels", "prediction string"}
_MIN_PIXEL_COLUMNS = 64
_SAMPLE_ROWS = 50


class Row(NamedTuple):
    line: int
    cells: list[str]
    cell_count: int
    """Before `cells` was padded to the width of the table."""


class ImageIndex:
    """Finds a file by a path suffix, with or without its extension, ignoring case."""

    def __init__(self, files: Iterable[File]) -> None:
        self._by_name: dict[str, list[File]] = collections.defaultdict(list)
        for file in files:
            for path in {file.path, file.path[: len(file.path) - len(file.suffix)]}:
                for suffix in _list_path_suffixes(path):
                    self._by_name[suffix].append(file)

    def find_files(self, name: str) -> list[File]:
        return next((self._by_name[suffix] for suffix in _list_path_suffixes(name) if suffix in self._by_name), [])


def _list_path_suffixes(path: str) -> list[str]:
    parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def is_table(file: File) -> bool:
    """Kaggle's sample submission does not count, as its labels are placeholders."""
    return file.suffix in (".csv", ".tsv") and "submission" not in file.name.lower()


def is_pixel_table(file: File) -> bool:
    head = file.read()[: 2**20].decode(errors="replace")
    rows = (re.split(r"[,;\t| ]+", line) for line in head.splitlines()[:_SAMPLE_ROWS])
    wide_row = next((cells for cells in rows if len(cells) >= _MIN_PIXEL_COLUMNS), [])
    has_file_names = re.search(r"\.(png|jpe?g|tiff?|bmp|webp)\b", head, re.IGNORECASE)
    return sum(bool(re.search(r"\d", cell)) for cell in wide_row) > len(wide_row) / 2 and not has_file_names


def _read_rows(file: File, image_index: ImageIndex) -> list[Row]:
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise So2netError(f"{file.path} is not a table in UTF-8. Save it as CSV UTF-8.") from error
    delimiter = detect_delimiter(text[:10_000].splitlines(), ",;\t|") or ","
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows, line = list[Row](), 1
    try:
        for cells in reader:
            # A quoted cell may span lines, but not lines that are rows themselves.
            continuations = (text_line.split(delimiter) for cell in cells for text_line in cell.splitlines()[1:])
            if any(
                len(parts) > 1 and any(image_index.find_files(part.strip()) for part in parts)
                for parts in continuations
            ):
                raise _create_quote_error(file, line)
            rows.append(Row(line, [cell.strip(" \t\xa0\x1a\0") for cell in cells], len(cells)))
            line = reader.line_num + 1
    except csv.Error as error:  # A cell is over the field size limit.
        raise _create_quote_error(file, line) from error
    rows = [row for row in rows if any(row.cells) and not row.cells[0].startswith("# ")]
    # A title takes one cell.
    rows = list(itertools.dropwhile(lambda row: sum(map(bool, row.cells)) < 2, rows)) or rows
    width = max((row.cell_count for row in rows[:_SAMPLE_ROWS]), default=0)
    return [row._replace(cells=row.cells + [""] * (width - row.cell_count)) for row in rows]


def _create_quote_error(file: File, line: int) -> So2netError:
    return So2netError(f"Line {line} of {file.path} has a quote that is not closed on that line.")


class LabelTable:
    """`file_column` is None if no column names the images."""

    def __init__(self, file: File, image_index: ImageIndex) -> None:
        self.file, self._image_index, self._rows = file, image_index, _read_rows(file, image_index)
        self._all_rows = self._rows
        first = self._rows[0].cells if self._rows else []
        self._titles, self._headings = first, [" ".join(split_words(cell)) for cell in first]
        self.file_column = self._find_file_column()
        if self.file_column is not None and image_index.find_files(first[self.file_column]):
            self._titles = self._headings = ["?"] * len(first)
        else:
            self._rows = self._rows[1:]
        self.label_column = self._find_column(LABEL_HEADINGS)

    def _find_column(self, headings: Iterable[str]) -> int | None:
        columns = (self._headings.index(heading) for heading in headings if heading in self._headings)
        return next((column for column in columns if column != self.file_column), None)

    def _find_file_column(self) -> int | None:
        """The column that names the files.

        Row numbers and labels can match file names by chance, so the best column wins.
        """

        def score_column(column: int) -> tuple[bool, bool, int, bool]:
            names = {
                row.cells[column]
                for row in self._rows[:_SAMPLE_ROWS]
                if self._image_index.find_files(row.cells[column])
            }
            is_possible = bool(names) and self._headings[column] not in LABEL_HEADINGS
            has_extensions = any(PurePosixPath(name).suffix for name in names)
            return is_possible, has_extensions, len(names), self._headings[column] not in ("", "unnamed", "index")

        best = max(range(len(self._headings)), key=score_column, default=None)
        return best if best is not None and score_column(best)[0] else None

    def read_items(self, split: Split) -> list[Sample]:
        """`split` is used where neither the table nor an image's directory names one."""
        if _BOX_HEADINGS & {*self._headings}:
            raise create_detection_error(self.file.path)
        self._check_row_widths()
        table_split, split_column = parse_split(self.file.name), self._find_column(_SPLIT_HEADINGS)
        items: dict[str, Sample] = {}
        for row, label in zip(self._rows, self._parse_labels(table_split or split, split_column), strict=False):
            if label is None:
                continue
            explicit_split = (parse_split(row.cells[split_column]) if split_column is not None else None) or table_split
            file = self._resolve_file(row, explicit_split or split)
            if "\n" in label or "\r" in label:
                raise _create_quote_error(self.file, row.line)
            if sanitize_text(label) != label:
                raise So2netError(f"Line {row.line} of {self.file.path} has a control character in {label!r}.")
            if label in MISSING_LABELS and (explicit_split or _infer_split(file)) == "test":
                continue
            if label in MISSING_LABELS:
                raise So2netError(f"Line {row.line} of {self.file.path} has no label.")
            item = Sample(file.path, label, explicit_split or _infer_split(file) or split, file)
            if items.setdefault(file.path, item).target != label:
                raise create_multilabel_error(f"{self.file.path}, as on line {row.line},")
        self._check_classes({item.target for item in items.values()})
        return list(items.values())

    def _check_row_widths(self) -> None:
        """An unquoted delimiter splits a cell, which truncates a label or shifts it to another column."""
        first, *rows = self._all_rows
        width = max(index for index, cell in enumerate(first.cells, 1) if cell)
        # Some programs end every data row with a delimiter.
        max_cell_count = max(first.cell_count, min((row.cell_count for row in rows), default=0))
        for row in rows:
            if any(row.cells[width:]) or (width > 2 and row.cell_count > max_cell_count):
                raise So2netError(
                    f"Line {row.line} of {self.file.path} has {row.cell_count} cells, but line {first.line} has "
                    f"{width}. Put double quotes around a cell that contains the delimiter, or name every column."
                )

    def _check_classes(self, labels: set[str]) -> None:
        if any(len(parts := re.split(r"[ |;,]+", label)) > 1 and {*parts} <= labels for label in labels):
            raise create_multilabel_error(self.file.path)
        spellings: dict[str, str] = {}
        for label in sorted(labels):
            normalized = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            if (
                len(normalized) > 1 and (other := spellings.setdefault(normalized, label)) != label
            ):  # a and A may be two letters.
                raise So2netError(
                    f"{self.file.path} has both {other!r} and {label!r}. Spell them alike, or rename one."
                )

    def _resolve_file(self, row: Row, split: Split) -> File:
        assert self.file_column is not None
        matches = self._image_index.find_files(name := row.cells[self.file_column])
        if len(matches) > 1:
            exact = [file for file in matches if name in file.path] or matches
            matches = [file for file in exact if _infer_split(file) == split] or exact
        if len(matches) != 1:
            problem = f"could be {matches[0].path} or {matches[1].path}" if matches else "is not among the images"
            raise So2netError(f"Line {row.line} of {self.file.path} names {name!r}, which {problem}.")
        return matches[0]

    def _parse_labels(self, split: Split, split_column: int | None) -> list[str | None]:
        """Each row's label, or None for a row that is marked as unlabeled."""
        others = [
            column
            for column, title in enumerate(self._titles)
            if column not in (self.file_column, split_column)
            and (title.isdecimal() or self._headings[column] not in _NUMBERING_HEADINGS)
            and any(row.cells[column] for row in self._rows)
        ]
        one_hot_columns = [column for column in others if self._is_one_hot_column(column)]
        if (
            len(one_hot_columns) > 1
            and self._find_column(LABEL_HEADINGS[:2]) is None
            and self.label_column in (None, *one_hot_columns)
        ):
            return [self._decode_one_hot(row, one_hot_columns) for row in self._rows]
        if self.label_column is not None or len(others) == 1:
            column = others[0] if self.label_column is None else self.label_column
            return [normalize_label(row.cells[column]) for row in self._rows]
        if split == "test" and not others:
            log_message(f"{self.file.path} has no labels, and is passed over.")
            return []
        raise So2netError(f"It is not clear which column of {self.file.path} holds the classes. Head it label.")

    def _is_one_hot_column(self, column: int) -> bool:
        sample = self._rows[:_SAMPLE_ROWS]
        return sum(normalize_label(row.cells[column]) in ("0", "1") for row in sample) > 0.7 * len(sample)

    def _decode_one_hot(self, row: Row, columns: list[int]) -> str | None:
        if invalid := [column for column in columns if normalize_label(row.cells[column]) not in ("0", "1")]:
            raise So2netError(f"Line {row.line} of {self.file.path} needs 0 or 1 under {self._titles[invalid[0]]}.")
        active_labels = [self._titles[column] for column in columns if normalize_label(row.cells[column]) == "1"]
        if len(active_labels) != 1:
            raise create_multilabel_error(f"{self.file.path}, as on line {row.line},")
        return (
            None if active_labels == ["Unlabeled"] else unicodedata.normalize("NFC", active_labels[0])
        )  # A Roboflow column.


def _infer_split(file: File) -> Split | None:
    return next(filter(None, map(parse_split, reversed(file.path.split("/")[:-1]))), None)
