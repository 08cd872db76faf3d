# Each target makes its own virtual environment, and makes it again when pyproject.toml changes.
PYTHON ?= python3
PYTEST_FLAGS ?=
export ORT_DISABLE_TELEMETRY ?= 1
DEV := .venv/bin
DEMO := .venv-demo/bin

.PHONY: demo test lint setup clean

demo: $(DEMO)/.installed
	$(DEMO)/python models/digits/demo.py

test: setup
	PATH="$(CURDIR)/$(DEV):$$PATH" $(DEV)/python -m pytest -q -rs -n auto --dist worksteal $(PYTEST_FLAGS)

lint: setup
	$(DEV)/ruff check
	$(DEV)/ruff format --check
	$(DEV)/mypy
	$(DEV)/lint-imports

setup: $(DEV)/.installed

clean:
	rm -rf .venv .venv-demo .venv-torch build *.egg-info

$(DEV)/.installed: EXTRA := dev
$(DEMO)/.installed: EXTRA := demo
%/bin/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("sparsec needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --editable ".[$(EXTRA)]"
	touch $@
