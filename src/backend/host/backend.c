/* The CPU backend: regions are anonymous shared memory, and the calling thread runs the protocol.
 */
#include "backend/backend.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "run.h"
#include "util/log.h"

struct host_state {
    alignas(128) char smem[HOST_SMEM_BYTES];
    struct host_status status;
};

static ferryResult_t open_host(int, void **state, struct device *device,
                               struct host_status **status) {
    struct host_state *host = *state = aligned_alloc(alignof(struct host_state), sizeof *host);
    if (!host)
        return FAIL(ferryOutOfMemory,
                    "cannot allocate %zu bytes of host memory for the CPU backend", sizeof *host);
    host->status = (struct host_status){};
    *status = &host->status;
    *device = get_host_device();
    return ferrySuccess;
}

static ferryResult_t synchronize_device(void *) {
    return ferrySuccess;
}

static bool map_memory(struct mapping *mapping, int flags, int descriptor) {
    char *base = mmap(mapping->base, mapping->bytes, PROT_READ | PROT_WRITE,
                      flags | (mapping->is_released ? MAP_FIXED : 0), descriptor, 0);
    if (base == MAP_FAILED) return false;
    mapping->base = base;
    mapping->is_released = false;
    return true;
}

static void release_memory(struct mapping *mapping) {
    if (mmap(mapping->base, mapping->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
             0) == MAP_FAILED)
        log_warn("cannot release %zu bytes of memory: %m", mapping->bytes);
    mapping->is_released = true;
}

static void set_completion_counter(void *, uint32_t *) {}

static ferryResult_t import_region(void *, int descriptor, struct mapping *mapping) {
    if (map_memory(mapping, MAP_SHARED, descriptor)) return ferrySuccess;
    return FAIL(ferryOutOfMemory, "cannot map %zu bytes of shared memory: %m", mapping->bytes);
}

static ferryResult_t allocate_pinned_memory(void *, struct mapping *mapping) {
    if (map_memory(mapping, MAP_PRIVATE | MAP_ANONYMOUS, -1)) return ferrySuccess;
    return FAIL(ferryOutOfMemory, "cannot map %zu bytes of memory: %m", mapping->bytes);
}

/* A new memfd is zero-filled. */
static ferryResult_t create_region(void *state, size_t, struct mapping *mapping, int *descriptor) {
    if (!descriptor) return allocate_pinned_memory(state, mapping);
    *descriptor = memfd_create("ferry", MFD_CLOEXEC);
    if (*descriptor < 0 || ftruncate(*descriptor, mapping->bytes))
        return FAIL(ferrySystemError, "cannot create %zu bytes of shared memory: %m",
                    mapping->bytes);
    return import_region(state, *descriptor, mapping);
}

static ferryResult_t allocate_rdma_memory(void *state, struct mapping *mapping, int *) {
    return allocate_pinned_memory(state, mapping);
}

static ferryResult_t copy_words(void *, void *dst_ptr, const void *src_ptr, size_t byte_count) {
    for (size_t i = 0; i < byte_count / sizeof(uint64_t); i++)
        ((uint64_t *)dst_ptr)[i] = __atomic_load_n((const uint64_t *)src_ptr + i, __ATOMIC_RELAXED);
    return ferrySuccess;
}

static ferryResult_t enable_peer_access(void *, const struct mapping *) {
    return ferrySuccess;
}

static void unmap_memory(const struct mapping *mapping) {
    munmap(mapping->base, mapping->bytes);
}

static ferryResult_t get_link_type(void *, const struct device *, ferryLink_t *link) {
    *link = ferryLinkSharedMemory;
    return ferrySuccess;
}

static ferryResult_t get_capture_id(void *, ferryStream_t, uint64_t *capture) {
    *capture = 0;
    return ferrySuccess;
}

static ferryResult_t run_request(void *state, struct request *request, uint64_t) {
    char *smem_base = ((struct host_state *)state)->smem;
    request->is_launched = request->launch_count;
    if (request->router.block_count) run_host_router(&request->router, smem_base);
    for (int i = 0; i < request->launch_count; i++)
        run_host_launch(&request->launches[i], smem_base);
    return ferrySuccess;
}

static ferryStream_t get_internal_stream(void *) {
    return nullptr;
}

static ferryResult_t add_stream(void *, ferryStream_t) {
    return ferrySuccess;
}

static void remove_stream(void *, ferryStream_t) {}

static ferryResult_t query_current_device(struct device *device) {
    *device = get_host_device();
    return ferrySuccess;
}

static ferryResult_t run_router(const struct device *, const struct request *request) {
    char *smem_base = malloc(request->router.smem_bytes);
    if (!smem_base)
        return FAIL(ferryOutOfMemory, "cannot allocate %u bytes of host memory for the router",
                    request->router.smem_bytes);
    run_host_router(&request->router, smem_base);
    free(smem_base);
    return ferrySuccess;
}

const struct backend host_backend = {
    .is_synchronous = true,
    .open = open_host,
    .synchronize_device = synchronize_device,
    .close = free,
    .create_region = create_region,
    .import_region = import_region,
    .enable_peer_access = enable_peer_access,
    .unmap = unmap_memory,
    .release_memory = release_memory,
    .set_completion_counter = set_completion_counter,
    .allocate_rdma_memory = allocate_rdma_memory,
    .allocate_pinned = allocate_pinned_memory,
    .free_pinned = unmap_memory,
    .copy = copy_words,
    .get_link = get_link_type,
    .get_capture_id = get_capture_id,
    .submit = run_request,
    .get_internal_stream = get_internal_stream,
    .add_stream = add_stream,
    .remove_stream = remove_stream,
    .query_current_device = query_current_device,
    .submit_router = run_router,
};
