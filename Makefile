# Each target makes its own virtual environment, and makes it again when pyproject.toml changes.
PYTHON ?= python3
PYTEST_FLAGS ?=
export ORT_DISABLE_TELEMETRY ?= 1
DEV := .venv/bin
ML := .venv-ml/bin
DEMO := .venv-demo/bin

PYTEST := -m pytest -q -rs -n auto --dist worksteal $(PYTEST_FLAGS)

.PHONY: demo test test-ml lint setup setup-ml clean

demo: $(DEMO)/.installed
	$(DEMO)/python models/digits/demo.py

test: setup
	PATH="$(CURDIR)/$(DEV):$$PATH" $(DEV)/python $(PYTEST) -m "not ml"

test-ml: setup-ml
	PATH="$(CURDIR)/$(ML):$(CURDIR)/$(DEV):$$PATH" OMP_NUM_THREADS=1 $(ML)/python $(PYTEST) -m ml

lint: setup
	$(DEV)/ruff check
	$(DEV)/ruff format --check
	$(DEV)/mypy
	$(DEV)/lint-imports

setup: $(DEV)/.installed

setup-ml: $(ML)/.installed

clean:
	rm -rf .venv .venv-demo .venv-ml build *.egg-info

$(DEV)/.installed: EXTRA := dev
$(DEMO)/.installed: EXTRA := demo
%/bin/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("sparsec needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --editable ".[$(EXTRA)]"
	touch $@

# PyTorch stays out of .venv, where TVM would import it into every process. This environment borrows the rest from there.
SITE := -c 'import site; print(site.getsitepackages()[0])'
$(ML)/.installed: .ci/ml-requirements.txt $(DEV)/.installed
	$(PYTHON) -m venv --without-pip .venv-ml
	echo "import site; site.addsitedir('$$($(DEV)/python $(SITE))')" > "$$($(ML)/python $(SITE))/dev.pth"
	$(ML)/python -m pip install --quiet --no-compile --requirement $<
	touch $@
