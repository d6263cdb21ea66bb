/* Lifecycle and progress loop of the staged path. staged_rma.h describes the protocol. */
#include "staged_rma.h"

#include <stdlib.h>

#include "staged_rma_recv.h"
#include "staged_rma_send.h"

enum {
    TOTAL_RING_BYTES = 8 << 20, /* for all peers, in each direction */
    MIN_RING_BYTES = 64 << 10,
    MAX_RING_BYTES = 4 << 20,
};

ferryResult_t staged_open(struct staged_rma *staged, struct mesh *mesh,
                          const struct rma_windows *windows) {
    staged->mesh = mesh;
    staged->windows = windows;
    staged->ring_bytes = MAX_RING_BYTES;
    while (staged->ring_bytes > MIN_RING_BYTES &&
           staged->ring_bytes * mesh->rank_count > TOTAL_RING_BYTES)
        staged->ring_bytes /= 2;
    staged->rings = calloc(mesh->rank_count, sizeof *staged->rings);
    for (int rank = 0; staged->rings && rank < mesh->rank_count; rank++)
        STAILQ_INIT(&staged->rings[rank].requests);
    size_t control_bytes = sizeof(struct staged_control) +
                           mesh->rank_count * sizeof get_control_block(staged)->ranks[0];
    return mesh_buffer_open(mesh, staged->rings ? ferrySuccess : OUT_OF_MEMORY(),
                            roundup(control_bytes, MIN_RING_BYTES) +
                                staged->ring_bytes * 2 * mesh->rank_count,
                            &staged->buffer);
}

void staged_close(struct staged_rma *staged) {
    copier_close(&staged->copier);
    staged_clear_actions(staged);
    for (int rank = 0; staged->request_count; rank++) staged_discard_requests(staged, rank);
    mesh_buffer_close(&staged->buffer);
    free(staged->rings);
}

ferryResult_t staged_attach_memory(struct staged_rma *staged, const struct net_memory *memory) {
    if (!memory->is_on_gpu || !memory->bytes) return ferrySuccess;
    return copier_attach_memory(&staged->copier, memory->base, staged->buffer.base,
                                staged->buffer.bytes);
}

static void pop_copier_context(struct staged_rma *staged) {
    ferryResult_t result = copier_pop_context(&staged->copier);
    if (result == ferrySuccess) return;
    staged_clear_actions(staged);
    for (int rank = 0; rank < staged->mesh->rank_count; rank++)
        mesh_fail_peer(staged->mesh, rank, result);
}

/* Copies are enqueued before the network is polled, so that the two overlap. */
bool staged_progress(struct staged_rma *staged) {
    staged_progress_send(staged);
    mesh_post_backlog(staged->mesh);
    mesh_poll(staged->mesh);
    staged_progress_recv(staged, true);
    mesh_post_backlog(staged->mesh);
    pop_copier_context(staged);
    return staged->request_count || staged->is_fetching || staged->stage != AWAITING_RECORDS;
}

void staged_wait_for_copies(struct staged_rma *staged) {
    do {
        copier_synchronize(&staged->copier);
        staged_progress_recv(staged, false);
    } while (staged->stage != AWAITING_RECORDS && !staged->copier.failure);
    mesh_post_backlog(staged->mesh);
    pop_copier_context(staged);
}

void staged_detach_window(struct staged_rma *staged, const struct rma_window *window) {
    staged_wait_for_copies(staged);
    for (int rank = 0; rank < staged->mesh->rank_count; rank++) {
        const struct staged_request *request = STAILQ_FIRST(&staged->rings[rank].requests);
        while (request && request->source != window) request = STAILQ_NEXT(request, entry);
        if (!request) continue;
        mesh_fail_peer(staged->mesh, rank, ferryInvalidUsage);
        staged_discard_requests(staged, rank);
    }
}
