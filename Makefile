# make          the library, the tools and the example
# make run      ferry-perf with its defaults, or with ARGS='...'
# make test     every suite that this machine can run
# make bench    speed over many shapes, and through every interface
# make install  into PREFIX (/usr/local), under DESTDIR; make uninstall undoes it
# make lint     clang-format, clang-tidy and the dependencies between files
#
# CUDA=0 leaves the GPU backend out; MPI=1 builds ferry-perf for mpirun and srun;
# SANITIZE=address,undefined or SANITIZE=thread needs its own BUILD directory.
# V=1 prints every command in full.

BUILD ?= build
CUDA_HOME ?= $(patsubst %/bin/nvcc,%,$(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc)))
CUDA ?= $(if $(CUDA_HOME),1,0)
CFLAGS ?= -O2 -g

WARNINGS := -Wall -Wextra -Wshadow $(if $(WERROR),-Werror)
SANITIZERS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
override CPPFLAGS += -D_GNU_SOURCE -DFERRY_CUDA=$(CUDA) -Iinclude -Isrc -I.
# GCC 13 knows C23 only by this name.
STANDARD := -std=c2x
override CFLAGS += $(STANDARD) -fPIC -pthread -ffp-contract=off $(WARNINGS) $(SANITIZERS)
override LDFLAGS += -pthread $(SANITIZERS)
override LDLIBS += -ldl -lm

# Prefix of a command: prints its label and target in place of the command, unless V=1.
quiet = $(if $(filter 1,$(V)),,@printf '%-5s %s\n' $(1) $@;)
objects = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(1)))

LIBRARY := $(BUILD)/libnccl-net-ferry.so
SHARED = -shared $(LDFLAGS) -Wl,--version-script=src/exports.map,-z,nodelete,-soname,$(@F)
# Programs find the library beside them, or as it is installed.
RPATH := -Wl,-rpath,'$$ORIGIN:$$ORIGIN/../lib'
LINK_FERRY := -L$(BUILD) -lnccl-net-ferry $(RPATH)

# Each included file adds to these.
LIBRARY_SOURCES := $(filter-out src/bootstrap/nccl.c,$(wildcard $(patsubst %,src/%/*.c, \
    util plan backend backend/host proxy bootstrap group ops)))
PROGRAMS :=
SUITES :=
BUILD_PACKAGES := gcc libc6-dev
TEST_PACKAGES := libcriterion-dev

.DEFAULT_GOAL := all
# A file may use the variables of those before it.
include kernels/kernels.mk src/transport/transport.mk plugin/nccl/nccl.mk plugin/torch/torch.mk \
    src/tools/tools.mk examples/examples.mk tests/support/support.mk tests/perf/perf.mk \
    tests/moe/moe.mk tests/elastic/elastic.mk tests/net/net.mk tests/simt/simt.mk tests/delay_injection/delay_injection.mk \
    tests/frameworks/frameworks.mk \
    tests/fake_cluster/fake_cluster.mk tests/fuzz/fuzz.mk tests/model/model.mk tests/docs/docs.mk src/packaging/install.mk .ci/lint.mk

.PHONY: all run test-packages build-tests test clean check-compiler
all: $(LIBRARY) $(PROGRAMS)

run:
	@.ci/install-packages $(BUILD_PACKAGES)
	@$(MAKE) --no-print-directory -j$$(nproc) all
	$(BUILD)/ferry-perf $(ARGS)

test-packages:
	@.ci/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)

build-tests: all $(addprefix build-,$(SUITES))

test: test-packages
	@$(MAKE) --no-print-directory -j$$(nproc) build-tests
	@$(MAKE) --no-print-directory -j1 -k $(SUITES)

clean:
	rm -rf $(BUILD)

$(LIBRARY): $(call objects,$(LIBRARY_SOURCES)) src/exports.map
	$(call quiet,LINK) $(CC) $(SHARED) -o $@ $(filter %.o,$^) $(LDLIBS)
	$(if $(NOTICE),@echo '$(NOTICE)')

# These loops are written to be vectorised.
$(call objects,$(wildcard src/backend/host/arithmetic*.c) src/backend/host/router.c): \
    override CFLAGS += -O3 -fno-trapping-math -fno-math-errno

# Objects are rebuilt when the flags change, as between MPI=0 and MPI=1.
FLAGS := $(CC) $(CPPFLAGS) $(CFLAGS) $(NVCCFLAGS)
ifneq ($(FLAGS),$(file <$(BUILD)/flags))
$(shell mkdir -p $(BUILD))
$(file >$(BUILD)/flags,$(FLAGS))
endif

check-compiler:
	@echo 'constexpr int size = sizeof nullptr;' | $(CC) $(STANDARD) -fsyntax-only -xc - 2>/dev/null || \
	    { echo "Ferry needs a C23 compiler, GCC 13 or later, but CC=$(CC) is version $$($(CC) -dumpversion)." \
	        "Select another: make CC=gcc-16" >&2; exit 1; }

$(BUILD)/obj/%.o: %.c $(BUILD)/flags | check-compiler
	@mkdir -p $(@D)
	$(call quiet,CC) $(CC) $(CPPFLAGS) $(CFLAGS) -MMD -MP -c -o $@ $<

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
