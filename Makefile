PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: install install-nvrtc test-gpu demo test lint docs bench

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# The demo needs none of the tools and formats that the tests do.
$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[plot]'
	touch $@

demo: $(VENV)/.demo
	$(BIN)/dsink demo --plot demo.png --overwrite

test: install
	$(BIN)/python -m pytest -q -n 2

# CuPy and its compiler, without which the tests that build the CUDA kernels skip.
install-nvrtc: install
	$(BIN)/python -m pip install --quiet --editable '.[dev-nvrtc]'

# On a machine with a GPU, in the active environment, since it must need no network.
test-gpu:
	$(PYTHON) -m tests.benchmarks.gpu $(ARGS)

# For example: make bench ARGS="digits text --data DIR"
bench: install
	$(BIN)/python -m pip install --quiet --editable '.[dev-bench]'
	$(BIN)/python -m tests.benchmarks.speed $(ARGS)

# The manual, with the API reference, in site/. A broken link or a faulty docstring fails it.
docs: install
	$(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32
	$(BIN)/lint-imports
