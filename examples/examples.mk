# The example links NCCL and the CUDA runtime as an application would.

NCCL_HEADER := $(wildcard $(addsuffix /include/nccl.h,$(NCCL_HOME) $(CUDA_HOME) /usr))

ifeq ($(CUDA)$(if $(NCCL_HEADER),1),11)
PROGRAMS += $(BUILD)/example-round-trip

$(call objects,examples/round_trip.c): override CPPFLAGS += -isystem $(dir $(firstword $(NCCL_HEADER)))

$(BUILD)/example-round-trip: $(call objects,examples/round_trip.c) $(LIBRARY)
	$(call quiet,LINK) $(CC) $(LDFLAGS) -o $@ $< $(LINK_FERRY) -L$(dir $(firstword $(NCCL_HEADER)))../lib -lnccl $(LDLIBS)
endif
