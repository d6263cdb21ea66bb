/* The wire format and state of the staged path. staged_rma.h describes the protocol. */
#pragma once
#include "copier.h"
#include "mesh.h"
#include "window.h"

enum record_kind { RECORD_PUT, RECORD_GET, RECORD_LAST_RESPONSE };

/* A window, identified by its owner's key, and an offset in it. */
struct record_address {
    uint64_t offset;
    uint32_t key; /* 0 for none */
};

/* The header of a record; a put's payload follows it. Records are aligned to RECORD_BYTES and never
 * wrap around the ring. */
struct staged_record {
    uint32_t kind;
    uint64_t bytes, addend;
    struct record_address target;
    union {
        struct record_address signal;   /* of a put */
        struct record_address response; /* the destination of a get */
    };
};

/* A transfer that waits for ring space. It is split into as many records as necessary. */
struct staged_request {
    struct staged_record record;
    const struct rma_window *source;
    uint64_t source_offset;
    bool is_response; /* a get response, which staged_rma owns and frees */
    /* 0 until fully written; then a put's end position in the ring, or a get's sequence number. */
    uint64_t completion_value;
    STAILQ_ENTRY(staged_request) entry;
};

/* Positions are byte counts that increase monotonically and do not wrap. */
struct staged_ring {
    STAILQ_HEAD(, staged_request) requests;
    uint64_t written, fetched, sent; /* outbound: step 1, end of step 1, step 2 */
    uint64_t parsed, consumed;       /* inbound: steps 3 and 5 */
    uint64_t get_count, response_count;
    bool has_protocol_error; /* later records are ignored */
};

/* The work that remains for a record after the payloads of its batch are written. An action
 * with neither `signal` nor `response` counts a get response that has arrived. */
struct deferred_action {
    int rank;
    uint64_t *signal; /* the signal to add to, or NULL */
    bool on_gpu;
    uint64_t addend;
    struct staged_request *response; /* the get response to enqueue, or NULL */
};

enum { MAX_DEFERRED_ACTIONS = 128 };
enum { OUTBOUND, INBOUND }; /* directions, and indices of the copier's streams */

struct staged_rma {
    struct mesh *mesh;
    const struct rma_windows *windows;
    struct mesh_buffer buffer;
    struct copier copier;
    size_t ring_bytes;
    struct staged_ring *rings;

    int request_count, last_send_rank;
    bool is_fetching;
    uint64_t coalesced_bytes, coalesce_deadline_ns; /* see staged_enqueue_request */

    enum { AWAITING_RECORDS, COPYING_PAYLOADS, WRITING_SIGNALS } stage;
    int last_recv_rank, action_count;
    struct deferred_action actions[MAX_DEFERRED_ACTIONS];
};

/* The start of the registered buffer. The inbound rings and the outbound rings follow. */
struct staged_control {
    uint64_t signals[MAX_DEFERRED_ACTIONS]; /* values of GPU signals, by action index */
    struct {
        uint64_t produced, consumed; /* of the ring from that rank; of the ring to it */
    } ranks[];
};

static inline struct staged_control *get_control_block(const struct staged_rma *staged) {
    return (struct staged_control *)staged->buffer.base;
}

/* A rank's ring to itself has a single copy for both directions. */
static inline char *get_ring_address(const struct staged_rma *staged, int direction, int rank,
                                     uint64_t position) {
    int rank_count = staged->mesh->rank_count;
    size_t index_from_end =
        rank_count - rank + (direction == INBOUND || rank == staged->mesh->rank ? rank_count : 0);
    return staged->buffer.base + staged->buffer.bytes - index_from_end * staged->ring_bytes +
           (position & (staged->ring_bytes - 1));
}

static inline uint64_t get_bytes_before_wrap(const struct staged_rma *staged, uint64_t position) {
    return staged->ring_bytes - (position & (staged->ring_bytes - 1));
}

enum { RECORD_BYTES = 64 };
static_assert(sizeof(struct staged_record) <= RECORD_BYTES, "the header exceeds RECORD_BYTES");

static inline uint64_t get_record_stride(uint64_t payload_bytes) {
    return RECORD_BYTES + roundup(payload_bytes, RECORD_BYTES);
}
