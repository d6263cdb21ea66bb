# The benchmarks.

MPI ?= 0
MPICC ?= mpicc
override CPPFLAGS += -DFERRY_MPI=$(MPI)

PROGRAMS += $(BUILD)/ferry-perf $(BUILD)/ferry-proxy-perf

ifeq ($(MPI),1)
BUILD_PACKAGES += $(if $(shell command -v $(MPICC)),,libopenmpi-dev openmpi-bin)
$(BUILD)/ferry-perf $(call objects,tests/perf/launcher.c): private override CC := $(MPICC)
endif

$(BUILD)/ferry-perf: $(call objects,$(addprefix tests/perf/,main.c options.c timing.c traffic.c \
    output.c launcher.c cluster_check.c link_rates.c eviction.c router_benchmark.c \
    $(if $(filter 1,$(CUDA)),eviction_kernel.cu))) $(HARNESS) $(LIBRARY)
	$(call quiet,LINK) $(CC) $(LDFLAGS) -o $@ $(filter %.o,$^) $(LINK_FERRY) $(LDLIBS)

$(BUILD)/ferry-proxy-perf: $(call objects,tests/perf/proxy_perf.c src/backend/ipc.c \
    $(addprefix src/plan/,region_layout.c elastic_limits.c split_capacity.c chunking.c defaults.c topology.c) \
    $(addprefix src/proxy/,proxy.c send_queues.c net_buffers.c nic_selection.c)) $(TRANSPORT_OBJECTS)
	$(call quiet,LINK) $(CC) $(LDFLAGS) -o $@ $^ $(LDLIBS)

# SWEEP_ARGS='--only Kimi --backend host' restricts the sweep.
.PHONY: bench bench-frameworks bench-layer
bench: all
	$(PYTHON) tests/perf/sweep.py $(BUILD)/ferry-perf --out $(BUILD)/sweep.json $(SWEEP_ARGS)
	$(BUILD)/ferry-proxy-perf
	NCCL_SOCKET_IFNAME=lo $(BUILD)/ferry-net-perf
	NCCL_SOCKET_IFNAME=lo $(BUILD)/ferry-net-perf --put 8,8K --put-stream 8K,4M --collnet 8,128K \
	    ferry NCCL_COLLNET_ENABLE=1
	@if $(PYTHON) -c 'import hatchling, torch' 2>/dev/null; then \
	    $(MAKE) --no-print-directory bench-frameworks; \
	else \
	    echo "SKIPPED: timing the frameworks' calls needs: $(PYTHON) -m pip install -r $(PYTHON_REQUIREMENTS)"; \
	fi
	@if $(PYTHON) -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then \
	    $(MAKE) --no-print-directory bench-torch; \
	else \
	    echo "SKIPPED: timing the Python package needs PyTorch and a GPU"; \
	fi

# FRAMEWORK_ARGS='--model Kimi --pattern vLLM' restricts the cases.
bench-frameworks: site
	PYTHONPATH=$(SITE) $(PYTHON) tests/perf/frameworks.py --out $(BUILD)/frameworks.json $(FRAMEWORK_ARGS)

# One rank for each of LAYER_RANKS GPUs. LAYER_ARGS='--model qwen3 --tokens 1 64' restricts the cases.
LAYER_RANKS ?= 1
bench-layer: site
	PYTHONPATH=$(SITE) NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo $(PYTHON) -m torch.distributed.run \
	    --standalone --local-addr 127.0.0.1 --nproc-per-node $(LAYER_RANKS) tests/perf/layer.py $(LAYER_ARGS)

PROGRAMS += $(BUILD)/ferry-net-perf

# NCCL exports its socket table only from the static library, with the version of that release.
NCCL_STATIC ?= $(if $(filter 1,$(CUDA)),$(firstword $(wildcard \
    $(shell $(CC) -print-file-name=libnccl_static.a) $(CUDA_HOME)/lib64/libnccl_static.a)))
ifneq ($(NCCL_STATIC),)
NCCL_MINOR ?= $(shell echo NCCL_MINOR | $(CC) $(CPPFLAGS) -E -P -include nccl.h - | tail -n 1)
NCCL_TABLE := $(if $(filter 26 27,$(NCCL_MINOR)),10,$(if $(filter 28 29,$(NCCL_MINOR)),11,$(if \
    $(filter 30 31 32,$(NCCL_MINOR)),12)))
endif
ifneq ($(NCCL_TABLE),)
$(call objects,tests/perf/net_perf.c): override CPPFLAGS += -DNCCL_SOCKET_TABLE_VERSION=$(NCCL_TABLE)
NCCL_SOCKET_LIBRARIES := $(NCCL_STATIC) -Wl,--wrap=cudaGetDevice -lstdc++
endif

$(BUILD)/ferry-net-perf: $(call objects,$(wildcard tests/perf/net*.c) tests/support/threads.c) | $(LIBRARY)
	$(call quiet,LINK) $(CC) $(LDFLAGS) -o $@ $^ $(RPATH),--disable-new-dtags $(NCCL_SOCKET_LIBRARIES) $(LDLIBS)

$(BUILD)/softroce-dispatch: $(call objects,tests/perf/softroce_dispatch.c) $(HARNESS) $(LIBRARY)
	$(call quiet,LINK) $(CC) $(LDFLAGS) -o $@ $(filter %.o,$^) $(LINK_FERRY) $(LDLIBS)

.PHONY: bench-verbs bench-gin
bench-verbs: $(LIBRARY) $(BUILD)/ferry-net-perf $(BUILD)/softroce-dispatch
	@.ci/install-packages $(VM_PACKAGES) perftest
	SOFTROCE_TIMEOUT=1800 tests/net/softroce-vm tests/net/versus-ib-write-bw $(BUILD)

# NCCL_HOME has include/ and lib/ of NCCL 2.28.7 or later, as PyTorch's nvidia/nccl directory does.
NCCL_HOME ?= /usr
$(call objects,tests/perf/net_device_api.cu): override NVCCFLAGS += -I$(NCCL_HOME)/include \
    --expt-relaxed-constexpr -Xcompiler -Wno-missing-field-initializers,-Wno-unused-parameter

$(BUILD)/ferry-gin-perf: $(call objects,$(addprefix tests/perf/net_,device_api.cu nodes.c groups.c \
    measure.c memory.c plugin.c) tests/support/threads.c)
	$(call quiet,LINK) $(CXX) $(LDFLAGS) -o $@ $^ $(LDLIBS)

bench-gin: $(LIBRARY) $(BUILD)/ferry-reload.so $(BUILD)/ferry-gin-perf
	NCCL_NET_PLUGIN=$(abspath $(LIBRARY)) $(BUILD)/ferry-gin-perf \
	    $(firstword $(wildcard $(addprefix $(NCCL_HOME)/,lib/libnccl.so.2 lib/*/libnccl.so.2)))
