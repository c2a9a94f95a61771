"""Runs a model on the files and directories of a command line, and reports each file that fails."""

import functools
import io
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from so2net.cli.processes import CAN_FORK, open_process_map
from so2net.client.interface import ModelInterface, Options
from so2net.client.local import LocalModel
from so2net.errors import So2netError, is_input_error
from so2net.io.directories import HIDDEN_MESSAGE, walk_files
from so2net.io.read import detect_format
from so2net.progress import track_progress
from so2net.runtime.cpus import count_workers
from so2net.tasks.queries import Query
from so2net.text import sanitize_text

type Predict = Callable[[list[bytes]], list[Any]]
# The name and the content of each file.
type FileBatch = list[tuple[str, bytes]]
# The name and the result of each image.
type Rows = list[tuple[str, Any]]

_MAX_BATCH_FILES, _MAX_BATCH_BYTES = 500, 2 * 2**20
_MIN_FILES_TO_FORK = 32


class InputFiles:
    def __init__(self, arguments: list[str]) -> None:
        self.names: list[str] = []
        self.is_successful = True
        for argument in arguments:
            if not Path(argument).is_dir():
                self.names.append(argument)
                continue
            errors: list[OSError] = []
            names = list(walk_files(argument, errors.append, lambda path: _print_message(path, HIDDEN_MESSAGE)))
            self.names += names
            for error in errors:
                self._report_error(error.filename, f"{error.strerror}.")
            if not names and not errors:
                self._report_error(argument, "The directory contains no images.")

    def predict_batches(self, model: ModelInterface, query_type: type[Query], options: Options) -> Iterator[Rows]:
        """Yields the rows of each batch of files, in order."""
        process_count = 1
        if CAN_FORK and isinstance(model, LocalModel) and len(self.names) >= _MIN_FILES_TO_FORK:
            process_count, model = count_workers(None, gpus=0), LocalModel(model.model, thread_count=1)
        predict = functools.partial(model.predict_inputs, query_type=query_type, options=options)
        # At least four batches per process, so that the processes finish at about the same time.
        batch_size = len(self.names) // (4 * process_count) + 1 if process_count > 1 else _MAX_BATCH_FILES
        with (
            open_process_map(functools.partial(_predict_batch, predict), process_count) as map_batches,
            track_progress("Reading", len(self.names), transient=True) as update_progress,
        ):
            completed = 0
            for file_count, rows in map_batches(self._read_batches(min(batch_size, _MAX_BATCH_FILES))):
                for name, result in rows:
                    if isinstance(result, So2netError):
                        self._report_error(name, result)
                yield [(name, result) for name, result in rows if not isinstance(result, So2netError)]
                update_progress(completed := completed + file_count, "")

    def _report_error(self, name: str, cause: object) -> None:
        self.is_successful = False
        _print_message(name, cause)

    def _read_batches(self, batch_size: int) -> Iterator[FileBatch]:
        batch: FileBatch = []
        byte_count = 0
        for name in self.names:
            try:
                with io.FileIO(sys.stdin.fileno() if name == "-" else name, closefd=name != "-") as stream:
                    batch.append((name, stream.readall()))
            except OSError as error:
                self._report_error(name, f"{error.strerror}.")
                continue
            byte_count += len(batch[-1][1])
            if len(batch) == batch_size or byte_count > _MAX_BATCH_BYTES:
                yield batch
                batch, byte_count = [], 0
        yield batch


def _print_message(name: str, message: object) -> None:
    print(f"so2net: {sanitize_text(name)}: {message}", file=sys.stderr)


def _predict_batch(predict: Predict, batch: FileBatch) -> tuple[int, Rows]:
    """Returns the file count, and the rows. The result of an invalid file is its error."""
    rows: Rows = []
    # Image files share a request. Other formats often contain many images, so each file gets its own.
    for is_image, group in itertools.groupby(batch, lambda file: detect_format(file[1]) == "file"):
        for files in [list(group)] if is_image else [[file] for file in group]:
            rows += _predict_or_bisect(predict, files)
    return len(batch), rows


def _predict_or_bisect(predict: Predict, files: FileBatch) -> Rows:
    """Bisects `files` until each invalid or multi-page file is alone in its request.

    `So2netError.image` cannot replace this: it counts pages, not files, and a retry after each error is quadratic.
    """
    names, contents = zip(*files, strict=True)
    try:
        results = predict(list(contents))
    except So2netError as error:
        if not is_input_error(error):
            raise
        results = [error] if len(files) == 1 else []
    if len(results) == len(files):
        return list(zip(names, results, strict=True))
    if len(files) == 1:
        return [(f"{names[0]}[{index}]", result) for index, result in enumerate(results)]
    middle = len(files) // 2
    return _predict_or_bisect(predict, files[:middle]) + _predict_or_bisect(predict, files[middle:])
