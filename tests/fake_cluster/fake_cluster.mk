# The library's CUDA host code on a fake driver (tests/fake_cluster/fake_cluster.h).

SUITES += $(if $(filter thread,$(SANITIZE)),,test-fake-cluster)
.PHONY: build-test-fake-cluster test-fake-cluster

ifeq ($(CUDA),1)
FAKE_CLUSTER_SOURCES := $(wildcard tests/fake_cluster/*.c tests/support/*.c) $(filter src/%,$(LIBRARY_SOURCES)) \
    plugin/torch/allocator.c tests/elastic/graphs.c
FAKE_CLUSTER_SOURCES := $(filter-out tests/support/device_cuda.c src/backend/cuda/launch.c \
    src/backend/cuda/stream_order.c,$(FAKE_CLUSTER_SOURCES))

# It exports the fake NCCL, and links no CUDA library.
$(BUILD)/test-fake-cluster: $(call objects,$(FAKE_CLUSTER_SOURCES))
	$(call quiet,LINK) $(CC) $(LDFLAGS) -rdynamic -o $@ $^ $(RECORD_LAUNCHES) -lcriterion -ldl -lm \
	    -Wl,--wrap=bootstrap_open,--wrap=nvml_open,--wrap=read_first_line

build-test-fake-cluster: $(BUILD)/test-fake-cluster

test-fake-cluster: build-test-fake-cluster
	$(BUILD)/test-fake-cluster -j1
else
build-test-fake-cluster:

test-fake-cluster:
	@echo "SKIPPED: the tests on a fake CUDA driver need the CUDA toolkit's headers"
endif
