/* Lifecycle and argument checks of CollNet groups, regions and requests. steps.c moves the data. */
#include "collectives.h"

#include <stdlib.h>

#include "steps.h"
#include "util/check.h"

static ferryResult_t allocate_buffers(struct collnet *collnet) {
    int rank_count = collnet->mesh->rank_count;
    collnet->sequence_numbers =
        calloc((size_t)MAX_STEPS_IN_FLIGHT * rank_count, sizeof *collnet->sequence_numbers);
    collnet->reduce_inputs = calloc(rank_count, sizeof *collnet->reduce_inputs);
    return mesh_buffer_open(collnet->mesh,
                            collnet->sequence_numbers && collnet->reduce_inputs ? ferrySuccess
                                                                                : OUT_OF_MEMORY(),
                            plan_step_buffers(collnet), &collnet->buffer);
}

ferryResult_t collnet_open_group(struct mesh *mesh, struct collnet **collnet_out) {
    struct collnet *collnet = calloc(1, sizeof *collnet);
    if (!collnet) {
        mesh_close(mesh);
        return OUT_OF_MEMORY();
    }
    collnet->mesh = mesh;
    TAILQ_INIT(&collnet->requests);
    ferryResult_t result = allocate_buffers(collnet);
    if (result != ferrySuccess) {
        collnet_close_group(collnet);
        return result;
    }
    log_info("CollNet: rank %d of %d on %s", mesh->rank, mesh->rank_count, mesh->nic->name);
    *collnet_out = collnet;
    return ferrySuccess;
}

void collnet_close_group(struct collnet *collnet) {
    mesh_close(collnet->mesh);
    mesh_buffer_close(&collnet->buffer);
    for (struct collective_request *request = TAILQ_FIRST(&collnet->requests), *next; request;
         request = next) {
        next = TAILQ_NEXT(request, entry);
        free(request);
    }
    free(collnet->sequence_numbers);
    free(collnet->reduce_inputs);
    free(collnet);
}

/* Closing every connection notifies the other ranks, which would otherwise wait indefinitely. */
static void set_fatal_error(struct collnet *collnet, ferryResult_t result) {
    if (!collnet->failure) collnet->failure = result;
    for (int rank = 0; collnet->failure && rank < collnet->mesh->rank_count; rank++)
        mesh_fail_peer(collnet->mesh, rank, collnet->failure);
}

ferryResult_t collnet_register_region(struct collnet *collnet, struct net_memory memory,
                                      struct collective_region **region_out) {
    struct collective_region *region = calloc(1, sizeof *region);
    if (!region) return OUT_OF_MEMORY();
    memory.access = memory.is_on_gpu ? NET_TARGET : NET_SOURCE_ONLY;
    ferryResult_t result = net_register_memory(collnet->mesh->nic, &memory, &region->net);
    if (result != ferrySuccess) {
        free(region);
        return result;
    }
    region->window = net_get_window(region->net);
    *region_out = region;
    return ferrySuccess;
}

static bool is_in_use(const struct collnet *collnet, const struct collective_region *region) {
    for (const struct collective_request *request = TAILQ_FIRST(&collnet->requests); request;
         request = TAILQ_NEXT(request, entry))
        if (request->completed_bytes < request->args.bytes &&
            (request->args.input.region == region || request->args.output.region == region))
            return true;
    return false;
}

/* NCCL aborts by deregistering memory that is in use, so that logs no warning. */
void collnet_deregister_region(struct collnet *collnet, struct collective_region *region) {
    pthread_mutex_lock(&collnet->mesh->lock);
    if (is_in_use(collnet, region)) {
        if (!collnet->failure) log_info("CollNet: aborting: a region in use was deregistered");
        set_fatal_error(collnet, ferryInvalidUsage);
    }
    pthread_mutex_unlock(&collnet->mesh->lock);
    net_deregister_memory(region->net);
    free(region);
}

static ferryResult_t check_buffer(const char *name, struct collective_buffer buffer, size_t bytes,
                                  size_t alignment) {
    if (!bytes) return ferrySuccess;
    REQUIRE(buffer.region && region_contains(buffer.region->net, (uintptr_t)buffer.data, bytes),
            "the %s, %zu bytes at %p, is not inside the registered memory", name, bytes,
            (void *)buffer.data);
    REQUIRE((uintptr_t)buffer.data % alignment == 0,
            "the %s at %p is not aligned to its element size of %zu bytes", name,
            (void *)buffer.data, alignment);
    return ferrySuccess;
}

static ferryResult_t check_collective(const struct mesh *mesh, const struct collective *args) {
    size_t element_bytes = 1, local_bytes = args->bytes, total_bytes;
    if (args->kind != ALL_GATHER) {
        element_bytes = get_reduction_element_bytes(args->reduction);
        REQUIRE(element_bytes, "the reduction with dataType=%d and redOp=%d is not supported",
                args->reduction.type, args->reduction.operation);
        REQUIRE((args->bytes | args->offset | args->rank_bytes) % element_bytes == 0,
                "bytes=%zu, offset=%zu and bytesPerRank=%zu must be multiples of the element "
                "size, %zu",
                args->bytes, args->offset, args->rank_bytes, element_bytes);
    }
    if (args->kind != ALL_REDUCE) {
        REQUIRE(!__builtin_mul_overflow(args->rank_bytes, mesh->rank_count, &total_bytes) &&
                    is_range_inside(args->offset, args->bytes, 0, total_bytes),
                "%zu bytes at offset %zu lie outside %d shards of %zu bytes", args->bytes,
                args->offset, mesh->rank_count, args->rank_bytes);
        struct byte_range range = get_rank_range(args, mesh->rank, 0, args->bytes);
        local_bytes = range.end - range.begin;
    }
    TRY(check_buffer("input", args->input, args->kind == ALL_GATHER ? local_bytes : args->bytes,
                     element_bytes));
    return check_buffer("output", args->output,
                        args->kind == REDUCE_SCATTER ? local_bytes : args->bytes, element_bytes);
}

ferryResult_t collnet_start_collective(struct collnet *collnet, const struct collective *collective,
                                       struct collective_request **request_out) {
    *request_out = nullptr;
    TRY(check_collective(collnet->mesh, collective));
    struct collective_request *request = malloc(sizeof *request);
    if (!request) return OUT_OF_MEMORY();
    *request = (struct collective_request){.collnet = collnet, .args = *collective};
    pthread_mutex_lock(&collnet->mesh->lock);
    TAILQ_INSERT_TAIL(&collnet->requests, request, entry);
    if (!collnet->failure) set_fatal_error(collnet, advance_steps(collnet));
    ferryResult_t result = collnet->failure;
    pthread_mutex_unlock(&collnet->mesh->lock);
    if (result == ferrySuccess) *request_out = request;
    return result;
}

ferryResult_t collnet_test_request(struct collective_request *request, bool *done, size_t *bytes) {
    struct collnet *collnet = request->collnet;
    *bytes = request->args.bytes;
    pthread_mutex_lock(&collnet->mesh->lock);
    if (!collnet->failure && request->completed_bytes < *bytes) {
        mesh_poll(collnet->mesh);
        set_fatal_error(collnet, advance_steps(collnet));
    }
    *done = request->completed_bytes == *bytes;
    ferryResult_t result = *done ? ferrySuccess : collnet->failure;
    if (*done) {
        TAILQ_REMOVE(&collnet->requests, request, entry);
        free(request);
    }
    pthread_mutex_unlock(&collnet->mesh->lock);
    return result;
}
