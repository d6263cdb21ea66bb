/* How rows are divided into the chunks of a mailbox ring.
 *
 * A row is 2^slice_count_log2 equal slices, of which the last ones may be empty. Between two ranks,
 * slice s of rank token t is chunk t << slice_count_log2 | s, and lies in slot chunk & slot_mask of
 * their ring. In combine a chunk is the slice alone. In dispatch it is
 * [token metadata] [scales] [payload], and the first two are its header.
 *
 * In an unreduced combine by expert, a chunk has a slice of each of the rank token's rows. A ring
 * that wraps then has topk planes of slots, and row j of a chunk lies in plane j. */
#pragma once
#include "route.h"

enum {
    LINE_BYTES = 128,
    MAX_POLICY_SLICE_LOG2 = 4,
    SEND_BATCH_LOG2 = 2, /* chunks of short rows that share one wait for credit, and one fence */
    MAX_SMALL_BATCH_SLICES = 1024, /* of a batch that is sliced finer than its rows require */
};

/* A source rank's chunk policy is the log2 of its minimum slice count, and one flag.
 *
 * A small batch is sliced finely, so that every warp has work. It also uses the mailbox whatever
 * the destination's path, which saves the wait for that rank's header. That is `eager_send` in the
 * current call, and CHUNK_POLICY_PUSHED if a combine along this route will do it. */
enum { CHUNK_POLICY_SLICE_MASK = 7, CHUNK_POLICY_PUSHED = 8 };

/* A warp adds this flag, which is never sent, to the policy of a forwarded ring (region.h). */
enum { CHUNK_POLICY_FORWARDED = 32 };

struct __attribute__((aligned(16))) token_metadata {
    uint32_t token; /* followed by the token's top-k entries */
};

struct __attribute__((aligned(16))) chunk_layout {
    uint32_t slice_count_log2, slot_mask;
    uint32_t slice_bytes, chunk_bytes;
    union {
        uint32_t scale_bytes;         /* in dispatch */
        uint32_t net_part_count_log2; /* in an unreduced combine: slices in a network chunk */
    };
    uint32_t header_bytes;
    uint32_t max_range_log2; /* chunks of one row that combine may send at once */
    uint32_t net_slot_count_log2;
};

HOST_DEVICE_INLINE struct packed_entry *get_metadata_entries(struct token_metadata *metadata) {
    return (struct packed_entry *)(metadata + 1);
}

HOST_DEVICE_INLINE uint32_t get_metadata_bytes(uint32_t topk) {
    return sizeof(struct token_metadata) + topk * sizeof(struct packed_entry);
}

/* The distance between the rows in a network chunk of an unreduced combine. */
HOST_DEVICE_INLINE uint32_t get_net_row_pitch(const struct chunk_layout *layout,
                                              uint32_t row_bytes) {
    return align_u32(min_u32(layout->slice_bytes << layout->net_part_count_log2, row_bytes),
                     LINE_BYTES);
}

/* Of a chunk or a work item. */
HOST_DEVICE_INLINE uint32_t get_slice_index(const struct chunk_layout *layout, uint32_t chunk) {
    return chunk & ((1u << layout->slice_count_log2) - 1);
}
