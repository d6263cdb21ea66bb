/* Memory registration common to both backends, and an ordered copy. */
#include <stdlib.h>
#include <sys/mman.h>

#include "ops.h"

ferryResult_t check_memory_range(const struct net_memory *memory) {
    if (memory->bytes && (!memory->base || memory->bytes > UINTPTR_MAX - (uintptr_t)memory->base))
        return FAIL(ferryInvalidArgument, "cannot register %zu bytes at %p", memory->bytes,
                    memory->base);
    return ferrySuccess;
}

ferryResult_t net_register_memory(const struct net_nic *nic, const struct net_memory *memory,
                                  struct memory_region **out) {
    TRY(check_memory_range(memory));
    const struct transport_ops *ops = nic->transport->ops;
    struct memory_region *region = calloc(1, ops->region_size);
    if (!region) return OUT_OF_MEMORY();
    transport_retain(nic->transport);
    region->nic = nic;
    region->memory = *memory;

    ferryResult_t result = ops->register_memory(region);
    if (result == ferrySuccess)
        *out = region;
    else
        net_deregister_memory(region);
    return result;
}

void net_deregister_memory(struct memory_region *region) {
    if (!region) return;
    struct transport *transport = region->nic->transport;
    transport->ops->deregister_memory(region);
    free(region);
    transport_release(transport);
}

struct net_window net_get_window(const struct memory_region *region) {
    return (struct net_window){(uintptr_t)region->memory.base, region->memory.bytes, region->key,
                               region->memory.access};
}

ferryResult_t allocate_registered_pages(const struct net_nic *nic, size_t bytes,
                                        enum net_access access, struct memory_region **out) {
    void *pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return OUT_OF_MEMORY();
    struct net_memory memory = {.base = pages, .bytes = bytes, .access = access};
    ferryResult_t result = net_register_memory(nic, &memory, out);
    if (result != ferrySuccess) munmap(pages, bytes);
    return result;
}

void free_registered_pages(struct memory_region *region) {
    if (!region) return;
    struct net_memory memory = region->memory;
    net_deregister_memory(region);
    munmap(memory.base, memory.bytes);
}

void copy_in_order(void *dst, const void *src, size_t bytes) {
    uint8_t *dst_bytes = dst;
    const uint8_t *src_bytes = src;
    size_t offset = 0;
    for (size_t head_bytes = MIN(bytes, -(uintptr_t)dst % 8); offset < head_bytes; offset++)
        __atomic_store_n(dst_bytes + offset, src_bytes[offset], __ATOMIC_RELEASE);
#pragma GCC unroll 8
    for (size_t word_count = (bytes - offset) / 8; word_count; word_count--, offset += 8) {
        uint64_t word;
        memcpy(&word, src_bytes + offset, 8);
        __atomic_store_n((uint64_t *)(dst_bytes + offset), word, __ATOMIC_RELEASE);
    }
    for (; offset < bytes; offset++)
        __atomic_store_n(dst_bytes + offset, src_bytes[offset], __ATOMIC_RELEASE);
}
