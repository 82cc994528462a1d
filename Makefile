PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
DEMO := runs/demo
GPU_LOGS := runs/gpu

.PHONY: install test demo gpu

install: .venv/installed

# albumentations brings another build of OpenCV into the same folder, so the one with selective search goes in last.
.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev,bench,export,slurm,tensorboard]'
	$(BIN)/python -m pip install --quiet --force-reinstall --no-deps opencv-contrib-python-headless
	touch $@

# Idle threads must not spin: the test processes share the cores.
test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4

# make gpu [CIFAR10=directory] [GPU_LOGS=directory]
gpu: install
	$(BIN)/python benchmarks/gpu.py --out '$(GPU_LOGS)' $(if $(CIFAR10),--cifar10 '$(CIFAR10)')

# The robust model does without selection, which would take about twice as long.
# Run again, it goes on where it was stopped.
demo: install
	$(BIN)/erasing-app fit -c hands-fast -c without/erasing --run_dir $(DEMO)/plain
	$(BIN)/erasing-app fit -c hands-fast -c with/robust -c without/selection --data.erasing.p 0.35 --run_dir $(DEMO)/robust
	$(BIN)/erasing-app occlusion $(DEMO)/plain $(DEMO)/robust --limit 600 --out $(DEMO)/report
