"""CSV: a flat image on each row, as on Kaggle, or one square grid of pixels."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from so2net.errors import BadInputError
from so2net.io.arrays import FlatShapes, create_stack, is_stack
from so2net.io.limits import Limits
from so2net.io.upload import Source
from so2net.types import Array

_ROW_WITH_CONTENT = re.compile(r'[^\s,;|"][^\r\n]*')
_LINE_END = re.compile(r"\r{0,2}\n|\r")
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
# The missing-value markers of R, pandas, spreadsheets and databases.
_MISSING = re.compile(r"\s*([-+]?(nan|inf(inity)?)|na|<na>|#?n/a|null|none|\\n|#[a-z/0]+[!?]|[-.?])?\s*", re.IGNORECASE)
_MAX_PREAMBLE_ROWS = 20
_MAX_ROW_LENGTH = 1_000_000


@dataclass(slots=True)
class _Row:
    text: str
    offset: int
    stripped_count: int
    """The number of characters of empty cells stripped from its end."""

    @property
    def end(self) -> int:
        return self.offset + len(self.text) + self.stripped_count


@dataclass
class Table:
    pixels: Array
    header: list[str]
    other_columns: list[int]
    rows: list[_Row]
    delimiter: str | None
    empty_line: int | None
    """The number of the first line that is empty where a row of pixels is expected."""

    def parse_labels(self) -> list[str]:
        names = {i: name.strip().lower() for i, name in enumerate(self.header) if i in self.other_columns}
        named = [i for i, name in names.items() if name in ("label", "labels", "class", "target", "y")]
        columns = named or [i for i in self.other_columns if names.get(i) not in ("", "id", "index", "unnamed: 0")]
        if len(columns) != 1:
            raise BadInputError("The class column cannot be identified. Provide one column with the header label.")
        labels = [_split_cells(row.text, self.delimiter)[columns[0]].strip() for row in self.rows]
        if "" in labels:
            raise BadInputError(f"Image {labels.index('')} has no label.")
        return labels


def detect_delimiter(lines: list[str], candidates: str, min_count: int = 1) -> str | None:
    """Returns the candidate that occurs at least `min_count` times in the most lines. The first one wins a tie.

    `csv.Sniffer` fails on title rows, and takes decimal commas for delimiters.
    """
    line_counts = {candidate: sum(line.count(candidate) >= min_count for line in lines) for candidate in candidates}
    return max(candidates, key=line_counts.__getitem__) if any(line_counts.values()) else None


def read_csv(body: bytes, flat: FlatShapes, limits: Limits) -> list[Source]:
    table = read_table(body, flat, limits, " or ".join(map(str, flat)))
    pixels = table.pixels
    if pixels.shape[1] in flat and (table.header or table.other_columns or is_stack(pixels.shape, flat)):
        if table.empty_line:  # Later results would be misaligned with their rows.
            raise BadInputError(f"Line {table.empty_line} of the CSV is empty, among rows of pixels. Delete that row.")
        return [create_stack(pixels, flat)]
    limits.check_size(*pixels.shape)
    return [create_stack(pixels[None], flat)]


def read_table(body: bytes, flat: FlatShapes, limits: Limits, lengths: str) -> Table:
    """`lengths` lists the valid pixel counts of a row, for error messages."""
    text = body.decode("utf-8-sig", errors="replace")
    rows = list(itertools.islice(_iterate_rows(text), limits.images + _MAX_PREAMBLE_ROWS + 1))
    if not rows or max(len(row.text) for row in rows) > _MAX_ROW_LENGTH:
        raise _create_format_error(lengths)
    widest = max((row.text for row in rows[: _MAX_PREAMBLE_ROWS + 1]), key=len)
    # The comma has the lowest priority, because it may be a decimal separator.
    delimiter = detect_delimiter([widest], "\t;|,", min_count=2)
    header: list[str] = []
    header_end = 0
    for row_index, row in enumerate(rows[: _MAX_PREAMBLE_ROWS + 1]):
        cells = _split_cells(row.text, delimiter)
        if _is_data_row(cells, row.stripped_count):
            rows = rows[row_index:]
            break
        header, header_end = cells, row.end
    else:
        raise _create_format_error(lengths)
    limits.check_count(len(rows))

    columns = _find_pixel_columns(header, rows, delimiter, flat) if any(map(_NUMBER.fullmatch, cells)) else []
    if not columns:
        if len(rows) > 1 and (
            rows[0].stripped_count > max(3, rows[1].stripped_count) or not any(map(_NUMBER.fullmatch, cells))
        ):
            raise _create_pixel_error(f"Line {_get_line_number(text, rows[0].offset)} of the CSV (image 0)")
        named = f", under a header of {len(header)} names" if header else ""
        raise _create_format_error(lengths, f"The CSV has {len(rows)} rows of {len(cells)} columns{named}.")
    other_columns = sorted(set(range(len(cells))) - set(columns))
    pixels = _parse_pixels(rows, delimiter, columns, len(cells), text)
    # Empty rows below a title are only formatting.
    empty_line = _find_empty_line(text, header_end if len(header) > 3 else rows[0].offset, rows)
    return Table(pixels, header, other_columns, rows, delimiter, empty_line)


def _find_empty_line(text: str, start: int, rows: list[_Row]) -> int | None:
    """The line number of a row of empty cells after `start`, or of a blank line among the rows.

    Double spacing is allowed.
    """
    ends = [start, *(row.end for row in rows)]
    gaps = [_LINE_END.split(text[end : row.offset])[1:-1] for end, row in zip(ends, rows, strict=False)]
    is_double_spaced = all(gaps[1:]) and (len(rows) > 2 or len(_LINE_END.findall(text, ends[-1], ends[-1] + 9)) > 1)
    for index, lines in enumerate(gaps):
        for number, line in enumerate(lines, 1):
            if not line.lstrip().startswith("# ") and (line.strip(" ") or (index and not is_double_spaced)):
                return _get_line_number(text, ends[index]) + number
    return None


def _get_line_number(text: str, offset: int) -> int:
    return text.count("\n" if "\n" in text else "\r", 0, offset) + 1


def _iterate_rows(text: str) -> Iterator[_Row]:
    """Non-empty rows, without the empty cells that spreadsheets leave at their ends."""
    previous_end = 0
    for match in _ROW_WITH_CONTENT.finditer(text):
        start = max(previous_end, *(text.rfind(end, previous_end, match.start()) + 1 for end in "\r\n"))
        previous_end = match.end()
        if not match[0].startswith("# "):  # a comment, which #N/A is not
            content = text[start:previous_end].rstrip(",;|\t \x1a")
            yield _Row(content, start, previous_end - start - len(content))


def _split_cells(row: str, delimiter: str | None) -> list[str]:
    try:
        return next(csv.reader([row], delimiter=delimiter, skipinitialspace=True), []) if delimiter else row.split()
    except csv.Error as error:
        raise BadInputError("The CSV has a cell that is far too long. Send a number in each.") from error


def _is_data_row(cells: list[str], stripped_count: int) -> bool:
    """Whether `cells` is a row of pixels, possibly with missing values, and not a header."""
    numbers = [cell.strip() for cell in cells if len(cell) < 64 and _NUMBER.fullmatch(cell)]
    # pandas names columns 0, 1, 2 and so on, by default.
    is_sequence = any(numbers == [str(i) for i in range(first, first + len(numbers))] for first in (0, 1))
    word_count = sum(not _MISSING.fullmatch(cell[:64]) for cell in cells) - len(numbers)
    if len(numbers) > 3 and is_sequence:
        return False
    return (len(cells) > 3 and word_count < len(cells) / 2 and sum(map(bool, cells)) > 3) or (
        stripped_count > 3 and not word_count
    )


def _find_pixel_columns(header: list[str], rows: list[_Row], delimiter: str | None, flat: FlatShapes) -> list[int]:
    """The columns that are not a label, a row number or empty; none if they do not form an image."""
    first = _split_cells(rows[0].text, delimiter)
    numbered = [i for i, name in enumerate(header) if re.search(r"\d", name) and not name.startswith("Unnamed")]
    if len(numbered) > len(first) / 2:  # A header that names the pixels determines their columns and order.
        by_name = sorted(numbered, key=lambda i: [int(digits) for digits in re.findall(r"\d{1,9}", header[i])])
        return by_name if len(first) == len(header) and len(numbered) in (*flat, len(rows)) else []
    columns = list(range(next(i for i, cell in enumerate(first) if cell.strip()), len(first)))
    if len(columns) - 1 in flat:
        # A corner pixel usually equals its neighbor, and a label does not.
        sample = [_split_cells(row.text, delimiter)[columns[0] :] for row in rows[:50]]
        start_mismatches, end_mismatches = (
            sum(len(set(cells[end])) > 1 for cells in sample) for end in (slice(2), slice(-2, None))
        )
        return columns[:-1] if end_mismatches > start_mismatches == 0 else columns[1:]
    return columns if len(columns) in (*flat, len(rows)) else []


def _parse_pixels(rows: list[_Row], delimiter: str | None, columns: list[int], width: int, text: str) -> Array:
    current = rows[0]

    def format_location() -> str:
        image = rows.index(current) if len(columns) != len(rows) else 0
        return f"Line {_get_line_number(text, current.offset)} of the CSV (image {image})"

    def generate_lines() -> Iterator[str]:
        # A generator also lets the event loop's thread run between rows.
        nonlocal current
        for current in rows:
            line = current.text
            cell_count = (
                line.count(delimiter) + 1 if delimiter and '"' not in line else len(_split_cells(line, delimiter))
            )
            if cell_count != width:
                raise BadInputError(
                    f"{format_location()} has {cell_count} columns, but the first row of pixels has {width}."
                )
            yield line if delimiter == "," else line.replace(",", ".")

    try:
        pixels = np.loadtxt(generate_lines(), np.float32, None, delimiter, usecols=columns, ndmin=2, quotechar='"')
    except ValueError as error:
        raise _create_pixel_error(format_location()) from error
    if not (is_finite := np.isfinite(pixels).all(axis=1)).all():
        current = rows[is_finite.argmin()]
        raise _create_pixel_error(format_location())
    return pixels


def _create_pixel_error(location: str) -> BadInputError:
    return BadInputError(f"{location} has a pixel that is empty or not a finite number. Send numbers only.")


def _create_format_error(lengths: str, problem: str = "This is text, but not JSON or a table.") -> BadInputError:
    return BadInputError(
        f"{problem} Send CSV with {lengths} pixels a row (a header and a label column are optional) or one square "
        "grid, JSON, .npy or an image file's content. The service never fetches a URL or opens a path."
    )
