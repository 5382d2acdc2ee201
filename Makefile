# Each target creates the environment that it needs, from make, Python 3.11+, PyPI and conda-forge.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint validate bench golden lock

demo: $(VENV)/.ready
	$(BIN)/stangen fit examples/somatrogon.yaml -o fits/demo --overwrite --seed 1
	$(BIN)/stangen report fits/demo

test: $(VENV)/.ready
	$(BIN)/pytest -n 2 --dist worksteal --durations=15

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

validate: $(VENV)/.ready
	$(BIN)/pytest -m validation

bench: $(VENV)/.ready
	$(BIN)/python -m benchmarks

golden: $(VENV)/.ready
	$(BIN)/python -m scripts.refresh_golden

# Resolves pyproject.toml again and keeps the pins that still satisfy it.
# `make lock LOCK_OPTIONS=--upgrade` moves every pin to its newest release.
lock:
	$(PYTHON) -m pip install --quiet --upgrade --target .tools/uv uv
	.tools/uv/bin/uv pip compile pyproject.toml --extra dev --universal --python-version 3.12 \
		--quiet --no-annotate --custom-compile-command "make lock" \
		--output-file requirements.lock $(LOCK_OPTIONS)

# --no-deps installs only what is pinned; `pip check` fails if a dependency has no matching pin.
$(VENV)/.ready: pyproject.toml requirements.lock
	$(PYTHON) scripts/make_venv.py $(VENV)
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements.lock --editable .
	$(BIN)/python -m pip check
	touch $@
