# make            the executables, in build/bin
# make install    those, their manual and their completion, under $(DESTDIR)$(PREFIX); make uninstall removes them
# make dist       the source of the last commit, as build/bolt-VERSION.tar.gz
# make deb        a Debian package, build/bolt-llm_VERSION_ARCH.deb
# make emu        the executables on an emulated GPU, in build/emu/bin
# make gpu-kit    an archive that tests a card: build/bolt-gpu-kit.tar.gz; ARCH=86 is for sm_86
# make fuzz       each parser under libFuzzer, for SECONDS_EACH
# make demo       the executables, then a chat with a small trained model
# make test       the tests
# make test-all   those, and the long ones on the emulated GPU and on emulated instruction sets
# make lint       the format and static checks
# The last five first install any package that they lack.  NVCC= leaves CUDA out.

# A distribution whose default compiler is older installs GCC 16 under these names.
ifeq ($(origin CC),default)
CC := $(if $(shell command -v gcc-16),gcc-16,gcc)
endif
ifeq ($(origin CXX),default)
CXX := $(if $(shell command -v g++-16),g++-16,g++)
endif
CLANG_VERSION = 22

B = build
HOST = $(B)
FAST = $(HOST)
PREFIX = /usr/local
VERSION := $(shell sed -n 's/^.define BOLT_VERSION "\(.*\)"/\1/p' common/base/base.h)
SECONDS_EACH = 600
CFLAGS = -O3 -g
INSTRUMENTED = -O2 -g1 -DBOLT_ROLLED
SANITIZE = $(INSTRUMENTED) -fsanitize=address,undefined -fno-sanitize-recover=all
NVCC := $(shell command -v nvcc || ls /usr/local/cuda/bin/nvcc 2>/dev/null)
ARCHS = 80 86 89 90 120 121
ARCH = 90
PARALLEL = $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))
PACKAGES = jansson libpcre2-8 libedit libmicrohttpd libcurl libcrypto yaml-0.1 zlib libxxhash libjpeg libpng libexif

# No contraction: a sum must round alike in every copy of a loop that the compiler makes.
BOLT_CFLAGS = -std=gnu23 -D_GNU_SOURCE -pthread -ffp-contract=off -fno-math-errno -fno-trapping-math -I. -Icommon \
	-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wno-missing-field-initializers $(WERROR)
LIBS = -Wl,--as-needed $(shell pkg-config --libs $(PACKAGES)) -lm -ldl -pthread

# GCC leaves scheduling to x86 processors unless asked, which costs the products a tenth of their speed.
SCHEDULE = $(if $(findstring Free Software,$(shell $(CC) --version)),-fschedule-insns -fsched-pressure)
FLAGS_avx2 = -mavx2 -mfma -mf16c
FLAGS_avxvnni = $(FLAGS_avx2) -mavxvnni
FLAGS_avx512 = $(FLAGS_avx2) -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512vbmi -mgfni

SOURCES = $(wildcard common/*/*.c kernels/cpu/*.c)
MACHINE := $(firstword $(subst -, ,$(shell $(CC) -dumpmachine 2>/dev/null)))
ifneq ($(MACHINE),x86_64)
SOURCES := $(filter-out kernels/cpu/avx%,$(SOURCES))
endif
ifeq ($(MACHINE),aarch64)
FLAGS_neon = -march=armv8.2-a+dotprod
else ifdef SIMDE
BOLT_CFLAGS += -DBOLT_SIMDE -Wno-psabi
FLAGS_avxvnni = $(FLAGS_avx2) -include tests/emu/simde_x86.h
FLAGS_avx512 = $(FLAGS_avxvnni)
else
SOURCES := $(filter-out %/neon.c,$(SOURCES))
endif
VECTORS = $(sort $(filter kernels/cpu/avx% %/neon.c,$(SOURCES)))
CUDA_HOST = $(filter-out %/absent.c,$(wildcard kernels/cuda/*.c))
CUDA_KERNELS = $(wildcard kernels/cuda/*.cu)
EMULATOR = $(filter-out %/layouts.cc,$(wildcard tests/emu/*.cc))
EMU_TEST = tests/emu/pipeline.cu
EMU_DRIVER = tests/emu/decode_logits.c
EMU_CXXFLAGS = -x c++ -std=gnu++20 -Itests/emu/include -I. -Icommon -ffp-contract=off -fno-math-errno \
	-fno-strict-aliasing -Wall -Wextra -Wno-missing-field-initializers $(WERROR)

ifdef EMULATE
CARD = $(CUDA_HOST) $(CUDA_KERNELS) $(EMULATOR)
BOLT_CFLAGS += -isystem tests/emu/include
LIBS += -lstdc++
COMPILE_CUDA = $(CXX) $(EMU_CXXFLAGS) -march=native $(CFLAGS)
CHECK_CUDA_COMPILER = scripts/check-compiler $(CXX)
# tests/emu/races.cc receives the memory accesses of cooperative kernels.  AddressSanitizer excludes this.
$(patsubst %,$(B)/%.o,$(wildcard kernels/cuda/persistent*.cu) $(EMU_TEST)): private COMPILE_CUDA += \
	$(if $(findstring -fsanitize,$(CFLAGS)),,-fsanitize=thread --param=tsan-instrument-func-entry-exit=0)
else ifneq ($(NVCC),)
# If the search fails, it is repeated for its message, but only by a target that needs nvcc.
NVCC_HOST := $(shell scripts/find-nvcc-host $(NVCC) 2>/dev/null)
CHECK_CUDA_COMPILER := $(if $(filter-out 0,$(.SHELLSTATUS)),scripts/find-nvcc-host $(NVCC))
TOOLKIT := $(shell $(NVCC) $(NVCC_HOST) --dryrun -c x.cu 2>&1 | sed -n 's/^.. \(INCLUDES\|LIBRARIES\)=//p' | tr -d '"')
TARGETS := $(filter $(ARCHS:%=sm_%),$(shell $(NVCC) --list-gpu-code))
CARD = $(CUDA_HOST) $(CUDA_KERNELS)
BOLT_CFLAGS += $(patsubst -I%,-isystem %,$(filter -I%,$(TOOLKIT)))
LIBS += $(filter -L%,$(TOOLKIT)) -lcudart_static -ldl -lrt
# The PTX is for cards that have no code of their own here.  With WERROR, a register spill is an error too.
# IEEE division calls a subroutine, after which ptxas no longer assumes anywhere in a kernel that warps are converged.
COMPILE_CUDA = $(NVCC) $(NVCC_HOST) -std=c++20 -O3 -fmad=false -prec-div=false -prec-sqrt=false -I. -Icommon \
	-Xcompiler -fno-exceptions,-fno-threadsafe-statics \
	$(foreach t,$(TARGETS),-gencode arch=$(t:sm_%=compute_%),code=$t) \
	$(if $(filter sm_90,$(TARGETS)),-gencode arch=compute_90$(COMMA)code=compute_90) \
	$(if $(WERROR),-Werror all-warnings -Xptxas $(SPILL_WARNINGS)-Werror)
SPILL_WARNINGS = -warn-spills,-warn-lmem-usage,
# This kernel may spill outside its inner loops, which scripts/count-instructions checks.
$(B)/kernels/cuda/persistent.cu.o: private SPILL_WARNINGS =
else
CARD = kernels/cuda/absent.c
endif
COMMA = ,

# A build may share another's objects: those of the vector kernels in $(FAST), and all else but the card's in $(HOST).
OBJECTS = $(patsubst %.c,$(HOST)/%.o,$(filter-out $(VECTORS),$(SOURCES))) $(VECTORS:%.c=$(FAST)/%.o) $(CARD:%=$(B)/%.o)
COMPILE = $(CC) $(BOLT_CFLAGS) $(FLAGS_$(*F)) $(if $(FLAGS_$(*F)),$(SCHEDULE)) $(CPPFLAGS) $(CFLAGS)
PROGRAMS = $(patsubst cmd/%.c,$(B)/bin/%,$(wildcard cmd/*.c))
TESTS = $(patsubst %.c,$(B)/%,$(wildcard tests/test_*.c)) $(B)/tests/test_kernels
FUZZERS = $(patsubst %.c,$(B)/%,$(wildcard tests/fuzz/fuzz_*.c))
ALL_C = $(sort $(SOURCES) $(wildcard kernels/*/*.c cmd/*.c tests/*.c tests/*/*.c))
PYTHON_SCRIPTS = scripts/compare-transformers scripts/count-instructions

all: $(PROGRAMS)

tests: $(TESTS)

# What they share is made here, or a make and its child could write one object at once.
emu gpu-kit: $(filter-out $(CARD:%=$(B)/%.o),$(OBJECTS)) \
	$(patsubst %.c,$(B)/%.o,$(wildcard cmd/*.c tests/*.c tests/kernels/*.c))

emu:
	@$(MAKE) -s $(PARALLEL) B=$(B)/emu HOST=$(B) EMULATE=1 all tests $(B)/emu/$(EMU_TEST:.cu=) $(B)/emu/$(EMU_DRIVER:.c=)

gpu-kit:
	@test -n '$(NVCC)' || { echo 'The kit needs nvcc.' >&2; exit 1; }
	@$(MAKE) -s $(PARALLEL) B=$(B)/kit HOST=$(B) ARCHS=$(ARCH) all tests
	@scripts/pack-gpu-kit $(B)/kit $(B)/bolt-gpu-kit.tar.gz

check-compilers:
	@scripts/check-compiler $(CC)
	@$(CHECK_CUDA_COMPILER)

# It changes when the choice of back end does.
$(B)/back-end: FORCE | check-compilers
	@mkdir -p $(@D)
	@echo "$(COMPILE_CUDA)" | cmp -s - $@ || echo "$(COMPILE_CUDA)" >$@

$(HOST)/%.o: %.c Makefile | check-compilers
	@mkdir -p $(@D)
	$(COMPILE) -MMD -MP -c -o $@ $<

$(CARD:%=$(B)/%.o) $(B)/$(EMU_TEST).o $(B)/$(EMU_DRIVER).o: $(B)/%.o: % Makefile $(B)/back-end
	@mkdir -p $(@D)
	$(if $(filter %.c,$<),$(COMPILE),$(COMPILE_CUDA)) -MMD -MP -MT $@ -MF $(@:.o=.d) -c -o $@ $<

$(B)/libbolt.a: $(OBJECTS) $(B)/back-end
	rm -f $@
	$(AR) qcs $@ $(OBJECTS)

$(PROGRAMS): $(B)/bin/%: $(HOST)/cmd/%.o $(B)/libbolt.a
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LIBS)

$(HOST)/common/measure/prompts.o: $(wildcard share/prompts/*)
$(filter-out %_kernels,$(TESTS)): $(B)/%: $(HOST)/%.o
$(B)/tests/test_kernels: $(patsubst %.c,$(HOST)/%.o,$(wildcard tests/kernels/*.c) $(firstword $(VECTORS)))
$(TESTS): $(HOST)/tests/support.o $(B)/libbolt.a
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $(filter %.o,$^) $(B)/libbolt.a -lcmocka $(LIBS)

$(B)/$(EMU_TEST:.cu=): $(B)/$(EMU_TEST).o $(EMULATOR:%=$(B)/%.o)
	$(CXX) $(CFLAGS) $(LDFLAGS) -o $@ $^

$(B)/$(EMU_DRIVER:.c=): $(B)/$(EMU_DRIVER).o $(B)/libbolt.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LIBS)

TO = "$(DESTDIR)$(PREFIX)"
NAMES = $(notdir $(PROGRAMS))
DOCUMENTS = README COPYING

install: all
	install -D -t $(TO)/bin $(PROGRAMS)
	install -D -m 644 -t $(TO)/share/man/man1 man/*.1
	install -D -m 644 -t $(TO)/share/man/man7 man/*.7
	install -D -m 644 -t $(TO)/share/doc/bolt-llm $(DOCUMENTS)
	install -D -m 644 -t $(TO)/share/zsh/site-functions share/completion/_bolt
	for name in $(NAMES); do install -D -m 644 share/completion/bolt.bash $(TO)/share/bash-completion/completions/$$name; done

uninstall:
	rm -f $(addprefix $(TO)/bin/,$(NAMES)) $(addprefix $(TO)/share/bash-completion/completions/,$(NAMES)) \
		$(foreach n,1 7,$(patsubst man/%,$(TO)/share/man/man$n/%,$(wildcard man/*.$n))) \
		$(addprefix $(TO)/share/doc/bolt-llm/,$(DOCUMENTS)) $(TO)/share/zsh/site-functions/_bolt
	[ ! -d $(TO)/share/doc/bolt-llm ] || rmdir $(TO)/share/doc/bolt-llm

dist:
	@mkdir -p $(B)
	git archive --prefix bolt-$(VERSION)/ -o $(B)/bolt-$(VERSION).tar.gz HEAD

deb: override DESTDIR = $(B)/deb/debian/bolt-llm
deb: override PREFIX = /usr
deb: install
	scripts/pack-deb $(B)/deb $(VERSION) $(B)

$(FUZZERS): %: %.o $(B)/tests/fuzz/support.o $(B)/libbolt.a
	$(CC) $(CFLAGS) -fsanitize=fuzzer -o $@ $^ $(LIBS)

fuzzers: $(FUZZERS)

fuzz: all
	@scripts/install-packages fuzz
	@$(MAKE) -s $(PARALLEL) B=$(B)/fuzz NVCC= CC=clang-$(CLANG_VERSION) \
		CFLAGS='$(SANITIZE) -fsanitize=fuzzer-no-link' fuzzers
	@scripts/run-fuzzers $(B) $(SECONDS_EACH)

demo:
	@scripts/install-packages build
	@$(MAKE) -s $(PARALLEL) all
	@scripts/demo

# Under the sanitizers only test_kernels has instrumented vector kernels, and only test-all uses the emulated GPU.
CHECKED_BACKEND = EMULATE=1
checked threaded: $(VECTORS:%.c=$(B)/%.o)

checked:
	@$(MAKE) B=$(B)/checked FAST=$(B) $(CHECKED_BACKEND) CFLAGS='$(SANITIZE)' tests $(B)/checked/bin/bolt-serve

threaded:
	@$(MAKE) B=$(B)/threaded FAST=$(B) NVCC= CFLAGS='$(INSTRUMENTED) -fsanitize=thread' $(B)/threaded/bin/bolt-serve

simde:
	@$(MAKE) B=$(B)/simde SIMDE=1 NVCC= CFLAGS='$(SANITIZE)' $(B)/simde/tests/test_kernels

test test-all:
	@scripts/install-packages test
	@$(MAKE) -s $(PARALLEL) all tests checked threaded $(if $(filter test-all,$@),simde,CHECKED_BACKEND=NVCC=)
	@$(MAKE) -s $(PARALLEL) emu
	@BOLT_TEST_ALL=$(filter test-all,$@) scripts/run-tests $(B)

lint:
	@scripts/install-packages lint
	clang-format-$(CLANG_VERSION) --dry-run --Werror $(shell find cmd common kernels tests -regex '.*\.\(c\|h\|cc\|cuh?\)')
	@$(MAKE) -s $(PARALLEL) $(addprefix tidy/,$(CUDA_KERNELS) $(EMULATOR) $(EMU_TEST) $(ALL_C))
	shellcheck .ci/run share/completion/*.bash tests/*.bats $(filter-out $(PYTHON_SCRIPTS),$(wildcard scripts/*))
	mandoc -T lint -W warning man/*
	build/venv/bin/ruff check -q --no-cache
	build/venv/bin/ruff format -q --no-cache --check
	build/venv/bin/mypy --strict --scripts-are-modules --ignore-missing-imports --cache-dir build/mypy $(PYTHON_SCRIPTS)

# The analyzer does not model C23's va_start, and would report every va_list as uninitialized.
tidy/%.c:
	clang-tidy-$(CLANG_VERSION) --quiet $*.c -- $(BOLT_CFLAGS) -isystem tests/emu/include $(FLAGS_$(*F)) \
		-D__builtin_c23_va_start=__builtin_va_start -Werror -fno-caret-diagnostics

# Kernels index in 32 bits on purpose; the second check mistakes an index for a value; templates choose a method by
# its static type, so hiding is how one is overridden.  As under nvcc, there are no exceptions.
$(CUDA_KERNELS:%=tidy/%) tidy/$(EMU_TEST): \
	EXCEPT = --checks=-bugprone-implicit-widening-of-multiplication-result,-bugprone-integer-division,$\
	-bugprone-derived-method-shadowing-base-method --extra-arg=-fno-exceptions
$(addprefix tidy/,$(CUDA_KERNELS) $(EMULATOR) $(EMU_TEST)): tidy/%:
	clang-tidy-$(CLANG_VERSION) --quiet $(EXCEPT) $* -- $(EMU_CXXFLAGS) -Werror -fno-caret-diagnostics

clean:
	rm -rf $(B)

.PHONY: all tests emu gpu-kit install uninstall dist deb fuzzers fuzz demo checked threaded simde test test-all lint \
	clean check-compilers FORCE
-include $(ALL_C:%.c=$(HOST)/%.d) $(OBJECTS:.o=.d) $(B)/$(EMU_TEST).d $(B)/$(EMU_DRIVER).d
