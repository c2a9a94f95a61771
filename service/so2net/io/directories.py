"""Which entries of a directory are read as images, and how a label is spelled as a directory name."""

import contextlib
import hashlib
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path

from so2net.io.files import SIGNATURES

SIGNATURE_BYTES = 64
# Any images in these are copies or thumbnails that a tool made.
_TOOL_DIRECTORIES = {".git", ".hg", ".svn", ".dvc", ".ipynb_checkpoints", ".appledouble", "__macosx", "@eadir"}
_NON_IMAGE_NAMES = {"thumbs.db", "desktop.ini", "icon\r", "license", "readme"}
_NON_IMAGE_EXTENSIONS = (".txt", ".md", ".xml", ".xmp", ".aae", ".html", ".ini", ".db", ".log", ".py", ".tsv", ".yaml")
UNFAMILIAR_DIRECTORY = "unfamiliar"
# Windows forbids these characters, and drops a trailing dot or space.
_UNSAFE_CHARACTER = re.compile(r'[\x00-\x1f/\\:*?"<>|]|[. ]\Z|%(?=[0-9A-Fa-f]{2})')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|\Z)", re.IGNORECASE)
_MAX_NAME_BYTES = 255
HIDDEN_MESSAGE = "Skipped, as it is hidden. Remove the leading dot to include it."


def is_tool_directory(name: str) -> bool:
    return name.lower() in _TOOL_DIRECTORIES


def is_hidden_directory(name: str) -> bool:
    """A dot before a digit is a decimal point, as in the class `.22`."""
    return bool(re.match(r"\.(?!\d)", name))


def has_note_name(name: str) -> bool:
    """Whether a file has the name of documentation or system metadata. Its content may still be an image."""
    return name.lower() in _NON_IMAGE_NAMES or name.lower().endswith(_NON_IMAGE_EXTENSIONS)


def has_image_signature(head: bytes) -> bool:
    return bool(SIGNATURES.match(head)) or head.startswith(b"\x93NUMPY")


def is_image_file(path: Path) -> bool:
    """Decided by content. False for an unreadable file, and for a pipe, which would block."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                return has_image_signature(stream.read(SIGNATURE_BYTES))
    return False


def encode_label(label: str, *, escape_case: bool = False) -> str:
    """A portable directory name that no other label has. Unsafe characters are percent-encoded: `a/b` is `a%2Fb`.

    `escape_case` also encodes capitals, for labels that a case-insensitive file system would merge.
    """
    label = unicodedata.normalize("NFC", label)
    escaped = {match.start() for match in _UNSAFE_CHARACTER.finditer(label)}
    if escape_case and label != label.casefold():
        # With the first character encoded too, `decode_label` leaves a name such as `50%50` unchanged.
        escaped |= {0, *(index for index, character in enumerate(label) if character != character.casefold())}
    is_reserved = label.casefold() == UNFAMILIAR_DIRECTORY or _WINDOWS_DEVICE.match(label)
    if is_reserved or is_hidden_directory(label) or is_tool_directory(label):
        escaped.add(0)
    name = "".join(
        f"%{character.encode().hex('%').upper()}" if index in escaped else character
        for index, character in enumerate(label)
    )
    if 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    digest = hashlib.sha256(label.encode()).hexdigest()[:8]
    return f"{name.encode()[: _MAX_NAME_BYTES - 1 - len(digest)].decode(errors='ignore')}~{digest}"


def decode_label(name: str) -> str:
    """The inverse of `encode_label`. A name that it cannot have produced is the label itself."""
    label = urllib.parse.unquote(name)
    return label if name in (encode_label(label), encode_label(label, escape_case=True)) else name


def _raise_error(error: OSError) -> None:
    raise error


def walk_files(
    directory: Path | str,
    on_error: Callable[[OSError], None] = _raise_error,
    on_hidden: Callable[[str], None] = lambda path: None,
    ancestors: frozenset[str] = frozenset(),
) -> Iterator[str]:
    """The files at any depth, sorted by name, except non-images. Follows symbolic links, but not cycles.

    `on_hidden` receives the path of each hidden directory and hidden image, which are skipped.
    """
    if (real_path := os.path.realpath(directory)) in ancestors:
        return
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        on_error(error)
        return
    for entry in entries:
        try:
            is_directory = entry.is_dir()
        except OSError as error:
            on_error(error)
            continue
        if is_directory:
            if is_tool_directory(entry.name):
                continue
            if is_hidden_directory(entry.name):
                on_hidden(entry.path)
            else:
                yield from walk_files(entry.path, on_error, on_hidden, ancestors | {real_path})
        elif entry.name.startswith("."):
            if is_image_file(Path(entry)):
                on_hidden(entry.path)
        elif not has_note_name(entry.name) or is_image_file(Path(entry)):
            yield entry.path
