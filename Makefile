PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4

.PHONY: demo lint quick test test-windows test-arm benchmark gpu gpu-benchmark gpu-test

demo: .venv/installed
	$(BIN)/python examples/founding_cases.py
	@echo
	$(BIN)/python examples/long_text.py
	@echo
	$(BIN)/python examples/chat.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

quick: lint
	$(PYTEST) @tests/quick.txt

# Many tests start a process, and Python may have been told not to keep bytecode.
test: lint
	$(BIN)/python -m compileall -q src
	$(PYTEST)

# Under Wine and QEMU, on x86-64 Linux.
test-windows:
	OMP_WAIT_POLICY=passive tests/emulate.sh windows -m pytest --numprocesses 2 @tests/quick.txt

test-arm:
	OMP_WAIT_POLICY=passive tests/emulate.sh arm -m pytest @tests/slow_machine.txt

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

# For a machine with a GPU. They install nothing, need no network, and each ends within five minutes.
gpu:
	$(MAKE) --keep-going gpu-benchmark gpu-test

gpu-benchmark gpu-test: export PYTHONPATH := src
gpu-benchmark gpu-test: export ANYSTRIDE_CACHE_DIR ?= build/kernels

gpu-benchmark:
	timeout 290 $(PYTHON) -m benchmarks.gpu --tiles

# An interrupted pytest still reports the failures so far.
gpu-test:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no GPU'"
	OMP_NUM_THREADS=1 timeout --signal INT --kill-after 10 280 $(PYTHON) -m pytest --confcutdir tests/gpu tests/gpu \
		--ignore tests/gpu/test_compile.py --numprocesses logical --maxprocesses 16 --dist worksteal

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
# The requirements of these would replace the pinned versions. What their layers need is among our own.
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python boltz==2.2.1 openfold3==0.5.1 protenix==2.0.0 timm==1.0.32
	touch $@
