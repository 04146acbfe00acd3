# Each target sets up what it needs in .venv. Only Python 3.14 or newer and make are assumed.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint

demo: .venv/installed
	$(BIN)/counterlens run examples/coffee.jpg "Is the spoon on the left or the right?"

test: ONLY = -m "not slow"
test test-all: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ONLY)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
