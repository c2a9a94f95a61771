#!/bin/bash
# Builds the image and classifies an image inside it: with Docker, or as root with buildah where no engine runs.
# BASE names another base image. BUILD_OPTIONS are passed to the build.
set -euo pipefail
cd "$(dirname "$0")/.."
read -ra options <<<"${BUILD_OPTIONS:-} ${BASE:+--build-arg BASE=$BASE}"

read -r -d '' check <<'CHECK' || true
set -eu
[ "$(id -u)" != 0 ]
if python3 -c 'import torch' 2>/dev/null; then echo 'The image contains torch' >&2; exit 1; fi
so2net serve --host 127.0.0.1 --port 8765 &
trap 'kill $!; wait' EXIT
python3 - <<'PYTHON'
import time
from PIL import Image, ImageDraw
import so2net

client = so2net.Client("http://127.0.0.1:8765")
image = Image.new("L", (200, 200), 255)
ImageDraw.Draw(image).line([(50, 40), (148, 38), (90, 170)], 0, 12)
for attempt in range(60):
    try:
        prediction = client.classify(image.rotate(90))
        break
    except so2net.So2netError:
        time.sleep(0.5)
print(prediction)
assert prediction["label"] == "7" and abs(prediction["angle"] - 90) < 20
PYTHON
CHECK

if docker info >/dev/null 2>&1; then
  docker build "${options[@]}" --tag so2net:check .
  docker run --rm --read-only --tmpfs /tmp --cap-drop ALL --entrypoint sh so2net:check -c "$check"
else
  export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot
  buildah build "${options[@]}" --format docker --tag so2net:check .
  container=$(buildah from so2net:check)
  trap 'buildah rm "$container" >/dev/null' EXIT
  buildah run "$container" -- sh -c "$check"
fi
