/* The call header: the first message of every call, from each rank to all ranks of its node. */
#pragma once
#include "region.h"

enum operation { OP_COUNT, OP_DISPATCH, OP_COMBINE, OP_BARRIER, OP_APPLY_WEIGHTS, OPERATION_COUNT };

/* How a destination rank receives rows in dispatch, or provides them in combine. */
enum transfer_path {
    PATH_MAILBOX,
    PATH_DIRECT_ROWS, /* the rows are in the arena, but the auxiliary arrays use the mailbox */
    PATH_DIRECT,
};

enum combine_flag { COMBINE_SINGLE_REDUCTION = 1, COMBINE_WAITS_FOR_ROWS = 2 };

struct call_header {
    /* Ranks must agree on these; src/group/errors.c names them. */
    uint32_t op, hidden, data_type, quantize, scale_bytes, topk, expert_count, layout, strided,
        alignment, weighting, sum_weights, combine_flags, max_tokens, route_id;

    uint32_t batch; /* of a split call, by which its finish launch recognises its send launch */
    uint32_t token_count, capacity, block_count;
    uint32_t chunk_policy, eager_send;
    uint32_t in_band_policy; /* of a dispatch that is sent in-band; otherwise 0 */
    uint32_t path;
    /* In the sender's region, in units of REGION_OFFSET_UNIT bytes; 0 for none. */
    uint32_t rows_offset, scales_offset, indices_offset, weights_offset, sources_offset;
    uint32_t index_type;
};

enum {
    HEADER_WORDS = sizeof(struct call_header) / sizeof(uint32_t),
    HEADER_ROUTE_WORD = offsetof(struct call_header, route_id) / sizeof(uint32_t),
    HEADER_AGREED_WORDS = HEADER_ROUTE_WORD + 1,
    REGION_OFFSET_UNIT = 16,
};

static_assert(sizeof(struct call_header) <= MAX_HEADER_WORDS * sizeof(uint32_t),
              "a peer_control_block must have a flag for each word of the header");

HOST_DEVICE_INLINE uint32_t get_header_word(const struct call_header *header, uint32_t word) {
    return ((const uint32_t *)header)[word];
}
