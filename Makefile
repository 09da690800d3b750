PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
LOWEST = .venv-lowest

.PHONY: demo test test-all lint docs lowest

demo: $(VENV)/installed
	$(BIN)/mvh demo

test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-all: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

# The README's example, and the reading of tables and pictures, at the lowest versions that pyproject.toml allows.
lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install -q uv pytest hypothesis
	$(LOWEST)/bin/uv pip install --python $(LOWEST)/bin/python --resolution lowest-direct -e ".[excel,parquet,anndata]"
	$(LOWEST)/bin/pytest -q "tests/test_docs.py::test_examples_run[README.md]" \
		tests/data/test_files.py tests/data/test_writers.py tests/datasets/test_photos.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@
