# Each target sets up what it needs in .venv. Only Python and a C++ compiler must be there.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
JOBS ?= $(shell nproc)
TEST_JOBS ?= 2

# The tests and benchmarks compare pgsdk with the real Gloo, and with vLLM as it comes.
unexport PGSDK_REPLACE_GLOO PGSDK_VLLM

BIN := $(abspath $(VENV))/bin
CORE_TESTS := $(MAKE) --no-print-directory -j$(JOBS) -C csrc/core/tests
SANITIZED := operations backends/test_backend_faults.py backends/test_backend_plugins.py \
	group/test_faults.py group/test_shrink.py torch_compat/test_torch_interop.py
CXX_FILES := $(shell find csrc -name '*.h' -o -name '*.cpp')

.PHONY: run test test-python test-races test-slow test-install test-torch-2.14 test-torch-2.11
.PHONY: sanitize sanitize-torch chaos environment bench scale docs lint format
.PHONY: test-portability vllm-environment test-vllm bench-vllm

run: $(VENV)/.installed
	$(BIN)/python examples/train_char_lm.py $(ARGS)

environment: $(VENV)/.has-test,bench,torchft $(VENV)/.has-lint $(VENV)/mpich

test: test-python
	$(CORE_TESTS) plain

test-python: $(VENV)/.has-test,bench,torchft $(VENV)/mpich
	tests/support/fetch_servers.sh
	$(BIN)/python -m pytest --numprocesses $(TEST_JOBS) --dist loadfile $(ARGS)

# Most of its time is spent asleep, so it runs more files at once.
test-races: $(VENV)/.has-test,bench,torchft
	tests/support/fetch_servers.sh
	PYTHONPATH=$(CURDIR)/tests/support/jitter $(BIN)/python -m pytest --numprocesses 4 --dist loadfile \
		$(or $(ARGS),--ignore tests/project --ignore tests/examples)

test-slow: $(VENV)/.has-test,bench,torchft $(VENV)/.has-slow
	tests/support/fetch_servers.sh slurm
	$(BIN)/python -m pytest -m slow $(ARGS)
	PGSDK_TEST_SCALE=12 $(CORE_TESTS) plain

test-install: $(VENV)/.has-test,bench,torchft $(VENV)/.has-slow
	$(BIN)/python -m pytest tests/project/install_matrix.py $(ARGS)

# Without conftest.py, which would build the extension that no entry uses.
test-portability: $(VENV)/.has-test,bench,torchft
	$(BIN)/python -m pytest --noconftest --verbose --numprocesses $(TEST_JOBS) --maxschedchunk 1 \
		tests/portability/matrix.py $(ARGS)

test-torch-2.14:
	$(MAKE) test-python VENV=.venv-2.14 TORCH=2.14.1

# The oldest torch: the collectives, torch's training stack, and the GPUs' tests, simulated or real.
test-torch-2.11:
	$(MAKE) .venv-2.11/.has-test VENV=.venv-2.11 TORCH=2.11.0
	.venv-2.11/bin/python -m pytest tests/operations/test_collectives.py tests/torch_compat $(ARGS)
	.venv-2.11/bin/python -m pytest -m 'slow or not slow' tests/backends $(ARGS)

# PyPI's builds of the last three are for CUDA, and break vLLM's imports beside a CPU torch.
vllm-environment:
	$(MAKE) .venv-vllm/.has-test,vllm VENV=.venv-vllm TORCH=2.13.0
	.venv-vllm/bin/pip uninstall --quiet --quiet --yes torchvision torchaudio torchcodec

test-vllm: vllm-environment
	.venv-vllm/bin/python -m pytest -m slow tests/integrations/test_vllm_real.py \
		tests/integrations/test_vllm_engine.py tests/integrations/test_vllm_weights.py $(ARGS)

bench-vllm: vllm-environment
	.venv-vllm/bin/python benchmarks/objects.py $(ARGS)
	.venv-vllm/bin/python benchmarks/vllm_engine.py $(ARGS)

sanitize:
	$(CORE_TESTS) sanitize

# Python is not built with the sanitizer, so its library must be loaded first, and then the C++
# library, whose exceptions it hooks. Tests that limit or measure memory cannot run under it.
sanitize-torch: $(VENV)/.has-test,bench,torchft
	PGSDK_CXXFLAGS="-O1 -g1 -fsanitize=address -D_GLIBCXX_ASSERTIONS" PYTHONMALLOC=malloc \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:exitcode=86 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest --numprocesses $(TEST_JOBS) --dist loadfile --timeout 900 \
		$(or $(ARGS),$(SANITIZED:%=tests/%))

chaos: $(VENV)/.has-test,bench,torchft
	PYTHONPATH=tests $(BIN)/python tests/elastic/chaos.py $(ARGS)

bench: $(VENV)/.has-test,bench,torchft $(VENV)/mpich
	mkdir -p build
	$(BIN)/python -m pgsdk bench --plots build/plots --json build/shm.json $(ARGS)
	$(BIN)/python benchmarks/targets.py build/shm.json
	$(BIN)/python -m pgsdk bench --plots build/plots --json build/tcp.json \
		--ops allreduce --ranks 2 --transport tcp
	$(BIN)/python benchmarks/targets.py build/tcp.json
	$(BIN)/python -m pgsdk bench --json build/prepared.json --calls prepared \
		--ops allreduce,sendrecv --ranks 2 --sizes 4,64,1KiB
	$(BIN)/python benchmarks/targets.py build/prepared.json
	$(BIN)/python -m pgsdk bench --plots build/plots --json build/many.json --ranks 8,16,32 \
		--ops allreduce,allgather,reduce_scatter,broadcast,alltoall --sizes 64KiB,1MiB,16MiB \
		--seconds 1.5
	$(BIN)/python benchmarks/targets.py build/many.json
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python benchmarks/overlap.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/backlog.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/split.py
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/reshard.py
	$(BIN)/python benchmarks/sharded_state.py
	$(BIN)/python benchmarks/network.py
	$(BIN)/python benchmarks/interfaces.py

scale:
	PGSDK_TEST_REPORT=1 PGSDK_TEST_FILTER=frames_keep_their_size $(CORE_TESTS) plain

docs: $(VENV)/.has-test,bench,torchft
	$(BIN)/python docs/generate_api.py

lint: $(VENV)/.has-test,bench,torchft $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(CORE_TESTS) tidy CLANG_TIDY=$(BIN)/clang-tidy TORCH_FLAGS="$$($(BIN)/python -c \
		'from pgsdk._build import include_flags; print(*include_flags())')"

format: $(VENV)/.has-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# Pinned, as an unpinned torch may bring gigabytes of CUDA. The package itself takes a range.
$(VENV)/.installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH) numpy --editable .
	$(BIN)/python -c "import pgsdk._native"
	touch $@

# Its files have the same names as Open MPI's, so it gets a prefix of its own.
$(VENV)/mpich: | $(VENV)/.installed
	$(BIN)/pip install --quiet --prefix $@ mpich

$(VENV)/.has-%: $(VENV)/.installed
	$(BIN)/pip install --quiet torch==$(TORCH) --editable ".[$*]"
	touch $@
