/* Intranode combine.
 *
 *  1. Every rank posts its call header, which holds the offsets of its rows and implies that they
 *     are ready.
 *  2. Warps that have tokens to reduce wait for all headers.
 *  3. Warps send and reduce. The destination rank sums the rows of a multi-entry token into a
 *     chunk. A single row is transferred unchanged, and the source applies the weight: the row is
 *     copied into a chunk or, if the destination uses PATH_DIRECT and the source is not eager, read
 *     in place by the source.
 *  4. Sources signal completion to PATH_DIRECT destinations, which may exit only then.
 *
 * In an unreduced combine, destinations sum nothing, and the source receives or reads every row.
 * That is so with singleReduction, and in a split call whose weights are first passed to combine.
 *
 * In a quantised combine every row passes through a chunk, whose sender applies the weights and
 * converts it (common/quantized_rows.h). That includes a rank's own rows, so that a token's bits do
 * not depend on which rank of its node holds it.
 *
 * The send launch of a split call posts the header and sends; the finish launch does the rest. It
 * reads none of the caller's inputs: the rank's own rows also use its mailbox, and the send launch
 * saves the weights and biases. */
#pragma once
#include "kernels/steps/combine_common.h"

/* Step 2. */
DEVICE_INLINE bool load_route_and_headers(const struct warp_context *ctx,
                                          struct route_header route_header, bool ok) {
    const struct kernel_params *params = ctx->params;
    if (ctx->warp_index >= params->roles.notify_warp_count) return ok;
    uint32_t thread_count = params->roles.notify_warp_count * LANES,
             bin_count = min_u32(params->bin_count, get_expert_bin(&ctx->shape, 0));
    ROLLED_FOR (uint32_t i = thread_count - 1 - get_thread_index();
                i < max_u32(get_bucket_count(&ctx->shape), bin_count); i += thread_count) {
        uint32_t base_row = i < get_bucket_count(&ctx->shape) ? params->table.base_rows[i] : 0;
        uint32_t sent_count = i < bin_count ? params->table.sent_counts[i] : 0;
        if (i < bin_count) ctx->smem.rank_token_counts[i] = sent_count;
        if (i < get_bucket_count(&ctx->shape)) ctx->smem.base_rows[i] = base_row;
    }
    if (!wait_for_headers(ctx, route_header.id, ok)) return false;
    launch_dependents();
    if (is_first_thread()) smem_release_max(&ctx->smem.work_queue->is_ready, 1);
    return true;
}

DEVICE_INLINE const struct chunk_layout *select_reduce_layout(const struct warp_context *ctx) {
    const struct chunk_layout *layout = &ctx->params->chunking.layout,
                              *pull_layout = &ctx->params->chunking.pull_layout;
    return !ctx->shape.by_expert && !ctx->eager_send &&
                   pull_layout->slice_count_log2 < layout->slice_count_log2 &&
                   is_pulled_from_all(ctx)
               ? pull_layout
               : layout;
}

/* For warps other than the notify warps, which enforce the timeout. */
DEVICE_INLINE bool wait_for_notify_warps(const struct warp_context *ctx) {
    while (!warp_vote_all(smem_load_acquire(&ctx->smem.work_queue->is_ready)))
        if (!warp_vote_all(!check_group_failure(ctx->params))) return false;
    return true;
}

/* Step 3. A ring warp claims this rank's work items after its rings are done. With work_stealing it
 * also claims one whenever it is blocked, which balances the roles for any routing. */
DEVICE_INLINE bool run_combine_loop(struct warp_context *ctx, struct ring_scheduler *scheduler,
                                    struct token_cursor *cursor) {
    const struct chunk_layout *layout = &ctx->params->chunking.layout;
    if (!is_cursor_done(cursor)) layout = select_reduce_layout(ctx);
    if (layout != &ctx->params->chunking.layout)
        prepare_token_cursor(ctx, cursor, ctx->params->table.entries, layout,
                             get_first_token_item(ctx));
    bool may_steal = !ctx->eager_send && !is_token_warp(ctx);
    struct timeout_state timeout = {};
    bool ok = true;
    int send_progress, reduce_progress;
    do {
        bool has_reduce_work =
            !is_cursor_done(cursor) || (may_steal && ctx->options.schedule.work_stealing);
        send_progress =
            try_combine_send(ctx, scheduler, !has_reduce_work && scheduler->active_ring_count == 1);
        if (may_steal && is_cursor_done(cursor) &&
            (ctx->options.schedule.work_stealing ? send_progress != PROGRESS_MADE
                                                 : !scheduler->active_ring_count)) {
            if (!wait_for_notify_warps(ctx)) return false;
            layout = select_reduce_layout(ctx);
            claim_work_item(ctx, cursor, layout);
            may_steal = !is_cursor_done(cursor);
        }
        reduce_progress = try_combine_reduce(ctx, cursor, layout, !scheduler->active_ring_count);
    } while (should_continue(ctx, &timeout, send_progress, reduce_progress, &ok));
    return ok;
}

DEVICE_INLINE void run_combine(struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    bool has_send = has_send_phase(params), has_recv = has_recv_phase(params);
    struct token_cursor cursor = {};
    struct ring_scheduler scheduler = make_ring_scheduler(ctx, RING_MAILBOX);
    struct route_header route_header = *params->table.header;
    struct recv_summary summary =
        params->table
            .recv_summaries[scheduler.first_ring < ctx->shape.rank_count ? scheduler.first_ring
                                                                         : 0];

    bool ok = begin_combine(ctx, &cursor, route_header);
    bool moves_rows = ok && !route_header.overflow;
    if (moves_rows && scheduler.first_ring < ctx->shape.rank_count)
        prefetch_pulled_rows(ctx, &scheduler, summary);
    if (moves_rows && has_send)
        FOR_EACH_RING (src_rank, ctx, &scheduler)
            init_combine_ring(ctx, &scheduler, src_rank,
                              src_rank == scheduler.first_ring
                                  ? summary
                                  : params->table.recv_summaries[src_rank]);
    /* No credit is needed before the ring wraps, and peers are waiting. */
    if (params->roles.sends_before_headers) try_combine_send(ctx, &scheduler, false);
    if (has_recv) ok = load_route_and_headers(ctx, route_header, ok);
    if (ok && has_recv) report_overflow(ctx, route_header);
    ok = ok && moves_rows && run_combine_loop(ctx, &scheduler, &cursor);
    end_combine(ctx, ok);
}
