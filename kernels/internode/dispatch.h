/* Internode dispatch.
 *
 *  1. Every rank posts its call header to the local ranks, and counts its top-k entries.
 *  2. It posts count records to the local ranks, and sends a notify message to each network peer
 *     (notify.h).
 *  3. Each warp sends its first work item to the network, to overlap the next two steps.
 *  4. Forwarders post their remote sources' count records, and every rank waits for a record from
 *     every source.
 *  5. Destination ranks compute their row offsets and post offset replies; forwarders send the
 *     overflow status (offsets.h).
 *  6. Warps alternate between sending, forwarding and receiving (forward_dispatch.h). A node that
 *     overflows stores nothing but keeps its network rings moving, since the other nodes have not
 *     yet seen the overflow.
 *  7. Ingress ranks signal completion to PATH_DIRECT destinations, and sources wait for the
 *     overflow status.
 *
 * The send launch of a split call runs steps 1 to 3, and there sends all items, to the local
 * mailboxes too. The finish launch runs the rest, and needs the local ranks' finish launches. Its
 * rows use only mailboxes, so if the counts rule out an overflow, only the route table needs the
 * offset replies. The last block then waits for them after step 6, which saves a one-way transfer.
 */
#pragma once
#include "forward_dispatch.h"
#include "kernels/steps/dispatch_common.h"
#include "offsets.h"

/* A combine pushes rows only if every source has few tokens, since an ingress rank signals
 * completion for all the sources that it serves. */
DEVICE_INLINE struct recv_summary get_recv_summary_internode(const struct warp_context *ctx,
                                                             uint32_t src_rank) {
    const struct smem *smem = &ctx->smem;
    struct recv_summary summary = {
        smem->rank_token_counts[src_rank],
        ctx->shape.by_expert ? smem->multi_entry_token_counts[src_rank] : 0,
        ctx->shape.by_expert ? smem->recv_record_offsets[src_rank]
                             : smem->segment_offsets[src_rank],
        get_count_word(ctx, src_rank, RECORD_BATCH) >> RECORD_POLICY_BITS,
        (get_src_chunk_policy(ctx, src_rank) & CHUNK_POLICY_SLICE_MASK) |
            (smem->count_summary->is_pushed ? CHUNK_POLICY_PUSHED : 0)};
    if (ctx->is_elastic && is_masked(ctx, src_rank)) /* its saved counts only reserve rows */
        summary.rank_token_count = summary.multi_entry_token_count = 0;
    return summary;
}

/* Step 6. */
DEVICE_INLINE bool run_dispatch_loop_internode(struct warp_context *ctx, struct sender *sender,
                                               bool has_capacity) {
    struct ring_scheduler src_rings = make_ring_scheduler(ctx, RING_MAILBOX),
                          remote_rings = make_ring_scheduler(ctx, RING_NETWORK);
    FOR_EACH_RING (src_rank, ctx, &src_rings) {
        struct recv_summary summary = get_recv_summary_internode(ctx, src_rank);
        summary.rank_token_count *= has_capacity;
        summary.chunk_policy = get_ring_policy(ctx, src_rank, summary.chunk_policy);
        init_dispatch_ring(ctx, &src_rings, src_rank, summary);
    }
    FOR_EACH_RING (net_peer, ctx, &remote_rings)
        init_remote_ring(ctx, &remote_rings, net_peer,
                         get_src_chunk_policy(ctx, get_net_peer_rank(ctx, net_peer)),
                         get_count_word(ctx, get_net_peer_rank(ctx, net_peer), RECORD_NODE_TOKENS));
    struct timeout_state timeout = {};
    bool ok = true;
    int send_progress, recv_progress;
    do {
        send_progress =
            try_dispatch_send_internode(ctx, sender, has_capacity ? SCOPE_ALL : SCOPE_NETWORK);
        recv_progress = try_forward_dispatch(ctx, &remote_rings, has_capacity);
        recv_progress =
            merge_progress(recv_progress, try_dispatch_recv(ctx, &src_rings,
                                                            send_progress == PROGRESS_DONE &&
                                                                !remote_rings.active_ring_count &&
                                                                src_rings.active_ring_count == 1));
    } while (should_continue(ctx, &timeout, send_progress, recv_progress, &ok));
    return ok;
}

/* A block writes the row offsets that a combine needs to the route table. */
DEVICE_INLINE void record_route_internode(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    const struct route_table *table = &params->table;
    FOR_EACH_THREAD_AFTER (src_rank, ctx->shape.rank_count, 1) {
        table->recv_summaries[src_rank] = get_recv_summary_internode(ctx, src_rank);
        count_traffic(ctx, src_rank, table->sent_counts[src_rank],
                      ctx->smem.rank_token_counts[src_rank]);
        report_invalid_index(ctx, src_rank,
                             get_src_chunk_policy(ctx, src_rank) & RECORD_HAS_INVALID_INDEX);
    }
    FOR_EACH_THREAD_AFTER (i, get_internode_base_row_count(params), params->roles.warp_count / 2)
        table->base_rows[i] = ctx->smem.base_rows[i];
    FOR_EACH_THREAD (net_peer, params->internode.net_peer_count) {
        struct net_peer peer = ctx->smem.net_peers[net_peer];
        if (net_peer < params->internode.remote_src_count)
            params->internode.table.remote_token_counts[net_peer] =
                get_count_word(ctx, peer.rank, RECORD_NODE_TOKENS);
        if (!peer.node_rank_count) continue;
        atomic_add_u64(&get_peer_traffic(params, peer.rank)->network_rows,
                       params->row_bytes ? table->sent_counts[get_node_bin(params, peer.node)] : 0);
        if (params->launch_kind == LAUNCH_UNSPLIT)
            params->internode.table.node_token_offsets[net_peer] =
                ctx->smem.node_token_offsets[peer.node];
    }
}

/* While offset replies are in flight, an idle warp loads the signals that forwarding polls next. */
DEVICE_INLINE void prefetch_row_signals(const struct warp_context *ctx) {
    bool should_prefetch = is_last_block() && is_control_warp(ctx);
    FOR_EACH_LANE (net_peer, should_prefetch ? ctx->params->internode.remote_src_count : 0)
        has_stream_reached(ctx, net_peer, CHANNEL_ROWS, 1);
}

/* Steps 4 to 7. */
DEVICE_INLINE void finish_dispatch_internode(struct warp_context *ctx, struct sender *sender,
                                             uint32_t route_id, bool ok) {
    enum offsets_status status = OFFSETS_FAILED;
    bool defers_replies = false;
    if (ok && wait_for_count_records(ctx, route_id)) {
        launch_dependents();
        compute_self_offsets(ctx, ctx->shape.by_expert);
        post_offset_replies(ctx);
        prefetch_row_signals(ctx);
        defers_replies = ctx->eager_send && !ctx->smem.count_summary->may_overflow;
        status = defers_replies ? OFFSETS_VALID : wait_for_offset_replies(ctx);
    }
    bool has_capacity = status == OFFSETS_VALID;
    if ((ok = status != OFFSETS_FAILED)) {
        send_overflow_status(ctx, has_capacity);
        if (is_last_block() && !defers_replies) record_route_internode(ctx);
        ok = run_dispatch_loop_internode(ctx, sender, has_capacity);
    }
    if (has_capacity) ok = complete_dispatch_outputs(ctx, ok);
    if (!is_last_block()) return;
    if (defers_replies) {
        ok = block_vote_all(ok) && wait_for_offset_replies(ctx) == OFFSETS_VALID;
        if (ok) record_route_internode(ctx);
    }
    if (status != OFFSETS_FAILED && is_control_warp(ctx))
        ok = wait_for_overflow_status(ctx, has_capacity) && ok;
    ok = block_vote_all(ok);
    write_segment_counts(ctx, ok && !ctx->smem.count_summary->overflow);
    if (ok && is_first_thread()) record_route_header(ctx, ctx->smem.count_summary->overflow);
}

DEVICE_INLINE void run_dispatch_internode(struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    struct sender sender = {};
    struct route_header route_header = begin_dispatch(ctx);
    bool ok = has_send_phase(params) ? build_histogram(ctx, &sender, route_header)
                                     : block_vote_all(!ctx->failure);
    if (ok && has_send_phase(params)) {
        sync_block();
        send_notifies_and_counts(ctx, route_header.id);
        prepare_sender(ctx, &sender, get_first_token_item(ctx));
        if (ctx->eager_send)
            while (try_dispatch_send_internode(ctx, &sender, SCOPE_NETWORK_AND_MAILBOXES) ==
                   PROGRESS_MADE)
                continue;
        else
            try_send_chunk(ctx, &sender, SCOPE_NETWORK);
    }
    if (has_recv_phase(params)) finish_dispatch_internode(ctx, &sender, route_header.id, ok);
}
