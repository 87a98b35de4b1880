PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
TORCH ?= torch==2.13.0
LOWEST ?= python3.11
PYTHONS ?= python3.13
TESTS ?= tests docs README.md
JAX_TESTS ?= tests/train --ignore tests/train/test_networks.py tests/storage/test_files.py tests/test_lowering.py docs/first-prediction.md docs/constructions.md
export JAX
# pip compiles nothing, so Python must be free to keep the bytecode of what it imports.
unexport PYTHONDONTWRITEBYTECODE
BIN := $(VENV)/bin
PYTEST := pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo docs test test-all test-wheel test-accelerator benchmark lint quick-tests always

demo: $(VENV)/.core
	$(BIN)/icljax demo

docs: $(VENV)/.docs
	rm -rf build/manual && mkdir -p build/manual
	tar -cf - README.md CHANGELOG.md docs notebooks benchmarks/results/*/*.png | tar -xf - -C build/manual
	$(BIN)/jupyter nbconvert --log-level WARN --to markdown build/manual/notebooks/*.ipynb
	find build/manual -name '*.md' -exec perl -pi -e 's/\.ipynb\)/.md)/g' {} +
	$(BIN)/zensical build --clean --strict

test: $(VENV)/.test
	$(MAKE) --no-print-directory -j2 lint quick-tests

test-all: test
	$(BIN)/python -m pip install --quiet --no-compile '$(TORCH)'
	$(BIN)/$(PYTEST) -m slow

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

quick-tests:
	$(BIN)/$(PYTEST) -m "not slow"

# The copy holds no source, so the tests can import only the wheel. Flax holds JAX back, so the
# newest JAX gets tests of its own.
test-wheel:
	set -e; work=$$(mktemp -d); trap 'rm -rf $$work' EXIT; \
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $$work .; \
	cp -R README.md CHANGELOG.md Makefile pyproject.toml conftest.py benchmarks docs examples notebooks tests $$work; \
	cd $$work; \
	grep -oE '[a-z-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > lowest.txt; \
	install() { \
	  $$1 -m venv --clear .venv; shift; \
	  .venv/bin/pip install --quiet --no-compile "$$@" "$$(echo ./icljax-*.whl)[test,torch]"; \
	}; \
	for python in $(LOWEST); do \
	  install $$python --constraint lowest.txt; \
	  .venv/bin/$(PYTEST) $(TESTS); \
	done; \
	for python in $(PYTHONS); do \
	  install $$python; \
	  .venv/bin/$(PYTEST) $(TESTS); \
	  .venv/bin/pip install --quiet --no-compile --upgrade jax; \
	  .venv/bin/$(PYTEST) $(JAX_TESTS); \
	done

# JAX's CUDA packages get an environment of their own. They compile with no GPU present.
test-accelerator:
	$(MAKE) --no-print-directory VENV=$(VENV)-cuda JAX='jax[cuda12]' $(VENV)-cuda/.test
	JAX='jax[cuda12]' JAX_PLATFORMS=cpu $(VENV)-cuda/bin/pytest -q tests/accelerator/test_h100.py

benchmark: $(VENV)/.benchmark
	for script in benchmarks/[a-z]*.py; do $(BIN)/python $$script || exit 1; done

$(VENV)/.core $(VENV)/.docs $(VENV)/.test $(VENV)/.benchmark: $(VENV)/.%: pyproject.toml $(if $(filter-out jax,$(JAX)),always)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable '.$(patsubst %,[%],$(filter-out core,$*))' '$(JAX)'
	touch $@
