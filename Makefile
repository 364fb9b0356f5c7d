PYTHON ?= python3
BIN := .venv/bin
CUDA_BIN := .venv-cuda/bin
EXTRAS := dev$(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo ,gpu)
# Where Linux allows it, tests run in a network namespace that has only loopback.
ISOLATED := $(shell scripts/loopback true 2>/dev/null && echo scripts/loopback)

# Tests start hundreds of processes, each of which would otherwise compile raylrl again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run setup lint test test-all test-cuda

run: setup
	$(BIN)/raylrl run task=learn2ask $(ARGS)

setup: .venv/installed
	$(BIN)/python scripts/fetch_models.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	$(ISOLATED) $(BIN)/pytest -m "not vllm and not slow" -n 2 --dist loadgroup $(ARGS)

test-all: lint .venv/vllm-installed
	$(ISOLATED) $(BIN)/pytest $(ARGS)

test-cuda: .venv-cuda/stand-in/built
	$(ISOLATED) $(CUDA_BIN)/pytest tests/cuda -m "not long" -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "raylrl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

.venv/vllm-installed: .venv/installed scripts/install_test_vllm.py
	$(BIN)/python scripts/install_test_vllm.py
	touch $@

# The CUDA builds, whatever this machine has. uv installs their 9 GB several times as fast as pip does.
.venv-cuda/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-cuda
	$(CUDA_BIN)/pip install --quiet uv
	$(CUDA_BIN)/uv pip install --quiet --no-cache --python $(CUDA_BIN)/python --editable ".[gpu]" \
		pytest pytest-timeout pytest-xdist wrapt
	touch $@

.venv-cuda/stand-in/built: .venv-cuda/installed tests/cuda/stand_in/build.py $(wildcard tests/cuda/stand_in/library/*)
	$(CUDA_BIN)/python -m tests.cuda.stand_in.build
	touch $@
