/* Intranode dispatch with the Simple protocol.
 *
 *  1. Every rank posts its call header, which holds the offsets of its outputs and implies that
 *     they are free.
 *  2. It counts its top-k entries and posts the totals (steps/histogram.h).
 *  3. An eager source now sends all that it can through the mailboxes.
 *  4. Every rank waits for all headers and counts, and computes the row offsets
 *     (steps/row_offsets.h).
 *  5. Warps send and receive. A slice is loaded once and stored to each destination rank:
 *       PATH_MAILBOX      in a chunk, which the destination copies to each of the token's rows;
 *       PATH_DIRECT_ROWS  in the token's first row, with only the chunk header in the mailbox; the
 *                         destination writes the auxiliary arrays and copies the row for further
 *                         entries (in a weighted dispatch, apply_weights.h copies it);
 *       PATH_DIRECT       in its row and auxiliary arrays, with no work for the destination.
 *  6. Sources signal completion to PATH_DIRECT destinations.
 *  7. Ranks receive from sources that use the low-latency protocol (low_latency/dispatch.h).
 *
 * The send launch of a split call runs steps 1 to 3, and the finish launch the rest. */
#pragma once
#include "kernels/steps/dispatch_common.h"
#include "kernels/steps/in_band_chunks.h"

/* Step 5. */
DEVICE_INLINE bool run_dispatch_loop(struct warp_context *ctx, struct sender *sender) {
    struct ring_scheduler scheduler = make_ring_scheduler(ctx, RING_MAILBOX);
    FOR_EACH_RING (src_rank, ctx, &scheduler)
        init_dispatch_ring(ctx, &scheduler, src_rank, get_recv_summary(ctx, src_rank));
    struct timeout_state timeout = {};
    bool ok = true;
    int send_progress, recv_progress;
    do {
        send_progress = try_dispatch_send(ctx, sender, true, !scheduler.active_ring_count);
        recv_progress = try_dispatch_recv(
            ctx, &scheduler, is_cursor_done(&sender->cursor) && scheduler.active_ring_count == 1);
    } while (should_continue(ctx, &timeout, send_progress, recv_progress, &ok));
    return ok;
}

/* A block writes the row offsets that a combine needs to the route table. */
DEVICE_INLINE void record_route(const struct warp_context *ctx, bool has_capacity) {
    const struct kernel_params *params = ctx->params;
    uint32_t rank_count = ctx->shape.rank_count;
    FOR_EACH_THREAD_AFTER (src_rank, rank_count, 1) {
        params->table.recv_summaries[src_rank] = get_recv_summary(ctx, src_rank);
        report_invalid_index(ctx, src_rank, get_invalid_token_count(ctx, src_rank));
    }
    FOR_EACH_THREAD_AFTER (bucket, get_bucket_count(&ctx->shape), params->roles.warp_count / 2)
        params->table.base_rows[bucket] = get_base_row(ctx, bucket);
    if (is_first_thread()) record_route_header(ctx, has_capacity ? 0 : get_first_overflow(ctx));
}

/* Step 4. Writes the route and the counts, and after an overflow all other outputs too. */
DEVICE_INLINE enum offsets_status begin_recv_phase(struct warp_context *ctx, uint32_t route_id) {
    enum offsets_status status = compute_row_offsets(ctx, route_id, ctx->shape.by_expert);
    if (status != OFFSETS_FAILED && !ctx->has_further_call) launch_dependents();
    if (is_last_block() && status != OFFSETS_FAILED) {
        record_route(ctx, status == OFFSETS_VALID);
        write_segment_counts(ctx, status == OFFSETS_VALID);
    }
    if (status == OFFSETS_OVERFLOW)
        clear_unused_rows(ctx->params, nullptr, get_first_item(ctx), get_item_stride(ctx));
    return status;
}

/* Step 6, with the counters and the rows that received no token. */
DEVICE_INLINE void end_recv_phase(struct warp_context *ctx, bool ok) {
    FOR_EACH_COUNTED_PEER (peer, ctx, ok)
        count_traffic(
            ctx, peer,
            ctx->smem.rank_token_counts[peer * ctx->shape.rank_count + ctx->params->group.rank],
            ctx->smem.rank_token_counts[ctx->params->group.rank * ctx->shape.rank_count + peer]);
    complete_dispatch_outputs(ctx, ok);
}

DEVICE_INLINE void run_dispatch(struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    struct sender sender = {};
    struct route_header route_header = begin_dispatch(ctx);
    bool ok;
    if (has_send_phase(params)) {
        ok = build_histogram(ctx, &sender, route_header);
        /* A cached route that overflowed lacks some entries, and this call overflows too. */
        if (ok && !route_header.overflow) prepare_sender(ctx, &sender, get_first_token_item(ctx));
        if (ctx->eager_send)
            while (try_dispatch_send(ctx, &sender, false, false) == PROGRESS_MADE) continue;
    } else {
        ok = block_vote_all(!ctx->failure);
    }
    if (!ok || !has_recv_phase(params)) return;

    enum offsets_status status = begin_recv_phase(ctx, route_header.id);
    if (status == OFFSETS_VALID) end_recv_phase(ctx, run_dispatch_loop(ctx, &sender));
    if (status == OFFSETS_FAILED || !has_src_of_protocol(ctx, true)) return;
    staging_discard(&ctx->staging);
    receive_in_band_chunks(ctx, status == OFFSETS_VALID);
}
