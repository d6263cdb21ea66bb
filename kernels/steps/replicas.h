/* Maps a top-k entry's logical expert to the slot of one of its replicas; ferry.h defines the rule.
 *
 * One thread maps one entry, from the token's indices and the table alone, so that the histogram
 * needs no further pass or barrier. Every word of the table is checked before it is used. */
#pragma once
#include "local_ranks.h"

enum { INVALID_SLOT = -2 }; /* count_entry reports it as an invalid index */

/* An expert's replicas, and the first candidate of one token among them. */
struct replica_list {
    const uint32_t *replicas;
    uint32_t count;
    uint32_t total_weight, start; /* without masked ranks; the candidate's position in that */
    bool is_valid, has_weight;    /* the latter with masked ranks */
};

DEVICE_INLINE uint32_t get_usable_weight(const struct warp_context *ctx, uint32_t replica) {
    uint32_t rank = get_dst_rank(&ctx->shape, get_replica_slot(replica));
    return is_masked(ctx, rank) ? 0 : get_replica_weight(replica);
}

DEVICE_INLINE uint32_t hash_entry(uint32_t rank, uint32_t token, uint32_t expert) {
    const uint32_t multiplier = 0x9E3779B9;
    uint32_t hash = ((token * FERRY_MAX_RANKS + rank) * multiplier + expert) * multiplier;
    return (hash ^ hash >> 16) * multiplier;
}

/* Unless the list is valid, its count and total_weight are 0. */
DEVICE_INLINE struct replica_list load_replicas(const struct warp_context *ctx, uint32_t token,
                                                int64_t expert) {
    const struct placement_io *io = &ctx->params->placement;
    const struct replica_list invalid = {};
    if ((uint64_t)expert >= io->expert_count) return invalid;
    uint32_t first = io->table[expert], end = io->table[expert + 1];
    if (first > end || end > ctx->shape.expert_count || end - first > FERRY_MAX_REPLICAS)
        return invalid;
    struct replica_list list = {
        io->table + io->expert_count + 1 + first, end - first, 0, 0, true, false};
    ROLLED_FOR (uint32_t i = 0; i < list.count; i++) {
        uint32_t replica = list.replicas[i];
        if (get_replica_slot(replica) >= ctx->shape.expert_count) return invalid;
        list.total_weight += get_usable_weight(ctx, replica);
        list.has_weight = list.has_weight || get_replica_weight(replica);
    }
    uint64_t hash = hash_entry(ctx->params->group.rank, token, (uint32_t)expert);
    list.start = (uint32_t)(hash * list.total_weight >> 32);
    return list;
}

/* `position` must be below total_weight. */
DEVICE_INLINE uint32_t find_slot_at(const struct warp_context *ctx, struct replica_list list,
                                    uint32_t position) {
    uint32_t i = 0;
    ROLLED_FOR (uint32_t end = 0; i + 1 < list.count; i++)
        if (position < (end += get_usable_weight(ctx, list.replicas[i]))) break;
    return get_replica_slot(list.replicas[i]);
}

enum affinity { AFFINITY_NONE, AFFINITY_NODE, AFFINITY_RANK };

DEVICE_INLINE uint32_t get_affinity(const struct warp_context *ctx, uint32_t rank, uint32_t other) {
    bool is_same_node = !ctx->is_internode ||
                        get_rank_location(ctx, rank).node == get_rank_location(ctx, other).node;
    return rank == other ? AFFINITY_RANK : is_same_node ? AFFINITY_NODE : AFFINITY_NONE;
}

/* The two candidates are half of the total weight apart, so each is the other's alternative equally
 * often. Since a balanced placement reaches all ranks equally often, the preference then gives a
 * replica as many tokens as it takes from it. With more candidates, light replicas would gain. */
DEVICE_INLINE uint32_t select_replica(const struct warp_context *ctx, uint32_t token,
                                      int64_t expert, struct replica_list list) {
    uint32_t first_slot = find_slot_at(ctx, list, list.start);
    if (list.count == 1) return first_slot;
    uint32_t second_slot =
        find_slot_at(ctx, list, (list.start + list.total_weight / 2) % list.total_weight);
    uint32_t first_rank = get_dst_rank(&ctx->shape, first_slot),
             second_rank = get_dst_rank(&ctx->shape, second_slot), rank = ctx->params->group.rank;
    uint32_t first_affinity = min_u32(get_affinity(ctx, first_rank, rank), AFFINITY_NODE),
             second_affinity = min_u32(get_affinity(ctx, second_rank, rank), AFFINITY_NODE);
    ROLLED_FOR (uint32_t k = 0; first_rank != second_rank && k < ctx->shape.topk; k++) {
        int64_t other_expert = load_index(ctx->params, token * ctx->shape.topk + k);
        struct replica_list other = load_replicas(ctx, token, other_expert);
        if (other_expert == expert || !other.total_weight) continue;
        rank = get_dst_rank(&ctx->shape, find_slot_at(ctx, other, other.start));
        first_affinity = max_u32(first_affinity, get_affinity(ctx, first_rank, rank));
        second_affinity = max_u32(second_affinity, get_affinity(ctx, second_rank, rank));
    }
    return second_affinity > first_affinity ? second_slot : first_slot;
}

/* Returns a slot, -1 or INVALID_SLOT. */
DEVICE_INLINE int64_t select_slot(const struct warp_context *ctx, uint32_t token, uint32_t k) {
    bool selects_all = ctx->params->placement.selects_all;
    int64_t expert = load_index(ctx->params, selects_all ? token : token * ctx->shape.topk + k);
    if (expert == -1) return -1;
    struct replica_list list = load_replicas(ctx, token, expert);
    if (selects_all && list.is_valid)
        return k < list.count ? (int64_t)get_replica_slot(list.replicas[k]) : -1;
    if (!list.total_weight) return list.has_weight ? -1 : (int64_t)INVALID_SLOT;
    return select_replica(ctx, token, expert, list);
}
