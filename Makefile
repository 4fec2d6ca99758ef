PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo lab test lint notebooks pytest export docs bench scaling

demo: $(VENV)/installed-demo  ## Run the quickstart, and write a report to out/
	$(BIN)/dtrain demo --out out

lab: $(VENV)/installed-demo  ## Open the quickstart in JupyterLab
	$(BIN)/jupyter lab --allow-root nbs/tutorials/quickstart.ipynb

test: lint notebooks pytest  ## Every check

# Tests run many processes at once, whose idle threads would spin on each other's cores.
notebooks pytest: export OMP_NUM_THREADS = 1
notebooks pytest: export PYTHONPATH := $(abspath tools/startup)$(PYTHONPATH:%=:%)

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

scaling: $(VENV)/installed-dev  ## Train on 1, 2, 4 and 8 GPUs
	$(BIN)/python -m benchmarks.gpu_scaling

$(VENV)/installed-%: settings.ini setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
