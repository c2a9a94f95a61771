"""Writes a bundle's files into its directory, and leaves every other file there untouched.

A new directory appears in one rename. In an existing one, the files are renamed one at a time and the manifest last.
Until then the checksums do not match, so a mix of two bundles never loads. If the process is killed meanwhile, the
remaining files stay in the staging directory, and `clear_leftovers` completes the update.
"""

import contextlib
import glob
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from so2net.bundle.storage import MANIFEST, BrokenBundleError, Bundle
from so2net.errors import So2netError

STAGING_PREFIX = ".so2net-staging-"
_NEW, _READY, _LOCK = "new", "ready", "lock"
_RANDOM_SUFFIX = "[a-z0-9_]" * 8


@contextlib.contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Adds the path to an OSError, as the error for a full disk does not name it."""
    try:
        yield
    except OSError as error:
        raise So2netError(f"{path} could not be written: {error.strerror or error}.") from error


@contextlib.contextmanager
def stage_bundle(destination: Path) -> Iterator[Path]:
    """Yields an empty directory, whose files move to `destination` only if the block succeeds."""
    with wrap_write_errors(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        if destination.is_dir():  # It may be a mount point, and a rename cannot cross file systems.
            staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=destination))
        else:
            staging = Path(tempfile.mkdtemp(prefix=f".{destination.name}-", dir=destination.parent))
        try:
            with FileLock(staging / _LOCK):
                (new := staging / _NEW).mkdir()
                yield new
                if not destination.exists():
                    new.rename(destination)
                    return
                for file in new.iterdir():
                    if (target := destination / file.name).is_dir(follow_symlinks=False):
                        raise So2netError(f"{target} is a directory, but the bundle has a file of that name. Move it.")
                _move_files(new.rename(staging / _READY), destination)
        finally:
            _remove_staging(staging, destination)


def recover_staging(destination: Path) -> None:
    """Removes the staging directories of killed runs, and completes an update that one of them had begun."""
    destination = destination.resolve()
    for staging in (
        *destination.parent.glob(f".{glob.escape(destination.name)}-{_RANDOM_SUFFIX}"),
        *destination.glob(STAGING_PREFIX + _RANDOM_SUFFIX),
    ):
        if staging.is_dir() and {path.name for path in staging.iterdir()} <= {_NEW, _READY, _LOCK}:
            with wrap_write_errors(staging):
                _remove_staging(staging, destination)


def _remove_staging(staging: Path, destination: Path) -> None:
    with contextlib.suppress(Timeout):  # A live run holds its lock.
        with FileLock(staging / _LOCK, timeout=0):
            # A valid bundle is never overwritten here: the user may have restored it since the run was killed.
            if (staging / _READY / MANIFEST).exists() and destination.is_dir() and not _is_valid_bundle(destination):
                _move_files(staging / _READY, destination)
        shutil.rmtree(staging)


def _is_valid_bundle(directory: Path) -> bool:
    try:
        Bundle.open(directory).verify()
    except BrokenBundleError:
        return False
    return True


def _move_files(source: Path, destination: Path) -> None:
    """Can be repeated after an interruption, as both manifests stay in place until the last rename."""
    manifest = Bundle.open(source).manifest
    # Files without a checksum, such as the report, go after those that invalidate the old bundle.
    for file in sorted(source.iterdir(), key=lambda file: (file.name not in manifest.checksums, file.name)):
        if file.name != MANIFEST:
            file.replace(destination / file.name)
    with contextlib.suppress(BrokenBundleError):  # There is no earlier bundle.
        for graph in Bundle.open(destination).manifest.graphs.keys() - manifest.graphs.keys():
            (destination / f"{graph}.onnx").unlink(missing_ok=True)
    (source / MANIFEST).replace(destination / MANIFEST)
