/* A batch's shape, and the layout of its route table. */
#pragma once
#include "kernels/common/params.h"

/* `route` must be within the limits of ferry.h. Its capacity is left out. */
struct shape compute_shape(const ferryRoute_t *route, uint32_t rank_count);

/* Of the histogram; see kernels/common/route.h. */
uint32_t compute_bin_count(const struct shape *shape, bool counts_experts, uint32_t node_bin_count);

/* Never 0. `nonce` identifies the group. */
uint32_t compute_route_fingerprint(const struct shape *shape, uint32_t nonce);

struct route_table_layout {
    struct route_table table;
    struct internode_table internode;
    size_t bytes;
};

/* For a table at `memory`, which may be NULL. Reads the shape, the bins and the group's part. */
struct route_table_layout compute_route_table_layout(const struct kernel_params *params,
                                                     void *memory);
