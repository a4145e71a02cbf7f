# Each target sets up .venv for this machine first: CUDA 13, CUDA 12 or no GPU.
# To use an environment of your own, name its interpreter: make test PYTHON=python3

VENV := .venv
PYTHON ?= $(VENV)/bin/python
needs = $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/$(1).ready)

.PHONY: demo test test-gpu lint bench

demo: $(call needs,demo)
	$(PYTHON) -m examples.train_llama $(if $(TEXT),--text "$(TEXT)") $(if $(STEPS),--steps $(STEPS))

# Dozens of processes import the package, so its bytecode is kept even where an image turns that off.
test: $(call needs,test)
	PYTHONDONTWRITEBYTECODE= $(PYTHON) -m pytest -q -n auto --maxprocesses 12 --dist worksteal $(ARGS)

# OPS="rms_norm rope" narrows both steps to those ops.
test-gpu: $(call needs,test)
	$(PYTHON) -m pytest -q -n auto --maxprocesses 12 --require-gpu -m gpu \
		$(if $(OPS),-k "$(shell echo $(OPS) | sed 's/ / or /g')") $(ARGS)
	$(PYTHON) -m tests.sanitize $(OPS)

lint: $(call needs,test)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: $(call needs,bench)
	$(PYTHON) -m bench $(ARGS)

$(VENV)/%.ready: pyproject.toml .ci/setup
	bash .ci/setup $(VENV) $*
	touch $@
