PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Development and CI use one torch. The package accepts 2.11 and later.
TORCH ?= torch==2.13.0
LLAMA_CPP_BIN ?= $(VENV)/llama.cpp/bin
# The development install has no bytecode, so imports must be able to cache it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-default test-slow test-gpu test-hub test-llama-cpp test-s3 fuzz fuzz-readers fuzz-api load-test soak bench bench-gpu reference

demo: $(VENV)/.base
	$(BIN)/trainer train --config configs/digits.yaml
	$(BIN)/trainer eval --init-model-path runs/digits

test: $(VENV)/.dev
	$(MAKE) --jobs 2 lint test-default

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-default: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

test-slow: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q --numprocesses 2 -m slow

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -q -rs -m gpu

test-hub: $(VENV)/.dev
	$(BIN)/pytest -q -m hub

# To use another build of llama.cpp, set LLAMA_CPP_BIN to the directory of its llama-server.
test-llama-cpp: $(VENV)/.dev $(LLAMA_CPP_BIN)/llama-server
	LLAMA_CPP_BIN=$(abspath $(LLAMA_CPP_BIN)) CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -m llama_cpp

$(VENV)/llama.cpp/bin/llama-server: | $(VENV)/.base
	micromamba create --yes --prefix $(abspath $(VENV))/llama.cpp --override-channels --channel conda-forge llama.cpp

test-s3: $(VENV)/.dev
	$(BIN)/python -m scripts.soak_s3 --kills 50

fuzz: $(VENV)/.dev
	$(BIN)/python tests/fuzz/differential.py --programs 2000 --guards

fuzz-readers: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python tests/fuzz/readers.py --inputs 2000

fuzz-api: $(VENV)/.dev
	$(BIN)/pip install --quiet schemathesis
	$(BIN)/python -m scripts.serving.fuzz_api

load-test: $(VENV)/.dev
	$(BIN)/python -m scripts.serving.load_test --seconds 600

soak: $(VENV)/.dev
	$(BIN)/python scripts/soak.py --kills 200

# LitData asks for torchvision, which it does not need here and which would have to match torch's build.
bench: $(VENV)/.bench
	$(BIN)/pip install --quiet --no-deps litdata tifffile lightning-utilities boto3 s3transfer obstore
	$(BIN)/python -m scripts.bench $(ROWS)

bench-gpu: $(VENV)/.bench
	$(BIN)/python -m scripts.bench.gpu $(ROWS)

reference: $(VENV)/.dev
	$(BIN)/python scripts/reference.py > docs/reference.md

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

# Compiling every module would take longer than importing those that the tests use.
$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --editable ".[dev]"
	touch $(VENV)/.base $@

$(VENV)/.bench: $(VENV)/.base
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[bench]"
	touch $@
