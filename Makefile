PYTHON ?= python3
BIN := .venv/bin
# Without --no-compile, pip spends most of its time on modules that are never imported.
INSTALL := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check -c constraints.txt
# Modules are then compiled on first import. Without cached bytecode, every actor would repeat that.
unexport PYTHONDONTWRITEBYTECODE
WORKERS ?= 2
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist worksteal

.PHONY: install demo test test-fast lint bench docs

install: .venv/.installed

# Each invocation trains in a new run directory.
demo: install
	$(BIN)/ray-dialog train demo-multi-turn --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: lint
	$(PYTEST)

test-fast: .venv/.installed-dev
	$(PYTEST) -m 'not slow and not ray and not hub'

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(INSTALL) -e '.[bench]'
	$(BIN)/python -m benchmarks.run

docs: install
	$(BIN)/python -m ray_dialog.config.docs_generator > docs/settings.md

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[dev]'
	touch $@ .venv/.installed
