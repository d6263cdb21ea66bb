/* The memory that a group's split limits reserve, and the batches that fit it. */
#pragma once
#include "topology.h"

/* Of one buffer set, as lower bounds that are the same on every rank. */
struct split_capacity {
    size_t slot_count;                   /* of a ring that holds a whole batch */
    size_t ring_bytes;                   /* of such a mailbox ring */
    size_t expanded_bytes;               /* for a row per top-k entry */
    size_t input_bytes;                  /* for the biases and weights of one combine */
    size_t net_ring_bytes, packed_bytes; /* see struct net_buffer_sets */
    bool crosses_network;
    bool is_compact; /* see kernels/common/region.h */
};

struct split_capacity compute_split_capacity(const ferryConfig_t *config,
                                             const struct topology *topology);

uint64_t compute_split_slot_count(const ferryConfig_t *config);

/* Of a ring that holds a whole batch, on a node of local_rank_count ranks. */
size_t compute_split_mailbox_bytes(const ferryConfig_t *config, size_t local_rank_count,
                                   bool is_compact);

/* Whether a token's rows fit one network chunk. */
bool fits_net_chunk(const ferryConfig_t *config);

/* See ferryGroupGetSplitTokens. */
uint32_t compute_max_split_tokens(const ferryConfig_t *config,
                                  const struct split_capacity *capacity, int topk,
                                  size_t row_bytes);

/* The bytes for the saved inputs of one split call. */
size_t compute_split_input_stride(const ferryConfig_t *config,
                                  const struct split_capacity *capacity);
