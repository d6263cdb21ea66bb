/* A captured MoE layer, which tests replay before and after their group changes. */
#pragma once
#include "graphs.h"
#include "tests/moe/cases.h"

enum { LAYER_GRAPH_COUNT = 4 };

/* Unsplit and split calls, by rank and by expert, inside and outside the arena. */
struct layer {
    struct batch *batches[LAYER_GRAPH_COUNT];
    graph_t graphs[LAYER_GRAPH_COUNT];
    uint64_t next_seed;
};

/* Adds the arena and the split slots of a layer to `config`. */
ferryConfig_t configure_layer(ferryConfig_t config);

/* Not collective, but every rank must be idle. */
struct layer capture_layer(struct rank *rank);
void destroy_layer(struct layer *layer);

/* Collective among the unmasked ranks. Applies a requested mask, and reads it into
 * rank->rank_nodes. Bit r of `expected_mask` is set if rank r is to be masked. */
void apply_mask(struct rank *rank, uint64_t expected_mask);

/* ferryGroupSetMask, with a bit for each rank. */
ferryResult_t set_mask(struct rank *rank, uint64_t mask);

/* A bit for each rank, from ferryGroupGetMask. */
uint64_t read_mask(const struct rank *rank);

/* Returns when ferryGroupGetMask gives this mask. Not collective. */
void wait_for_mask(const struct rank *rank, uint64_t expected_mask);

/* batch_check for rank->rank_nodes, which may have changed since the batch was created. */
void check_for_current_mask(struct batch *batch, int array_sets);

/* A barrier that includes the masked ranks. */
void wait_for_all_ranks(struct rank *rank);

/* Collective. Replays every graph with new data, and checks the results for rank->rank_nodes. */
void replay_layer(struct layer *layer);
