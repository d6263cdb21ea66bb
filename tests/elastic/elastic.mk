# Groups that suspend, mask ranks and admit ranks under the same graphs (tests/elastic/graphs.h).

SUITES += test-elastic
.PHONY: build-test-elastic test-elastic

ELASTIC_TESTS := $(wildcard tests/elastic/*.c) $(addprefix tests/moe/,cases.c fixture.c no_kernels.c tsan_main.c) \
    $(if $(filter 1,$(CUDA)),tests/moe/kernels.cu)
RECORD_LAUNCHES := -Wl,--wrap=run_host_launch

$(BUILD)/test-elastic: $(call objects,$(ELASTIC_TESTS) $(LIBRARY_SOURCES)) $(HARNESS)
	$(call quiet,LINK) $(CC) $(LDFLAGS) -o $@ $^ $(RECORD_LAUNCHES) -lcriterion $(LDLIBS)

build-test-elastic: $(BUILD)/test-elastic

test-elastic: build-test-elastic
	$(BUILD)/test-elastic -j1 $(if $(TESTS),--filter '$(TESTS)')

# SOAK_KILLS kills and rejoins on one node and as many on three, then 8 on Soft-RoCE.
.PHONY: soak-elastic
soak-elastic: $(BUILD)/test-elastic
	FERRY_TEST_KILLS=$(SOAK_KILLS) $< -j1 --filter 'shm/@(rejoins*|wrong_secret)'
	SOFTROCE_TIMEOUT=900 tests/net/softroce-vm env FERRY_TEST_SOFT_ROCE=1 FERRY_TRANSPORT=verbs \
	    NCCL_IB_TIMEOUT=14 FERRY_TEST_KILLS=8 $< -j1 --filter verbs/rejoins
