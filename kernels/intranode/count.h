/* Intranode ferryCount: the histogram and row offsets of a dispatch, without rows. */
#pragma once
#include "kernels/steps/count_common.h"

DEVICE_INLINE void run_count(struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    bool ok = begin_count(ctx);
    if (ok && is_last_block() && !params->count.is_local &&
        compute_row_offsets(ctx, 0, true) != OFFSETS_FAILED) {
        write_recv_counts(
            ctx, ctx->smem.rank_token_counts + params->group.rank * params->shape.rank_count,
            ctx->smem.expert_totals + get_first_expert(&params->shape, params->group.rank));
        FOR_EACH_THREAD (src_rank, ctx->shape.rank_count)
            report_invalid_index(ctx, src_rank, get_invalid_token_count(ctx, src_rank));
    }
}
