# make install | make demo | make test
#
# These are for a clone that you work in. To only use Potluck, `sh install.sh` is enough.
# libllama is compiled for this machine. WHEELS=cpu (or metal, vulkan, cu124, ...) takes upstream's
# prebuilt one instead. CMAKE_ARGS reaches the build, as in CMAKE_ARGS=-DGGML_CUDA=ON.

PYTHON ?= python3
WORKERS ?= 3
BIN := .venv/bin
ENGINE := $(shell grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)
# GCC 12 miscompiles the set-up of Intel's AMX tiles, and libllama then dies in its first prefill.
NO_AMX := $(shell grep -qsw amx_int8 /proc/cpuinfo && echo -DCMAKE_CXX_FLAGS=-mno-amx-int8)
COMPILE = CMAKE_ARGS="-DGGML_RPC=ON $(NO_AMX) $(CMAKE_ARGS)" $(BIN)/pip install '$(ENGINE)'

.PHONY: install demo docs test test-sweeps test-clients test-platforms gpu-check lint pytest programs browser kube-tools

install: .venv/.installed
	@echo "Ready: $(BIN)/potluck --help"

demo: .venv/.installed
	@$(BIN)/potluck demo

docs: .venv/.installed
	@$(BIN)/python docs/tables.py

test: lint programs kube-tools pytest

# Tests that take minutes, such as those that compile llama.cpp's own drivers.
test-sweeps: .venv/.installed-for-tests
	$(BIN)/pytest -m sweep

# Windows under Wine, ARM under qemu, Vulkan on the CPU, and CUDA's build. It needs root on x86-64
# Debian, micromamba and nvcc. The first run compiles five engines, which takes about two hours.
test-platforms: .venv/.installed-for-tests
	apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq \
	  --no-install-recommends cmake ninja-build curl shellcheck wine wine64 qemu-user-static \
	  g++-mingw-w64-x86-64-posix g++-aarch64-linux-gnu libvulkan1 >/dev/null
	$(BIN)/pytest -m platforms tests/platforms

# One file that checks Potluck on a CUDA machine with no network. PYTHON_VERSION is that machine's.
gpu-check: .venv/.installed
	$(BIN)/python -m deploy.gpu_check.bundle dist/gpu-check.tar.xz $(or $(PYTHON_VERSION),3.12)

# The newest releases of four clients, on a real model. It needs root on Linux, and npm.
test-clients: .venv/.installed-for-tests programs
	npm install --prefix .venv/clients @openai/codex @anthropic-ai/claude-code opencode-ai
	$(PYTHON) -m venv .venv/clients/open-webui
	.venv/clients/open-webui/bin/pip install --quiet --upgrade open-webui
	$(BIN)/hf download ibm-granite/granite-4.0-350m
	unshare --net $(BIN)/python -m tests.clients.run .venv/clients $(CLIENTS)

# The Debian packages of the programs that some tests need and this machine lacks.
lacks = $(if $(shell for name in $(1); do command -v $$name || :; done),,$(2))
MISSING = $(strip \
  $(if $(POTLUCK_TEST_BROWSER),,$(call lacks,chromium chromium-browser google-chrome,chromium fonts-dejavu-core)) \
  $(call lacks,nix-instantiate,nix-bin) \
  $(call lacks,systemd-analyze,systemd))

# They are installed only for root on Debian, as in a container.
programs:
	@[ -z "$(MISSING)" ] \
	  || { [ "$$(id -u)" = 0 ] && apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
	       apt-get install -y -qq --no-install-recommends $(MISSING) >/dev/null; } \
	  || echo "The tests that need these will be skipped: $(MISSING)."

browser: programs

# For the tests of the chart and of Compose, which otherwise look on PATH.
kube-tools:
	@[ -x .venv/kube/bin/helm ] \
	  || { command -v micromamba >/dev/null \
	       && micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/kube" --override-channels \
	            --channel conda-forge kubernetes-helm kubernetes-server etcd docker-compose; } \
	  || echo "micromamba is missing or failed, so tests that need helm or Kubernetes may be skipped."

# Three workers keep two cores busy, since many tests mostly wait.
pytest: .venv/.installed-for-tests
	$(BIN)/pytest --numprocesses $(WORKERS) -m "not sweep and not platforms"

lint: .venv/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --config-file tests/platforms.ini --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --config-file tests/platforms.ini --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "Potluck needs Python 3.11 or later. Name one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

# The RPC back end is what the benchmarks compare with, and what tests use in place of a GPU.
# pip's cache ignores CMAKE_ARGS, so a build with the user's own must not come from there.
.venv/.$(subst ==,-,$(ENGINE)): | $(BIN)/pip
ifdef WHEELS
	$(BIN)/pip install --only-binary llama-cpp-python '$(ENGINE)' \
	  --extra-index-url https://abetlen.github.io/llama-cpp-python/whl/$(WHEELS)
else
	@for compiler in $(firstword $(CC)) $(firstword $(CXX)); do \
	  $$compiler --version >/dev/null 2>&1 || { \
	    echo "Building libllama needs C and C++ compilers, and '$$compiler' is missing."; \
	    echo "Install them (apt install build-essential, or xcode-select --install),"; \
	    echo "or use a prebuilt libllama: make $(MAKECMDGOALS) WHEELS=cpu (or metal, vulkan, cu124)"; \
	    exit 1; }; \
	done
	@echo "Compiling libllama, which takes some minutes the first time."
	$(COMPILE) $(if $(CMAKE_ARGS),--no-cache-dir)
endif
	@touch $@

.venv/.installed: pyproject.toml .venv/.$(subst ==,-,$(ENGINE))
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q src
	@touch $@

# The tests of pictures need libmtmd, which a build in an older .venv or in pip's cache may lack.
.venv/.installed-for-tests: .venv/.installed
	@ls .venv/lib/*/site-packages/llama_cpp/lib/*mtmd* >/dev/null 2>&1 \
	  || $(COMPILE) --force-reinstall --no-deps --no-cache-dir
	$(BIN)/pip install --quiet --editable '.[test]'
	@touch $@
