PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: install serve test check docs

install: $(VENV)/.installed
	@scripts/get-redis $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	@touch $@

# Flags go in ARGS: make serve ARGS='--workers 2'
serve: install
	@exec $(BIN)/tokenmill serve $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: install
	$(BIN)/python -c 'from cli import flags, main; print(flags.reference_page(main.ServeSettings), end="")' >docs/settings.md
