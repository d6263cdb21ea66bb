/* Expert placements for workloads, and the reference's choice of a replica. */
#pragma once
#include "routing_plan.h"

/* Call after any change to placement->slot_experts. */
void index_placement(struct placement *placement, int slot_count);

/* Word `index` of the placement's table, as ferry.h defines it. */
uint32_t get_placement_word(const struct placement *placement, int index);

/* Replaces a token's [topk] logical experts with their slots; -1 for those that have none. */
void map_indices_to_slots(const struct plan *plan, int src_rank, int token, int64_t *indices);

/* Sets loads[logical experts] from a batch of 4,096 tokens per rank, with the workload's routing
 * and a seed that no batch of it has. */
void sample_expert_loads(struct workload workload, int rank_count, int64_t *loads);

/* Plans `placement` from those loads, and makes the workload use it. */
void apply_planned_placement(struct workload *workload, int rank_count, int spare_slot_count,
                             struct placement *placement);
