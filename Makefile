# Each target makes its own virtual environment, and makes it again when pyproject.toml changes.
PYTHON ?= python3
PYTEST_FLAGS ?=
export ORT_DISABLE_TELEMETRY ?= 1
DEV := .venv/bin
ML := .venv-ml/bin
LOWEST := .venv-lowest/bin
DEMO := .venv-demo/bin

PYTEST := -m pytest -q -rs -n auto --dist worksteal $(PYTEST_FLAGS)

.PHONY: demo test test-ml test-lowest lint setup setup-ml setup-lowest clean

demo: $(DEMO)/.installed
	$(DEMO)/python models/digits/demo.py

test: setup
	PATH="$(CURDIR)/$(DEV):$$PATH" $(DEV)/python $(PYTEST) -m "not ml"

test-ml: setup-ml
	PATH="$(CURDIR)/$(ML):$(CURDIR)/$(DEV):$$PATH" OMP_NUM_THREADS=1 $(ML)/python $(PYTEST) -m ml

test-lowest: setup-lowest
	$(LOWEST)/python $(PYTEST) tests/cli tests/runtime/test_session.py -m "not ml"

lint: setup
	$(DEV)/ruff check
	$(DEV)/ruff format --check
	$(DEV)/mypy
	$(DEV)/lint-imports

setup: $(DEV)/.installed

setup-ml: $(ML)/.installed .venv-ml/optimum

setup-lowest: $(LOWEST)/.installed

clean:
	rm -rf .venv .venv-demo .venv-ml .venv-lowest .venv-onnxruntime build *.egg-info

$(DEV)/.installed: EXTRA := dev
$(DEMO)/.installed: EXTRA := demo
%/bin/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("sparsec needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --editable ".[$(EXTRA)]"
	touch $@

# These two borrow from .venv all that they do not install. PyTorch stays out of that, or TVM would import it everywhere.
SITE := -c 'import site; print(site.getsitepackages()[0])'
define borrowing
	$(PYTHON) -m venv --without-pip $(dir $(@D))
	echo "import site; site.addsitedir('$$($(DEV)/python $(SITE))')" > "$$($(@D)/python $(SITE))/dev.pth"
	$(@D)/python -m pip install --quiet --no-compile --no-warn-conflicts $(1)
	touch $@
endef

$(ML)/.installed: .ci/ml-requirements.txt $(DEV)/.installed
	$(call borrowing,--requirement $<)

$(LOWEST)/.installed: .ci/lowest.py $(DEV)/.installed
	$(call borrowing,$$($(DEV)/python $<))

# optimum needs an older transformers, so its recipe runs with this folder first on the path.
.venv-ml/optimum: .ci/optimum-requirements.txt $(ML)/.installed
	rm -rf $@
	$(ML)/python -m pip install --quiet --no-compile --no-deps --target $@ --requirement $<
