# The suite of dispatch and combine (tests/moe/fixture.h). TESTS='cuda/*' selects tests by name.

SUITES += test-moe
TEST_PACKAGES += binutils

MOE_TESTS := $(wildcard tests/moe/*.c) $(if $(filter 1,$(CUDA)),tests/moe/kernels.cu)
# The library does not export these, so the unit tests link them.
MOE_TESTS += $(patsubst %,src/plan/%.c,shape chunking defaults low_latency smem_plan topology warp_roles)

$(BUILD)/test-moe: $(call objects,$(MOE_TESTS)) $(HARNESS) $(LIBRARY)
	$(call quiet,LINK) $(CC) $(LDFLAGS) -o $@ $(filter %.o,$^) $(LINK_FERRY) -lcriterion $(LDLIBS)

.PHONY: build-test-moe test-moe
build-test-moe: $(BUILD)/test-moe $(BUILD)/ferry-perf

# One test at a time, since its ranks need the whole GPU.
test-moe: build-test-moe
	$(BUILD)/test-moe -j1 $(if $(TESTS),--filter '$(TESTS)')

SUITES += test-moe-verbs

.PHONY: build-test-moe-verbs test-moe-verbs
build-test-moe-verbs: build-test-moe

test-moe-verbs: build-test-moe-verbs
ifeq ($(VERBS)$(filter thread,$(SANITIZE)),1)
	tests/moe/over-softroce $(BUILD)/test-moe
else
	@echo "SKIPPED: dispatch and combine over verbs need infiniband/verbs.h, and no ThreadSanitizer"
endif
