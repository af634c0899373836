PYTHON ?= python3
BIN := .venv/bin
PROMPT ?= Why is the sky blue?

.PHONY: demo test bench docs

demo: .venv/installed
	$(BIN)/decode compare "$(PROMPT)"

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks

docs: .venv/installed-dev
	$(BIN)/python -m scripts.key_table
	$(BIN)/python -m scripts.picture

# torch comes first, at the release that the tests and figures were run on.
$(BIN)/python:
	$(PYTHON) -m venv .venv

SOURCES := pyproject.toml setup.py $(wildcard decodecli/kernel/*.[ch])

.venv/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
