PYTHON ?= python3
BIN := .venv/bin
FOLDERS := cli api flows tasks serving core kernels
PIP := $(BIN)/python -m pip --disable-pip-version-check
# .ci/run has quicker ways to do these two.
INSTALL_PINNED ?= $(PIP) install --no-compile
PRECOMPILE ?= $(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib

.PHONY: run test lint install lock

run: install
	$(BIN)/kiln run $(ARGS)

test: install .venv/gaudi-pins
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

# mypy and import-linter need a real folder named `kiln`; the editable install only maps names.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p build/lint/kiln && for folder in $(FOLDERS); do ln -sfn ../../../$$folder build/lint/kiln/$$folder; done
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml kiln
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache

install: .venv/.kiln

# torch brings its own dependencies, which differ between its CPU and CUDA builds.
# Without bytecode vLLM takes minutes to boot; a few vendored files do not compile, hence the "-".
.venv/.dependencies: requirements.lock
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet --no-compile --constraint requirements.lock torch
	$(INSTALL_PINNED) --quiet --no-deps --requirement requirements.lock
	@# Image processors need torchvision, but none of its compiled operators, which do not load beside torch's CPU build.
	$(BIN)/python -c 'import torchvision' 2>/dev/null || { file=$$(echo .venv/lib/*/site-packages/torchvision/_meta_registrations.py); rm $$file; touch $$file; }
	-$(PRECOMPILE)
	@touch $@

.venv/.kiln: .venv/.dependencies pyproject.toml setup.py $(wildcard kernels/csrc/*)
	$(PIP) install --quiet --no-deps --no-build-isolation --editable .
	@touch $@

# Bundles must parse with the compressed-tensors that Gaudi's vLLM pins, which is older than ours.
.venv/gaudi-pins: | .venv/.dependencies
	$(PIP) install --quiet --no-deps --target $@ compressed-tensors==0.17.0

lock:
	infra/lock
