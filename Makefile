PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test benchmark gpu

demo: .venv/installed
	$(BIN)/python examples/founding_cases.py
	@echo
	$(BIN)/python examples/long_text.py

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

# For a machine with a GPU and no network. It installs nothing, ends within ten minutes, and times even if a test fails.
gpu: export PYTHONPATH := src
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no GPU'"
	timeout 290 $(PYTHON) -m pytest --confcutdir tests/gpu tests/gpu --ignore tests/gpu/test_compile.py \
		--numprocesses logical --maxprocesses 16; tested=$$?; \
	timeout 290 $(PYTHON) -m benchmarks.gpu && exit $$tested

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
# Boltz's own requirements would replace the pinned versions, and its layers need none of them.
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python boltz==2.2.1
	touch $@
