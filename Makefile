PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest --numprocesses auto --dist worksteal

.PHONY: demo test conformance test-slow lint bench fuzz clean

demo: .venv/has-package
	$(BIN)/tensorkiln verify examples/digits/digits.onnx
	$(BIN)/tensorkiln compile examples/digits/digits.onnx -o build/demo --target portable
	$(CC) -O2 -Ibuild/demo examples/digits/classify.c build/demo/*.c -lm -o build/demo/classify
	build/demo/classify

test: .venv/has-dev
	$(PYTEST) -m "not slow and not conformance"

conformance: .venv/has-dev
	$(PYTEST) -m conformance tests/test_conformance.py

test-slow: .venv/has-bench
	$(PYTEST) -m slow

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python benchmarks/run.py

fuzz: .venv/has-dev
	$(BIN)/python tests/fuzz/run.py --graphs 5000
	$(BIN)/python tests/fuzz/damage.py --files 10000

clean:
	rm -rf build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(PIP) --constraint requirements-dev.txt --editable ".[onnxruntime]"
	touch $@

.venv/has-dev: .venv/has-package requirements-no-deps.txt
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps --requirement requirements-no-deps.txt
	touch $@

.venv/has-bench: .venv/has-dev requirements-bench.txt
	$(PIP) --requirement requirements-bench.txt
	touch $@
