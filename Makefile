PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
INTEL_OPENCL := $(CURDIR)/.venv/intel-opencl
# QEMU 7.2 itself aborts when a forked child of several threads starts one.
ARM_TESTS := -k 'not opencl and not reference and not random_graph and not forked_while and not a_signal' tests/system/on_arm.py
OPENCL_WORKS := $(BIN)/python -c 'import graphc; raise SystemExit("opencl" not in graphc.devices())'

.PHONY: demo test test-slow test-onnx test-export test-torch test-array-api test-gguf test-gpu test-windows test-arm test-oclgrind test-intel-opencl emulate lint bench bench-gpu bench-training bench-loops bench-transforms bench-torch bench-llm bench-ops bench-further-ops bench-cores bench-blocks bench-start opencl chromium espeak-ng oclgrind

demo: .venv/installed
	$(BIN)/graphc demo

# A file's tests share compiled programs, so one worker runs them all.
test: .venv/installed-test opencl chromium espeak-ng
	$(BIN)/python -m pytest -n 2 --dist loadfile

# The slow cases that `test` leaves out: see tests/slow.py.
test-slow: .venv/installed-test opencl
	GRAPHC_TEST_SLOW=1 $(BIN)/python -m pytest -n 2 --dist loadfile $$(grep -rl WITH_SLOW_CASES tests --include 'test_*.py')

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
		GRAPHC_TEST_SLOW=1 $(BIN)/python -m pytest -n 4 -k opencl && \
		$(BIN)/python -m pytest tests/backends/nvidia/on_a_gpu.py && \
		$(BIN)/python -m tests.property 1000 --device opencl --processes 14 --on-demand --chains && \
		$(BIN)/python -m tests.property 2000 --device opencl --processes 14 --on-demand || exit; done

# Windows' own Python, under Wine. tests/portable.txt lists tests that need neither Linux, PyTorch nor OpenCL.
test-windows: | $(BIN)/python
	tools/emulated.sh windows -m graphc diff --device cpu
	tools/emulated.sh windows -m pytest @tests/portable.txt tests/system/on_windows.py \
		tests/tensors/test_blocks.py tests/numerics/test_values.py

# ARM's own Python, under QEMU: with sdot, then with no dot product, then with bfdot too.
test-arm: | $(BIN)/python
	QEMU_CPU=neoverse-n1 tools/emulated.sh arm -m graphc diff --device cpu
	QEMU_CPU=neoverse-n1 tools/emulated.sh arm -m pytest $(ARM_TESTS) tests/tensors/test_blocks.py \
		tests/backends/llvm/test_repeats.py tests/program/test_threads.py tests/program/test_caching.py \
		tests/saving/test_round_trip.py tests/numerics/test_choices.py tests/property/test_random_chains.py
	QEMU_CPU=cortex-a72 tools/emulated.sh arm -m pytest $(ARM_TESTS)
	QEMU_CPU=max,sve=off,pauth=off tools/emulated.sh arm -m pytest $(ARM_TESTS)

# Oclgrind interprets kernels, and logs each stray access, data race and divergent barrier.
# It is slow, so float32 stands for every dtype. For others: make test-oclgrind OPS='fft topk'
test-oclgrind: export OCL_ICD_VENDORS = /usr/lib/oclgrind/liboclgrind-rt-icd.so
test-oclgrind: export OCLGRIND_DATA_RACES = 1
test-oclgrind: export OCLGRIND_LOG = .venv/oclgrind.log
test-oclgrind: OPS = --dtype float32
test-oclgrind: .venv/installed oclgrind
	$(BIN)/graphc diff --device opencl $(OPS)
	test ! -s $(OCLGRIND_LOG) || { cat $(OCLGRIND_LOG); exit 1; }

# Intel's driver for CPUs, from conda-forge. It needs a newer libstdc++ than the system may have.
test-intel-opencl: export OCL_ICD_VENDORS = $(INTEL_OPENCL)/etc/OpenCL/vendors
test-intel-opencl: .venv/installed-test $(INTEL_OPENCL)
	export LD_PRELOAD=$(INTEL_OPENCL)/lib/libstdc++.so.6 && $(BIN)/graphc diff --device opencl && \
		$(BIN)/python -m pytest tests/backends/opencl tests/backends/tiers -k 'not mma'

# Far more of the tensor-core kernels than `test` runs, on an emulated H100.
emulate: .venv/installed-test
	$(BIN)/python -m tests.backends.nvidia.emulator --tier wgmma -m graphc diff --device opencl
	$(BIN)/python -m tests.backends.nvidia.emulator --tier mma -m graphc diff --device opencl
	GRAPHC_TEST_SLOW=1 $(BIN)/python -m pytest -n 2 -p tests.backends.nvidia.everywhere tests/backends/tiers -k 'not portable'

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

# For example: make bench-llm BENCH='--llama-cpp path/to/bin --shapes smol'
bench-llm: .venv/installed-bench
	$(BIN)/python benches/decode.py $(BENCH)

# Single ops from a seed. For example: make bench-ops BENCH='--first 500 --kinds pool order'
bench-ops: .venv/installed-bench
	$(BIN)/python benches/op_sweep.py $(BENCH)

# For example: make bench-further-ops BENCH='scatter gather'
bench-further-ops: .venv/installed-bench
	$(BIN)/python benches/further_ops.py $(BENCH)

bench-cores: .venv/installed-bench
	$(BIN)/python benches/cores.py $(BENCH)

# For example: make bench-blocks BENCH='--train --blocks unet convnext'
bench-blocks: .venv/installed-bench
	$(BIN)/python benches/blocks.py $(BENCH)

bench-start: .venv/installed-bench
	$(BIN)/python benches/start_up.py $(BENCH)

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

oclgrind:
	@command -v oclgrind >/dev/null || { \
		echo "Installing oclgrind."; \
		$(SUDO) apt-get update && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends oclgrind; }

$(INTEL_OPENCL): | $(BIN)/python
	micromamba create --quiet --yes --prefix $@ -c conda-forge intel-opencl-rt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/installed-%: .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
