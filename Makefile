PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-slow bench fuzz conformance test-gpu bench-gpu

demo: $(INSTALLED)
	$(BIN)/fusewright demo

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile -m slow

bench: $(INSTALLED)-bench
	$(BIN)/python -m benchmarks all --publish

fuzz: $(INSTALLED)
	cd tests && ../$(BIN)/python -m random_programs --count 1000 --jobs $(JOBS)

conformance: $(INSTALLED)
	cd tests && ../$(BIN)/python -m conformance --jobs $(JOBS)

# These two use the Python that is there, with its own PyTorch and Triton, and install nothing.
test-gpu:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest tests/gpu -m gpu -rs

bench-gpu:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.gpu --publish

$(INSTALLED)-bench: $(INSTALLED)
	$(BIN)/pip install -c constraints.txt -e ".[bench]"
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@
