PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
OPENCL_WORKS := $(BIN)/python -c 'import graphc; raise SystemExit("opencl" not in graphc.devices())'

.PHONY: demo test test-onnx test-export test-torch test-array-api test-gguf test-gpu emulate lint bench bench-gpu bench-training bench-loops bench-transforms bench-torch opencl chromium espeak-ng

demo: .venv/installed
	$(BIN)/graphc demo

test: .venv/installed-test opencl chromium espeak-ng
	$(BIN)/python -m pytest -n 2

# Random ONNX nodes against ONNX Runtime. NODES=50:1000 runs 50 seeds of each op and opset, from seed 1000.
test-onnx: .venv/installed-test opencl
	GRAPHC_TEST_NODES=$(or $(NODES),400) $(BIN)/python -m pytest -n 2 tests/onnx/test_against_onnxruntime.py
	GRAPHC_TEST_ALL_MODELS=1 $(BIN)/python -m pytest -n 2 tests/onnx/test_node_cases.py -k light

# Random graphs exported to ONNX, run by ONNX Runtime and loaded again. GRAPHS=200:5000 runs 200 from seed 5000.
test-export: .venv/installed-test
	GRAPHC_TEST_EXPORTS=$(or $(GRAPHS),2000) $(BIN)/python -m pytest -n 2 tests/onnx/exporting/test_random_graphs.py

# PyTorch's table of ops through torch.compile. For example: make test-torch OPS='--gradients --samples 4'
test-torch: .venv/installed-test
	$(BIN)/python -m tests.pytorch.op_table $(OPS)

# The array API against array-api-strict, with this many EXAMPLES of each function; then SciPy and scikit-learn.
test-array-api: .venv/installed-test
	GRAPHC_TEST_EXAMPLES=$(or $(EXAMPLES),100) $(BIN)/python -m pytest -n 2 tests/array_api
	SCIPY_ARRAY_API=1 $(BIN)/python tests/array_api/libraries.py --all

# Every family through llama.cpp's own tools. LLAMA_CPP is its source, with its programs in build/bin.
test-gguf: .venv/installed-test
	$(BIN)/python -m pip install --quiet sentencepiece
	$(BIN)/python -m tests.llm.against_llama_cpp $(LLAMA_CPP) $(LLAMA_CPP)/build/bin

# On an NVIDIA GPU, under each launcher. It needs PyTorch, CuPy and JAX built for CUDA.
# The driver opens processes' contexts one at a time, and runs out at about 20 processes.
test-gpu: .venv/installed-test
	for launcher in cuda opencl; do export GRAPHC_OPENCL_LAUNCHER=$$launcher && \
		$(BIN)/python -m pytest -n 4 -k opencl && \
		$(BIN)/python -m pytest tests/backends/nvidia/on_a_gpu.py && \
		$(BIN)/python -m tests.property 2000 --device opencl --processes 5 || exit; done

# Far more of the tensor-core kernels than `test` runs, on an emulated H100.
emulate: .venv/installed-test
	$(BIN)/python -m tests.backends.nvidia.emulator --tier wgmma -m graphc diff --device opencl
	$(BIN)/python -m tests.backends.nvidia.emulator --tier mma -m graphc diff --device opencl
	$(BIN)/python -m pytest -n 2 -p tests.backends.nvidia.everywhere tests/backends/tiers -k 'not portable'

lint: .venv/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# For example: make bench BENCH='chain-1024 minilm --peers onnxruntime openvino'
bench: .venv/installed-bench
	$(BIN)/python benches/run.py $(BENCH)

# On an NVIDIA GPU. For example: make bench-gpu BENCH='minilm llama-decode --profile'
bench-gpu: .venv/installed-bench
	$(BIN)/python benches/gpu_models.py $(BENCH)

# For example: make bench-torch BENCH='minilm train-gpt2 --peers eager'. Inductor needs a C++ compiler.
bench-torch: .venv/installed-bench
	$(BIN)/python benches/torch_compile.py $(BENCH)

bench-transforms: .venv/installed-bench
	$(BIN)/python benches/transforms.py $(BENCH)

bench-training: .venv/installed-bench
	$(BIN)/python benches/train_gpt.py
	$(BIN)/python benches/adam.py

bench-loops: .venv/installed-bench espeak-ng
	$(BIN)/python benches/loops.py
	$(BIN)/python benches/speech.py

# The tests run on every device. Where no driver works, PoCL runs OpenCL on the CPU.
opencl: .venv/installed
	@$(OPENCL_WORKS) || { \
		echo "No OpenCL driver works, so installing pocl-opencl-icd."; \
		$(SUDO) apt-get update && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends pocl-opencl-icd; \
		$(OPENCL_WORKS) || { $(BIN)/graphc devices; exit 1; }; }

# The page that `explain` writes is tested in a browser.
chromium:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || command -v google-chrome >/dev/null || { \
		echo "No browser was found, so installing chromium."; \
		$(SUDO) apt-get update && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends chromium; }

# examples/speak.py gets its phonemes from it.
espeak-ng:
	@command -v espeak-ng >/dev/null || { \
		echo "Installing espeak-ng."; \
		$(SUDO) apt-get update && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends espeak-ng; }

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/installed-%: .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
