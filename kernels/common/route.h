/* A batch's shape, and the route table that records where its tokens went.
 *
 * The source rank holds a token, and a destination rank holds one of its experts; combine keeps
 * these names. An entry is one (token, k) element of the indices. A rank token is a token counted
 * once per destination rank: it is sent there once, for all its entries on that rank. */
#pragma once
#include "portable.h"

struct shape {
    uint32_t rank_count, token_count, topk, expert_count;
    uint32_t by_expert, strided, alignment, capacity;
    uint32_t merges_repeats; /* ferryByDistinctExpert */
    uint32_t experts_per_rank;
    uint32_t ranks_with_extra; /* the first so many have one more expert */
    uint32_t rank_count_reciprocal, topk_reciprocal;
    uint32_t experts_per_rank_reciprocal, experts_with_extra_reciprocal;
};

HOST_DEVICE_INLINE uint32_t get_first_expert(const struct shape *shape, uint32_t rank) {
    return rank * shape->experts_per_rank + min_u32(rank, shape->ranks_with_extra);
}

HOST_DEVICE_INLINE uint32_t get_local_expert_count(const struct shape *shape, uint32_t rank) {
    return shape->experts_per_rank + (rank < shape->ranks_with_extra);
}

HOST_DEVICE_INLINE uint32_t get_dst_rank(const struct shape *shape, uint32_t expert) {
    uint32_t rank_if_extra = divide_by_reciprocal(expert, shape->experts_with_extra_reciprocal);
    return rank_if_extra < shape->ranks_with_extra
               ? rank_if_extra
               : divide_by_reciprocal(expert - shape->ranks_with_extra,
                                      shape->experts_per_rank_reciprocal);
}

/* A segment is the contiguous output rows of one local expert, or of one source rank. */
HOST_DEVICE_INLINE uint32_t get_segment_count(const struct shape *shape, uint32_t rank) {
    return shape->by_expert ? get_local_expert_count(shape, rank) : shape->rank_count;
}

HOST_DEVICE_INLINE uint64_t get_row_count(const struct shape *shape, uint32_t rank) {
    return (uint64_t)shape->capacity * (shape->strided ? get_segment_count(shape, rank) : 1);
}

enum { INVALID_RANK = 0x1FFF }; /* the dst_rank of an index of -1 */

struct topk_entry {
    uint32_t expert, dst_rank;
    uint32_t rank_entry_count; /* of its token on dst_rank if this is the first there, else 0 */
    uint32_t is_second_entry;  /* by expert; the token is then a multi-entry token on dst_rank */
    /* Among the source's tokens for dst_rank; in a second entry, among its multi-entry tokens. */
    uint32_t rank_token_index;
    uint32_t expert_entry_index; /* among the source's entries for the expert */
    float weight;
};

/* An entry as it is stored and sent. Bit-fields would compile to much slower code. */
struct __attribute__((aligned(16))) packed_entry {
    uint32_t routing, rank_token_index, expert_entry_index;
    float weight;
};

HOST_DEVICE_INLINE struct packed_entry pack_entry(struct topk_entry entry) {
    struct packed_entry packed = {
        .routing = entry.rank_entry_count << 26 | entry.is_second_entry << 25 |
                   entry.dst_rank << 12 | entry.expert,
        .rank_token_index = entry.rank_token_index,
        .expert_entry_index = entry.expert_entry_index,
        .weight = entry.weight,
    };
    return packed;
}

HOST_DEVICE_INLINE struct topk_entry unpack_entry(struct packed_entry packed) {
    struct topk_entry entry = {
        .expert = packed.routing % FERRY_MAX_EXPERTS,
        .dst_rank = packed.routing >> 12 & INVALID_RANK,
        .rank_entry_count = packed.routing >> 26,
        .is_second_entry = packed.routing >> 25 & 1,
        .rank_token_index = packed.rank_token_index,
        .expert_entry_index = packed.expert_entry_index,
        .weight = packed.weight,
    };
    return entry;
}

/* The histogram's bins are: tokens per rank; by expert, multi-entry tokens per rank and entries per
 * expert; in some calls, tokens per node; and last, tokens with an invalid index. */
HOST_DEVICE_INLINE uint32_t get_multi_entry_bin(const struct shape *shape, uint32_t dst_rank) {
    return shape->rank_count + dst_rank;
}

HOST_DEVICE_INLINE uint32_t get_expert_bin(const struct shape *shape, uint32_t expert) {
    return 2 * shape->rank_count + expert;
}

/* A bucket is the expert or the rank within which a source's rows are indexed. An entry's row is
 * its index in the bucket plus the source's base row there. */
HOST_DEVICE_INLINE uint32_t get_bucket(const struct shape *shape, struct topk_entry entry) {
    return shape->by_expert ? entry.expert : entry.dst_rank;
}

HOST_DEVICE_INLINE uint32_t get_bucket_count(const struct shape *shape) {
    return shape->by_expert ? shape->expert_count : shape->rank_count;
}

HOST_DEVICE_INLINE uint32_t get_index_in_bucket(const struct shape *shape,
                                                struct topk_entry entry) {
    return shape->by_expert ? entry.expert_entry_index : entry.rank_token_index;
}

/* What a destination rank receives from one source rank. */
struct __attribute__((aligned(16))) recv_summary {
    uint32_t rank_token_count, multi_entry_token_count;
    uint32_t first_index;                   /* of a row by rank; of a receive record by expert */
    uint32_t src_token_count, chunk_policy; /* as in the source's header */
};

/* By expert, a destination keeps a receive record of 1 + topk of these for each rank token: the
 * token's index, then the row of each entry, or -1 for those on other ranks. A source's multi-entry
 * tokens have a second record, after its first ones. As each has two rows or more, the records are
 * still no more than the rows; where repeated entries share a row, they can be twice as many. */
struct __attribute__((aligned(8))) recv_entry {
    int32_t row;
    float weight;
};

struct __attribute__((aligned(16))) route_header {
    uint32_t fingerprint; /* of group and shape, so that no other table is followed */
    uint32_t id;          /* of the dispatch that wrote it; the same on every rank */
    uint64_t overflow;    /* of that dispatch, or 0 */
};

struct route_table {
    struct route_header *header;
    struct recv_summary *recv_summaries; /* [source rank] */
    uint32_t *sent_counts;               /* [bin] */
    uint32_t *base_rows;                 /* [served source, bucket on this node] */
    struct packed_entry *entries;        /* [token, topk] */
    struct recv_entry *recv_records;     /* [record, 1 + topk] */
};

HOST_DEVICE_INLINE struct recv_entry *get_recv_record(const struct route_table *table,
                                                      const struct shape *shape, uint32_t record) {
    return table->recv_records + (uint64_t)record * (1 + shape->topk);
}
