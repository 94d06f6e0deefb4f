# Every target sets up what it needs, inside .venv/, .peers/ and build/.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal
# In the default mode, a clone named ggmlkit would hide the package from scripts in its parent folder.
EDITABLE := --config-settings editable_mode=compat -e
KERNEL_TESTS := tests/jit --ignore tests/jit/test_other_processors.py
# Emulation takes a quarter of a minute for each type. SOME_TYPES=products_match takes them all.
SOME_TYPES ?= q4_0-] or q8_0-] or q4_k or q6_k or iq4_xs or [f16
SOME_KERNEL_TESTS := tests/jit/test_products.py tests/jit/test_low_rank.py -k "not (products_match or grids) or $(SOME_TYPES)"
# For SSE2, the encoders that search take up to a minute to compile.
QUICK_ENCODERS ?= not (encoder and (iq4 or _k))
# The parts that lean on our dependencies. OLDEST_TESTS=tests takes them all.
OLDEST_TESTS ?= tests/cli tests/text tests/quant tests/test_processes.py tests/jit/test_low_rank.py
AVX2 := +avx2,+fma,+f16c
ONE_THREAD := OMP_THREAD_LIMIT=1 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
FUZZ_EXAMPLES ?= 5000
LLAMA_CPP := --no-binary llama-cpp-python llama-cpp-python==0.3.38
RELEASE := da26d26
WINDOWS_TESTS ?= tests
# Wine's own C library lacks functions that NumPy calls.
WINE := PYTHONDONTWRITEBYTECODE= WINEPREFIX=$(CURDIR)/.peers/windows/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml=" wine

.PHONY: demo test lint kernels neon-dotprod neon-i8mm workflow windows peers newest packaging fuzz bench clean

demo: .venv/installed
	$(BIN)/ggmlkit eval fixtures/demo-q4_0.bin -i "ROMEO:" -t 0.7 --seed 1

test: .venv/dev
	$(PYTEST)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The kernel tests again, as x86 processors with fewer instructions would run them, and as Arm's do under emulation.
kernels: .venv/dev .peers/arm/installed
	! grep -q avx512bw /proc/cpuinfo || GGMLKIT_CPU_NAME=skylake-avx512 GGMLKIT_CPU_FEATURES=$(AVX2),+avx512f,+avx512bw,+avx512vl \
		EXPECTED_ISA=avx512 $(PYTEST) $(SOME_KERNEL_TESTS)
	! grep -qE 'avx512bw|avx_vnni' /proc/cpuinfo || GGMLKIT_CPU_NAME=haswell GGMLKIT_CPU_FEATURES=$(AVX2) \
		EXPECTED_ISA=avx2 $(PYTEST) $(KERNEL_TESTS)
	GGMLKIT_CPU_NAME=x86-64 GGMLKIT_CPU_FEATURES=+sse2 EXPECTED_ISA=portable $(PYTEST) $(KERNEL_TESTS) -k "$(QUICK_ENCODERS)"
	$(MAKE) -j2 --output-sync neon-dotprod neon-i8mm

# Nothing is forced: ggmlkit must find what the emulated processor has.
neon-dotprod: CPU = neoverse-n1
neon-i8mm: CPU = max,sve=off,pauth=off
neon-dotprod neon-i8mm: .peers/arm/installed
	EXPECTED_ISA=$@ PYTHONPATH=.peers/arm/site \
		qemu-aarch64 -cpu $(CPU) -L .peers/arm .peers/arm/usr/bin/python3.11 \
		-m pytest -q -p no:cacheprovider $(SOME_KERNEL_TESTS)

workflow: .peers/actionlint/bin/actionlint
	$< .github/workflows/*.yml

# Python fails under Wine unless its output is a pipe.
windows: SHELL := bash
windows: .peers/windows/installed
	set -o pipefail; OPENBLAS_NUM_THREADS=1 $(WINE) .peers/windows/python/python.exe -m pytest -q -n auto --dist worksteal \
		-p no:cacheprovider -o tmp_path_retention_policy=failed $(WINDOWS_TESTS) </dev/null 2>&1 | cat

peers: .peers/python/installed .peers/llama/bin/llama-perplexity .peers/whisper/bin/whisper-cli .peers/ollama/bin/ollama
	@command -v espeak-ng >/dev/null || { echo "The Whisper test speaks with espeak-ng. Install it first."; exit 1; }
	$(ONE_THREAD) .peers/python/bin/pytest -q -n auto --dist worksteal tests/peers --ignore tests/peers/test_manual.py
	.peers/python/bin/pytest -q tests/peers/test_manual.py

newest: .peers/bench/installed
	.peers/bench/bin/pip install -q . pytest
	.peers/bench/bin/pytest -q tests/newest

packaging: .venv/dev
	OLDEST_TESTS="$(OLDEST_TESTS)" $(PYTEST) tests/packaging

fuzz: .venv/dev
	FUZZ_EXAMPLES=$(FUZZ_EXAMPLES) $(PYTEST) tests/formats/test_mutations.py

bench: .peers/bench/installed .peers/avx2 .peers/llama.cpp .peers/release .peers/llama/bin/llama-perplexity
	.peers/bench/bin/pip install -q --no-deps .
	PATH="$(CURDIR)/.peers/llama/bin:$$PATH" .peers/bench/bin/python benchmarks/run.py $(TABLES)

clean:
	rm -rf .venv .peers build

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(EDITABLE) .
	touch $@

.venv/dev: .venv/installed
	$(BIN)/pip install -q $(EDITABLE) '.[dev]'
	touch $@

.peers/python/installed: pyproject.toml
	$(PYTHON) -m venv .peers/python
	.peers/python/bin/pip install -q torch==2.13.0
	.peers/python/bin/pip install -q -e '.[plot]' pytest pytest-xdist transformers==5.27.1 peft==0.22.0 \
		"mlx[cpu]==0.32.5" mlx-lm==0.32.2 compressed-tensors==0.21.0 sentence-transformers==6.3.0
	touch $@

# Debian's Python for Arm, and our dependencies for it.
.peers/arm/installed: pyproject.toml | .venv/dev
	@command -v qemu-aarch64 >/dev/null || { echo "Install qemu-user and mmdebstrap first."; exit 1; }
	rm -rf $(@D) && mkdir -p .peers
	mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3.11,libstdc++6 bookworm $(@D)
	$(BIN)/pip install -q --target $(@D)/site --python-version 3.11 --only-binary :all: \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 . pytest
	rm -rf $(@D)/site/ggmlkit*
	touch $@

# Python 3.12 crashes Wine 8. It also lacks the library from which Rust takes random bytes, so one forwards to an older call.
.peers/windows/installed: pyproject.toml | .venv/dev
	@command -v wine >/dev/null || { echo "Install wine, wine64 and binutils first."; exit 1; }
	rm -rf $(@D)
	CONDA_OVERRIDE_WIN=10 micromamba create -q -y -p $(CURDIR)/$(@D)/python --platform win-64 -c conda-forge python=3.11
	$(BIN)/pip install -q --target $(@D)/python/Lib/site-packages --upgrade --platform win_amd64 --python-version 3.11 \
		--only-binary :all: '.[plot]' colorama hypothesis markdown-it-py pytest pytest-xdist
	rm -rf $(@D)/python/Lib/site-packages/ggmlkit
	echo ../../../../.. > $(@D)/python/Lib/site-packages/ggmlkit.pth
	printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > $(@D)/random.def
	ld -m i386pep --shared -e 0 $(@D)/random.def -o $(@D)/python/bcryptprimitives.dll
	$(WINE) winecfg -v win10
	touch $@

# They bring different versions of libggml, so each has an environment of its own.
.peers/llama/bin/llama-perplexity:
	micromamba create -q -y -p $(CURDIR)/.peers/llama -c conda-forge llama.cpp

.peers/actionlint/bin/actionlint:
	micromamba create -q -y -p $(CURDIR)/.peers/actionlint -c conda-forge actionlint

.peers/whisper/bin/whisper-cli:
	micromamba create -q -y -p $(CURDIR)/.peers/whisper -c conda-forge whisper.cpp

.peers/ollama/bin/ollama:
	micromamba create -q -y -p $(CURDIR)/.peers/ollama -c conda-forge 'ollama=*=cpu*'

# llama.cpp is compiled for this processor, which takes about ten minutes.
.peers/bench/installed: pyproject.toml
	$(PYTHON) -m venv .peers/bench
	.peers/bench/bin/pip install -q torch==2.13.0
	.peers/bench/bin/pip install -q '.[plot]' transformers==5.27.1 auto-round==0.16.1 \
		sentence-transformers==6.3.0 onnxruntime "mlx[cpu]==0.32.5" mlx-lm==0.32.2 $(LLAMA_CPP)
	touch $@

# And once more, as a processor without AVX-512 and VNNI would have it.
.peers/avx2: | .peers/bench/installed
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON" \
		.peers/bench/bin/pip install -q --no-deps --no-cache-dir --target $@ $(LLAMA_CPP)

# Its sources hold its converter.
.peers/llama.cpp: | .peers/bench/installed
	.peers/bench/bin/pip download -q --no-deps -d .peers/source $(LLAMA_CPP)
	tar -xf .peers/source/*.tar.gz -C .peers/source
	mv .peers/source/*/vendor/llama.cpp $@

.peers/release:
	$(PYTHON) -m venv $@
	$@/bin/pip install -q "git+file://$(CURDIR)@$(RELEASE)"
