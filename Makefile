PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: setup docs train test test-quick test-unchecked lint

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt $(wildcard hook/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

docs: setup
	$(BIN)/python scripts/api_reference.py

train: setup
	$(BIN)/rl_zoo3 train --algo copdac --env Pendulum-v1

test: setup
	$(PYTEST)

test-quick: setup
	$(PYTEST) -m "not slow"

# The other targets compile kernels with bounds checks. This one tests the vectorised machine code that users run.
test-unchecked: setup
	NUMBA_BOUNDSCHECK=0 $(PYTEST) -m "not slow" tests/deep/cpu tests/online/test_network.py tests/online/test_rules.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
