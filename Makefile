# Each target makes the virtual environment that it needs. CONTRIBUTING.md describes them.
PYTHON ?= python$(shell cat .python-version)
FUZZ_SECONDS ?= 10
STRESS_SECONDS ?= 10
SOAK_MINUTES ?= 15

NATIVE := pyproject.toml CMakeLists.txt $(shell find cmake csrc -type f)
# Marks an environment as created by this PYTHON, so that another value recreates it.
CREATED := created-$(firstword $(shell echo '$(PYTHON)' | cksum))
TOOLS := $(CURDIR)/.venv-tools/bin
INSTALL = -m pip install --quiet --disable-pip-version-check

# Packages are compiled to bytecode as they are first imported, which is sooner than all at once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test h5py-suite bench bench-many-cores lint fuzz sanitize stress flips soak portable wheel installs aarch64 macos clean

demo: .venv-demo/ready
	.venv-demo/bin/h5fast bench

test: .venv/ready
	.venv/bin/pytest -q $(ARGS)

portable: .venv-portable/ready
	PYTHONPATH="$(CURDIR)/tests/portable" .venv-portable/bin/pytest -q $(ARGS)

bench: .venv/bench-ready
	.venv/bin/pytest -q bench $(ARGS)

bench-many-cores: .venv/bench-ready
	.venv/bin/python bench/many_cores.py "$${H5FAST_BENCH_DIR:-.bench}" $(ARGS)

h5py-suite: .venv/ready
	.venv/bin/python tests/h5py_suite.py

flips: .venv/ready
	.venv/bin/python fuzz/bit_flips.py $(ARGS)

soak: .venv/ready
	.venv/bin/python fuzz/soak.py --minutes $(SOAK_MINUTES)

lint: .venv-tools/ready
	"$(TOOLS)/ruff" check
	"$(TOOLS)/ruff" format --check
	"$(TOOLS)/mypy"
	"$(TOOLS)/lint-imports" --no-cache --no-logo
	find csrc fuzz -name '*.cpp' -o -name '*.h' | xargs "$(TOOLS)/clang-format" --dry-run --Werror

# --clear, because an existing environment would keep the interpreter that created it.
.PRECIOUS: %/$(CREATED)
%/$(CREATED): .python-version
	@.ci/check-python "$(PYTHON)"
	"$(PYTHON)" -m venv --clear $*
	touch $@

.venv-demo/ready: .venv-demo/$(CREATED) $(NATIVE) $(shell find h5fast -name '*.py')
	@echo "Compiling and installing h5fast, which takes a minute or two"
	$(@D)/bin/python $(INSTALL) .
	touch $@

.venv/ready .venv-portable/ready: %/ready: %/$(CREATED) $(NATIVE)
	@echo "Compiling h5fast and installing the test dependencies, which takes a few minutes"
	$(@D)/bin/python $(INSTALL) --no-compile $(SETTINGS) --editable ".[test]"
	touch $@

.venv-portable/ready: SETTINGS = --config-settings cmake.define.H5FAST_PORTABLE=ON

.venv/bench-ready: .venv/ready
	$(@D)/bin/python $(INSTALL) --no-compile --editable ".[bench]"
	touch $@

# h5fast itself is not installed here, so that the sanitized copy is the only one.
.venv-tools/ready: .venv-tools/$(CREATED) pyproject.toml
	$(@D)/bin/python -c "import tomllib; \
	  print(*tomllib.load(open('pyproject.toml', 'rb'))['build-system']['requires'], sep='\n')" > $(@D)/build.txt
	$(@D)/bin/python $(INSTALL) --no-compile -r $(@D)/build.txt \
	  --group lint --group sanitize --group package
	touch $@

# The sanitizer builds need Clang.
CONFIGURE = PATH="$(TOOLS):$$PATH" CC=clang CXX=clang++ cmake -S . -B $(@D) -G Ninja \
  --log-level=WARNING -DH5FAST_FUZZ=ON -DCMAKE_C_FLAGS=-O2 -DCMAKE_CXX_FLAGS="-O1 -g1" \
  -DCMAKE_BUILD_TYPE=None -DPython_EXECUTABLE="$(TOOLS)/python"
PYBIND11 = -Dpybind11_DIR="$$("$(TOOLS)/python" -m pybind11 --cmakedir)"
NINJA = "$(TOOLS)/ninja" --quiet -j $(shell nproc)

build/asan/build.ninja: .venv-tools/ready
	$(CONFIGURE) -DH5FAST_SANITIZE=address,undefined $(PYBIND11)

build/tsan/build.ninja: .venv-tools/ready
	$(CONFIGURE) -DH5FAST_SANITIZE=thread -DH5FAST_EXTENSION=OFF

build/asan/corpus: fuzz/seeds.py tests/edge_cases.py .venv-tools/ready
	"$(TOOLS)/python" fuzz/seeds.py $@
	touch $@

fuzz: build/asan/build.ninja build/asan/corpus
	$(NINJA) -C build/asan fuzzers
	fuzz/run build/asan $(FUZZ_SECONDS) $(ARGS)

# A fork among running threads can leave a lock of ASan's own allocator taken.
sanitize: build/asan/build.ninja
	$(NINJA) -C build/asan _core
	fuzz/sanitized build/asan "$(TOOLS)/pytest" -q --capture=sys tests/reading tests/trust \
	  -k "not a_fork_while and not forked_during and not forked_while" $(ARGS)

stress: build/tsan/build.ninja
	$(NINJA) -C build/tsan stress
	TSAN_OPTIONS=halt_on_error=1 build/tsan/fuzz/stress $(STRESS_SECONDS)

# The wheel is built from the source archive, which proves that archive complete.
wheel: .venv-tools/ready
	rm -rf dist wheelhouse third-party
	"$(TOOLS)/python" -m build
	PATH="$(TOOLS):$$PATH" auditwheel repair dist/*.whl

installs: wheel
	.ci/installs

BLOSC2_FOR = "$(TOOLS)/python" $(INSTALL) --no-deps --upgrade --target $(@D)/packages \
  --platform $1 "$$(grep blosc2 .venv-tools/build.txt)"

# Cross-compiles the engine, and replays the fuzzers' inputs through its portable kernels.
build/aarch64/build.ninja: .venv-tools/ready
	$(call BLOSC2_FOR,manylinux_2_28_aarch64)
	$(CONFIGURE) -DH5FAST_EXTENSION=OFF -DBLOSC2_PACKAGE="$(CURDIR)/$(@D)/packages/blosc2" \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++

aarch64: build/aarch64/build.ninja build/asan/corpus
	$(NINJA) -C build/aarch64 fuzzers
	for inputs in build/asan/corpus/*; do \
	  qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/fuzz/fuzz_$${inputs##*/} $$inputs || exit 1; \
	done

# Zig's compiler carries the headers and library stubs of macOS. Python's headers are this system's.
# Zig does not know Apple's -bundle, hence -shared.
ZIG = $(CURDIR)/build/macos/packages/ziglang/zig
build/macos/build.ninja: .venv-tools/ready
	"$(TOOLS)/python" $(INSTALL) --upgrade --target $(@D)/packages --group macos
	$(call BLOSC2_FOR,macosx_14_0_arm64)
	$(CONFIGURE) $(PYBIND11) -DBLOSC2_PACKAGE="$(CURDIR)/$(@D)/packages/blosc2" \
	  -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 -DCMAKE_AR="$$(command -v llvm-ar)" \
	  -DCMAKE_C_COMPILER="$(ZIG);cc;--target=aarch64-macos.14.0" \
	  -DCMAKE_CXX_COMPILER="$(ZIG);c++;--target=aarch64-macos.14.0" \
	  -DCMAKE_MODULE_LINKER_FLAGS=-shared

# The linker lets a module leave any symbol undefined, but only Python's would be found later.
macos: build/macos/build.ninja
	$(NINJA) -C build/macos _core
	llvm-nm --format=darwin build/macos/_core.*.so > build/macos/symbols.txt
	grep '__TEXT,__text) external _PyInit__core' build/macos/symbols.txt
	! grep '(undefined)' build/macos/symbols.txt | grep -v ' __*Py\|(from libSystem)'

clean:
	rm -rf .venv .venv-* build dist wheelhouse third-party
