# The tests of the transport and of the NCCL plugin.

SUITES += test-net test-net-verbs
VM_PACKAGES := qemu-system-x86 busybox-static kmod iproute2 ibverbs-providers
TEST_PACKAGES += $(VM_PACKAGES) libexpat1

.PHONY: build-test-net build-test-net-verbs test-net test-net-verbs
build-test-net build-test-net-verbs: $(BUILD)/test-net $(LIBRARY) \
    $(addprefix $(BUILD)/,ferry-reload.so ferry-info ferry-net-perf fake-gpu.so)

$(BUILD)/fake-gpu.so: $(call objects,tests/net/fake_gpu/driver.c)
	$(call quiet,LINK) $(CC) -shared $(LDFLAGS) -Wl,-soname,libcuda.so.1 -o $@ $^

$(BUILD)/test-net: $(TRANSPORT_OBJECTS) $(call objects,$(wildcard tests/net/*.c src/rma/*.c) src/proxy/nic_affinity.c \
    $(addprefix src/plan/,region_layout.c elastic_limits.c split_capacity.c chunking.c defaults.c topology.c) \
    src/bootstrap/peer_info.c src/bootstrap/peer_links.c src/proxy/nic_selection.c \
    $(addprefix tests/perf/,net_plugin.c net_groups.c net_memory.c) \
    $(addprefix tests/support/,reference_math.c threads.c tsan_runner.c))
	$(call quiet,LINK) $(CC) $(LDFLAGS) -o $@ $^ -lcriterion $(LDLIBS)

test-net: build-test-net
	tests/net/run $(BUILD)/test-net tcp

test-net-verbs: build-test-net-verbs
ifeq ($(VERBS),1)
	tests/net/run $(BUILD)/test-net verbs
else
	@echo "SKIPPED: the verbs tests need infiniband/verbs.h (libibverbs-dev)"
endif

# Not part of `make test`, since it needs a GPU and PyTorch.
.PHONY: test-net-torch
test-net-torch: $(LIBRARY) $(BUILD)/ferry-reload.so
	tests/net/torch_collectives.py $(BUILD) 2
	tests/net/torch_collectives.py $(BUILD) 4
