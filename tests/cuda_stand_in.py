"""Stubs of NVIDIA's libraries. With them, onnxruntime's real CUDA provider loads, assigns nodes and allocates memory.

They do no arithmetic, so they show nothing about results or speed.
"""

import ctypes
import json
import re
import subprocess
from pathlib import Path

import onnxruntime

from so2net.bundle.storage import find_bundles
from so2net.tasks.classification.model import ClassificationModel

PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
LIBRARIES = "libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10", "libcuda.so.1"
_SOURCE = Path(__file__).with_suffix(".c")


def build_libraries(directory):
    """Returns the environment variables that make a new process load the stubs."""
    listing = subprocess.run(["nm", "-Du", PROVIDER], capture_output=True, text=True, check=True).stdout
    symbols = set(re.findall(r" (_*cu\w+)", listing))
    with PROVIDER.open("rb") as provider:  # cuDNN's functions are looked up by name, when they are first used.
        symbols |= {name.decode() for name in re.findall(rb"cudnn[A-Z]\w+(?=\0)", provider.read())}
    (directory / "rest.c").write_text(
        "".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in symbols)
    )
    (directory / "versions").write_text("".join(f"{name} {{}};\n" for name in LIBRARIES))
    library_path = directory / "libstand_in.so"
    flags = ["-shared", "-fPIC", f"-Wl,--version-script={directory / 'versions'}", f"-Wl,-soname,{library_path.name}"]
    subprocess.run(["cc", *flags, "-o", library_path, _SOURCE, directory / "rest.c"], check=True)
    names = *LIBRARIES, "libcudnn.so", "libcudnn.so.9"
    for name in names:
        (directory / name).symlink_to(library_path)
    # onnxruntime loads NVIDIA's own libraries by their paths, if Torch installed them. Preloading overrides those.
    return {"LD_LIBRARY_PATH": str(directory), "LD_PRELOAD": " ".join(names)}


def _load_on_gpu(bundles):
    models = [ClassificationModel(bundle, gpu=0) for bundle in bundles]
    for model in models:
        model.warm_up()
    return models


if __name__ == "__main__":
    library, allocated_bytes = ctypes.CDLL("libcuda.so.1"), []
    library.get_allocated_bytes.restype = ctypes.c_size_t
    for _ in range(3):
        shipped = _load_on_gpu(find_bundles(None))
        shipped[0].check_graph("classify")  # Waits until the GPU thread has freed the previous models.
        allocated_bytes.append(library.get_allocated_bytes())
    stored = _load_on_gpu(find_bundles(Path(__file__).parent / "bundles"))
    print(
        json.dumps(
            {"bytes": allocated_bytes, "cpu_nodes": [node for model in shipped + stored for node in model.cpu_nodes]}
        )
    )
