"""Load generation with `wrk`, on loopback."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

_SCRIPT = """
local requests, sent = {}, 0
function init(files)
  for i, file in ipairs(files) do
    local stream = io.open(file, "rb")
    requests[i] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, stream:read("*a"))
    stream:close()
  end
end
function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
function done(summary, latency)
  local e = summary.errors
  print(string.format("[%f, %f, %f, %d, %d]", summary.requests * 1e6 / summary.duration,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3, e.status, e.connect + e.read + e.write + e.timeout))
end
"""


@dataclass
class LoadResult:
    requests_per_second: float
    median_ms: float
    p99_ms: float
    status_error_count: int
    socket_error_count: int


def run_load(port, bodies, client_count, seconds, path="/classify", *, allow_errors=False):
    """Run a closed-loop load test, which cycles through `bodies`."""
    with tempfile.TemporaryDirectory() as directory:
        files = [Path(directory, str(index)) for index in range(len(bodies) + 1)]
        for file, content in zip(files, [_SCRIPT.encode(), *bodies], strict=True):
            file.write_bytes(content)
        options = ["-t1", f"-c{client_count}", f"-d{seconds}s", "--timeout", "30s", "-s", files[0]]
        command = ["wrk", *options, f"http://127.0.0.1:{port}{path}", "--", *files[1:]]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    result = LoadResult(*json.loads(output.splitlines()[-1]))
    assert allow_errors or result.status_error_count == result.socket_error_count == 0, output
    return result
