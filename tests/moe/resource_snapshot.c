/* Reads a process's resource usage from /proc and from the intercepted imports. */
#include "resource_snapshot.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels.h"
#include "tests/support/directory.h"

/* On a GPU the library's imports are also the CUDA runtime's, which caches allocations. */
void begin_resource_tracking(struct rank *rank) {
    if (!is_on_gpu(rank)) intercept_imports();
    rank_barrier(rank);
}

static int64_t get_resident_bytes(void) {
    char line[128];
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file || !fgets(line, sizeof line, file))
        exit_with_error("cannot read /proc/self/statm: %m");
    fclose(file);
    return strtoll(line + strcspn(line, " "), nullptr, 10) * sysconf(_SC_PAGESIZE);
}

/* A joined thread stays listed briefly, and is indistinguishable from a leaked one. */
static int64_t count_threads(int64_t expected) {
    enum { MAX_RETRIES = 2000 };
    for (int retry_count = 0;; retry_count++, usleep(1000)) {
        int64_t thread_count = count_directory_entries("/proc/self/task");
        if (thread_count <= expected || retry_count == MAX_RETRIES) return thread_count;
    }
}

/* One rank counts for each process; the other ranks' snapshots are zero. */
static struct resource_snapshot collect_snapshot(struct rank *rank, int64_t thread_count) {
    struct resource_snapshot snapshot = {};
    rank_barrier(rank);
    if (rank->job->use_processes || !rank->id)
        snapshot = (struct resource_snapshot){get_allocation_counts(),
                                              count_directory_entries("/proc/self/fd"),
                                              count_threads(thread_count), get_resident_bytes(),
                                              is_on_gpu(rank) ? get_free_gpu_bytes() : 0};
    rank_barrier(rank);
    return snapshot;
}

struct resource_snapshot take_resource_snapshot(struct rank *rank) {
    return collect_snapshot(rank, INT64_MAX);
}

static void expect_same(const char *resource_name, int64_t before, int64_t after) {
    if (after != before)
        report_failure("the count of %s changed from %" PRId64 " to %" PRId64, resource_name,
                       before, after);
}

struct resource_snapshot expect_no_leak(struct rank *rank, const struct resource_snapshot *before) {
    struct resource_snapshot after = collect_snapshot(rank, before->thread_count);
    expect_same("heap blocks", before->library.heap_blocks, after.library.heap_blocks);
    expect_same("mapped bytes", before->library.mapped_bytes, after.library.mapped_bytes);
    expect_same("verbs objects", before->library.verbs_objects, after.library.verbs_objects);
    expect_same("descriptors", before->descriptor_count, after.descriptor_count);
    if (after.thread_count > before->thread_count)
        expect_same("threads", before->thread_count, after.thread_count);
    return after;
}
