PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST := $(VENV)/lowest

.PHONY: train test lint lowest bench

train: $(VENV)/.installed
	$(BIN)/python -m segexp.train model=unet init=he_fan_out

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# A short test with each dependency at the lowest version that pyproject.toml allows.
lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -q --disable-warnings tests/release/test_every_library.py tests/release/test_stored_formats.py

# make bench ACDC=FOLDER [NNUNET=ITS_ENVIRONMENT]
bench: $(VENV)/.installed
	$(BIN)/python benchmarks/training.py $(ACDC)
	$(BIN)/python benchmarks/race.py $(ACDC)
	$(if $(NNUNET),$(BIN)/python benchmarks/against_nnunet.py $(ACDC) $(NNUNET))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@ $(VENV)/.installed

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python .ci/floors.py > $(LOWEST)/floors.txt
	$(LOWEST)/bin/python -m pip install -q --no-compile -r $(LOWEST)/floors.txt -e . pytest
	touch $@
