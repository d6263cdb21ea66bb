/* Internode combine.
 *
 *  1. Every rank posts its call header to the local ranks, and waits for theirs.
 *  2. It sends a notify message to each network peer, which implies that its whole node has started
 *     the call.
 *  3. Warps alternate between four tasks. Destination ranks send rows to each source's ingress
 *     rank, as in an intranode call. Forwarders reduce their remote sources' tokens into the send
 *     buffers, and sources resend the token metadata that this needs (forward_combine.h). Sources
 *     sum their own node's partial sums and the other nodes' sums. In an unreduced combine, only
 *     sources sum.
 *  4. Ingress ranks signal completion to PATH_DIRECT destinations. One warp has meanwhile received
 *     all notify messages.
 *
 * The send launch of a split call sends and forwards, so it waits only for its own node. The finish
 * launch reduces. */
#pragma once
#include "forward_combine.h"
#include "kernels/steps/combine_common.h"

DEVICE_INLINE const char *get_node_sum_address(const struct warp_context *ctx,
                                               struct node_token node_token, uint32_t slice) {
    const struct chunk_layout *layout = &ctx->params->chunking.layout;
    if (has_packed_rows(ctx)) return get_packed_recv_address(ctx, node_token.packed_index);
    return get_recv_buffer(ctx, node_token.net_peer, CHANNEL_ROWS) +
           get_net_chunk_offset(ctx, layout,
                                get_net_chunk_index(ctx, layout, node_token.index, slice));
}

/* Sums a token's weights in node order. */
DEVICE_INLINE void reduce_weights_internode(const struct warp_context *ctx,
                                            const struct token_cursor *cursor,
                                            const struct node_token *node_tokens) {
    enum { OPERAND_BITS = 6, SELF_NODE_OPERAND = FERRY_MAX_TOPK };
    uint32_t topk = ctx->shape.topk,
             self_key = ctx->params->internode.node << OPERAND_BITS | SELF_NODE_OPERAND;
    float sums[OPERANDS_PER_LANE] = {}, self_sums[OPERANDS_PER_LANE] = {};
    struct operand remote_sums[OPERANDS_PER_LANE] = {};
    reduce_weights(ctx, get_self_src(ctx), cursor->entries, self_sums);
    FOR_EACH_OPERAND (k, topk)
        if (is_first_remote_entry(node_tokens[LANE_OPERAND(k)]))
            remote_sums[LANE_OPERAND(k)] = make_reduce_operand(
                get_node_sum_address(ctx, node_tokens[LANE_OPERAND(k)], 0),
                ctx->smem.net_peers[node_tokens[LANE_OPERAND(k)].net_peer].node << OPERAND_BITS | k,
                0, 0);
    for (uint32_t min_key = 0;;) {
        uint32_t next_key = self_key >= min_key ? self_key : UINT32_MAX;
        FOR_EACH_OPERAND (k, topk)
            if (remote_sums[LANE_OPERAND(k)].ptr &&
                remote_sums[LANE_OPERAND(k)].dst_rank >= min_key)
                next_key = min_u32(next_key, remote_sums[LANE_OPERAND(k)].dst_rank);
        if ((next_key = ~warp_reduce_max(~next_key)) == UINT32_MAX) break;
        const float *weights =
            (const float *)get_operand_address(remote_sums, next_key % FERRY_MAX_TOPK);
        FOR_EACH_OPERAND (k, topk)
            sums[LANE_OPERAND(k)] += next_key == self_key ? self_sums[LANE_OPERAND(k)] : weights[k];
        min_key = next_key + 1;
    }
    write_token_weights(ctx, cursor->item >> ctx->params->chunking.layout.slice_count_log2, sums);
}

DEVICE_INLINE int try_combine_reduce_internode(struct warp_context *ctx,
                                               struct token_cursor *cursor, bool may_spin) {
    const struct kernel_params *params = ctx->params;
    const struct chunk_layout *layout = &params->chunking.layout;
    if (is_cursor_done(cursor)) return PROGRESS_DONE;
    uint32_t token = cursor->item >> layout->slice_count_log2,
             slice = get_slice_index(layout, cursor->item);
    uint32_t required_counts[OPERANDS_PER_LANE] = {};
    struct operand operands[OPERANDS_PER_LANE] = {};
    struct flag_condition conditions[OPERANDS_PER_LANE] = {};
    struct node_token node_tokens[OPERANDS_PER_LANE] = {};
    prepare_reduce(ctx, get_self_src(ctx), cursor->entries, token, slice, operands, conditions);
    find_node_tokens(ctx, cursor, node_tokens);
    if (has_packed_rows(ctx)) {
        uint32_t packed_indices[OPERANDS_PER_LANE] = {};
        find_packed_indices(ctx, cursor->entries, token, packed_indices);
        FOR_EACH_OPERAND (k, ctx->shape.topk)
            node_tokens[LANE_OPERAND(k)].packed_index = packed_indices[LANE_OPERAND(k)];
    }
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct node_token node_token = node_tokens[LANE_OPERAND(k)];
        struct topk_entry entry = unpack_entry(cursor->entries[LANE_OPERAND(k)]);
        if (entry.dst_rank == INVALID_RANK) continue;
        if (is_first_remote_entry(node_token) ||
            (node_token.net_peer != INVALID_NET_PEER && ctx->options.combine.unreduced))
            operands[LANE_OPERAND(k)] = make_reduce_operand(
                get_node_sum_address(ctx, node_token, slice) +
                    get_net_row_offset(ctx, layout,
                                       has_packed_rows(ctx) ? 0 : node_token.entry_index, slice),
                0, entry.rank_entry_count,
                is_combine_unreduced(ctx) && params->header.weighting ? entry.weight : 1);
        operands[LANE_OPERAND(k)].dst_rank =
            get_rank_location(ctx, entry.dst_rank).node * MAX_LOCAL_RANKS +
            get_rank_location(ctx, entry.dst_rank).local_rank;
        required_counts[LANE_OPERAND(k)] =
            get_net_chunk_index(ctx, layout, node_token.index, slice) + 1;
    }
    apply_given_weights(ctx, token, operands);
    if (ctx->eager_send)
        prefetch_operands(&ctx->staging, operands,
                          params->internode.node * MAX_LOCAL_RANKS + params->group.local_rank,
                          get_payload_bytes(params, layout, slice));
    /* Local ranks' chunks arrive earlier, and are cheaper to poll. */
    int progress = poll_conditions(ctx, conditions, ctx->shape.topk, may_spin);
    if (progress == PROGRESS_MADE)
        progress =
            poll_node_token_signals(ctx, node_tokens, CHANNEL_ROWS, required_counts, may_spin);
    if (progress != PROGRESS_MADE) return progress;

    if (ctx->options.combine.sums_weights && !slice)
        reduce_weights_internode(ctx, cursor, node_tokens);
    reduce_token_slice(ctx, operands, layout, token, slice);
    release_chunks(ctx, get_self_src(ctx), operands, conditions);
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct node_token node_token = node_tokens[LANE_OPERAND(k)];
        uint32_t chunk = required_counts[LANE_OPERAND(k)] - 1;
        if (is_first_remote_entry(node_token) &&
            needs_credit(layout, chunk,
                         get_net_chunk_index(ctx, layout,
                                             get_node_token_count(ctx, node_token.net_peer), 0)))
            return_credit(ctx, reserve_fifo_slot(ctx), node_token.net_peer, layout, chunk);
    }
    claim_work_item(ctx, cursor, layout);
    return PROGRESS_MADE;
}

/* When all notify messages have arrived, every rank of the group has started the call. */
DEVICE_INLINE int try_receive_notifies(const struct warp_context *ctx, uint32_t route_id) {
    uint32_t missing_rank = 0;
    FOR_EACH_LANE (net_peer, ctx->params->internode.net_peer_count)
        if (!has_notify_arrived(ctx, net_peer, route_id, true))
            missing_rank = get_net_peer_rank(ctx, net_peer) + 1;
    if ((missing_rank = warp_reduce_max(missing_rank))) return (int)missing_rank - 1;
    launch_dependents();
    return PROGRESS_DONE;
}

/* Step 3. */
DEVICE_INLINE bool run_combine_loop_internode(struct warp_context *ctx,
                                              struct ring_scheduler *src_rings,
                                              struct ring_scheduler *remote_rings,
                                              struct token_cursor *cursor, uint32_t route_id,
                                              bool moves_rows) {
    bool has_recv = has_recv_phase(ctx->params), ok = true;
    bool awaits_notifies = has_recv && is_control_warp(ctx) && is_last_block();
    bool has_metadata_to_resend =
        moves_rows && is_control_warp(ctx) &&
        ctx->shape.token_count > ctx->params->internode.cached_metadata_count;
    if (has_recv && !is_last_block()) launch_dependents();
    bool may_steal = moves_rows && has_recv && !is_token_warp(ctx);
    struct timeout_state timeout = {};
    for (;;) {
        if (may_steal && !has_metadata_to_resend && !src_rings->active_ring_count &&
            !remote_rings->active_ring_count) {
            may_steal = false;
            claim_work_item(ctx, cursor, &ctx->params->chunking.layout);
        }
        int send_progress =
            has_metadata_to_resend ? try_resend_all_metadata(ctx) : (int)PROGRESS_DONE;
        has_metadata_to_resend = send_progress != PROGRESS_DONE;
        send_progress = merge_progress(send_progress, try_combine_send(ctx, src_rings, false));
        int recv_progress = try_forward_combine(
            ctx, remote_rings, route_id, !src_rings->active_ring_count && is_cursor_done(cursor));
        recv_progress = merge_progress(
            recv_progress, try_combine_reduce_internode(ctx, cursor,
                                                        !src_rings->active_ring_count &&
                                                            !remote_rings->active_ring_count &&
                                                            !has_metadata_to_resend));
        int notify_progress =
            awaits_notifies ? try_receive_notifies(ctx, route_id) : (int)PROGRESS_DONE;
        awaits_notifies = notify_progress != PROGRESS_DONE;
        if (awaits_notifies && merge_progress(send_progress, recv_progress) != PROGRESS_MADE) {
            if (!warp_vote_all(poll_timeout(ctx->params, &timeout, PHASE_NOTIFY, notify_progress)))
                return false;
        } else if (!should_continue(ctx, &timeout, send_progress, recv_progress, &ok)) {
            return ok;
        }
    }
}

/* Called by the whole block. */
DEVICE_INLINE void load_route_to_smem(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    FOR_EACH_THREAD (i, get_internode_base_row_count(params))
        ctx->smem.base_rows[i] = params->table.base_rows[i];
    FOR_EACH_THREAD_AFTER (net_peer, params->internode.net_peer_count,
                           params->roles.warp_count / 4) {
        struct net_peer peer = ctx->smem.net_peers[net_peer];
        ctx->smem.sent_counts[net_peer] =
            peer.node_rank_count ? params->table.sent_counts[get_node_bin(params, peer.node)] : 0;
    }
}

DEVICE_INLINE void run_combine_internode(struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    bool has_send = has_send_phase(params), has_recv = has_recv_phase(params);
    struct token_cursor cursor = {};
    struct ring_scheduler src_rings = make_ring_scheduler(ctx, RING_MAILBOX),
                          remote_rings = make_ring_scheduler(ctx, RING_NETWORK);
    struct route_header route_header = *params->table.header;
    ctx->eager_send =
        ctx->eager_send ||
        params->table.recv_summaries[params->group.rank].chunk_policy & CHUNK_POLICY_PUSHED;

    bool ok = begin_combine(ctx, &cursor, route_header);
    bool moves_rows = ok && !route_header.overflow;
    if (moves_rows && has_send) {
        FOR_EACH_RING (src_rank, ctx, &src_rings)
            init_combine_ring(ctx, &src_rings, src_rank, params->table.recv_summaries[src_rank]);
        FOR_EACH_RING (net_peer, ctx, &remote_rings) {
            struct recv_summary summary =
                params->table.recv_summaries[get_net_peer_rank(ctx, net_peer)];
            init_remote_ring(ctx, &remote_rings, net_peer, summary.chunk_policy,
                             is_over_split_limit(params, summary)
                                 ? 0
                                 : params->internode.table.remote_token_counts[net_peer]);
        }
    }
    if (ctx->eager_send) try_combine_send(ctx, &src_rings, false);
    load_route_to_smem(ctx);
    ok = wait_for_headers(ctx, route_header.id, ok);
    if (ok && has_send) send_notifies_and_counts(ctx, route_header.id);
    if (ok && has_recv) report_overflow(ctx, route_header);
    if (!moves_rows) cursor.end = 0;
    ok = ok && run_combine_loop_internode(ctx, &src_rings, &remote_rings, &cursor, route_header.id,
                                          moves_rows);
    end_combine(ctx, ok && moves_rows);
}
