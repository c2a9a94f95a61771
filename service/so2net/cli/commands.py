"""The command line. Each command imports its dependencies lazily, for a fast startup."""

import gc
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import so2net
from so2net.errors import So2netError
from so2net.text import sanitize_text

if TYPE_CHECKING:
    from so2net.client.interface import ModelInterface

app = typer.Typer(
    help="Recognize small images at any rotation, and rotate them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ModelOption = Annotated[
    str | None, typer.Option("--model", help="A model's name, or a bundle's directory.", show_default="mnist")
]
UrlOption = Annotated[str | None, typer.Option(help="The URL of a service to use, with SO2NET_API_KEY if that is set.")]
FilesArgument = Annotated[
    list[str] | None, typer.Argument(help="Files and directories. With none, or -, standard input.", show_default=False)
]
MaxTiltOption = Annotated[
    float | None,
    typer.Option(help="The maximum angle from upright, in degrees.", show_default="probably about upright"),
]
BundleArgument = Annotated[str, typer.Argument(help="A bundle's directory, or the name of a shipped model.")]


@app.command()
def serve(
    host: Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on.", show_default="8000")] = None,
    workers: Annotated[
        int | None, typer.Option(help="Worker processes.", show_default="one per GPU, or one per CPU up to 8")
    ] = None,
    models: Annotated[
        Path | None, typer.Option(help="A directory of model bundles.", show_default="the shipped models")
    ] = None,
    default_model: Annotated[
        str | None,
        typer.Option(help="For requests without a model parameter.", show_default="mnist, or the only model"),
    ] = None,
    watch: Annotated[bool | None, typer.Option("--watch", help="Reload the models when their files change.")] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"] | None, typer.Option(show_default="auto")] = None,
) -> None:
    """Serve /classify, /detect and /rotate. Each flag is also a SO2NET_* variable."""
    _disable_blas_threads()
    from so2net.server.supervisor import serve
    from so2net.settings import read_settings

    settings = read_settings(
        host=host, port=port, workers=workers, models=models, default_model=default_model, watch=watch, device=device
    )
    serve(settings)


@app.command()
def classify(
    files: FilesArgument = None,
    model_name: ModelOption = None,
    url: UrlOption = None,
    output_format: Annotated[Literal["table", "csv", "jsonl"], typer.Option("--format")] = "table",
    top_k: Annotated[int, typer.Option(help="Classes to list, in csv and jsonl.")] = 3,
    max_tilt: MaxTiltOption = None,
    preprocess: Annotated[Literal["auto", "none"], typer.Option(help="none takes the model's sizes as is.")] = "auto",
    include: Annotated[str | None, typer.Option(help="For jsonl: input, embedding, or both with a comma.")] = None,
) -> None:
    """Recognize images at any rotation. A file that fails is reported, and the exit status is then 1."""
    files = _default_to_stdin(files)
    if include and output_format != "jsonl":
        raise So2netError("--include needs --format jsonl, as its lists do not fit in a table.")
    model = _open_model(model_name, url)
    from so2net.cli.listing import classify_files

    options = {"top_k": top_k, "max_tilt": max_tilt, "preprocess": preprocess, "include": include}
    if not classify_files(model, files, options, output_format):
        raise typer.Exit(1)


@app.command()
def detect(
    files: FilesArgument = None,
    model_name: ModelOption = None,
    url: UrlOption = None,
    output_format: Annotated[Literal["table", "csv", "jsonl", "coco"], typer.Option("--format")] = "table",
    layout: Annotated[
        Literal["auto", "lines", "scattered"],
        typer.Option(help="Whether the objects share one angle, or each has its own."),
    ] = "auto",
    max_tilt: MaxTiltOption = None,
    crops: Annotated[Path | None, typer.Option(help="Save each object in this directory, under its label.")] = None,
) -> None:
    """Detect and count the objects in images. A file that fails is reported, and the exit status is then 1."""
    files, model = _default_to_stdin(files), _open_model(model_name, url)
    from so2net.cli.detections import detect_files

    if not detect_files(model, files, {"layout": layout, "max_tilt": max_tilt}, output_format, crops):
        raise typer.Exit(1)


def _default_to_stdin(files: list[str] | None) -> list[str]:
    if not files and sys.stdin.isatty():
        raise So2netError("Specify files or directories, or pipe an image to standard input.")
    return files or ["-"]


@app.command()
def rotate(
    file: Annotated[str, typer.Argument(help="An image file or .npy, or - for standard input.")],
    theta: Annotated[str, typer.Option(help="Degrees counter-clockwise, or upright.")],
    output: Annotated[str, typer.Option("--output", "-o", help="Its extension sets the format. - writes to a pipe.")],
    model_name: ModelOption = None,
    url: UrlOption = None,
    basis: Annotated[Literal["wide", "learned"], typer.Option(help="learned is the model's own.")] = "wide",
    expand: Annotated[
        Literal["auto", "true", "false"],
        typer.Option(help="Whether the canvas expands. auto: if a file would be clipped."),
    ] = "auto",
    interpolation: Annotated[
        Literal["auto", "nearest"], typer.Option(help="nearest introduces no new value, as a label mask needs.")
    ] = "auto",
) -> None:
    """Rotate an image, keeping its background, colors, depth and resolution."""
    model = _open_model(model_name, url)
    from so2net.cli.saving import rotate_file

    body = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    rotate_file(model, body, {"theta": theta, "basis": basis, "expand": expand, "interpolation": interpolation}, output)


@app.command()
def models(
    models_directory: Annotated[
        Path | None,
        typer.Option("--models", envvar="SO2NET_MODELS", help="A directory of bundles.", show_default="shipped"),
    ] = None,
    url: UrlOption = None,
) -> None:
    """List the models."""
    from so2net.bundle.storage import find_bundles
    from so2net.cli.listing import print_models

    if url:
        print_models([model | {"size": model["sizes"][0]} for model in so2net.Client(url).models()["models"]])
    else:
        bundles = find_bundles(models_directory)
        print_models([{"name": item.name, "version": item.version, **dict(item.manifest)} for item in bundles])


def _open_model(model_name: str | None, url: str | None) -> ModelInterface:
    _disable_blas_threads()
    gc.set_threshold(100_000)  # Imports and rows allocate many objects and few cycles.
    if url:
        return so2net.Client(url, model_name)
    from so2net.bundle.registry import Registry, choose_default
    from so2net.bundle.storage import find_bundles
    from so2net.client.local import LocalModel
    from so2net.tasks.registry import create_model

    models_directory = os.environ.get("SO2NET_MODELS")
    if not models_directory or (model_name and Path(model_name, "manifest.json").exists()):
        return so2net.load(model_name or "mnist")
    models = {bundle.name: create_model(bundle) for bundle in find_bundles(Path(models_directory))}
    default = choose_default(models, os.environ.get("SO2NET_DEFAULT_MODEL") or None)
    return LocalModel(Registry(models.values(), default).get_model(model_name))


def _disable_blas_threads() -> None:
    """NumPy reads this on import. The matrix products here are too small for threads, which would only spin."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@app.command()
def train(
    recipe: Annotated[str | None, typer.Argument(help="A TOML recipe, or the name of a shipped one.")] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="Your images, instead of a recipe: class directories, a CSV, a zip, .npz or IDX."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The bundle's directory.", show_default="models/NAME")] = None,
    size: Annotated[
        int | None, typer.Option(help="The working size: even, 16 to 128.", show_default="by the images")
    ] = None,
    normalize: Annotated[
        Literal["auto", "frame", "centered", "strokes", "object"], typer.Option(help="The preprocessing method.")
    ] = "auto",
    mirror: Annotated[bool, typer.Option("--mirror", help="A mirror image is of the same class.")] = False,
    upright: Annotated[bool, typer.Option("--upright", help="The images are upright: predict angles.")] = False,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps.", show_default="by the data's size")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32, show_default="0, or the recipe's")] = None,
    start_from: Annotated[
        str | None, typer.Option("--from", help="Start from this model's weights. The classes may differ.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume an interrupted run.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the existing bundle or unfinished run.")] = False,
) -> None:
    """Train a model from your own images or from a recipe, and write its bundle."""
    if (recipe is None) == (data is None):
        raise So2netError("Specify either --data with your images, or a recipe such as mnist.")
    if recipe and (size or normalize != "auto" or mirror or upright or steps or start_from):
        raise So2netError("--size, --normalize, --mirror, --upright, --steps and --from go with --data, not a recipe.")
    _disable_blas_threads()
    with _require_training_extra():
        from so2net_training.recipe import read_recipe
        from so2net_training.tasks.classification import train as training

    try:
        if data:
            out = out or Path("models", data.resolve().stem)
            options: dict[str, Any] = {"size": size, "normalize": normalize, "mirror": mirror, "upright": upright}
            options |= {"steps": steps, "seed": seed, "start_from": start_from}
            bundle = training.train(data, out, resume=resume, force=force, **options)
        else:
            parsed_recipe = read_recipe(str(recipe))
            parsed_recipe = parsed_recipe if seed is None else parsed_recipe.model_copy(update={"seed": seed})
            bundle = training.train_recipe(
                parsed_recipe, out or Path("models", parsed_recipe.name), resume=resume, force=force
            )
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command with --resume continues from here.", err=True)
        raise
    typer.echo(f"Wrote {bundle.directory}. See report.html there.")


@app.command()
def export(bundle: BundleArgument) -> None:
    """Rebuild a bundle's ONNX graphs from its weights, or migrate a bundle of an older format."""
    with _require_training_extra():
        from so2net.bundle.storage import find_bundle
        from so2net_training.export.bundle import export_bundle
        from so2net_training.export.staging import recover_staging

    recover_staging(Path(bundle))
    stored_bundle = find_bundle(bundle)
    export_bundle(stored_bundle)
    typer.echo(f"Wrote {stored_bundle.directory}")


@app.command()
def evaluate(
    bundle: BundleArgument,
    data: Annotated[
        Path | None, typer.Option(help="Labeled images.", show_default="its data set's test images")
    ] = None,
    output_format: Annotated[Literal["table", "json"], typer.Option("--format")] = "table",
) -> None:
    """Evaluate a bundle: overall and per-class accuracy, confusions and misclassified files."""
    with _require_training_extra():
        from so2net.bundle.storage import find_bundle
        from so2net_training.tasks.base import find_task_type

    stored_bundle = find_bundle(bundle)
    assessment, table = find_task_type(stored_bundle.manifest).evaluate_bundle(stored_bundle, data)
    typer.echo(json.dumps(assessment, indent=2) if output_format == "json" else table)


@app.command()
def reproduce(
    experiments: Annotated[
        list[str] | None,
        typer.Argument(help="table1, centred, table2, figures, translations, shifts, large.", show_default="all"),
    ] = None,
    out: Annotated[Path, typer.Option(help="The output directory. Finished runs there are not repeated.")] = Path(
        "reproduction"
    ),
    quick: Annotated[bool, typer.Option("--quick", help="A smoke test, on a few images and steps.")] = False,
    amat: Annotated[Path | None, typer.Option(help="A directory with the original MNIST-rot's .amat files.")] = None,
) -> None:
    """Rerun the paper's experiments, and write a report that compares the results with the paper's."""
    with _require_training_extra():
        from so2net_training.reproduce.runner import run_experiments

    typer.echo(f"Wrote {run_experiments(experiments or [], out / 'quick' if quick else out, quick=quick, amat=amat)}")


@contextmanager
def _require_training_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise So2netError(f"This command needs {error.name}. Install so2net with its [train] extra.") from error


def main() -> None:
    for stream in sys.stdout, sys.stderr:
        # A redirected stream defaults to the locale's code page, which cannot encode every label or file name.
        if hasattr(stream, "reconfigure") and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app()
    except So2netError as error:
        sys.exit("\n".join(map(sanitize_text, f"so2net: {error}".split("\n"))))
    except MemoryError:
        sys.exit("so2net: The machine ran out of memory.")
    except OSError as error:
        sys.exit(f"so2net: {error.strerror or error}{f': {error.filename}' if error.filename else ''}.")
    finally:
        # Freezing skips the slow garbage collection at exit. With Torch loaded, that would cause warnings about leaks.
        if "torch" not in sys.modules:
            gc.freeze()
