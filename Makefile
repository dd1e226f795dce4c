PYTHON ?= python3
BIN := .venv/bin
INSTALL := UV_COMPILE_BYTECODE=$(or $(UV_COMPILE_BYTECODE),1) $(BIN)/uv pip install --python .venv \
	--constraints images/requirements/cpu.txt \
	$(addprefix --find-links ,$(PIP_FIND_LINKS)) $(addprefix --default-index ,$(PIP_INDEX_URL))
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
BENCH_DIR ?= bench
export DATASET

.PHONY: setup demo fleet check test bench lint docs screenshots pins

setup: .venv/ready

# Without a GPU, prefer PyTorch's CPU build: PyPI's brings gigabytes of CUDA libraries.
.venv/ready: pyproject.toml images/requirements/cpu.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "coach needs Python 3.11 or later: make PYTHON=/path/to/python3.11"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
ifeq ($(HAS_GPU),yes)
	@$(INSTALL) 'torch==2.13.0,!=2.13.0+cpu' --editable '.[train,dev,fleet,station,cuda]'
else
	@$(INSTALL) --no-deps --no-index torch==2.13.0+cpu 2>/dev/null || \
		$(INSTALL) --no-deps --torch-backend cpu torch==2.13.0 || \
		echo "PyTorch's CPU build is out of reach, so this takes the larger one from PyPI."
	@$(INSTALL) torch==2.13.0 --editable '.[train,dev,fleet,station]'
endif
	@touch $@

demo: setup
	@$(BIN)/coach demo $(if $(DATASET),-- "$$DATASET",--set preset=fast)

fleet: setup
	@exec $(BIN)/coach fleet $(if $(PORT),--port $(PORT))

# transformers' SAM 3 processor, which a test compares with, needs torchvision. That would break
# transformers beside PyTorch's CPU build, so it gets a folder of its own.
.venv/reference: | .venv/ready
	$(INSTALL) --no-deps --target $@ 'torchvision==0.28.*'

# The other ends of a station's protocols, beside Debian's mbpoll, mosquitto and aravis-tools.
.venv/peers: | .venv/ready
	$(INSTALL) --editable '.[gige]'
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge mediamtx
	npm install --silent --prefix $@ node-opcua-client@2 || { rm -r $@; false; }

# Small models gain little from a second thread, and some tests mostly wait, so three run at once.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

check: lint .venv/reference
	$(PYTEST) -m 'not (podman or browser or registry or deploy or peers or fleet or weights or gpu or shared_data)'

test: setup .venv/reference
	$(PYTEST)

# PyPI's torchvision needs PyPI's PyTorch, so each baseline gets an environment of its own.
.venv/yolo:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 ultralytics onnx || { rm -r $@; false; }

.venv/anomalib:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 anomalib onnx || { rm -r $@; false; }

bench: setup .venv/anomalib $(if $(filter defects-yolo defects-speed,$(PARTS)),.venv/yolo)
	YOLO_PYTHON=$(abspath .venv/yolo/bin/python) ANOMALIB_PYTHON=$(abspath .venv/anomalib/bin/python) \
		$(BIN)/python -m benchmarks.bench \
		"$${DATASET:-../shared/data/bccd}" $(BENCH_DIR) $(PARTS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=images $(BIN)/lint-imports --no-logo

docs: setup
	$(BIN)/python docs/tables.py

screenshots: setup
	SCREENSHOTS=1 $(BIN)/pytest tests/sorting tests/defs/test_two_datasets.py -k "from_a_folder or own_state"

# cpu.txt is cuda.txt less PyTorch, which install.sh adds, and the packages that only CUDA needs.
pins: setup
	$(BIN)/uv pip compile images/requirements/trainer.in --python-version 3.11 \
		--python-platform linux --no-annotate --no-header --quiet -o images/requirements/cuda.txt
	grep -Ev '^(torch==|triton|nvidia-|cuda-)' images/requirements/cuda.txt > images/requirements/cpu.txt
