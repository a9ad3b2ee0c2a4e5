PYTHON ?= python3
BIN := .venv/bin
# Compiling every module takes most of an install, so Python compiles and keeps those that it imports.
INSTALL := pip install -q --no-compile
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo test test-main test-devices test-rllib lint docs bench

demo: .venv/core
	$(BIN)/python examples/demo.py

# The main tests take one of the two jobs, and the short stages take the other in turn. The
# only install among them is into RLlib's own environment.
test: .venv/dev
	$(MAKE) --no-print-directory -j 2 test-main test-devices test-rllib lint docs

# The tests start many interpreters, so Numba's loops are kept between them.
TESTING := NUMBA_CACHE_DIR="$(CURDIR)/.venv/numba" OMP_NUM_THREADS=1

test-main: .venv/dev
	$(TESTING) $(BIN)/pytest -q -n 2 --dist worksteal

test-devices: .venv/dev
	$(TESTING) $(BIN)/pytest -q tests/devices

test-rllib: .venv/rllib/ready
	$(TESTING) .venv/rllib/bin/python -m pytest -q tests/rllib graphrl/integrations/rllib.py

docs: .venv/dev
	$(BIN)/mkdocs build --strict --quiet

bench: .venv/dev
	$(BIN)/python -m benchmarks

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/core: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "graphrl needs Python 3.11+: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/$(INSTALL) -c constraints.txt -e '.[demo]'
	touch $@

# uv unpacks the many extras side by side, where pip takes a minute.
.venv/dev: .venv/core
	$(BIN)/$(INSTALL) -c constraints.txt uv
	$(BIN)/uv pip install -q --python $(BIN)/python -c constraints.txt -e '.[dev]'
	touch $@

# RLlib pins an older Gymnasium. This environment adds both to the packages of the main one.
PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/rllib/ready: .venv/dev
	$(BIN)/python -m venv .venv/rllib
	$(BIN)/python $(PACKAGES) > "$$(.venv/rllib/bin/python $(PACKAGES))/shared.pth"
	.venv/rllib/bin/$(INSTALL) 'ray[rllib]' "$$(grep '^ray==' constraints.txt)"
	touch $@
