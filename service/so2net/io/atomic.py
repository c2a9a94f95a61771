"""Atomic file output: after a failed or interrupted write, the path has its previous content."""

import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a hidden temporary file in the same directory, and renames it to `path`.

    As with a plain write, a symbolic link is followed, and an existing file keeps its permissions.
    """
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced by a regular file.
        path.write_bytes(content)
        return
    target = path.resolve()
    temporary = target.with_name(f".so2net-{secrets.token_hex(8)}.partial")
    try:
        with temporary.open("xb") as stream:
            if target.exists():
                target.open("ab").close()  # A rename would bypass the write protection of the file.
                shutil.copymode(target, temporary)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
