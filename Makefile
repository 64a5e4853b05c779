PYTHON ?= python$(shell cat .python-version)
TORCH ?= torch==2.16.0
VENV ?= .venv
BIN := $(VENV)/bin
# `make gpu-check RUN=python3` uses that interpreter's own torch and installs nothing.
RUN ?= $(BIN)/python
SETUP := $(if $(filter $(BIN)/python,$(RUN)),$(VENV)/.bench)

.PHONY: install demo test format bench gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[formats,cad,plot,export,drive]"
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$(if $(filter %.bench,$@),dev$(comma)bench,dev)]"
	touch $@
comma := ,

demo: install
	$(BIN)/p2v demo

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy p2v
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: $(SETUP)
	PYTHONPATH=.:$$PYTHONPATH $(RUN) tests/benchmarks/compare.py $(ARGS)

gpu-check: $(SETUP)
	PYTHONPATH=.:$$PYTHONPATH $(RUN) tests/benchmarks/gpu_check.py gpu-report.md
