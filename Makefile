# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint bench

demo: $(READY)
	@$(BIN)/latentcert demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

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
	.venv-peers/bin/pip install -q -e ".[lm]" -r benchmarks/peers.txt
	touch $@

# Torch goes first and alone, so that pip has no reason to look at any other build of it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -c constraints.txt
	$(BIN)/pip install -q -e ".[lm,gym,ray,dev]" -c constraints.txt
	touch $@
