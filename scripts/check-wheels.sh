#!/bin/bash
# For each platform and Python, reports whether every pinned package has a wheel: to serve, and with each extra.
# Needs uv.
set -euo pipefail
cd "$(dirname "$0")/.."

for platform in {x86_64,aarch64}-{manylinux_2_28,apple-darwin,pc-windows-msvc} x86_64-unknown-linux-musl; do
  for python in 3.14 3.15; do
    for extra in "" train heic cuda; do
      if output=$(MACOSX_DEPLOYMENT_TARGET=15.0 uv pip compile --quiet --only-binary :all: --constraint constraints.txt \
        --python-platform "$platform" --python-version "$python" ${extra:+--extra "$extra"} pyproject.toml 2>&1); then
        echo "$platform $python ${extra:-serve}: yes"
      else
        echo "$platform $python ${extra:-serve}: $(tr -s ' \n' ' ' <<<"$output" | grep -oP 'Because \K[\w-]+' | head -1) has none"
      fi
    done
  done
done
