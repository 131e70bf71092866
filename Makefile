PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SLURM := containers/slurm

.PHONY: demo demo-slurm test test-long lint bench clean

demo: $(VENV)/ready
	$(BIN)/dask-slurmpool demo --site local

demo-slurm:
	$(SLURM) up
	$(SLURM) run dask-slurmpool demo

lint: $(VENV)/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test: lint
	tests/run

test-long: $(VENV)/ready
	tests/run-long

bench:
	$(SLURM) up
	$(SLURM) run python -m benchmarks $(ROWS)

clean:
	$(SLURM) down
	rm -rf $(VENV) build

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade 'pip>=25.1'
	$(BIN)/pip install --quiet --editable '.[dashboard,notebook]' --group dev
	touch $@
