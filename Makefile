PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test browser lint bench gpu gpu-check gpu-bench

demo: .venv/.olu
	$(BIN)/olu train --out out

# Two workers with the default threads each would fight over a small machine's cores.
test: lint browser
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal

# The report pages are tested in Chromium: the system's, or else Playwright's own.
browser: .venv/.dev
	@if command -v chromium || command -v chromium-browser; then true; \
	elif [ "$$(id -u)" = 0 ] && grep -qsx ID=debian /etc/os-release; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium; \
	else $(BIN)/playwright install chromium; fi >/dev/null

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python benchmarks/run.py $(ARGS)

# These install nothing: a GPU node has its own torch, and often no network.
gpu-check:
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) benchmarks/gpu/check.py $(ARGS)

gpu-bench:
	PYTHONPATH=src:benchmarks:$$PYTHONPATH $(PYTHON) benchmarks/gpu/targets.py $(ARGS)

gpu:
	$(MAKE) --keep-going --jobs 1 gpu-check gpu-bench

.venv/.olu: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable .
	touch $@

.venv/.dev: .venv/.olu
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
