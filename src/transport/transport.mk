# The transport, and the RMA and CollNet layers above it.

# 1 if the compiler finds a header.
has_header = $(shell $(CC) $(CPPFLAGS) -E -include $(1) -x c /dev/null >/dev/null 2>&1 && echo 1 || echo 0)

ifndef VERBS
VERBS := $(call has_header,infiniband/verbs.h)
endif
override CPPFLAGS += -DFERRY_VERBS=$(VERBS)
BUILD_PACKAGES += libibverbs-dev

TRANSPORT_SOURCES := $(wildcard src/transport/*.c src/transport/tcp/*.c)
ifeq ($(VERBS),1)
TRANSPORT_SOURCES += $(wildcard src/transport/verbs/*.c)
else
# Printed only after the library is linked, since `make run` may first install the header.
$(LIBRARY): NOTICE := Built without infiniband/verbs.h (libibverbs-dev): TCP only, no RDMA.
endif
RMA_COLLNET_SOURCES := $(wildcard src/rma/*.c src/collnet/*.c)
LIBRARY_SOURCES += $(TRANSPORT_SOURCES) $(RMA_COLLNET_SOURCES)

# These loops are written to be vectorised.
$(call objects,src/collnet/reduce.c): override CFLAGS += -O3 -fno-trapping-math -fno-math-errno

# The library exports none of this, so programs that use the internals link these objects.
TRANSPORT_OBJECTS := $(call objects,$(TRANSPORT_SOURCES) $(wildcard src/util/*.c))
