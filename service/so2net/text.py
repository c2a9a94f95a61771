"""Escapes and formats file names, labels and counts for output."""

import re
import sys
from typing import Any


def escape_undecodable(name: str) -> str:
    """Escapes the bytes of a file name that are not valid UTF-8, as in `caf\\xe9`, so distinct names stay distinct."""
    return name.encode(errors=sys.getfilesystemencodeerrors()).decode(errors="backslashreplace")


def sanitize_text(text: str) -> str:
    """Replaces control characters, which a terminal would interpret as commands."""
    return text if text.isprintable() else re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", escape_undecodable(text))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def escape_formula(cell: Any) -> Any:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return cell
    text = sanitize_text(cell)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) and text != "-" else text
