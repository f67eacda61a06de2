PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: install serve test test-quick check docs chaos gpu-check

# Everything that development needs. `make serve` installs only what serving needs.
install: $(VENV)/.dev-installed
	@scripts/get-redis $(VENV)

$(VENV)/.serve-installed: pyproject.toml constraints.txt
	@scripts/install $(PYTHON) $(VENV) .
	@touch $@

$(VENV)/.dev-installed: pyproject.toml constraints.txt
	@scripts/install $(PYTHON) $(VENV) '.[dev]'
	@touch $@ $(VENV)/.serve-installed

# Flags go in ARGS: make serve ARGS='--workers 2'
serve: $(VENV)/.serve-installed
	@scripts/get-redis $(VENV)
	@exec $(BIN)/tokenmill serve $(ARGS)

# Many tests wait for a lease or a process, so four at a time keep two cores busy.
PYTEST := $(BIN)/pytest -n 4 --dist worksteal

test: install
	$(PYTEST) $(ARGS)

test-quick: install
	$(PYTEST) -m "not slow" $(ARGS)

# 5,000 requests beside hostile ones, while processes are killed, frozen and restarted. `make test` has a short version.
chaos: install
	CHAOS_REQUESTS=5000 $(BIN)/pytest -s --timeout 7200 tests/faults/test_chaos.py

# Installs and downloads nothing: it needs only torch, Triton, transformers, numba and pytest.
# It uses .venv if there is one, unless PYTHON is given.
gpu-check: ENGINE_PYTHON = $(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON))
gpu-check:
	@$(ENGINE_PYTHON) -c 'import importlib.util as u, sys; u.find_spec("pytest") or sys.exit("pytest is missing: run make install, or give PYTHON=...")'
	$(ENGINE_PYTHON) -m benchmarks.gpu_check $(ARGS)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: install
	$(BIN)/python -c 'from cli import flags, main; print(flags.reference_page(main.ServeSettings), end="")' >docs/settings.md
