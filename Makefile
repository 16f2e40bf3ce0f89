PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-full lint bench-learning bench-imitation bench-games
.PHONY: bench-models bench-speed bench-search bench-replay
.PHONY: bench-published bench-startup bench-scaling bench-simulator
.PHONY: bench-control bench-race bench-steadiness bench-offline bench-warm-start
.PHONY: bench-experiments bench-agents bench-actors

demo: .venv/installed
	$(BIN)/alfcore train ppo CartPole-v1 --steps 100000

test: .venv/installed
	$(BIN)/pytest --numprocesses 2

test-full: .venv/installed
	$(BIN)/pytest --numprocesses 2 -m ""

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-learning: .venv/peers-installed
	$(BIN)/python -m benchmarks.learning $(ARGS)

bench-control: .venv/peers-installed
	$(BIN)/python -m benchmarks.control $(ARGS)

bench-race: .venv/peers-installed
	$(BIN)/python -m benchmarks.race $(ARGS)

bench-steadiness: .venv/installed
	$(BIN)/python -m benchmarks.steadiness $(ARGS)

bench-imitation: .venv/installed
	$(BIN)/python -m benchmarks.imitation $(ARGS)

bench-offline: .venv/installed
	$(BIN)/python -m benchmarks.offline $(ARGS)

bench-warm-start: .venv/installed
	$(BIN)/python -m benchmarks.warm_start $(ARGS)

bench-experiments: .venv/installed
	$(BIN)/python -m benchmarks.experiments $(ARGS)

bench-agents: .venv/peers-installed
	$(BIN)/python -m benchmarks.agents $(ARGS)

bench-actors: .venv/installed
	$(BIN)/python -m benchmarks.actors $(ARGS)

bench-games: .venv/installed
	$(BIN)/python -m benchmarks.games $(ARGS)

bench-search: .venv/peers-installed
	$(BIN)/python -m benchmarks.search

bench-speed: .venv/peers-installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-published: .venv/peers-installed
	$(BIN)/python -m benchmarks.published $(ARGS)

bench-startup: .venv/peers-installed
	$(BIN)/python -m benchmarks.startup $(ARGS)

bench-scaling: .venv/installed
	$(BIN)/python -m benchmarks.scaling

bench-models: .venv/installed
	$(BIN)/python -m benchmarks.models

bench-simulator: .venv/installed
	$(BIN)/python -m benchmarks.simulator

bench-replay: .venv/installed
	$(BIN)/python -m benchmarks.replay

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv/peers-installed: .venv/installed
	$(INSTALL) --editable ".[bench]"
	touch $@
