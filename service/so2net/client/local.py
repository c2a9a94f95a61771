"""Runs a model in this process."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

from so2net.bundle.storage import find_bundle
from so2net.client.interface import ModelInterface, Options, RotateResponse
from so2net.execution.operation import Operation, run_chunk
from so2net.io.arrays import FlatShapes
from so2net.io.limits import UNLIMITED
from so2net.io.read import Input, read_inputs
from so2net.io.upload import Chunk, MediaType, Source, Upload
from so2net.io.write import Writer
from so2net.runtime.cpus import MAX_THREADS, count_usable_cpus
from so2net.runtime.model import Model
from so2net.tasks.queries import Query, RotateQuery, validate_query
from so2net.tasks.registry import create_model, create_operation
from so2net.tasks.rotation.rotate import Rotate
from so2net.types import Array

# Small, so that a small batch is still distributed over all threads.
_MAX_CHUNK_IMAGES = 128


class LocalModel(ModelInterface):
    def __init__(self, model: Model[Any], thread_count: int | None = None) -> None:
        self.model, self._thread_count = model, thread_count or min(count_usable_cpus(), MAX_THREADS)

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def version(self) -> str:
        return self.model.version

    @property
    def labels(self) -> list[str]:
        return list(self.model.manifest.labels)

    @property
    def flat_shapes(self) -> FlatShapes:
        return self.model.flat_shapes

    def predict_inputs(self, inputs: Sequence[Input], query_type: type[Query], options: Options) -> list[Any]:
        operation = create_operation(self.model, validate_query(query_type, options))
        upload = read_inputs(inputs, self.flat_shapes, UNLIMITED)
        chunks = self._run_chunks(operation, upload, lambda sources, results: results)
        return [result for results in chunks for result in results]

    def rotate_body(self, body: bytes, options: Options, media_type: MediaType) -> RotateResponse[bytes]:
        operation, writer = self._prepare_rotation(body, options, media_type)
        parts = writer.assemble_body(self._run_chunks(operation, writer.upload, writer.encode_chunk))
        return RotateResponse(b"".join(parts), writer.angle, writer.unrotated_count)

    def rotate_to_array(self, body: Input, options: Options) -> RotateResponse[Array]:
        operation, writer = self._prepare_rotation(body, options, MediaType.NPY)
        array = writer.assemble_array(self._run_chunks(operation, writer.upload, writer.arrange_chunk))
        return RotateResponse(array, writer.angle, writer.unrotated_count)

    def _prepare_rotation(self, body: Input, options: Options, media_type: MediaType) -> tuple[Rotate, Writer]:
        operation = cast("Rotate", create_operation(self.model, validate_query(RotateQuery, options)))
        return operation, Writer(operation.read_upload(body, UNLIMITED), media_type)

    def _run_chunks[Result, Output](
        self, operation: Operation[Result], upload: Upload, convert: Callable[[list[Source], list[Result]], Output]
    ) -> list[Output]:
        def process_chunk(chunk: Chunk) -> Output:
            return convert(chunk.sources, run_chunk(operation, chunk, is_batch=upload.is_batch))

        chunks = list(upload.split_chunks(_MAX_CHUNK_IMAGES))
        if min(len(chunks), self._thread_count) == 1:
            return list(map(process_chunk, chunks))
        # A stored pool would deadlock after a fork, so each call creates one.
        with ThreadPoolExecutor(self._thread_count) as pool:
            return list(pool.map(process_chunk, chunks))


def load(model: str | os.PathLike[str] = "mnist", *, gpu: int | None = None) -> LocalModel:
    """Loads a shipped model by name, or a bundle by directory. It runs on the CPU, or on the GPU with index `gpu`."""
    return LocalModel(create_model(find_bundle(Path(model)), gpu))
