PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install newcomer test deployment lint docs notebooks demo bench

install: $(VENV)/.installed

# The users' own install comes first, so that no development tool decides on torch or Pyro.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet .
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# An empty environment, the newest releases that the bounds allow, and the README's example.
newcomer:
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet ".[newest]"
	sed -n '/^```python$$/,/^```$$/{/^```/!p;}' README.md | $(BIN)/python -I -

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

# Whole studies through a real SuperLink and SuperNodes on loopback. It needs haproxy and openssl.
deployment: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m deployment

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/api.py

# `make notebooks SAVE=1` stores their outputs too.
notebooks: install
	$(BIN)/python notebooks/execute.py $(if $(SAVE),--save)

demo: install
	$(BIN)/python -m inference.demo

bench: install
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m inference.speed
