PYTHON ?= python3
TORCH_VERSION ?= 2.13.0
# The PyTorch releases that `make wheels` builds for.
RELEASES ?= 2.10.0 2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0

# Left to themselves, pip and CMake call the compiler by two names, and ccache shares nothing.
COMPILER := $(if $(filter default,$(origin CXX)),c++,$(CXX))

VENV := .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

# Folders are listed too, so that removing a file counts as a change.
NATIVE_SOURCES := CMakeLists.txt $(shell find cmake csrc)
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.inc')

.PHONY: setup demo test test-cpp test-python test-slow test-operators test-ecosystem lint bench clean
.PHONY: test-load test-aarch64 test-matrix wheels surface sanitize fuzz

setup: $(VENV)/package.stamp

$(VENV)/tools.stamp: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	scripts/install_torch.sh $(BIN)/python $(TORCH_VERSION)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt "torch==$(TORCH_VERSION)"
	touch $@

$(VENV)/package.stamp: $(VENV)/tools.stamp pyproject.toml $(NATIVE_SOURCES)
	@echo "Building SoftNPU. The first build takes some minutes."
	CXX="$(COMPILER)" $(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@

demo: setup
	$(BIN)/softnpu demo

test: test-cpp test-python

build/cpp/build.ninja: $(VENV)/tools.stamp
	CXX="$(COMPILER)" $(BIN)/cmake -S . -B build/cpp -G Ninja -DSOFTNPU_MODULE=OFF -DSOFTNPU_TESTS=ON

test-cpp: build/cpp/build.ninja
	$(BIN)/cmake --build build/cpp
	build/cpp/softnpu_tests

# The workers share the cores, with CPU references too, so idle threads must not spin.
PYTEST := GOMP_SPINCOUNT=3000 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile

test-python: setup
	$(PYTEST) -m "not slow and not load"

test-slow: setup
	$(PYTEST) -m slow

test-operators: setup
	cd tests && ../$(BIN)/python -m conformance

surface: setup
	cd tests && ../$(BIN)/python -m surface

# Needs 12 GB of free memory.
test-load: setup
	$(BIN)/python -m pytest -q -rP -m load tests/runtime/test_load.py

# TESTS=tests/tensor/test_tiles.py runs only those Python tests, and PARTS chooses among the three parts.
sanitize: $(VENV)/tools.stamp
	$(BIN)/python scripts/sanitize.py $(or $(PARTS),$(if $(TESTS),python,cpp threads python)) \
		--tests="$(TESTS)"

# FUZZ="--rounds 1000 npu_rms_norm" goes to tests/fuzzing/__main__.py.
fuzz: $(VENV)/tools.stamp
	$(BIN)/python scripts/sanitize.py $(or $(PARTS),$(if $(FUZZ),fuzz,settings fuzz)) --fuzz="$(FUZZ)"

test-aarch64: $(VENV)/tools.stamp
	$(BIN)/cmake -S . -B build/aarch64 -G Ninja --toolchain cmake/aarch64.cmake \
		-DSOFTNPU_MODULE=OFF -DSOFTNPU_TESTS=ON
	$(BIN)/cmake --build build/aarch64
	qemu-aarch64 build/aarch64/softnpu_tests

test-matrix: $(VENV)/tools.stamp
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/python scripts/matrix.py $(CELLS)

# A build reads only PyTorch's headers and libraries, so its CUDA packages are left out.
wheels:
	set -e; for release in $(RELEASES); do \
		$(PYTHON) -m venv --clear build/wheel-tools; \
		build/wheel-tools/bin/pip install --quiet build auditwheel patchelf uv; \
		build/wheel-tools/bin/python -m uv pip install --quiet --no-deps torch==$$release; \
		build/wheel-tools/bin/python scripts/build_wheel.py; \
	done

build/ecosystem/%/stamp: tests/ecosystem/requirements/%.txt scripts/ecosystem_env.py | setup
	$(BIN)/python scripts/ecosystem_env.py $< $(@D)
	touch $@

test-ecosystem: setup $(patsubst %,build/ecosystem/%/stamp,diffusers deepspeed llamafactory swift verl)
	$(BIN)/python -m pytest -q tests/models/test_hugging_face.py tests/ecosystem

# What mypy knows of the native modules. The second loads only after torch_npu.
src/softnpu/_native.pyi: $(VENV)/package.stamp
	$(BIN)/pybind11-stubgen --exit-code -o src softnpu._tables
	$(BIN)/python -c "import torch_npu, pybind11_stubgen as s; s.main()" --exit-code \
		--ignore-invalid-expressions '<.*Options object' -o src softnpu._native

lint: src/softnpu/_native.pyi build/cpp/build.ninja
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	SOFTNPU_ENABLE=1 $(BIN)/lint-imports --no-cache  # unless asked for, torch_npu is hidden
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python scripts/tidy.py

$(VENV)/bench.stamp: $(VENV)/tools.stamp requirements-bench.txt
	$(BIN)/python -m pip install --quiet -r requirements-bench.txt "torch==$(TORCH_VERSION)"
	touch $@

bench: setup $(VENV)/bench.stamp
	$(BIN)/python -m bench $(ROWS)

clean:
	rm -rf build $(VENV)
