# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test lint bench

demo: .venv/core
	$(BIN)/onelook demo

test: .venv/dev
	$(BIN)/python -m pytest

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench
	$(BIN)/python -m benchmarks.peers $(BENCH)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"

.venv/core: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --group torch --editable .
	touch $@

.venv/dev: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --group dev --editable ".[browser,eval,mcp,parity,plot,ray,train]"
	touch $@

.venv/bench: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --group bench --editable ".[parity]"
	touch $@
