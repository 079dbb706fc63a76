# `make run` and `make test` do all the set-up, in .venv. Pass flags with ARGS:
#     make run ARGS="--context 2 --generation 2"
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
INSTALL := $(PIP) install --constraint requirements.lock
PROTOC_ENV := .venv-protoc
PROTOS := $(wildcard proto/splitserve/v1/*.proto)
OLDEST_TRITON := .venv/oldest-triton

.PHONY: run test test-system test-release test-gpu lint check-imports bench bench-peers bench-gguf bench-gpu \
	model-types gpu-kit rehearse-gpu-kit proto check-proto release-proto lock clean

run: .venv/installed
	$(BIN)/splitserve up $(ARGS)

# tests/support/tiers.py says what each tier holds. ARGS chooses tests by itself, and runs them in turn.
TIERS := unit or integration or e2e
FOR_TESTS := .venv/installed-dev $(OLDEST_TRITON)/installed
# Tests of fleets wait for timeouts and signals, so it takes three processes to fill two cores.
IN_PARALLEL := $(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

# Of all the installed Python, compile only what is imported, and that only once.
unexport PYTHONDONTWRITEBYTECODE
test test-system test-release: export PIP_COMPILE = 0

test: $(FOR_TESTS)
ifdef ARGS
	$(BIN)/pytest -m "not release" $(ARGS)
else
	$(IN_PARALLEL) -m "$(TIERS)"
endif

test-system test-release: test-%: $(FOR_TESTS)
	$(IN_PARALLEL) -m $* $(ARGS)

# With a kit and no .venv, this is taken to be a machine with no network.
# See docs/gpus-and-parallelism.md.
OFFLINE := $(if $(wildcard .venv/installed),,$(wildcard .gpu-kit/run))

test-gpu: $(if $(OFFLINE),,.venv/installed-dev)
ifdef OFFLINE
	PYTEST_ADDOPTS='$(subst ','\'',$(ARGS))' $(PYTHON) .gpu-kit/run build/test-gpu kernels fleets
else
	SPLITSERVE_TEST_GPU=1 $(BIN)/pytest tests/cuda $(ARGS)
endif

lint: .venv/installed-dev check-imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

# import-linter reads one folder that has the package's name, so it gets a link to this one.
check-imports: .venv/installed-dev
	tree=$$(mktemp -d) && trap 'rm -r $$tree' EXIT && ln -s "$$PWD" $$tree/splitserve \
		&& PYTHONPATH=$$tree $(BIN)/lint-imports --no-cache --no-logo

bench: .venv/installed-dev
	$(BIN)/python benchmarks/engine_vs_transformers.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/hand_off.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/perplexity.py
	$(BIN)/python benchmarks/features.py
	$(BIN)/python benchmarks/calls.py
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/overload.py
	$(BIN)/python benchmarks/tenants.py
	$(BIN)/python benchmarks/cache.py
	$(BIN)/python benchmarks/routing.py
	$(BIN)/python benchmarks/monitoring.py
	$(BIN)/python benchmarks/control.py
	$(BIN)/python benchmarks/reshape.py
	$(BIN)/python benchmarks/state_pull.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/experts.py
	$(BIN)/python benchmarks/families.py
	$(BIN)/python benchmarks/quantized.py
	$(BIN)/python benchmarks/speculation.py
	$(BIN)/python benchmarks/lora.py
	$(BIN)/python benchmarks/encoders.py
	$(BIN)/python benchmarks/large_fleet.py
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/plan_accuracy.py
	$(BIN)/python benchmarks/host_time.py

model-types: .venv/installed
	PYTHONPATH=benchmarks $(BIN)/python -m model_types $(ARGS)

bench-peers: .venv/installed
	$(BIN)/python benchmarks/vs_peers.py $(ARGS)

bench-gguf: .venv/installed
	$(BIN)/python benchmarks/gguf_vs_llama_cpp.py $(ARGS)

bench-gpu: $(if $(OFFLINE),,.venv/installed)
ifdef OFFLINE
	$(PYTHON) .gpu-kit/run build/bench-gpu $(or $(ARGS),steps)
else
	$(BIN)/python benchmarks/gpu.py $(ARGS)
endif

# The GPU machine's Python, the CUDA that its torch is built for, and any packages that it lacks.
KIT_PYTHON ?= 3.12
KIT_CUDA ?= 13
KIT_ALSO ?=
gpu-kit: .venv/installed
	PYTHONPATH=benchmarks $(BIN)/python -m gpu_kit.build \
		--python "$(KIT_PYTHON)" --cuda "$(KIT_CUDA)" $(KIT_ALSO)

rehearse-gpu-kit: .venv/installed-dev
	PYTHONPATH=benchmarks $(BIN)/python -m gpu_kit.rehearse $(ARGS)

# PyPI's torch for Linux brings gigabytes of CUDA. With no GPU, try a local wheel and then the
# CPU-only index. `make run GPU=` does so even with one.
GPU ?= $(shell nvidia-smi --list-gpus 2>/dev/null | grep -o -m1 '^GPU')
.venv/has-torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make run PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
ifeq ($(shell uname -s)$(GPU),Linux)
	$(INSTALL) --no-deps --no-index torch 2>/dev/null \
	|| $(INSTALL) --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu torch \
	|| echo "No CPU-only torch is within reach, so the larger CUDA build will be installed."
endif
	touch $@

.venv/installed: .venv/has-torch pyproject.toml setup.py requirements.lock $(wildcard kernels/cpu/csrc/*)
	$(INSTALL) --editable ".[media]"
	touch $@

# The tests need ucxx too, in the build whose CUDA bindings do not clash with torch's.
.venv/installed-dev: .venv/installed
	$(BIN)/python -c 'import tomllib, torch; extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
	ucxx = "ucxx-cu13" if str(torch.version.cuda).startswith("13") else "ucxx"; print(*extras["dev"], *extras["otlp"], *extras["ray"], *extras[ucxx], sep="\n")' > .venv/dev.txt
	$(INSTALL) --requirement .venv/dev.txt
	touch $@

# GPU machines have the Triton that came with their torch, so the tests compile with the oldest too.
$(OLDEST_TRITON)/installed: pyproject.toml | .venv/installed-dev
	rm -rf $(OLDEST_TRITON) && mkdir $(OLDEST_TRITON)
ifeq ($(shell uname -s),Linux)
	$(PIP) install --quiet --no-deps --no-compile --target $(OLDEST_TRITON) \
		"triton==$$(sed -n 's/.*"triton>=\([0-9.]*\).*/\1/p' pyproject.toml)"
endif
	touch $@

# Stubs refuse runtimes older than their generator, so an old one lives apart from .venv.
$(PROTOC_ENV)/installed:
	$(PYTHON) -m venv $(PROTOC_ENV)
	$(PROTOC_ENV)/bin/python -m pip --disable-pip-version-check install --quiet grpcio-tools==1.74.0
	touch $@

proto: $(PROTOC_ENV)/installed
	$(PROTOC_ENV)/bin/python -m grpc_tools.protoc -Iproto \
		--python_out=proto --pyi_out=proto --grpc_python_out=proto $(PROTOS)

# These two need buf. The baseline is what clients may rely on; `release-proto` moves it up.
check-proto:
	buf lint proto
	buf breaking proto --against proto/baseline.binpb

release-proto: check-proto
	buf build proto --exclude-source-info --output proto/baseline.binpb

# Pins what is in .venv. To upgrade a package, install its new version there first.
# The cuda-* packages, which ucxx brings, are left for a CUDA build of torch to choose.
lock:
	{ echo "# The versions that development and CI use. Written by \`make lock\`."; \
	  $(PIP) freeze --exclude-editable | sed 's/+cpu$$//; /^cuda-/d'; } > requirements.lock

clean:
	rm -rf .venv $(PROTOC_ENV) .gpu-kit build dist *.egg-info kernels/cpu/*.so
