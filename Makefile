# Each target sets up what it needs in .venv. TORCH is auto, cpu or pypi: see .ci/install_torch.py.
PYTHON ?= python3
TORCH ?= auto
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --prefer-binary
# The tests' processes share the cores, so OpenMP's idle threads must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-quick lint bench test-versions test-windows test-arm

demo: .venv/core
	$(BIN)/onelook demo

test: .venv/dev
	$(PYTEST)

# The main uses, the request parser, and the answers against Transformers.
test-quick: .venv/dev
	$(PYTEST) tests/test_end_to_end.py tests/protocol tests/engine/test_answers.py tests/engine/test_tree.py

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench
	$(BIN)/python -m benchmarks.peers $(BENCH)

# The lowest versions that pyproject.toml allows, and then the newest, Python's included.
# UV_TORCH may name a wheel instead.
UV_TORCH ?= --torch-backend cpu
test-versions: test-versions-lowest-direct test-versions-highest
test-versions-lowest-direct: VERSION := 3.14
test-versions-highest: VERSION := 3.15
test-versions-%: .venv/platforms
	$(BIN)/uv venv --quiet --clear --python $(VERSION) .venv-$*
	$(BIN)/uv pip install --python .venv-$* --resolution $* --only-binary :all: --no-binary onelook . $(UV_TORCH)
	$(BIN)/uv pip install --python .venv-$* --quiet pytest hypothesis
	$(subst .venv,.venv-$*,$(BIN))/python -m pytest tests/test_end_to_end.py

# These two run on x86-64 Linux. The top of .ci/emulate says what they need.
EMULATE := PATH="$(CURDIR)/$(BIN):$$PATH" .ci/emulate
test-windows: .venv/platforms
	$(EMULATE) windows -m pytest tests/test_end_to_end.py tests/batch tests/cli/test_serve.py \
		$(patsubst %,tests/checkpoint/test_%.py,checkpoint hub weights) \
		$(patsubst %,tests/server/test_%.py,body guard operations systemone)

test-arm: .venv/platforms
	$(EMULATE) arm -m pytest tests/test_end_to_end.py

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --upgrade "pip>=25.1"

.venv/torch: | .venv/pyvenv.cfg
	$(BIN)/python .ci/install_torch.py $(TORCH)
	touch $@

.venv/core: pyproject.toml | .venv/torch
	$(INSTALL) --editable .
	touch $@

# Ray has no build for Python 3.15, where its tests are skipped.
RAY = $(shell $(BIN)/python -c "import sys; print(',ray' * (sys.version_info < (3, 15)))")
.venv/dev: pyproject.toml | .venv/torch
	$(INSTALL) --quiet --group dev --editable ".[browser,eval,mcp,parity,plot,train$(RAY)]"
	touch $@

.venv/bench: pyproject.toml | .venv/torch
	$(INSTALL) --quiet --group bench --editable ".[parity]"
	touch $@

.venv/platforms: pyproject.toml | .venv/pyvenv.cfg
	$(INSTALL) --quiet --group platforms
	touch $@
