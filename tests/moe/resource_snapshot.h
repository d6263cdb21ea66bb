/* Resource usage of a process, for leak detection. All calls are collective, and require that no
 * group exists. */
#pragma once
#include "fault_injection.h"
#include "fixture.h"

struct resource_snapshot {
    struct allocation_counts library; /* counted on the host backend only */
    int64_t descriptor_count, thread_count;
    int64_t resident_bytes, free_gpu_bytes;
};

/* Call this before the ranks create their first group. */
void begin_resource_tracking(struct rank *rank);

struct resource_snapshot take_resource_snapshot(struct rank *rank);

/* Reports each count that differs from `before`, and returns the new snapshot. */
struct resource_snapshot expect_no_leak(struct rank *rank, const struct resource_snapshot *before);
