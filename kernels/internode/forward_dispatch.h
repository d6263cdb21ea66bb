/* Dispatch over the network: a source also stores each chunk in the send buffer of every
 * destination node. The forwarder there loads it from its receive buffer, and stores it to its
 * local ranks as the source does on its own node. */
#pragma once
#include "kernels/steps/dispatch_send.h"
#include "net_peer.h"

/* The destinations that one send attempt covers. */
enum send_scope {
    SCOPE_NETWORK,               /* this node overflowed, or has no row offsets yet */
    SCOPE_NETWORK_AND_MAILBOXES, /* in the send launch of a split call */
    SCOPE_ALL,
};

/* Does not advance the cursor, and leaves the chunk in the staging buffer. */
DEVICE_INLINE int try_send_chunk(struct warp_context *ctx, struct sender *sender,
                                 enum send_scope scope) {
    const struct chunk_layout *layout = &ctx->params->chunking.layout;
    const struct token_cursor *cursor = &sender->cursor;
    if (is_cursor_done(cursor)) return PROGRESS_DONE;
    uint32_t slice = get_slice_index(layout, cursor->item), credit_counts[OPERANDS_PER_LANE] = {},
             fifo_slots[OPERANDS_PER_LANE] = {};
    struct store_targets stores = {};
    if (scope != SCOPE_NETWORK)
        prepare_stores(ctx, get_self_src(ctx), cursor->entries, slice, scope == SCOPE_ALL, &stores);
    struct node_token node_tokens[OPERANDS_PER_LANE] = {};
    find_node_tokens(ctx, cursor, node_tokens);
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct node_token *node_token = &node_tokens[LANE_OPERAND(k)];
        if (sender->is_sent_to_network) node_token->net_peer = INVALID_NET_PEER;
        if (!is_first_remote_entry(*node_token)) continue;
        uint32_t chunk = node_token->index << layout->slice_count_log2 | slice;
        credit_counts[LANE_OPERAND(k)] = get_required_credit_count(layout, chunk);
        stores.chunks[LANE_OPERAND(k)] = make_store_operand(
            get_send_buffer(ctx, node_token->net_peer, CHANNEL_ROWS) +
                (uint64_t)get_net_slot(layout, chunk) * layout->chunk_bytes,
            layout->header_bytes + get_payload_bytes(ctx->params, layout, slice));
    }
    int progress = poll_node_token_signals(ctx, node_tokens, CHANNEL_CREDITS, credit_counts, false);
    if (progress == PROGRESS_MADE)
        progress = poll_conditions(ctx, stores.credits, ctx->shape.topk, false);
    if (progress != PROGRESS_MADE) {
        discard_staged_chunk(ctx, sender);
        return progress;
    }

    if (!sender->is_staged) stage_chunk(ctx, sender);
    FOR_EACH_OPERAND (k, ctx->shape.topk)
        if (is_first_remote_entry(node_tokens[LANE_OPERAND(k)]))
            fifo_slots[LANE_OPERAND(k)] = reserve_fifo_slot(ctx);
    issue_stores(ctx, get_self_src(ctx), cursor->entries, slice, scope == SCOPE_ALL, &stores);
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct node_token node_token = node_tokens[LANE_OPERAND(k)];
        struct proxy_op op = {
            node_token.net_peer,         0, CHANNEL_ROWS, layout->chunk_bytes, layout->chunk_bytes,
            layout->net_slot_count_log2, 0};
        if (is_first_remote_entry(node_token))
            post_proxy_op(ctx, fifo_slots[LANE_OPERAND(k)], op,
                          node_token.index << layout->slice_count_log2 | slice);
    }
    sender->is_staged = sender->is_sent_to_network = true;
    return PROGRESS_MADE;
}

/* Records the token of each node token whose metadata the forwarder cannot cache
 * (forward_combine.h). */
DEVICE_INLINE void record_node_token_sources(const struct warp_context *ctx,
                                             const struct token_cursor *cursor) {
    const struct kernel_params *params = ctx->params;
    bool should_record = !ctx->options.dispatch.cached_route &&
                         !get_slice_index(&params->chunking.layout, cursor->item);
    FOR_EACH_OPERAND (k, should_record ? ctx->shape.topk : 0) {
        uint32_t dst_rank = unpack_entry(cursor->entries[LANE_OPERAND(k)]).dst_rank,
                 node_token = cursor->node_token_indices[LANE_OPERAND(k)];
        if (dst_rank != INVALID_RANK && node_token >= params->internode.cached_metadata_count)
            params->internode.table.node_token_sources
                [ctx->smem.node_token_offsets[get_rank_location(ctx, dst_rank).node] + node_token] =
                cursor->item >> params->chunking.layout.slice_count_log2;
    }
}

DEVICE_INLINE int try_dispatch_send_internode(struct warp_context *ctx, struct sender *sender,
                                              enum send_scope scope) {
    int progress = try_send_chunk(ctx, sender, scope);
    if (progress != PROGRESS_MADE) return progress;
    record_node_token_sources(ctx, &sender->cursor);
    sender->is_staged = sender->is_sent_to_network = false;
    finish_item(ctx, sender);
    return PROGRESS_MADE;
}

/* Without has_capacity, chunks are consumed but not stored. */
DEVICE_INLINE int try_forward_dispatch(struct warp_context *ctx, struct ring_scheduler *scheduler,
                                       bool has_capacity) {
    if (!scheduler->active_ring_count) return PROGRESS_DONE;
    select_next_ring(ctx, scheduler);
    struct served_src src = get_remote_src(ctx, &scheduler->cursor);
    const struct chunk_layout *layout = src.layout;
    uint32_t net_peer = scheduler->cursor.src_rank, chunk = scheduler->cursor.next,
             slice = get_slice_index(layout, chunk);
    int progress = poll_stream(ctx, net_peer, CHANNEL_ROWS, chunk + 1);
    if (progress != PROGRESS_MADE) return progress;

    staging_reclaim(&ctx->staging);
    staging_load(&ctx->staging, 0,
                 get_recv_buffer(ctx, net_peer, CHANNEL_ROWS) +
                     (uint64_t)get_net_slot(layout, chunk) * layout->chunk_bytes,
                 layout->header_bytes + get_payload_bytes(ctx->params, layout, slice), USED_ONCE);
    staging_wait_for_loads(&ctx->staging);
    struct packed_entry entries[OPERANDS_PER_LANE] = {};
    load_staged_entries(ctx, entries);
    struct store_targets stores = {};
    if (has_capacity) prepare_stores(ctx, src, entries, slice, true, &stores);
    progress = poll_conditions(ctx, stores.credits, ctx->shape.topk, true);
    if (progress != PROGRESS_MADE) return progress;

    bool returns_credit =
        needs_credit(layout, chunk, scheduler->cursor.end) && get_lane_index() == 0;
    uint32_t fifo_slot = returns_credit ? reserve_fifo_slot(ctx) : 0,
             node_token = chunk >> layout->slice_count_log2;
    issue_stores(ctx, src, entries, slice, true, &stores);
    if (returns_credit) return_credit(ctx, fifo_slot, net_peer, layout, chunk);
    FOR_EACH_OPERAND (k, !slice && node_token < ctx->params->internode.cached_metadata_count
                             ? ctx->shape.topk
                             : 0) {
        struct token_metadata *metadata =
            (struct token_metadata *)get_cached_metadata(ctx, net_peer, node_token);
        if (k == 0) metadata->token = get_staged_metadata(ctx)->token;
        get_metadata_entries(metadata)[k] = entries[LANE_OPERAND(k)];
    }
    return advance_ring_cursor(ctx, scheduler);
}
