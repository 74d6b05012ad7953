PYTHON ?= python3
BIN := .venv/bin
SIMULATED_GPUS := .venv/gpu-2.11 .venv/gpu-2.16

.PHONY: demo test test-gpu simulated-gpus lint benchmark

demo: .venv/launcher
	PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo.sh

# The tests start rankrun hundreds of times, and each start would compile it anew.
unexport PYTHONDONTWRITEBYTECODE

test: .venv/tools simulated-gpus
	$(BIN)/pytest -n 4 --dist worksteal

# Uses the active environment, which must have a CUDA build of torch and this project with its dev extra.
test-gpu:
	$(PYTHON) -m pytest -m gpu

simulated-gpus: $(SIMULATED_GPUS:=/compiled)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/tools
	$(BIN)/python benchmarks/launch.py --rounds 3

# torch goes in first and by itself, so that no other package chooses its version.
.venv/launcher: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet numpy --editable .
	touch $@

.venv/tools: .venv/launcher
	$(BIN)/pip install --quiet --editable '.[dev,etcd,frameworks]'
	touch $@

$(SIMULATED_GPUS:=/installed): .venv/gpu-%/installed: pyproject.toml tests/simulated_gpu/build.py
	$(PYTHON) tests/simulated_gpu/build.py install $(@D) $*.0
	touch $@

$(SIMULATED_GPUS:=/compiled): %/compiled: %/installed $(wildcard tests/simulated_gpu/*.cpp tests/simulated_gpu/*.h)
	$(PYTHON) tests/simulated_gpu/build.py compile $(@D)
	touch $@
