"""Model bundles: finding one on disk, and verifying its files."""

import contextlib
import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from so2net.bundle.manifest import FORMAT_VERSION, Manifest, ManifestHeader, find_manifest_type
from so2net.errors import So2netError, UnknownModelError, format_validation_error
from so2net.io.files import SIGNATURES

MANIFEST = "manifest.json"
BASIS_IMAGE = "basis.png"
MAX_EXAMPLES, MAX_EXAMPLE_BYTES = 12, 4 * 2**20


class BrokenBundleError(So2netError):
    """Its message names the file."""

    status = 503  # The client is not at fault.


@dataclass(frozen=True)
class Bundle[TaskManifest: Manifest = Any]:
    directory: Path
    manifest: TaskManifest
    version: str
    """A short checksum of the manifest, which holds those of all the other files."""

    @property
    def name(self) -> str:
        return self.directory.name

    @classmethod
    def open(cls, directory: Path) -> Bundle:
        """Reads the manifest. Files are verified as they are read."""
        path = directory / MANIFEST
        try:
            content = path.read_text(encoding="utf-8-sig", errors="replace")
            header = ManifestHeader.model_validate_json(content)
            if not 1 <= (version := header.format_version) <= FORMAT_VERSION:
                raise BrokenBundleError(
                    f"{path} has format version {version}, but this so2net reads 1 to {FORMAT_VERSION}. Upgrade it."
                )
            manifest = find_manifest_type(header.task).model_validate_json(content)
            return Bundle(directory.absolute(), manifest, compute_checksum(content.encode())[:12])
        except ModuleNotFoundError as error:
            raise BrokenBundleError(f"{path} has the unknown task {header.task}. Upgrade so2net.") from error
        except OSError as error:
            raise BrokenBundleError(f"{path} cannot be read: {error.strerror}.") from error
        except ValidationError as error:
            raise BrokenBundleError(f"{path} is not a valid manifest: {format_validation_error(error)}") from error

    def read(self, file: str) -> bytes:
        path = self.directory / file
        if not path.resolve().is_relative_to(self.directory.resolve()):
            raise BrokenBundleError(f"{path} lies outside its bundle's directory.")
        if file not in self.manifest.checksums:
            raise BrokenBundleError(f"{path} has no checksum in {MANIFEST}.")
        try:
            content = path.read_bytes()
        except OSError as error:
            raise BrokenBundleError(f"{path} cannot be read: {error.strerror}.") from error
        if compute_checksum(content) != self.manifest.checksums[file]:
            raise BrokenBundleError(f"{path} does not match its checksum. Copy the bundle again.")
        return content

    @property
    def examples(self) -> list[bytes]:
        """The images that the user has added for the playground. They have no checksums."""
        examples: list[bytes] = []
        for path in sorted(self.directory.glob("example*", case_sensitive=False)):
            with contextlib.suppress(OSError):  # A missing example does not invalidate the model.
                if path.is_file(follow_symlinks=False) and path.stat().st_size <= MAX_EXAMPLE_BYTES:
                    examples += filter(SIGNATURES.match, [path.read_bytes()])
            if len(examples) == MAX_EXAMPLES:
                break
        return examples

    def verify(self) -> None:
        self.load_into_memory()

    def load_into_memory(self) -> InMemoryBundle:
        """Verifies every file, and keeps those that serving needs."""
        served_files = {BASIS_IMAGE, *(f"{graph}.onnx" for graph in self.manifest.graphs)}
        contents = ((file, self.read(file)) for file in sorted({*self.manifest.checksums, *served_files}))
        files = {file: content for file, content in contents if file in served_files}
        return InMemoryBundle(self.directory, self.manifest, self.version, files, self.examples)


@dataclass(frozen=True)
class InMemoryBundle(Bundle):
    """A bundle whose files are in memory, so that changes to its directory cannot affect it."""

    files: dict[str, bytes]
    example_files: list[bytes]

    @property
    def examples(self) -> list[bytes]:
        return self.example_files

    def read(self, file: str) -> bytes:
        return self.files[file]

    def load_into_memory(self) -> Self:
        return self

    def drop_graphs(self) -> Self:
        """Frees the graphs' bytes, once sessions have been made from them."""
        return replace(self, files={BASIS_IMAGE: self.files[BASIS_IMAGE]})


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def get_shipped_directory() -> Path:
    """Inside the package in a wheel, and at the top of the repository in a checkout."""
    package = Path(__file__).parents[1]
    return package / "models" if (package / "models").is_dir() else package.parents[1] / "models"


def find_bundles(models: Path | None) -> list[Bundle]:
    """The bundles in the subdirectories of `models`, or `models` itself if it is a bundle."""
    models = models or get_shipped_directory()
    if (models / MANIFEST).exists():
        return [Bundle.open(models.resolve())]
    return [Bundle.open(directory) for directory in list_bundle_directories(models)]


def list_bundle_directories(models: Path) -> list[Path]:
    # A bundle that has lost its manifest is broken, not absent. Hidden directories hold unfinished training runs.
    directories = {path.parent for file in (MANIFEST, "classify.onnx") for path in models.glob(f"[!.]*/{file}")}
    if not directories:
        raise So2netError(f"There is no model bundle in {models}. Each is a subdirectory that holds a {MANIFEST}.")
    return sorted(directories)


def find_bundle(name_or_path: str | Path) -> Bundle:
    """A bundle's directory, or the name of a shipped one."""
    shipped = get_shipped_directory() / name_or_path
    directory = Path(name_or_path)
    if not (directory / MANIFEST).exists() and (shipped / MANIFEST).exists():
        return Bundle.open(shipped)
    if not directory.is_dir():
        names = ", ".join(bundle.name for bundle in find_bundles(None))
        raise UnknownModelError(f"There is no model {name_or_path}. Give a bundle's directory, or one of: {names}.")
    return Bundle.open(directory.resolve())
