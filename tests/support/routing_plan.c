/* Computes the counts, offsets and row origins that one rank expects for a workload. */
#include "routing_plan.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "placement.h"
#include "report.h"

struct topk_entries plan_get_topk_entries(const struct plan *plan, int src_rank, int token) {
    const struct workload *workload = &plan->workload;
    int64_t indices[FERRY_MAX_TOPK];
    workload_generate_indices(workload, plan->rank_count, src_rank, token, indices);
    if (workload->placement) map_indices_to_slots(plan, src_rank, token, indices);
    struct topk_entries entries = {};
    for (int entry = 0; entry < workload->topk; entry++) {
        bool is_valid = indices[entry] >= 0 && indices[entry] < workload->expert_count;
        int dst_rank =
            is_valid ? get_expert_rank(workload->expert_count, plan->rank_count, indices[entry])
                     : -1;
        is_valid = is_valid && plan->rank_nodes[dst_rank] != MASKED &&
                   plan->rank_nodes[src_rank] != MASKED;
        entries.experts[entry] = is_valid ? indices[entry] : -1;
        entries.ranks[entry] = is_valid ? dst_rank : -1;
    }
    return entries;
}

bool has_entry_on_rank(const struct topk_entries *entries, int count, int rank) {
    for (int entry = 0; entry < count; entry++)
        if (entries->ranks[entry] == rank) return true;
    return false;
}

int find_row_entry(const struct plan *plan, const struct topk_entries *entries, int entry) {
    for (int earlier = 0; plan->workload.merges_duplicates && earlier < entry; earlier++)
        if (entries->experts[earlier] == entries->experts[entry]) return earlier;
    return entry;
}

int find_next_dst_rank(const struct plan *plan, const struct topk_entries *entries, int node,
                       int min_rank) {
    int dst_rank = -1;
    for (int entry = 0; entry < plan->workload.topk; entry++) {
        int rank = entries->ranks[entry];
        if (rank >= min_rank && plan->rank_nodes[rank] == node && (dst_rank < 0 || rank < dst_rank))
            dst_rank = rank;
    }
    return dst_rank;
}

static void count_sent(struct plan *plan) {
    for (int token = 0; token < plan->token_count; token++) {
        struct topk_entries entries = plan_get_topk_entries(plan, plan->rank, token);
        for (int entry = 0; entry < plan->workload.topk; entry++) {
            if (entries.experts[entry] < 0 || find_row_entry(plan, &entries, entry) != entry)
                continue;
            plan->sent_per_expert[entries.experts[entry]]++;
            plan->sent_per_rank[entries.ranks[entry]] +=
                !has_entry_on_rank(&entries, entry, entries.ranks[entry]);
        }
        for (int node = 0; node < plan->node_count; node++)
            plan->sent_per_node[node] += find_next_dst_rank(plan, &entries, node, 0) >= 0;
    }
}

/* Counts the received rows in segment order. Once row_origins is allocated, fills it too. */
static void count_received(struct plan *plan) {
    bool is_by_expert = plan->workload.layout == ferryByExpert;
    memset(plan->received_per_rank, 0, plan->rank_count * sizeof(int32_t));
    memset(plan->received_per_expert, 0, plan->local_expert_count * sizeof(int32_t));
    for (int src_rank = 0; src_rank < plan->rank_count; src_rank++) {
        for (int token = 0; token < workload_get_token_count(&plan->workload, src_rank); token++) {
            struct topk_entries entries = plan_get_topk_entries(plan, src_rank, token);
            for (int entry = 0; entry < plan->workload.topk; entry++) {
                if (entries.ranks[entry] != plan->rank ||
                    find_row_entry(plan, &entries, entry) != entry)
                    continue;
                int expert = entries.experts[entry] - plan->first_expert;
                int segment = is_by_expert ? expert : src_rank;
                bool is_first_on_rank = !has_entry_on_rank(&entries, entry, plan->rank);
                if (plan->row_origins && (is_by_expert || is_first_on_rank))
                    plan->row_origins[plan->offsets[segment] + plan->counts[segment]] =
                        (struct row_origin){src_rank, token, entry};
                plan->received_per_expert[expert]++;
                plan->received_per_rank[src_rank] += is_first_on_rank;
                plan->counts[segment] += is_by_expert || is_first_on_rank;
            }
        }
    }
}

static void compute_row_offsets(struct plan *plan) {
    const struct workload *workload = &plan->workload;
    int alignment = MAX(workload->alignment, 1), max_row_count = 0;
    for (int segment = 0; segment < plan->segment_count; segment++) {
        plan->offsets[segment + 1] =
            plan->offsets[segment] + roundup(plan->counts[segment], alignment);
        max_row_count = MAX(max_row_count, plan->counts[segment]);
    }
    plan->min_capacity = workload->strided ? max_row_count : plan->offsets[plan->segment_count];
    plan->capacity = workload->has_extra_capacity ? 2 * plan->min_capacity + 1 : plan->min_capacity;
    if (workload->capacity) plan->capacity = workload->capacity;
    plan->row_count = workload->strided ? plan->segment_count * plan->capacity : plan->capacity;
    for (int segment = 0; workload->strided && segment <= plan->segment_count; segment++)
        plan->offsets[segment] = segment * plan->capacity;
}

static int32_t get_unused_row_kind(const struct plan *plan) {
    static const int32_t row_kinds[] = {[ferryClearNothing] = ROW_UNUSED,
                                        [ferryClearRouting] = ROW_UNROUTED,
                                        [ferryClearAll] = ROW_PADDING};
    return row_kinds[plan->workload.clear_unused];
}

void plan_expect_failure(struct plan *plan) {
    plan->has_failed = true;
    memset(plan->counts, 0, plan->segment_count * sizeof *plan->counts);
    memset(plan->offsets, 0, (plan->segment_count + 1) * sizeof *plan->offsets);
    for (int64_t row = 0; row < plan->row_count; row++)
        plan->row_origins[row].src_rank = get_unused_row_kind(plan);
}

void plan_create(struct plan *plan, const struct workload *workload, int rank, int rank_count,
                 const uint16_t *rank_nodes) {
    *plan = (struct plan){
        .workload = *workload, .rank = rank, .rank_count = rank_count, .rank_nodes = rank_nodes};
    for (int peer = 0; peer < rank_count; peer++) {
        if (rank_nodes[peer] != MASKED)
            plan->node_count = MAX(plan->node_count, rank_nodes[peer] + 1);
        plan->sums_by_node |= rank_nodes[peer] != 0;
    }
    plan->sent_per_node = allocate_zeroed(plan->node_count, sizeof(int32_t));
    plan->token_count = workload_get_token_count(workload, rank);
    plan->first_expert = get_first_expert(workload->expert_count, rank_count, rank);
    plan->local_expert_count =
        get_first_expert(workload->expert_count, rank_count, rank + 1) - plan->first_expert;
    plan->segment_count = workload->layout == ferryByExpert ? plan->local_expert_count : rank_count;
    plan->sent_per_rank = allocate_zeroed(rank_count, sizeof(int32_t));
    plan->sent_per_expert = allocate_zeroed(workload->expert_count, sizeof(int32_t));
    plan->received_per_rank = allocate_zeroed(rank_count, sizeof(int32_t));
    plan->received_per_expert = allocate_zeroed(plan->local_expert_count, sizeof(int32_t));
    plan->counts = allocate_zeroed(plan->segment_count, sizeof(int32_t));
    plan->offsets = allocate_zeroed(plan->segment_count + 1, sizeof(int32_t));

    count_sent(plan);
    count_received(plan);
    compute_row_offsets(plan);

    plan->row_origins = allocate_zeroed(plan->row_count, sizeof *plan->row_origins);
    if (plan->capacity < plan->min_capacity) {
        plan_expect_failure(plan);
        return;
    }
    int64_t written_row_count = workload->strided ? 0 : plan->min_capacity;
    int32_t padding_kind = workload->skips_padding ? ROW_UNUSED : ROW_PADDING;
    for (int64_t row = 0; row < plan->row_count; row++)
        plan->row_origins[row].src_rank =
            row < written_row_count ? padding_kind : get_unused_row_kind(plan);
    memset(plan->counts, 0, plan->segment_count * sizeof *plan->counts);
    count_received(plan);
}

void plan_destroy(struct plan *plan) {
    free(plan->sent_per_rank);
    free(plan->sent_per_node);
    free(plan->sent_per_expert);
    free(plan->received_per_rank);
    free(plan->received_per_expert);
    free(plan->counts);
    free(plan->offsets);
    free(plan->row_origins);
}
