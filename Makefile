PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
PYTHONS ?= python3.11 python3.12
export JAX
BIN := $(VENV)/bin

.PHONY: demo test test-all test-wheel benchmark always

demo: $(VENV)/.core
	$(BIN)/icljax demo

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow"

test-all: test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m slow

# The copy holds no source, so the tests can import only the wheel.
test-wheel:
	set -e; work=$$(mktemp -d); trap 'rm -rf $$work' EXIT; \
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $$work .; \
	cp -R README.md Makefile pyproject.toml conftest.py benchmarks docs examples notebooks tests $$work; \
	cd $$work; for python in $(PYTHONS); do \
	  $$python -m venv --clear .venv; \
	  .venv/bin/pip install --quiet "$$(echo icljax-*.whl)[test]"; \
	  .venv/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal tests docs README.md; \
	done

benchmark: $(VENV)/.benchmark
	for script in benchmarks/[a-z]*.py; do $(BIN)/python $$script || exit 1; done

$(VENV)/.core: pyproject.toml $(if $(filter-out jax,$(JAX)),always)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable . '$(JAX)'
	touch $@

$(VENV)/.test $(VENV)/.benchmark: $(VENV)/.%: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
