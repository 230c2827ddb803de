# Every target sets up .venv from requirements.lock first. `make PYTHON=...` names the Python 3.12 to use.
PYTHON ?= $(firstword $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.12*/bin/python) 3.12)
UV := .tools/bin/uv
BIN := .venv/bin
MARKS := not full
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -m "$(MARKS)" --durations=10 -p no:cacheprovider
RL_TESTS := $(addprefix tests/,integration/rl inference rewards rollout)
LOCK = $(UV) pip compile --quiet pyproject.toml --extra dev --python $(PYTHON) --no-header --no-annotate -o requirements.lock
NVIDIA := $(CURDIR)/.venv/lib/python3.12/site-packages/nvidia

.PHONY: install demo lint test test-rl test-others test-full lock unpin te sglang libraries ray-jobs

install: .venv/installed

demo: install
	$(BIN)/mcore-rl demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# The two halves take about equally long, and each keeps one core busy.
test: lint
	$(MAKE) --jobs=2 --keep-going --output-sync --no-print-directory test-rl test-others

test-rl: install
	$(PYTEST) $(RL_TESTS)

test-others: install
	$(PYTEST) $(addprefix --ignore=,$(RL_TESTS))

# One half at a time: the largest rehearsal alone takes 15 GiB.
test-full: libraries lint
	$(MAKE) --jobs=1 --keep-going --no-print-directory test-rl test-others MARKS=

lock: $(UV)
	$(LOCK)
	$(UV) pip compile --quiet requirements-sglang.in --python $(PYTHON) --no-header --no-annotate -o requirements-sglang.lock

# Lifts the exact pins, and locks the newest releases that resolve together.
unpin: $(UV)
	sed -i '/^dependencies/,/^]/ s/==/>=/' pyproject.toml
	$(LOCK) --upgrade

# Ray's job server, through which KubeRay submits a RayJob.
ray-jobs: install
	$(UV) pip install --quiet --python $(BIN)/python --constraint requirements.lock 'ray[default]'

# SGLang cannot share .venv. `rollout.engine: sglang` starts its server from this environment.
sglang: .venv-sglang/installed

.venv-sglang/installed: requirements-sglang.lock | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-sglang
	$(UV) pip sync --quiet --python .venv-sglang/bin/python --compile-bytecode requirements-sglang.lock
	touch $@

# Nor can these share it, or one with each other. The tests of their adapters use them.
libraries: $(addprefix .venv-libraries/,harbor openenv verifiers)

.venv-libraries/harbor: PACKAGES := harbor==0.26.0 podman-compose
.venv-libraries/openenv: PACKAGES := openenv==0.10.0
.venv-libraries/verifiers: PACKAGES := verifiers==0.4.0 'renderers<0.5'
.venv-libraries/%: | $(UV)
	$(UV) venv --quiet --python $(PYTHON) $@
	@# from another folder, or this project's override of mcp would apply
	$(UV) --directory / pip install --quiet --python $(CURDIR)/$@/bin/python --compile-bytecode $(PACKAGES) || (rm -r $@; false)

te: install
	$(UV) pip install --python $(BIN)/python pybind11 wheel onnx onnxscript importlib-metadata nvdlfw-inspect
	CPATH=$(NVIDIA)/cudnn/include:$(NVIDIA)/nccl/include:$(NVIDIA)/cu13/include CUDA_HOME=$(NVIDIA)/cu13 \
	NVTE_PYTORCH_FORCE_BUILD=TRUE $(UV) pip install --python $(BIN)/python --no-deps --no-build-isolation \
		transformer-engine==2.12.0 transformer-engine-cu13==2.12.0 transformer-engine-torch==2.12.0

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet --disable-pip-version-check uv

.venv/installed: requirements.lock pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip sync --quiet --python $(BIN)/python --compile-bytecode requirements.lock
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --editable .
	touch $@
