PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint

# Options go in ARGS: make demo ARGS="--text book.txt"
demo: .venv/.installed-demo
	$(BIN)/python examples/demo.py $(ARGS)

# One thread a worker: the workers already fill the cores.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 $(ARGS)

# Broad sweeps on the emulator, several processes, and other libraries' models.
test-slow: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --slow -m slow $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]"
	touch $@
