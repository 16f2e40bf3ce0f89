PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

ALONE := actors experiments games imitation models offline replay scaling simulator steadiness
ALONE += warm-start
WITH_PEERS := agents control learning published race search speed startup
BENCHMARKS := $(addprefix bench-,$(ALONE) $(WITH_PEERS))

.PHONY: demo test test-slow test-full lint docs $(BENCHMARKS) bench-rllib

demo: .venv/core-installed
	$(BIN)/alfcore train ppo CartPole-v1 --steps 100000

test: .venv/installed
	$(PYTEST)

test-slow: .venv/installed
	$(PYTEST) -m "slow and not full"

test-full: .venv/installed
	$(PYTEST) -m ""

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

$(addprefix bench-,$(ALONE)): .venv/installed
$(addprefix bench-,$(WITH_PEERS)): .venv/peers-installed
$(BENCHMARKS): bench-%:
	$(BIN)/python -m benchmarks.$(subst -,_,$*) $(ARGS)

bench-rllib: .venv/rllib-installed
	PYTHONPATH=.venv/rllib $(BIN)/python -m benchmarks.rllib

.venv/core-installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed: .venv/core-installed
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv/peers-installed: .venv/installed
	$(INSTALL) --editable ".[bench]"
	touch $@

# RLlib needs an older Gymnasium, so that and its other needs get a folder of their own.
.venv/rllib-installed: .venv/installed
	$(BIN)/pip install --quiet --upgrade --target .venv/rllib \
		gymnasium==1.2.2 lz4 numpy==2.4.6 ormsgpack pandas pyarrow tensorboardX
	touch $@
