/* The arguments of a backend's data primitives.
 *
 * Rows move in two patterns: one source to several destinations (dispatch), and several sources
 * summed into one destination (combine). Both have an operand for each top-k position k, which lane
 * k holds. An operand whose ptr is NULL is skipped; if it starts a partial sum, the next one does.
 */
#pragma once
#include "portable.h"

struct operand {
    char *ptr;
    uint32_t bytes; /* for stores */
    /* For reductions, which take their inputs in order of dst_rank, then of top-k position. */
    uint32_t dst_rank, starts_partial_sum;
    float weight;
};

HOST_DEVICE_INLINE struct operand make_store_operand(char *dst_ptr, uint32_t bytes) {
    struct operand operand = {dst_ptr, bytes, 0, 0, 0};
    return operand;
}

HOST_DEVICE_INLINE struct operand make_reduce_operand(const char *src_ptr, uint32_t dst_rank,
                                                      bool starts_partial_sum, float weight) {
    struct operand operand = {(char *)src_ptr, 0, dst_rank, starts_partial_sum, weight};
    return operand;
}

/* Rows that are used once should not evict those that will be used again. */
enum cache_hint { USED_ONCE, USED_AGAIN };

/* A partial sum is round(fmaf(weight, x, partial sum) from +0), and the result is
 * round(biases + partial sums, from +0). In an internode reduction each node's partial sums are
 * first added and rounded, and dst_rank is node * MAX_LOCAL_RANKS + local rank. */
enum reduce_kind {
    REDUCE_PLAIN,    /* every operand is a complete partial sum */
    REDUCE_WEIGHTED, /* the operands form partial sums */
    REDUCE_PARTIAL,  /* round(fmaf(weight, x, sum) from the biases' sum), in top-k order alone */
};

/* The minimum size of a warp's staging buffer. */
enum { MIN_STAGING_BYTES = 9216 };
