# libFuzzer targets for what Ferry parses (tests/fuzz/fuzz.h). They are built with sanitizers.
# `make test-fuzz FUZZ_SECONDS=600 FUZZERS=puts` runs one for longer.

FUZZ_SECONDS ?= 2
FUZZ_CC ?= clang-22
FUZZERS ?= $(filter-out fuzz,$(basename $(notdir $(wildcard tests/fuzz/*.c))))
FUZZ_BUILD := $(BUILD)/fuzz

ifeq ($(SANITIZE),)
SUITES += test-fuzz
TEST_PACKAGES += clang-22 libclang-rt-22-dev
endif

# For the recursive make. net.mk comes later, hence the second expansion.
.SECONDEXPANSION:
$(addprefix $(BUILD)/fuzz-,$(FUZZERS)): $(BUILD)/fuzz-%: \
    $(call objects,tests/fuzz/%.c tests/fuzz/fuzz.c) $$(TRANSPORT_OBJECTS)
	$(call quiet,LINK) $(CC) $(LDFLAGS) -fsanitize=fuzzer -o $@ $^ $(LDLIBS)

.PHONY: build-test-fuzz test-fuzz
ifneq ($(shell command -v $(FUZZ_CC)),)
build-test-fuzz:
	@$(MAKE) --no-print-directory CC=$(FUZZ_CC) CUDA=0 VERBS=0 BUILD=$(FUZZ_BUILD) CFLAGS='-O1 -g' \
	    SANITIZE=fuzzer-no-link,address,undefined $(addprefix $(FUZZ_BUILD)/fuzz-,$(FUZZERS))

test-fuzz: build-test-fuzz
	@tests/fuzz/run $(FUZZ_SECONDS) $(addprefix $(FUZZ_BUILD)/fuzz-,$(FUZZERS))
else
build-test-fuzz:

test-fuzz:
	@echo "SKIPPED: the fuzzers need $(FUZZ_CC) and libclang-rt-22-dev"
endif
