"""The file tree of a dataset, in a directory or a zip. A zip is read without extracting it."""

import contextlib
import os
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from so2net.errors import So2netError
from so2net.io import directories as rules
from so2net.progress import log_message
from so2net.text import escape_undecodable

MAX_ZIP_MEMBER_BYTES = 4 * 2**30
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError


@dataclass(slots=True, frozen=True)
class File:
    path: str
    """Relative to `root`, with `/` as the separator."""
    root: Path | zipfile.ZipFile
    member: zipfile.ZipInfo | None = None

    @classmethod
    def from_path(cls, path: Path) -> File:
        return cls(path.name, path.parent)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path).suffix.lower()

    @property
    def is_idx(self) -> bool:
        return bool(re.search(r"(images|labels).idx\d", self.name))

    @property
    def is_array(self) -> bool:
        return self.suffix in (".npz", ".npy") or self.is_idx

    def read(self) -> bytes:
        if isinstance(self.root, Path):
            return (self.root / self.path).read_bytes()
        assert self.member
        if self.member.file_size > MAX_ZIP_MEMBER_BYTES:
            raise So2netError(f"{self.path} is over {MAX_ZIP_MEMBER_BYTES >> 30} GiB uncompressed. Extract the zip.")
        try:
            return self.root.read(self.member)
        except _ZIP_ERRORS as error:
            raise So2netError(
                f"{self.path} is corrupt, encrypted or uses unsupported compression. Extract the zip."
            ) from error

    def is_image(self) -> bool:
        """Decided by content. False if it cannot be read."""
        if isinstance(self.root, Path):
            return rules.is_image_file(self.root / self.path)
        assert self.member
        with contextlib.suppress(*_ZIP_ERRORS), self.root.open(self.member) as stream:
            return rules.has_image_signature(stream.read(rules.SIGNATURE_BYTES))
        return False


@dataclass
class Directory:
    """`files` includes notes, but no hidden files."""

    path: str
    files: list[File] = field(default_factory=list)
    subdirectories: list[Directory] = field(default_factory=list)

    @property
    def name(self) -> str:
        # macOS stores names in NFD.
        return unicodedata.normalize("NFC", escape_undecodable(PurePosixPath(self.path).name))

    def parse_label(self) -> str:
        """The label of a class directory."""
        if self.name.count("\\x") > PurePosixPath(self.path).name.count("\\x"):  # `decodable` escaped a byte.
            raise So2netError(
                f"The name of the class directory {escape_undecodable(self.path)} is not UTF-8. Rename it."
            )
        return rules.decode_label(self.name)

    def walk_files(self) -> Iterator[File]:
        """The files at any depth, without notes such as a README."""
        yield from (file for file in self.files if not rules.has_note_name(file.name) or file.is_image())
        for subdirectory in self.subdirectories:
            yield from subdirectory.walk_files()

    def add_file(self, file: File) -> None:
        if not file.name.startswith("."):
            self.files.append(file)
        elif file.is_image():
            log_message(f"{file.path}: {rules.HIDDEN_MESSAGE}")

    def add_directory(self, directory: Directory) -> bool:
        """Returns whether `directory` is part of the dataset."""
        if rules.is_tool_directory(directory.name):
            return False
        if rules.is_hidden_directory(directory.name):
            log_message(f"{directory.path}: {rules.HIDDEN_MESSAGE}")
            return False
        self.subdirectories.append(directory)
        return True


def scan_tree(root: Path) -> Directory:
    """Symbolic links are followed, unless they form a cycle."""

    def scan_directory(directory: Directory, ancestors: frozenset[Path]) -> Directory:
        real_path = (root / directory.path).resolve()
        for entry in () if real_path in ancestors else sorted(os.scandir(real_path), key=lambda entry: entry.name):
            if not entry.is_dir():
                directory.add_file(File(directory.path + entry.name, root))
            elif directory.add_directory(child := Directory(f"{directory.path}{entry.name}/")):
                scan_directory(child, ancestors | {real_path})
        return directory

    return scan_directory(Directory(""), frozenset())


def scan_zip(path: Path) -> Directory:
    try:
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError as error:
        raise So2netError(f"The names in {path} are not UTF-8. Extract it, and pass the directory.") from error
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise So2netError(f"{path} is corrupt, truncated or not a zip. Download or create it again.") from error
    directories, entry_names = {"": Directory("")}, dict[str, str]()
    skipped_paths: set[str] = set()
    for member in sorted(archive.infolist(), key=_split_entry):
        *parents, name = _split_entry(member)
        if ".." in (*parents, name):
            raise So2netError(f"The entry {member.filename} of {path} has .. in its path. Extract the zip.")
        directory = directories[""]
        for parent in parents:
            if (child_path := f"{directory.path}{parent}/") not in directories:
                directories[child_path] = Directory(child_path)
                if not directory.add_directory(directories[child_path]):
                    skipped_paths.add(child_path)
            if child_path in skipped_paths:
                break
            directory = directories[child_path]
        else:
            if not name:
                continue
            file = File(directory.path + name, archive, member)
            if file.path in entry_names:
                duplicates = f"{entry_names[file.path]} and {member.filename}"
                raise So2netError(f"The entries {duplicates} of {path} have the same path. Remove or rename one.")
            entry_names[file.path] = member.filename
            directory.add_file(file)
    return directories[""]


def _split_entry(member: zipfile.ZipInfo) -> list[str]:
    """The components of its path, without `.` and repeated separators. The last is empty for a directory."""
    *parents, name = member.filename.replace("\\", "/").split("/")
    return [*(parent for parent in parents if parent not in ("", ".")), name]
