"""The bundles that a service has loaded, and how a reload changes them."""

import contextlib
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from so2net.bundle.registry import choose_default
from so2net.bundle.storage import MANIFEST, Bundle, InMemoryBundle, find_bundles, list_bundle_directories
from so2net.errors import So2netError

POLL_SECONDS = 1


@dataclass(frozen=True)
class Snapshot:
    """The bundles are in memory, so a worker that starts later serves the same versions as the others."""

    bundles: dict[str, InMemoryBundle]
    default: str | None

    @classmethod
    def load(cls, root: Path, default: str | None) -> Self:
        """Any broken bundle is an error."""
        bundles = {bundle.name: bundle.load_into_memory() for bundle in find_bundles(root)}
        return cls(bundles, choose_default(bundles, default))

    def reload(self, root: Path) -> tuple[Self, list[str]]:
        """Returns the new snapshot and the error messages. A bundle that cannot be read keeps its old version."""
        try:
            paths = self._find_directories(root)
        except (So2netError, OSError) as error:
            return self, [str(error)]
        bundles, errors = {}, []
        for name, path in sorted(paths.items()):
            try:
                bundles[name] = replace(Bundle.open(path).load_into_memory(), directory=path.with_name(name))
            except So2netError as error:
                errors.append(str(error))
                bundles |= {name: self.bundles[name]} if name in self.bundles else {}
        return replace(self, bundles=bundles), errors

    def _find_directories(self, root: Path) -> dict[str, Path]:
        if (root / MANIFEST).exists():  # It may be a symlink whose new target has another name.
            return {next(iter(self.bundles)): root.resolve()}
        # Keep a known model whose directory is being rewritten, and the default model, which clients rely on.
        retained = [name for name in self.bundles if name == self.default or (root / name).exists()]
        directories = [*list_bundle_directories(root), *map(root.joinpath, retained)]
        return {directory.name: directory.absolute() for directory in directories}

    def revert_bundles(self, names: Collection[str], previous: Self) -> Self:
        """A copy with the named bundles at their `previous` versions, or omitted if they are new."""
        sources = {name: (previous if name in names else self).bundles for name in self.bundles}
        return replace(self, bundles={name: source[name] for name, source in sources.items() if name in source})

    @property
    def versions(self) -> dict[str, str]:
        return {name: bundle.version for name, bundle in self.bundles.items()}


class Watcher:
    """Polls the directory, as file system notifications are unreliable on network mounts and bind mounts."""

    def __init__(self, root: Path) -> None:
        self._root, self._poll_time = root, time.monotonic()
        self._loaded_state = self._last_state = self._stat_files()

    def has_changed(self) -> bool:
        """True once after each change, when the files are the same in two consecutive polls."""
        if time.monotonic() < self._poll_time + POLL_SECONDS:
            return False
        previous_state, self._last_state, self._poll_time = self._last_state, self._stat_files(), time.monotonic()
        if self._last_state != previous_state or self._last_state == self._loaded_state:
            return False
        self._loaded_state = self._last_state
        return True

    def _stat_files(self) -> dict[Path, tuple[int, ...]]:
        state: dict[Path, tuple[int, ...]] = {}
        with contextlib.suppress(OSError):  # A directory was removed during the scan. The next poll will differ.
            for path in self._root.glob("[!.]*" if (self._root / MANIFEST).exists() else "[!.]*/[!.]*"):
                if path.is_file():
                    stat = path.stat()
                    state[path] = stat.st_ino, stat.st_size, stat.st_ctime_ns
        return state
