/* Internode ferryCount: a dispatch up to each rank's computation of its own row offsets. */
#pragma once
#include "kernels/steps/count_common.h"
#include "offsets.h"

DEVICE_INLINE void run_count_internode(struct warp_context *ctx) {
    const struct count_io *io = &ctx->params->count;
    bool ok = begin_count(ctx);
    if (ok && !io->is_local) {
        send_notifies_and_counts(ctx, 0);
        if ((ok = wait_for_count_records(ctx, 0))) compute_self_offsets(ctx, true);
    }
    if (ok && is_last_block() && !io->is_local) {
        write_recv_counts(ctx, ctx->smem.rank_token_counts, ctx->smem.expert_totals);
        FOR_EACH_THREAD (src_rank, ctx->shape.rank_count)
            report_invalid_index(ctx, src_rank,
                                 get_src_chunk_policy(ctx, src_rank) & RECORD_HAS_INVALID_INDEX);
    }
}
