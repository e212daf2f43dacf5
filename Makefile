# Each target sets up what it needs in .venv, so any of them works in a fresh clone.

PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
# The oldest supported NVRTC, in a folder that goes in front of the environment's NVRTC 13.
CU12 := $(VENV)/nvrtc-12.8
COMPILE := -m sageattn256 compile --arch all --fail-on-spills

.PHONY: demo test pytest kernels kernels-cu12 lint dist

demo: $(VENV)/.installed
	$(RUN) -m sageattn256 demo $(ARGS)

test: kernels pytest

pytest: $(VENV)/.installed
	$(RUN) -m pytest $(ARGS)

# Minutes, on every core, after a change to the kernels. Otherwise all comes from the disk cache.
kernels: $(VENV)/.installed
	$(RUN) $(COMPILE)

kernels-cu12: $(VENV)/.installed $(CU12)/.installed
	PYTHONPATH=$(CU12) $(RUN) -c "from sageattn256.runtime.nvrtc import version; assert version() == (12, 8), version()"
	PYTHONPATH=$(CU12) $(RUN) $(COMPILE)

lint: $(VENV)/.installed
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

dist: $(VENV)/.installed
	$(RUN) -m build

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py | $(RUN)
	$(RUN) -m pip install --editable ".[dev]"
	touch $@

$(CU12)/.installed: | $(RUN)
	$(RUN) -m pip install --upgrade --no-deps --target $(CU12) cuda-bindings==12.8.0 nvidia-cuda-nvrtc-cu12==12.8.93
	touch $@
