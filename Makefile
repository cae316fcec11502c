PYTHON ?= python3
BIN := .venv/bin

CORE_SOURCES := setup.py $(wildcard tensorprint/reduce/core/*)

.PHONY: demo test sanitize lint bench programs

demo: .venv/core.stamp
	$(BIN)/python examples/tour.py

# The pretend device would pass for the accelerator in every other test, so it gets its own run.
test: programs .venv/dev.stamp .venv/oracle.stamp
	$(BIN)/python -m pytest -n auto --maxprocesses 4
	$(BIN)/python -m pytest -n auto --maxprocesses 4 tests/devices/test_*.py

# The core's tests, on a copy of the package whose core has the address and undefined-behaviour
# sanitizers. Python itself is not built with them, so they are preloaded and leaks are not sought.
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
sanitize: programs .venv/dev.stamp
	rm -rf build/sanitize
	CC=gcc CFLAGS='-g -fno-wrapv $(SANITIZERS)' LDFLAGS='$(SANITIZERS)' $(BIN)/python setup.py --quiet \
		build --build-base build/sanitize --build-lib build/sanitize/lib
	cp -r tests conftest.py pyproject.toml build/sanitize/lib
	cd build/sanitize/lib && grep -q __asan_init tensorprint/reduce/_core*.so && \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(abspath $(BIN))/python -m pytest -q --capture=sys \
		-n auto --maxprocesses 4 tests/reduce -k 'not portable and not exact'

# The browser tests need Chromium, and those of torch.compile and gdb a C++ compiler. Lint needs npm.
# Only what is missing is installed: Debian's npm conflicts with a Node.js from another source.
PROGRAMS := chromium g++ gdb npm
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
programs:
	@for program in $(PROGRAMS); do command -v $$program >/dev/null || missing="$$missing $$program"; done; \
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || missing="$$missing python3-venv"; \
	if [ -z "$$missing" ]; then exit 0; fi; \
	command -v apt-get >/dev/null || { echo "Install$$missing, then run this again."; exit 1; }; \
	$(AS_ROOT) apt-get update -qq && \
	$(AS_ROOT) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $$missing fonts-dejavu-core python3-dev

lint: .venv/dev.stamp .venv/typescript.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	.venv/typescript/node_modules/.bin/tsc --project tsconfig.json

bench: .venv/dev.stamp .venv/bench.stamp .venv/oracle.stamp
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Arm's verifier, which the TOSA rules are tested against. Kept apart: it pins an old numpy.
.venv/oracle.stamp: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --no-warn-script-location \
		--prefix .venv/oracle tosa-tools==2026.8.0
	touch $@

# It checks the JSDoc types of the page's script.
.venv/typescript.stamp: | $(BIN)/python programs
	npm install --silent --no-audit --no-fund --prefix .venv/typescript typescript@5.9.3
	touch $@

.venv/core.stamp: pyproject.toml $(CORE_SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/%.stamp: pyproject.toml $(CORE_SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
