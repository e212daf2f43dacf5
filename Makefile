# Each target sets up what it needs in .venv, so any of them works in a fresh clone.

PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
COMPILE := $(RUN) -m sageattn256 compile --fail-on-spills
# One process a core, and so one thread a process.
PYTEST := OMP_NUM_THREADS=1 $(RUN) -m pytest -n auto --dist worksteal
# The NVRTC of torch's builds for CUDA 12.6 and 12.8, each installed in a folder of its own.
NVRTC_12_6 := $(VENV)/nvrtc-12.6.77/nvidia/cuda_nvrtc/lib/libnvrtc.so.12
NVRTC_12_8 := $(VENV)/nvrtc-12.8.93/nvidia/cuda_nvrtc/lib/libnvrtc.so.12
# What runs without diffusers and Triton, and may differ on Windows.
WINDOWS_TESTS := tests/runtime tests/promises tests/integrations/comfyui tests/utils \
	$(wildcard tests/test_*_file*.py) tests/cli/test_pipeline_loading.py \
	$(patsubst %,tests/cli/test_%_command.py,bench calibrate compile doctor run)
# What leans most on torch's compiler, autograd and private names. `TESTS=tests` runs everything.
TESTS := tests/router $(patsubst %,tests/ops/test_%.py,torch_contract autograd_contract plain_attention) \
	$(patsubst %,tests/integrations/test_%.py,enable flash_attn routed_sageattention) \
	$(patsubst %,tests/integrations/diffusers/test_diffusers_%.py,patch compile libraries parallel training)

.PHONY: demo test pytest kernels kernels-sample kernels-cu12 torch-oldest torch-newest windows comfyui lint dist

demo: $(VENV)/.installed
	$(RUN) -m sageattn256 demo $(ARGS)

test: kernels-sample pytest

pytest: $(VENV)/.installed
	$(PYTEST) $(ARGS)

# Every kernel at every width. A variant takes about 5 s of a core, unless it is in the cache.
kernels-sample: $(VENV)/.installed
	$(COMPILE) --default-only --arch sm_89
	$(COMPILE) --default-only --arch sm_90a --match hopper

# The other variants only have to compile, which takes half as long with less optimization.
kernels: $(VENV)/.installed
	$(COMPILE) --default-only --arch all
	SAGEATTN256_NVRTC_OPTIONS=--Ofast-compile=mid $(COMPILE) --skip-default --arch all
	$(PYTEST) -m matrix

kernels-cu12: $(VENV)/.installed $(NVRTC_12_8) $(NVRTC_12_6)
	SAGEATTN256_NVRTC=$(NVRTC_12_8) $(COMPILE) --default-only --arch sm_89 --match d128
	SAGEATTN256_NVRTC=$(NVRTC_12_8) $(COMPILE) --default-only --arch sm_120 --match d256
	SAGEATTN256_NVRTC=$(NVRTC_12_8) $(COMPILE) --arch sm_89 sm_90a --match "d256 int8/fp8/fp16 "
	SAGEATTN256_NVRTC=$(NVRTC_12_6) $(COMPILE) --default-only --arch sm_86 --match d256
	SAGEATTN256_NVRTC=$(NVRTC_12_6) $(COMPILE) --arch sm_89 sm_90a --match "d64 int8/fp8"

torch-oldest torch-newest: torch-%: $(VENV)/.installed
	.ci/torch $(RUN) $(VENV)/$@ $* $(TESTS) $(ARGS)

windows: $(VENV)/.installed
	.ci/wine $(RUN) $(VENV)/windows $(WINDOWS_TESTS) $(ARGS)

comfyui: $(VENV)/.installed
	.ci/comfyui $(RUN) $(VENV)/comfyui $(ARGS)

lint: $(VENV)/.installed
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(VENV)/bin/clang-format --dry-run --Werror $(wildcard csrc/*.cu* csrc/*/*.cu*)
	$(RUN) -m mypy

dist: $(VENV)/.installed
	$(RUN) -m build

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py | $(RUN)
	$(RUN) -m pip install --editable ".[dev]"
	touch $@

$(VENV)/nvrtc-%/nvidia/cuda_nvrtc/lib/libnvrtc.so.12: | $(RUN)
	$(RUN) -m pip install --no-deps --target $(VENV)/nvrtc-$* nvidia-cuda-nvrtc-cu12==$*
