/* The choice between the low-latency and the Simple protocol, and the sizes that follow from it. */
#pragma once
#include "backend/backend.h"

/* A group's input to the choice. */
struct link_model {
    uint32_t gb_per_s; /* of its slowest link; 0 if the group uses only the Simple protocol */
};

/* The most tokens of any rank for which this combine uses the low-latency protocol, or -1 for none.
 * It depends only on values that ranks agree on. */
int compute_max_low_latency_tokens(const struct kernel_params *params, struct link_model link);

/* Selects the protocol of a dispatch or a combine whose chunking is set. */
void select_protocol(struct kernel_params *params, struct link_model link);

/* What a block may take of its SM. */
struct block_limits {
    uint32_t warp_count, smem_bytes;
};

/* For a low-latency launch. max_sm_count is the SMs that this rank can have on its GPU. */
struct block_limits compute_low_latency_limits(const struct kernel_params *params,
                                               const struct device *device, uint32_t max_sm_count);

/* Sets what depends on the number of warps of a low-latency combine. */
void plan_low_latency_combine(struct kernel_params *params);
