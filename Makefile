PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo [cuda])
PIP := $(BIN)/pip
INSTALL := $(PIP) install --quiet $(PIP_OPTIONS) --constraint constraints.txt --editable
COMPILE := $(BIN)/uv pip compile --quiet --upgrade --no-header --no-annotate --extra cuda pyproject.toml

.PHONY: serve test lint bench constraints

# `make serve HEIC=1` adds the HEIC decoder.
serve: .venv/serving $(if $(HEIC),.venv/heic)
	$(BIN)/so2net serve

# One single-threaded process per core. tests/conftest.py orders the files.
test: .venv/developing
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

bench: .venv/developing
	$(BIN)/python -m benchmarks $(ARGS)

# Pins every package, for every platform. On Linux, Torch fixes the versions of NVIDIA's libraries. Some of those have
# no wheel for Windows, which is therefore resolved separately.
constraints: .venv/developing
	$(COMPILE) --universal --extra heic --extra train --extra dev -o constraints.txt
	sed -i.old "/^nvidia-/s/platform_machine == 'AMD64' or //" constraints.txt && rm constraints.txt.old
	pins=$$($(COMPILE) --python-platform windows) && \
		echo "$$pins" | sed -n "/^nvidia-/s/$$/ ; sys_platform == 'win32'/p" >>constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/serving: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.$(CUDA)'
	touch $@

.venv/heic: .venv/serving
	$(INSTALL) '.[heic]'
	touch $@

.venv/developing: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[train,dev]'
	touch $@
