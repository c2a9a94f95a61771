import subprocess
import sys
import zipfile
from pathlib import Path

from support.drawing import draw_small_digit, dump_npy
from support.servers import SO2NET, find_free_port, launch_command


def test_a_wheel_serves_the_shipped_models_from_any_directory(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    site, port = tmp_path / "site", find_free_port()
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    expected_files = [
        "so2net/tasks/numbers/heuristics/letters.onnx",
        "so2net/py.typed",
        "so2net_training/recipes/mnist.toml",
        "so2net_training/reproduce/paper.md",
    ]
    assert all((site / name).exists() for name in expected_files)
    (site / "so2net" / "models" / "fashion").rename(site / "so2net" / "models" / "only-in-the-wheel")
    command = [*SO2NET, "serve", "--port", str(port), "--workers", "1"]
    with (
        launch_command(command, port, {"PYTHONPATH": str(site)}, cwd=tmp_path) as server,
        server.create_client() as client,
    ):
        assert "only-in-the-wheel" in client.get("/models").text
        assert client.post("/classify", content=dump_npy(draw_small_digit("4", 70))).json()["label"] == "4"
        assert client.get("/static/app.js").status_code == 200
