"""Writes the graphs, weights and manifest of a bundle, for any task."""

from pathlib import Path

import onnx

from so2net.bundle.manifest import FORMAT_VERSION, Manifest
from so2net.bundle.storage import MANIFEST, Bundle, compute_checksum
from so2net.io.atomic import write_atomically
from so2net_training.export.onnx_graph import export_graph
from so2net_training.export.staging import recover_staging, stage_bundle
from so2net_training.tasks.base import Network, find_task_type


def export_bundle(bundle: Bundle) -> None:
    """Rebuild a bundle's graphs from its weights, and preserve the other files in its directory.

    The format 1 networks no longer exist, so a bundle trained in format 1 keeps its graphs, with updated metadata.
    """
    manifest = bundle.manifest
    recover_staging(bundle.directory)
    with stage_bundle(bundle.directory.resolve()) as directory:
        if has_legacy_weights(manifest):
            bundle.verify()
            graphs = {name: onnx.load_from_string(bundle.read(f"{name}.onnx")) for name in manifest.graphs}
            _write_files(directory, graphs, {}, manifest.model_copy(update={"migrated": True}))
        else:
            write_bundle(directory, find_task_type(manifest).load_network(bundle), manifest)


def has_legacy_weights(manifest: Manifest) -> bool:
    """Whether the model was trained in format 1, which only classifiers were."""
    return manifest.format_version == 1 or getattr(manifest, "migrated", False)


def write_bundle(directory: Path, network: Network, manifest: Manifest) -> Bundle:
    graphs = {name: export_graph(name, graph) for name, graph in network.list_graphs().items()}
    return _write_files(directory, graphs, network.dump_files(), manifest)


def _write_files(
    directory: Path, graphs: dict[str, onnx.ModelProto], other_files: dict[str, bytes], manifest: Manifest
) -> Bundle:
    inputs = {name: [value.name for value in model.graph.input] for name, model in graphs.items()}
    for name, model in graphs.items():
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        metadata |= find_task_type(manifest).create_graph_metadata(manifest, inputs[name])
        onnx.helper.set_model_props(model, metadata)
    files = {f"{name}.onnx": model.SerializeToString() for name, model in graphs.items()} | other_files
    for name, content in files.items():
        write_atomically(directory / name, content)
    old_graphs = {f"{name}.onnx" for name in manifest.graphs}
    checksums = {name: value for name, value in manifest.checksums.items() if name in files or name not in old_graphs}
    changes = {
        "format_version": FORMAT_VERSION,
        "inputs": inputs,
        "graphs": {name: [value.name for value in model.graph.output] for name, model in graphs.items()},
        "checksums": checksums | {name: compute_checksum(content) for name, content in files.items()},
    }
    return write_manifest(directory, manifest.model_copy(update=changes))


def write_manifest(directory: Path, manifest: Manifest) -> Bundle:
    write_atomically(directory / MANIFEST, f"{manifest.model_dump_json(indent=2)}\n".encode())
    return Bundle.open(directory)
