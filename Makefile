PYTHON ?= python3
CONFIG ?= configs/digits.yaml
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: help install train test lint format hooks

help:  ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-10s %s\n", $$1, $$2}' Makefile

install: $(INSTALLED)  ## Make .venv, with the tested versions

train: $(INSTALLED)  ## Train; takes CONFIG=file and ARGS="flags"
	$(BIN)/python -m src.train fit --config $(CONFIG) $(ARGS)

test: $(INSTALLED)  ## Run the tests; takes ARGS="pytest flags"
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: $(INSTALLED)  ## Check style, format and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src surefit

format: $(INSTALLED)  ## Fix what ruff can
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

hooks: $(INSTALLED)  ## Run the lint checks at every git commit
	$(BIN)/pre-commit install

# surefit only: a new project has no benchmarks
.PHONY: bench gpu-check
gpu-check: $(INSTALLED)  ## Test and time a GPU, and write runs/gpu-check.md; takes ARGS="--help"
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

bench: $(INSTALLED)  ## Measure speed and memory, in about an hour; takes ARGS="--only throughput"
	$(BIN)/python -m benchmarks.speed $(ARGS)
# end of surefit only

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time takes a few minutes."
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[tables,finetune,text,streams,onnx,trackers,dev]"
	@touch $@
