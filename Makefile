# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo docs test test-slow test-lowest test-writers test-wrappers test-peers lint bench

demo: $(READY)
	@$(BIN)/latentcert demo

docs: $(READY)
	$(BIN)/zensical build --clean --strict
	@echo "The manual: site/index.html"

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m slow

# The core alone, with each of its dependencies at the lower bound in pyproject.toml. Tests of an extra are skipped.
# Old libraries use what their own newer dependencies deprecate, which is no fault of ours.
test-lowest: .venv-lowest/ready
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest -q -W ignore::DeprecationWarning

# Data sets as LeRobot, TorchRL, d3rlpy, Minari and zarr write them. Their pins clash, so most come without their own.
test-writers: .venv-writers/ready
	OMP_NUM_THREADS=1 LATENTCERT_OLDER_WRITERS=.venv-writers/older .venv-writers/bin/pytest -q tests/inputs/datasets

# The wrappers beside stable-worldmodel's, sheeprl's and TorchRL's own rollouts, and the examples that need those.
test-wrappers: .venv-wrappers/ready
	OMP_NUM_THREADS=1 LATENTCERT_WRAPPED_LIBRARIES=1 .venv-wrappers/bin/pytest -q tests/wrappers

# Caches of activations, as TransformerLens and nnsight make them.
test-peers: .venv-peers/ready
	OMP_NUM_THREADS=1 .venv-peers/bin/pytest -q tests/lm/test_caches.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers pin their own transformers, so latentcert joins them in a second environment. NAMES picks benchmarks.
bench: .venv-peers/ready
	@.venv-peers/bin/python -m benchmarks $(NAMES)

.venv-peers/ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q torch==2.13.0
	.venv-peers/bin/pip install -q -e ".[lm,audio,gym,hdf5,video]" "gymnasium[mujoco]" -r benchmarks/peers.txt
	.venv-peers/bin/pip install -q --no-deps stable-worldmodel==0.1.1
	touch $@

.venv-lowest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
		< pyproject.toml | sed 's/>=/==/' > .venv-lowest/bounds.txt
	.venv-lowest/bin/pip install -q -e ".[dev]" -r .venv-lowest/bounds.txt
	touch $@

.venv-writers/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-writers
	.venv-writers/bin/pip install -q torch==2.13.0
	.venv-writers/bin/pip install -q -e ".[gym,hdf5,video,zarr,dev]" torch==2.13.0 minari==0.5.4 torchrl==0.15.0 \
		"datasets>=4,<5" draccus==0.10.0 accelerate jsonlines deepdiff termcolor einops pyserial imageio \
		gym structlog colorama dataclasses-json
	.venv-writers/bin/pip install -q --no-deps lerobot==0.4.4 torchvision==0.28.0 d3rlpy==2.8.1
	.venv-writers/bin/pip install -q --no-deps --target .venv-writers/older lerobot==0.3.3 datasets==3.6.0 \
		zarr==2.18.7 numcodecs==0.15.1 asciitree fasteners deprecated wrapt
	touch $@

.venv-wrappers/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-wrappers
	.venv-wrappers/bin/pip install -q torch==2.13.0
	.venv-wrappers/bin/pip install -q -e ".[gym,lm]" torch==2.13.0 pytest hypothesis torchrl==0.15.0 sheeprl==0.8.4 \
		einops loguru tabulate
	.venv-wrappers/bin/pip install -q --no-deps stable-worldmodel==0.1.1
	touch $@

# Torch goes first and alone, so that pip has no reason to look at any other build of it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -c constraints.txt
	$(BIN)/pip install -q -e ".[lm,audio,gym,hdf5,video,zarr,ray,dev,docs]" minari peft "gymnasium[mujoco]" -c constraints.txt
	touch $@
