/* The arguments of one CollNet collective. */
#pragma once
#include "reduce.h"

struct collective_region;

enum collective_kind { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER };

struct collective_buffer {
    char *data;
    const struct collective_region *region;
};

/* Allgather and reduce-scatter cover [offset, offset + bytes) of an array that has `rank_bytes` for
 * each rank. One buffer holds that whole range, and the other holds this rank's part of it. */
struct collective {
    enum collective_kind kind;
    struct reduction reduction;
    size_t bytes, offset, rank_bytes;
    struct collective_buffer input, output;
};
