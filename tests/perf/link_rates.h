/* Measures each link of a group on its own, with dispatches from one rank to one other. */
#pragma once
#include "tests/support/job.h"

/* One direction between two ranks of a node, or from a rank to its forwarder on another node. */
struct link_rate {
    uint16_t src_rank, dst_rank;
    ferryLink_t kind;
    int round; /* in which it is measured; a rank has at most one link in a round */
    double gb_per_s;
};

struct link_list {
    struct link_rate *links; /* by source, then by destination */
    int count;
};

/* The size of each transfer: `row_count` BF16 rows of `hidden` values. */
struct transfer_size {
    int row_count, hidden;
};

/* The arena size that measure_links requires. */
size_t get_link_arena_bytes(const struct rank *rank, struct transfer_size size);

/* Collective; requires rank->group. Every rank gets the same list, and frees `links`. */
struct link_list measure_links(struct rank *rank, struct transfer_size size);
