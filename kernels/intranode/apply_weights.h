/* The last launch of a weighted dispatch, which has written each rank token only to its first row.
 * Every entry's row becomes that row times the entry's weight, and the weight's gradient is
 * computed in the same pass. No other rank participates. */
#pragma once
#include "kernels/steps/exit.h"

DEVICE_INLINE void apply_weights_to_token(struct warp_context *ctx,
                                          const struct recv_entry *record) {
    const struct kernel_params *params = ctx->params;
    const struct apply_weights_io *io = &params->apply_weights;
    uint32_t rows[OPERANDS_PER_LANE] = {}, local_mask = 0;
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        rows[LANE_OPERAND(k)] = record[1 + k].row;
        local_mask |= (uint32_t)(record[1 + k].row >= 0) << k;
    }
    local_mask = warp_reduce_or(local_mask);
    uint32_t first_k = find_lowest_bit(local_mask);
    const char *src_ptr = io->rows + (uint64_t)get_operand_value(rows, first_k) * params->row_bytes;
    /* The first row is the input of the others, so it is scaled last. */
    for (uint32_t remaining_mask = local_mask, k; remaining_mask; remaining_mask -= 1u << k) {
        k = remaining_mask == 1u << first_k ? first_k
                                            : find_lowest_bit(remaining_mask - (1u << first_k));
        uint32_t row = get_operand_value(rows, k);
        uint64_t offset = (uint64_t)row * params->row_bytes;
        float dot =
            apply_weight_to_row(&ctx->staging, io->rows + offset, src_ptr,
                                io->weight_grads ? io->forward_rows + offset : nullptr,
                                params->row_bytes, record[1 + k].weight, params->header.data_type);
        if (io->weight_grads && get_lane_index() == 0) io->weight_grads[row] = dot;
    }
}

DEVICE_INLINE void run_apply_weights(struct warp_context *ctx) {
    const struct route_table *table = &ctx->params->table;
    post_call_header(ctx, false, 0);
    uint32_t src_count =
        warp_vote_all(!ctx->failure) && !table->header->overflow ? ctx->shape.rank_count : 0;
    for (uint32_t src_rank = 0, rank_token = get_first_item(ctx); src_rank < src_count;
         src_rank++) {
        struct recv_summary summary = table->recv_summaries[src_rank];
        for (; rank_token < summary.rank_token_count; rank_token += get_item_stride(ctx))
            apply_weights_to_token(
                ctx, get_recv_record(table, &ctx->shape, summary.first_index + rank_token));
        rank_token -= summary.rank_token_count;
    }
}
