# Any Python from 3.11 runs the set-up. It is looked up outside this directory, where pyenv would
# insist on the version in .python-version.
PYTHON ?= $(shell cd / && python3 -c 'import sys; print(sys.executable)')
VENV ?= .venv
BIN := $(VENV)/bin

MODEL_NOTICE := The first run downloads nomic-ai/modernbert-embed-base (600 MB) from the Hugging Face Hub.

.PHONY: demo test test-quick lint install install-dev

demo: install
	@echo "$(MODEL_NOTICE)"
	$(BIN)/python examples/demo.py

# Spinning OpenMP threads would take the cores from the other worker.
test: install-dev
	@echo "$(MODEL_NOTICE)"
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses=2 --dist=loadgroup

# Unit tests and stored formats, without torch or Triton.
test-quick: install-dev
	$(BIN)/pytest --quick

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install:
	@"$(PYTHON)" scripts/install.py $(VENV) cpu triton
	@$(BIN)/latechunk install-triton >/dev/null

install-dev:
	@"$(PYTHON)" scripts/install.py $(VENV) cpu w8a8 triton ray documents bench dev
	@$(BIN)/latechunk install-triton >/dev/null
