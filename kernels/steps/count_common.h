/* The parts of ferryCount that the intranode and internode drivers share. */
#pragma once
#include "exit.h"

DEVICE_INLINE void write_count(int32_t *array, uint32_t index, uint32_t count) {
    if (array) array[index] = count;
}

/* Writes one pass's part of token_in_rank and, if intranode, counts the tokens in node 0's bin. */
DEVICE_INLINE void write_token_mask(const struct warp_context *ctx, struct count_pass pass) {
    uint8_t *mask = ctx->params->count.token_in_rank;
    FOR_EACH_THREAD (i, pass.token_count * ctx->shape.rank_count) {
        uint32_t token = divide_by_reciprocal(i, ctx->shape.rank_count_reciprocal),
                 dst_rank = i - token * ctx->shape.rank_count;
        bool is_routed = *get_bitmap_word(ctx, dst_rank, token / 32) >> token % 32 & 1;
        if (mask) mask[(uint64_t)pass.first_token * ctx->shape.rank_count + i] = is_routed;
        if (is_routed && !ctx->is_internode)
            set_token_bit(ctx, get_node_bin(ctx->params, 0), token);
    }
}

/* The whole block builds the histogram and writes the send counts. Unless the count is local, it
 * also posts the call header and the totals. Returns false if the group has failed. */
DEVICE_INLINE bool begin_count(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    post_call_header(ctx, !params->count.is_local, 0);
    if (!block_vote_all(!ctx->failure)) return false;
    for (uint32_t token_offset = 0; token_offset < get_tile_token_count(ctx);
         token_offset += 32 * params->histogram.bitmap_word_count) {
        struct count_pass pass = get_tile_pass(ctx, token_offset, nullptr);
        count_pass_entries(ctx, pass, true);
        sync_block();
        write_token_mask(ctx, pass);
        finish_pass(ctx, pass);
    }
    bool ok = true;
    FOR_EACH_THREAD (bin, params->bin_count) {
        uint32_t total, expert = bin - get_expert_bin(&ctx->shape, 0);
        if (!(ok = sum_tile_counts(ctx, bin, &total))) break;
        if (!params->count.is_local) post_count(ctx, bin, total);
        if (!is_last_block()) continue;
        if (bin < ctx->shape.rank_count) write_count(params->count.per_rank, bin, total);
        if (expert < ctx->shape.expert_count) write_count(params->count.per_expert, expert, total);
        if (bin - get_node_bin(params, 0) < params->internode.node_count)
            write_count(params->count.per_node, bin - get_node_bin(params, 0), total);
    }
    return block_vote_all(ok);
}

/* rank_token_counts is indexed by source rank, and expert_counts by local expert. */
DEVICE_INLINE void write_recv_counts(const struct warp_context *ctx,
                                     const uint32_t *rank_token_counts,
                                     const uint32_t *expert_counts) {
    const struct kernel_params *params = ctx->params;
    const struct count_io *io = &params->count;
    FOR_EACH_THREAD (src_rank, params->shape.rank_count)
        write_count(io->recv_per_rank, src_rank, rank_token_counts[src_rank]);
    FOR_EACH_THREAD (local_expert, get_local_expert_count(&params->shape, params->group.rank))
        write_count(io->recv_per_expert, local_expert, expert_counts[local_expert]);
    if (!is_first_thread()) return;
    uint32_t required_capacity = ctx->smem.required_capacities[params->group.local_rank];
    write_count(io->capacity, 0, required_capacity);
    if (io->reports_capacity) params->group.host_status->capacity = required_capacity;
}
