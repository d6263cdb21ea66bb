/* Rank numbering within a node. In an intranode group the local rank equals the rank, and each rank
 * serves only itself as a source; common/topology_table.h describes the general case. */
#pragma once
#include "wait.h"

DEVICE_INLINE struct rank_location get_rank_location(const struct warp_context *ctx,
                                                     uint32_t rank) {
    return ctx->smem.rank_locations[rank];
}

DEVICE_INLINE bool is_masked(const struct warp_context *ctx, uint32_t rank) {
    return ctx->is_internode && ctx->options.has_masked_ranks &&
           get_rank_location(ctx, rank).node == INVALID_NODE;
}

DEVICE_INLINE uint32_t get_global_rank(const struct warp_context *ctx, uint32_t local_rank) {
    return ctx->is_internode
               ? ctx->smem.ranks_by_node[ctx->params->internode.first_rank_index + local_rank]
               : local_rank;
}

/* A source rank whose ingress rank on this node is this rank, and the chunk layout of its rows. */
struct served_src {
    uint32_t index, rank;
    const struct chunk_layout *layout;
};

DEVICE_INLINE struct served_src get_self_src(const struct warp_context *ctx) {
    struct served_src src = {0, ctx->params->group.rank, &ctx->params->chunking.layout};
    return src;
}

/* Translates an entry to this node's numbering: dst_rank becomes a local rank or INVALID_RANK, and
 * expert an index among the node's experts. */
DEVICE_INLINE struct topk_entry get_local_entry(const struct warp_context *ctx,
                                                struct packed_entry packed) {
    struct topk_entry entry = unpack_entry(packed);
    if (!ctx->is_internode || entry.dst_rank == INVALID_RANK) return entry;
    struct rank_location location = get_rank_location(ctx, entry.dst_rank);
    entry.expert += location.local_rank * ctx->params->internode.max_local_experts -
                    get_first_expert(&ctx->shape, entry.dst_rank);
    entry.dst_rank = location.local_rank;
    if (location.node != ctx->params->internode.node)
        entry.dst_rank = INVALID_RANK, entry.rank_entry_count = entry.is_second_entry = 0;
    return entry;
}

/* Returns the index of a local entry's expert among the experts of local_rank. */
DEVICE_INLINE uint32_t get_local_expert(const struct warp_context *ctx, struct topk_entry entry,
                                        uint32_t local_rank) {
    return entry.expert - (ctx->is_internode ? local_rank * ctx->params->internode.max_local_experts
                                             : get_first_expert(&ctx->shape, local_rank));
}

DEVICE_INLINE uint32_t get_node_bucket_count(const struct warp_context *ctx) {
    return ctx->is_internode
               ? ctx->params->group.local_rank_count * ctx->params->internode.buckets_per_rank
               : get_bucket_count(&ctx->shape);
}

/* Returns the output row of a local entry at its destination rank, from smem.base_rows. */
DEVICE_INLINE uint32_t get_recorded_row(const struct warp_context *ctx, struct served_src src,
                                        struct topk_entry entry) {
    return ctx->smem
               .base_rows[src.index * get_node_bucket_count(ctx) + get_bucket(&ctx->shape, entry)] +
           get_index_in_bucket(&ctx->shape, entry);
}

/* The traffic counters are updated last, by a warp that is idle in small batches. */
#define FOR_EACH_COUNTED_PEER(peer, ctx, is_enabled)                                            \
    FOR_EACH_LANE (peer, (is_enabled) && is_last_block() &&                                     \
                                 (ctx)->warp_index == ((ctx)->params->roles.warp_count - 1) / 2 \
                             ? (ctx)->shape.rank_count                                          \
                             : 0)

DEVICE_INLINE void count_traffic(const struct warp_context *ctx, uint32_t peer, uint32_t sent_rows,
                                 uint32_t received_rows) {
    uint64_t row_bytes = ctx->params->row_bytes + ctx->params->header.scale_bytes;
    atomic_add_u64(&get_peer_traffic(ctx->params, peer)->sent_bytes, sent_rows * row_bytes);
    atomic_add_u64(&get_peer_traffic(ctx->params, peer)->received_bytes, received_rows * row_bytes);
}
