/* The send side of the staged path: steps 1 and 2 of the protocol in staged_rma.h. */
#include "staged_rma_send.h"

#include <stdlib.h>

enum { FETCH_BATCH_BYTES = 1 << 20 }; /* the next batch is fetched while this one is sent */

static uint64_t load_peer_consumed(const struct staged_rma *staged, int rank) {
    return read_signal(&get_control_block(staged)->ranks[rank].consumed);
}

/* A request to a ring that has unconsumed records is probably part of a burst. It waits for the
 * next request for about as long as sending it alone would take. */
void staged_enqueue_request(struct staged_rma *staged, int rank, struct staged_request *request) {
    enum {
        COALESCE_NS = 5000,
        MAX_COALESCE_BYTES = 256 << 10,
        MIN_REQUEST_COST_BYTES = MAX_COALESCE_BYTES / 64
    };
    struct staged_ring *ring = &staged->rings[rank];
    if (!staged->request_count) staged->coalesced_bytes = 0;
    staged->coalesced_bytes +=
        MIN(MAX(request->record.bytes, MIN_REQUEST_COST_BYTES), MAX_COALESCE_BYTES);
    bool should_coalesce = (!staged->request_count || staged->coalesce_deadline_ns) &&
                           staged->coalesced_bytes < MAX_COALESCE_BYTES &&
                           ring->written != load_peer_consumed(staged, rank);
    staged->coalesce_deadline_ns = should_coalesce ? get_time_ns() + COALESCE_NS : 0;
    STAILQ_INSERT_TAIL(&ring->requests, request, entry);
    staged->request_count++;
}

static void pop_request(struct staged_rma *staged, struct staged_ring *ring) {
    struct staged_request *request = STAILQ_FIRST(&ring->requests);
    STAILQ_REMOVE_HEAD(&ring->requests, entry);
    staged->request_count--;
    if (request->is_response) free(request);
}

void staged_discard_requests(struct staged_rma *staged, int rank) {
    struct staged_ring *ring = &staged->rings[rank];
    while (!STAILQ_EMPTY(&ring->requests)) pop_request(staged, ring);
}

bool staged_is_request_done(const struct staged_rma *staged, int rank,
                            const struct staged_request *request) {
    return request->completion_value &&
           request->completion_value <= (request->record.kind == RECORD_GET
                                             ? staged->rings[rank].response_count
                                             : load_peer_consumed(staged, rank));
}

/* Step 1. Writes as much of the oldest request as fits in `free_bytes`, and returns the ring space
 * used. */
static uint64_t write_record(struct staged_rma *staged, int rank, uint64_t free_bytes) {
    struct staged_ring *ring = &staged->rings[rank];
    struct staged_request *request = STAILQ_FIRST(&ring->requests);
    struct staged_record record = request->record;
    uint64_t remaining_bytes = record.kind == RECORD_GET ? 0 : record.bytes;
    uint64_t bytes = MIN(remaining_bytes, free_bytes - RECORD_BYTES);
    if (bytes < remaining_bytes)
        record =
            (struct staged_record){.kind = RECORD_PUT, .bytes = bytes, .target = record.target};
    char *address = get_ring_address(staged, OUTBOUND, rank, ring->written);
    memcpy(address, &record, sizeof record);
    if (bytes)
        copy_to_staging(&staged->copier.streams[OUTBOUND], address + RECORD_BYTES,
                        (char *)request->source->memory.base + request->source_offset, bytes,
                        request->source->memory.is_on_gpu);
    ring->written += get_record_stride(bytes);
    request->record.bytes -= bytes;
    request->record.target.offset += bytes;
    request->source_offset += bytes;
    if (bytes == remaining_bytes) {
        request->completion_value = record.kind == RECORD_GET ? ++ring->get_count : ring->written;
        pop_request(staged, ring);
    }
    return get_record_stride(bytes);
}

/* The first peer rotates round-robin. */
static void fetch_batch(struct staged_rma *staged) {
    uint64_t budget_bytes = FETCH_BATCH_BYTES + RECORD_BYTES;
    for (int i = 0; i < staged->mesh->rank_count && staged->request_count && budget_bytes; i++) {
        int rank = staged->last_send_rank = (staged->last_send_rank + 1) % staged->mesh->rank_count;
        struct staged_ring *ring = &staged->rings[rank];
        if (staged->mesh->peers[rank].failure) staged_discard_requests(staged, rank);
        while (!STAILQ_EMPTY(&ring->requests) && budget_bytes) {
            uint64_t used_bytes = ring->written - load_peer_consumed(staged, rank);
            if (used_bytes > staged->ring_bytes - RECORD_BYTES) break;
            uint64_t free_bytes =
                MIN(staged->ring_bytes - used_bytes, get_bytes_before_wrap(staged, ring->written));
            budget_bytes -= write_record(staged, rank, MIN(free_bytes, budget_bytes));
            staged->is_fetching = true;
        }
    }
}

/* Step 2. */
static void send_fetched_records(struct staged_rma *staged, int rank) {
    struct staged_ring *ring = &staged->rings[rank];
    int self_rank = staged->mesh->rank;
    uint64_t *produced = &get_control_block(staged)->ranks[self_rank].produced;
    if (rank == self_rank) *produced = ring->sent = ring->fetched;
    for (uint64_t signalled = ring->sent; ring->sent < ring->fetched;) {
        uint64_t bytes = MIN(ring->fetched - ring->sent, get_bytes_before_wrap(staged, ring->sent));
        struct net_put put =
            make_signal_put(&staged->buffer, rank, produced, signalled, ring->fetched);
        put.source = get_ring_address(staged, OUTBOUND, rank, ring->sent);
        put.bytes = bytes;
        put.region = staged->buffer.region;
        put.offset = get_ring_address(staged, INBOUND, self_rank, ring->sent) - staged->buffer.base;
        ring->sent += bytes;
        if (ring->sent < ring->fetched) put.signal = NET_SIGNAL_NONE;
        mesh_put(staged->mesh, rank, &put);
    }
}

static void finish_fetch(struct staged_rma *staged) {
    if (!staged->is_fetching || !are_copies_done(&staged->copier.streams[OUTBOUND])) return;
    staged->is_fetching = false;
    for (int rank = 0; rank < staged->mesh->rank_count; rank++) {
        staged->rings[rank].fetched = staged->rings[rank].written;
        send_fetched_records(staged, rank);
    }
}

void staged_progress_send(struct staged_rma *staged) {
    finish_fetch(staged);
    if (staged->coalesce_deadline_ns && get_time_ns() > staged->coalesce_deadline_ns)
        staged->coalesce_deadline_ns = 0;
    if (!staged->is_fetching && !staged->coalesce_deadline_ns) {
        fetch_batch(staged);
        finish_fetch(staged);
    }
}
