PYTHON ?= python3
JOBS ?= 2
VENV := .venv
PINS := -c constraints.txt
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
QEMU := $(BIN)/qemu-aarch64
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n $(JOBS) --dist loadfile -rfEs

.PHONY: demo lint test test-quick test-slow test-newest test-oldest pytest bench fuzz conformance test-gpu bench-gpu

demo: $(INSTALLED)
	$(BIN)/fusewright demo

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint pytest

pytest: $(QEMU)
	$(PYTEST)

test-quick: lint $(QEMU)
	$(PYTEST) -m "not slow"

test-slow: $(QEMU)
	$(PYTEST) -m slow

# These two test other releases of PyTorch, each in a venv of its own. The first looks for newer packages at every run,
# and adds torchvision, which does not import beside every build of the pinned PyTorch.
test-newest:
	rm -f .venv-newest/.installed
	$(MAKE) pytest VENV=.venv-newest PINS="--upgrade --upgrade-strategy eager torchvision"

test-oldest:
	$(MAKE) pytest VENV=.venv-oldest PINS="'torch==2.11.*'"

bench: $(INSTALLED)-bench
	$(BIN)/python -m benchmarks all --publish

fuzz: $(INSTALLED)
	cd tests && ../$(BIN)/python -m random_programs --count 1000 --jobs $(JOBS)
	cd tests && ../$(BIN)/python -m random_programs.tokens --count 300 --jobs $(JOBS)

conformance: $(INSTALLED)
	cd tests && ../$(BIN)/python -m conformance --jobs $(JOBS)

# These two use the Python that is there, with its own PyTorch and Triton, and install nothing.
test-gpu:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest tests/gpu -m gpu -rs

bench-gpu:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.gpu --publish

$(QEMU): | $(INSTALLED)
	sh tools/fetch_qemu.sh $(VENV) || echo "QEMU could not be fetched with apt. Unless it is installed, its tests will say so."

$(INSTALLED)-bench: $(INSTALLED)
	$(BIN)/pip install $(PINS) -e ".[bench]"
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(PINS) -e ".[dev]"
	touch $@
