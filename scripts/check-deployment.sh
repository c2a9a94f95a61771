#!/bin/bash
# Checks the Dockerfile, the Compose files and the Kubernetes manifests.
# Needs hadolint, docker-compose, kubectl and kubernetes-validate.
set -euo pipefail
cd "$(dirname "$0")/.."

assert_output() {
  local expected=$1 actual
  actual=$("${@:2}")
  [ "$actual" = "$expected" ] || { echo "Expected '$expected', got '$actual' from: ${*:2}" >&2; exit 1; }
}

hadolint Dockerfile
docker-compose config --quiet
docker-compose -f docker-compose.yml -f docker-compose.gpu.yml config --quiet
gpu_config=$(HEIC=1 SO2NET_DEVICE=cpu docker-compose -f docker-compose.yml -f docker-compose.gpu.yml config)
assert_output $'\'[cuda]\'\n"1"\ncuda' sed -En 's/ *(EXTRAS|HEIC|SO2NET_DEVICE): //p' <<<"$gpu_config"

rendered=$(mktemp -d)
trap 'rm -r "$rendered"' EXIT
for variant in base gpu; do
  kubectl kustomize "deploy/kubernetes/$variant" >"$rendered/$variant.yaml"
  kubernetes-validate --strict "$rendered/$variant.yaml"
done
assert_output so2net:cuda sed -n 's/.* image: //p' "$rendered/gpu.yaml"
assert_output $'Service\nDeployment' sed -n 's/^kind: //p' "$rendered/gpu.yaml"

# The GPU overlay selects the CUDA image however the base renames it.
for version in "newTag: v1" "digest: sha256:$(printf '%064d' 1)"; do
  cp -r deploy/kubernetes "$rendered"
  echo "images: [{name: so2net, newName: 'registry.example:5000/vision', $version}]" \
    >>"$rendered/kubernetes/base/kustomization.yaml"
  assert_output registry.example:5000/vision:cuda sed -n 's/.* image: //p' <(kubectl kustomize "$rendered/kubernetes/gpu")
done
