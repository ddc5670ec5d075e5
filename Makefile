PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# The driver's major CUDA version, or nothing where there is no NVIDIA GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]*Version *: *\([0-9]*\).*/\1/p' | head -n 1)
CUDA_EXTRA := $(if $(filter 12,$(CUDA)),cuda12,cuda13)
DEV := dev
ifneq ($(CUDA),)
DEV := dev,$(CUDA_EXTRA)
endif

.PHONY: run test lint gpu-check clean

run: $(VENV)/.run
	$(BIN)/attnbench run --mask masks/bigbird-1024.mtx --d 64

test: $(VENV)/.$(DEV)
	$(BIN)/pytest -n auto --dist loadfile $(ARGS)

lint: $(VENV)/.$(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A Python that already has CuPy and our other dependencies is used as it is, with no network.
gpu-check:
	@if $(PYTHON) -m benchmarks.gpu_check --is-ready; then \
		$(PYTHON) -m benchmarks.gpu_check $(ARGS); \
	elif [ -z "$(CUDA)" ]; then \
		echo "nvidia-smi finds no NVIDIA GPU here" >&2; exit 2; \
	else \
		$(MAKE) $(VENV)/.torch-$(CUDA_EXTRA) && $(BIN)/python -m benchmarks.gpu_check $(ARGS); \
	fi

clean:
	rm -rf $(VENV)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.$(DEV): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$(DEV)]"
	touch $@ $(VENV)/.run

$(VENV)/.torch-$(CUDA_EXTRA): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[torch-$(CUDA_EXTRA)]"
	touch $@
