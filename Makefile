# Every target installs what it needs into .venv first. Only `make lock` needs more than Python and make.

PYTHON ?= python3
HTTP_PORT ?= 8000
GRPC_PORT ?= 8001
METRICS_PORT ?= 8002
# Passed on to the target's program, as in: make bench ARGS="minilm --threads 2"
ARGS ?=

BIN := .venv/bin
LOCK := constraints.txt
INSTALLED := .venv/.installed
EXAMPLES := build/examples
# The optional features that the default tests cover.
TEST_EXTRAS := decoders,otel,openvino,text,s3
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint $(LOCK)
INSTALL_PROJECT := $(INSTALL) --build-constraint $(LOCK) --editable
IRIS_REQUEST := {"inputs": [{"name": "X", "shape": [1, 4], "datatype": "FP32", "data": [5.1, 3.5, 1.4, 0.2]}]}

export ORT_DISABLE_TELEMETRY := 1

.PHONY: help serve examples test test-production test-slow test-gpu lint format bench lock
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-15s %s\n", $$1, $$2 }' Makefile

serve: examples ## Serve the example models
	@printf '\nOnce the server is ready, try this in another terminal:\n\n'
	@printf "  curl http://127.0.0.1:%s/v2/models/iris/infer -H 'Content-Type: application/json' -d '%s'\n\n" \
		$(HTTP_PORT) '$(IRIS_REQUEST)'
	@exec $(BIN)/trunkline serve $(EXAMPLES) \
		--http-port $(HTTP_PORT) --grpc-port $(GRPC_PORT) --metrics-port $(METRICS_PORT) $(ARGS)

examples: $(INSTALLED)-examples $(EXAMPLES)/digits_parity.onnx ## Train the example models into build/examples

test: $(INSTALLED)-test ## Run the tests
	$(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist loadfile $(ARGS)

test-production: $(INSTALLED)-test ## Run the slow tests that use a browser or a proxy; .ci/run installs those
	$(BIN)/python -m pytest tests/production -m slow -k 'not test_image and not test_ray' $(ARGS)

test-slow: $(INSTALLED)-test $(INSTALLED)-bench ## Run the tests that download models or install packages
	$(INSTALL_PROJECT) '.[gcs,ray]'
	$(BIN)/python -m pytest -m 'slow and not gpu' $(ARGS)

test-gpu: $(INSTALLED)-test $(INSTALLED)-bench $(INSTALLED)-cuda ## Run the tests and the benchmark that need an NVIDIA GPU
	$(BIN)/python -m pytest -m gpu --numprocesses logical --maxprocesses 16 $(ARGS)
	$(BIN)/python -m benchmarks.gpu

lint: $(INSTALLED)-test ## Check style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)-test ## Format the code and apply safe lint fixes
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(INSTALLED)-bench ## Time the engine against ONNX Runtime and OpenVINO
	$(BIN)/python -m benchmarks.engine $(ARGS)

lock: ## Pin what pyproject.toml asks for, with uv; ARGS=--upgrade moves existing pins
	uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-annotate --all-extras \
		--group setup --group examples --group test --group bench \
		--custom-compile-command 'make lock' --output-file $(LOCK) $(ARGS)

# The last file that the script writes.
$(EXAMPLES)/digits_parity.onnx: examples/build_repository.py
	$(BIN)/python examples/build_repository.py $(EXAMPLES)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Trunkline needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml $(LOCK) | $(BIN)/pip
	@echo 'Installing Trunkline into .venv'
	@$(INSTALL) pip
	@$(INSTALL_PROJECT) .
	@$(BIN)/python -m compileall -q engine server  # pip leaves an editable project to compile itself at each start
	@touch $@

$(INSTALLED)-test: $(INSTALLED)
	@echo 'Installing the test packages into .venv'
	@$(INSTALL_PROJECT) '.[$(TEST_EXTRAS)]' --group test
	@touch $@

$(INSTALLED)-cuda: $(INSTALLED)
	@echo 'Installing the CUDA packages into .venv'
	@$(INSTALL_PROJECT) '.[cuda]'
	@touch $@

# Any other dependency group of pyproject.toml.
$(INSTALLED)-%: $(INSTALLED)
	@echo 'Installing the $* packages into .venv'
	@$(INSTALL) --group $*
	@touch $@
