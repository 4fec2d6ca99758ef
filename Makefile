PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo lab test quick floors lint notebooks pytest export docs bench kills gpu gpu-dry-run scaling

demo: $(VENV)/installed-demo  ## Run the quickstart, and write a report to out/
	$(BIN)/dtrain demo --out out

lab: $(VENV)/installed-demo  ## Open the quickstart in JupyterLab
	$(BIN)/jupyter lab --allow-root nbs/tutorials/quickstart.ipynb

test: lint notebooks pytest  ## Every check

# One file or two for each promise, each against one plain process or what the release stored.
QUICK = tests/test_*.py tests/released tests/pool/namespace/test_one_process.py \
	tests/sharding/test_parity.py tests/attention/test_language.py \
	tests/checkpoint/test_resuming.py tests/training/test_same_curve.py

quick: lint  ## Lint, types and the most telling tests
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(QUICK)

FLOORS = tests/test_interface.py tests/pool/namespace/test_one_process.py tests/pool/test_pause.py \
	tests/sharding/test_parity.py tests/training/test_same_curve.py tests/data/visual/test_videos.py \
	tests/sharding/test_compilation.py::test_rounded_layers_are_recomputed_like_plain_ones \
	tests/sharding/test_experts.py::test_a_compiled_block_is_one_graph_with_the_same_gradients \
	tests/pool/recovery/test_recovery.py::test_backends_are_released_only_on_a_pinned_torch

floors:  ## A few tests on the oldest Python and torch that we support. Needs micromamba
	micromamba create -y -q -p ./.floors-env -c conda-forge python=3.10 'pytorch=2.10.0=cpu*' pip
	grep -v '^torch==' constraints.txt > .floors-env/constraints.txt
	.floors-env/bin/pip install --quiet -c .floors-env/constraints.txt -e ".[dev]"
	micromamba run -p ./.floors-env pytest -q -n 2 --dist loadfile $(FLOORS)

# Tests run many processes at once, whose idle threads would spin on each other's cores.
notebooks pytest quick floors kills: export OMP_NUM_THREADS = 1
notebooks pytest quick floors kills: export PYTHONPATH := $(abspath tools/startup)$(PYTHONPATH:%=:%)
# A shared kernel that is stuck costs each later test its whole timeout, and the report would wait.
pytest quick floors: export PYTEST_ADDOPTS := --maxfail=5 $(PYTEST_ADDOPTS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/lint_notebooks.py
	$(BIN)/python tools/check_export.py
	$(BIN)/mypy

notebooks: $(VENV)/installed-dev
	@$(BIN)/python -m compileall -q dtrain_nb  # or each of many processes may do it again
	$(BIN)/python tools/run_notebooks.py

pytest: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

export: $(VENV)/installed-dev  ## Format the notebooks, and write the package from them
	$(BIN)/python tools/lint_notebooks.py --fix
	$(BIN)/ruff format .
	$(BIN)/nbdev-export

docs: $(VENV)/installed-dev  ## Render the site into _docs/, and write README.md
	$(BIN)/python tools/docs.py

bench: $(VENV)/installed-dev  ## Run every benchmark, and redraw the performance page
	$(BIN)/python -m benchmarks
	$(BIN)/python tools/run_notebooks.py --store nbs/guide/performance.ipynb

kills: $(VENV)/installed-dev  ## Kill a kernel or a rank in each of 100 runs
	$(BIN)/pytest -q -s --kills 100 tests/pool/test_restarts.py -k kills_in_a_row

# It installs nothing, since a rented machine has a torch of its own, and may have no network.
gpu:  ## Qualify this machine's card in nine minutes. Run it again for what that left over
	$(PYTHON) -m tools.qualify

gpu-dry-run: export PYTHONPATH := $(abspath tests/cuda/stand_in)
gpu-dry-run: export CUDA_VISIBLE_DEVICES = 0
gpu-dry-run: export MISSING_MODULES = av datasets playwright fastcore
gpu-dry-run: $(VENV)/installed-dev  ## The same on a simulated card, cut short and then continued
	rm -rf out/gpu-dry-run
	-$(BIN)/python -m tools.qualify --toy --out out/gpu-dry-run --seconds 90
	$(BIN)/python -m tools.qualify --toy --out out/gpu-dry-run --seconds 1500

scaling: $(VENV)/installed-dev  ## Train on 1, 2, 4 and 8 GPUs
	$(BIN)/python -m benchmarks.gpu_scaling

$(VENV)/installed-%: settings.ini setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
