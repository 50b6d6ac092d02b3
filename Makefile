PYTHON ?= python3
TEST_JOBS ?= 2
PYTEST_ARGS ?= -m "not slow"
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-versions gpu-check lint install

demo: $(INSTALLED)
	$(BIN)/gradwire run -n 2 examples/digits.py

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses $(TEST_JOBS) --dist loadfile $(PYTEST_ARGS)

test-versions:
	.ci/versions lowest
	.ci/versions newest

# It installs nothing, so that it runs with no network, and on the torch that the machine has.
gpu-check:
	PYTHONPATH=$(CURDIR)/src:$(CURDIR) $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
# Under PYTHONDONTWRITEBYTECODE, every process of every job would compile the package again.
	$(BIN)/python -m compileall -q src tests benchmarks
	touch $@
