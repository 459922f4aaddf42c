# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo docs test test-slow test-lowest lint bench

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
	.venv-peers/bin/pip install -q -e ".[lm,audio,hdf5]" -r benchmarks/peers.txt
	touch $@

.venv-lowest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
		< pyproject.toml | sed 's/>=/==/' > .venv-lowest/bounds.txt
	.venv-lowest/bin/pip install -q -e ".[dev]" -r .venv-lowest/bounds.txt
	touch $@

# Torch goes first and alone, so that pip has no reason to look at any other build of it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -c constraints.txt
	$(BIN)/pip install -q -e ".[lm,audio,gym,hdf5,ray,dev,docs]" minari peft "gymnasium[mujoco]" -c constraints.txt
	touch $@
