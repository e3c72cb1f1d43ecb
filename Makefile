# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# cuda12 or cuda13 if an NVIDIA driver answers, otherwise empty.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\(1[23]\).*/cuda\1/p')
comma := ,
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
WITH_CUDA := $(if $(CUDA),$(comma)$(CUDA))
ASAN := $(wildcard $(shell g++ -print-file-name=libasan.so 2>/dev/null))

.PHONY: demo test lint

demo: $(VENV)/demo.installed
	@$(BIN)/dynchain demo $(ARGS)

# The second run builds the GPU kernels for the CPU, with every memory access checked.
test: $(VENV)/test.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal -m "not host_kernels" $(ARGS)
	OMP_NUM_THREADS=1 LD_PRELOAD="$(ASAN) libstdc++.so.6" ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/python -m pytest -q -n auto --dist worksteal -m host_kernels $(ARGS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[demo$(WITH_CUDA)]"
	@touch $@

$(VENV)/lint.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[lint]"
	@touch $@

# With no GPU, NVRTC still compiles the kernels, and cuDNN's wheel is wanted for its headers alone.
$(VENV)/test.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[test,peer$(or $(WITH_CUDA),$(comma)nvrtc)]"
	$(if $(CUDA),,$(INSTALL) --no-deps "nvidia-cudnn-cu13>=9.13,<10")
	@touch $@
