/* The expected routing of a workload's tokens, from the viewpoint of one rank. */
#pragma once
#include "workload.h"

enum { MASKED = UINT16_MAX }; /* in rank_nodes, marks a masked rank */

/* A padding row is cleared entirely, an unrouted row only in its routing metadata, and an unused
 * row not at all. */
enum { ROW_PADDING = -1, ROW_UNROUTED = -2, ROW_UNUSED = -3 };

/* The origin of a received row. */
struct row_origin {
    int32_t src_rank; /* a rank, or a ROW_* constant */
    int32_t token;
    int32_t topk_index; /* for the by-expert layout */
};

/* A token's experts and their ranks; -1 for none. */
struct topk_entries {
    int experts[FERRY_MAX_TOPK], ranks[FERRY_MAX_TOPK];
};

struct plan {
    struct workload workload;
    int rank, rank_count, node_count;
    bool sums_by_node;
    bool has_failed; /* see plan_expect_failure */
    const uint16_t *rank_nodes;
    int token_count, first_expert, local_expert_count, segment_count;

    int32_t *sent_per_rank, *sent_per_node, *sent_per_expert;
    int32_t *received_per_rank, *received_per_expert;

    int64_t min_capacity, capacity, row_count;
    int32_t *counts, *offsets;      /* of the row segments */
    struct row_origin *row_origins; /* [row_count] */
};

/* `rank_nodes` must outlive the plan. */
void plan_create(struct plan *plan, const struct workload *workload, int rank, int rank_count,
                 const uint16_t *rank_nodes);
void plan_destroy(struct plan *plan);

/* Expects no received rows and NaN from combine, as after an overflow or a fatal error. */
void plan_expect_failure(struct plan *plan);

struct topk_entries plan_get_topk_entries(const struct plan *plan, int src_rank, int token);

/* The top-k entry whose row `entry` uses: itself, or an earlier one if duplicates are merged. */
int find_row_entry(const struct plan *plan, const struct topk_entries *entries, int entry);

/* Whether one of the first `count` top-k entries is on `rank`. */
bool has_entry_on_rank(const struct topk_entries *entries, int count, int rank);

/* The lowest rank of `node`, at least `min_rank`, that has a top-k entry; or -1. */
int find_next_dst_rank(const struct plan *plan, const struct topk_entries *entries, int node,
                       int min_rank);
