PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test lint bench

train: $(VENV)/.installed
	$(BIN)/python -m segexp.train model=unet init=he_fan_out

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# make bench ACDC=FOLDER [NNUNET=ITS_ENVIRONMENT]
bench: $(VENV)/.installed
	$(BIN)/python benchmarks/training.py $(ACDC)
	$(if $(NNUNET),$(BIN)/python benchmarks/against_nnunet.py $(ACDC) $(NNUNET))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@ $(VENV)/.installed
