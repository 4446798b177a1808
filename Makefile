PYTHON ?= python3
VENV ?= .venv
INC_VENV ?= .venv-inc
BIN = $(VENV)/bin
NEEDS_IMAGES = $(if $(IMAGES),,$(error Set IMAGES to a folder that has calibration/ and evaluation/))

.PHONY: demo test lint sweep oldest benchmark accuracy cpus neural-compressor

demo: $(VENV)/demo.stamp
	$(BIN)/python examples/demo.py

test: $(VENV)/test.stamp
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy kquant

sweep: $(VENV)/benchmark.stamp
	$(BIN)/python -m pytest -m sweep

# The tests, on the lowest versions that pyproject.toml allows.
oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet uv
	.venv-oldest/bin/uv pip install --python .venv-oldest --system-certs --resolution lowest-direct \
		--only-binary :all: --requirements pyproject.toml --extra onnx --extra litert
	$(MAKE) test VENV=.venv-oldest

benchmark: $(VENV)/benchmark.stamp neural-compressor
	$(NEEDS_IMAGES)
	INC_VENV=$(INC_VENV) $(BIN)/python benchmarks/speed.py "$(IMAGES)" $(ARGS)

accuracy: $(VENV)/benchmark.stamp neural-compressor
	$(NEEDS_IMAGES)
	INC_VENV=$(INC_VENV) $(BIN)/python benchmarks/accuracy.py "$(IMAGES)" $(ARGS)

cpus: $(VENV)/benchmark.stamp
	$(NEEDS_IMAGES)
	$(BIN)/python benchmarks/cpus.py "$(IMAGES)"

neural-compressor: $(INC_VENV)/installed

# Neural Compressor needs an old setuptools, so it has an environment of its own.
$(INC_VENV)/installed:
	$(PYTHON) -m venv $(INC_VENV)
	$(INC_VENV)/bin/python -m pip install --quiet neural-compressor-tf tensorflow "setuptools<80"
	touch $@

# Each stamp stands for one extra, installed in the virtual environment.
$(VENV)/%.stamp: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
