PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
OPENCL_WORKS := $(BIN)/python -c 'import graphc; raise SystemExit("opencl" not in graphc.devices())'

.PHONY: demo test lint bench opencl

demo: .venv/installed
	$(BIN)/graphc demo

test: .venv/installed-test opencl
	$(BIN)/python -m pytest -n 2

lint: .venv/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/installed-bench
	$(BIN)/python benches/chain.py --tokens 1024 --warmups 3 --peers
	$(BIN)/python benches/matmul.py
	$(BIN)/python benches/elementwise.py
	$(BIN)/python benches/compile_time.py
	$(BIN)/python benches/minilm.py
	$(BIN)/python benches/train_gpt.py
	$(BIN)/python benches/adam.py

# The tests run on every device. Where no driver works, PoCL runs OpenCL on the CPU.
opencl: .venv/installed
	@$(OPENCL_WORKS) || { \
		echo "No OpenCL driver works, so installing pocl-opencl-icd."; \
		$(SUDO) apt-get update && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends pocl-opencl-icd; \
		$(OPENCL_WORKS) || { $(BIN)/graphc devices; exit 1; }; }

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/installed-%: .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
