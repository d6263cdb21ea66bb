# Support code of the tests and the benchmarks.

HARNESS := $(call objects,$(wildcard tests/support/*.c))

# The reference processes gigabytes, all private to a thread, so its loops must be vectorized.
$(call objects,tests/support/reference_math.c tests/support/workload.c): \
    override CFLAGS += -O3 -fno-trapping-math -fno-sanitize=thread
