PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS ?= rbm clusters stability belief_nets own_data mixed_tables optim optim_counts optim_training mcmc annealing linear rng
CUDA_FLAGS ?= --require-cuda --only-cuda --numprocesses auto --maxprocesses 8 -rfEs

.PHONY: mnist test test-slow lint bench test-cuda bench-cuda

mnist: .venv/installed
	$(BIN)/torchstoch mnist-dbn $(ARGS)

# One thread for each of the two workers. The tests of threads ask for more themselves.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

test: .venv/test-extra
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/test-extra
	$(PYTEST) -m slow $(ARGS)

lint: .venv/test-extra
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench-extra
	test -f runs/mnist-dbn/model.pt || $(BIN)/torchstoch mnist-dbn --overwrite
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py $(ARGS) || exit; done

# These two install nothing: links stand in for the packages that setup.cfg renames.
test-cuda: build/links
	OMP_NUM_THREADS=2 PYTHONPATH=$(CURDIR):$(CURDIR)/$< $(PYTHON) -m pytest tests $(CUDA_FLAGS) $(ARGS)

bench-cuda: build/links
	PYTHONPATH=$(CURDIR):$(CURDIR)/$< $(PYTHON) benchmarks/gpu.py $(ARGS)

build/links:
	mkdir -p $@
	ln -s ../../data $@/torchstoch_data
	ln -s ../../recipes $@/torchstoch_recipes

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

.venv/%-extra: .venv/installed
	$(BIN)/pip install --editable '.[$*]'
	touch $@
