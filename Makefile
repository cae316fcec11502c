PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/core.stamp
	$(BIN)/python examples/tour.py

# The pretend device would pass for the accelerator in every other test, so it gets its own run.
test: .venv/dev.stamp .venv/oracle.stamp
	$(BIN)/python -m pytest -n auto --maxprocesses 4
	$(BIN)/python -m pytest -n auto --maxprocesses 4 tests/devices/test_devices.py

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp .venv/bench.stamp .venv/oracle.stamp
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Arm's verifier, which the TOSA rules are tested against. Kept apart: it pins an old numpy.
.venv/oracle.stamp: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --no-warn-script-location \
		--prefix .venv/oracle tosa-tools==2026.8.0
	touch $@

.venv/core.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
