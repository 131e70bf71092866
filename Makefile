PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
BROWSER_VENV := build/browser
SLURM := containers/slurm

.PHONY: demo demo-slurm test test-quick test-unit test-local test-long test-browser
.PHONY: test-packaging lint bench publish-bench clean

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

# Needs neither Docker nor Slurm. The local tests mostly wait, so the two folders run at once.
test-quick: lint
	$(MAKE) --jobs=2 --output-sync --no-print-directory test-unit test-local

test-unit test-local: test-%: $(VENV)/ready
	$(BIN)/pytest -q tests/$*

test-long: $(VENV)/ready
	tests/run-long

# Needs Chromium. Screenshots are left in build/screenshots.
test-browser: $(BROWSER_VENV)/ready
	$(BROWSER_VENV)/bin/pytest tests/browser

test-packaging:
	PYTHON=$(PYTHON) tests/run-packaging

bench:
	$(SLURM) up --large
	$(SLURM) run python -m benchmarks $(ROWS)

# Puts the rows that `make bench` has run into the docs, in place of their earlier runs.
publish-bench:
	$(SLURM) up
	$(SLURM) run python -m benchmarks.publish
	cp -r build/out/published/. .

clean:
	$(SLURM) down
	rm -rf $(VENV) build

$(VENV)/ready: GROUP := dev
$(BROWSER_VENV)/ready: GROUP := browser
$(VENV)/ready $(BROWSER_VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade 'pip>=25.1'
	$(@D)/bin/pip install --quiet --editable '.[dashboard,notebook]' --group $(GROUP)
	touch $@
