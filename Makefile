PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
PYTHONS ?= python3.11 python3.12
export JAX
BIN := $(VENV)/bin

.PHONY: demo test test-wheel benchmark always

demo: $(VENV)/.core
	$(BIN)/icljax demo

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --maxprocesses 4

benchmark: $(VENV)/.benchmark
	for script in benchmarks/[a-z]*.py; do $(BIN)/python $$script || exit 1; done

$(VENV)/.core: pyproject.toml $(if $(filter-out jax,$(JAX)),always)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable . '$(JAX)'
	touch $@

$(VENV)/.test $(VENV)/.benchmark: $(VENV)/.%: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
