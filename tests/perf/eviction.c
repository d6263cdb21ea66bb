/* See eviction.h. */
#include "eviction.h"

#include <sys/param.h>

#include "eviction_kernel.h"
#include "tests/support/report.h"

enum { BYTES_PER_DEVICE = 128 << 20, CACHE_LINE_BYTES = 64 };

struct eviction_buffer eviction_buffer_create(struct rank *rank) {
    int sharing_rank_count = rank->job->gpu_count
                                 ? howmany(rank->rank_count, rank->distinct_gpu_count)
                                 : rank->local_rank_count;
    struct eviction_buffer buffer = {
        .rank = rank,
        .bytes = roundup(BYTES_PER_DEVICE / sharing_rank_count, CACHE_LINE_BYTES),
        .sm_count = rank_get_group_info(rank).sms,
    };
    buffer.words = rank->device->allocate(buffer.bytes, false);
    rank->device->fill(buffer.words, 0, buffer.bytes, rank->stream);
    /* Loads the kernel now: a lazy load could wait for a peer's running kernel. */
    evict_caches(&buffer);
    synchronize_ranks(rank);
    return buffer;
}

void eviction_buffer_destroy(struct eviction_buffer *buffer) {
    if (buffer->words) buffer->rank->device->release(buffer->words, buffer->bytes, false);
}

void evict_caches(const struct eviction_buffer *buffer) {
#if FERRY_CUDA
    if (buffer->rank->job->gpu_count) {
        int error = launch_eviction_kernel(buffer->words, buffer->bytes, buffer->sm_count,
                                           buffer->rank->stream);
        if (error) exit_with_error("cannot launch the eviction kernel: CUDA error %d", error);
        return;
    }
#endif
    const volatile char *memory = (const char *)buffer->words;
    for (size_t offset = 0; offset < buffer->bytes; offset += CACHE_LINE_BYTES)
        (void)memory[offset];
}
