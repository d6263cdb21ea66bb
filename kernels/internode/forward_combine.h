/* Combine on a forwarder: reduces a remote source's token over this node, into the send buffer.
 *
 * That needs the token's metadata. A route table cannot be sized for all that a forwarder may
 * receive, so it caches the metadata of each remote source's first node tokens, as many as can be
 * sent without a credit. The source resends the rest, well before it is needed. */
#pragma once
#include "kernels/steps/combine_reduce.h"
#include "notify.h"
#include "packed_rows.h"

/* A network chunk is [weights, if they are summed] [a slice of the node's sum]. In an unreduced
 * combine it is [weights] [adjacent slices of each row], and only the rows present are sent. It has
 * as many slices as the ring allows, since each such chunk is a put of its own. */
DEVICE_INLINE uint32_t get_net_chunk_stride(const struct warp_context *ctx,
                                            const struct chunk_layout *layout) {
    return get_net_weights_bytes(ctx) +
           (ctx->options.combine.unreduced
                ? ctx->shape.topk * get_net_row_pitch(layout, ctx->params->row_bytes)
            : is_combine_quantized(ctx) ? align_u32(layout->slice_bytes, LINE_BYTES)
                                        : layout->slice_bytes);
}

DEVICE_INLINE uint32_t get_net_chunk_index(const struct warp_context *ctx,
                                           const struct chunk_layout *layout, uint32_t node_token,
                                           uint32_t slice) {
    return (node_token << layout->slice_count_log2 | slice) >> get_net_part_count_log2(ctx, layout);
}

DEVICE_INLINE uint64_t get_net_chunk_offset(const struct warp_context *ctx,
                                            const struct chunk_layout *layout, uint32_t chunk) {
    return (uint64_t)get_net_slot(layout, chunk) * get_net_chunk_stride(ctx, layout);
}

DEVICE_INLINE uint32_t get_net_row_offset(const struct warp_context *ctx,
                                          const struct chunk_layout *layout, uint32_t row_index,
                                          uint32_t slice) {
    uint32_t part = slice & ((1u << get_net_part_count_log2(ctx, layout)) - 1);
    return get_net_weights_bytes(ctx) +
           (ctx->options.combine.unreduced
                ? row_index * get_net_row_pitch(layout, ctx->params->row_bytes) +
                      part * layout->slice_bytes
                : 0);
}

DEVICE_INLINE uint32_t get_resent_metadata_offset(const struct warp_context *ctx, uint32_t index) {
    const struct internode_params *internode = &ctx->params->internode;
    uint32_t chunk = index >> internode->metadata_per_chunk_log2;
    return (chunk & ((1u << internode->buffer_sets.metadata_slot_count_log2) - 1)) *
               METADATA_CHUNK_BYTES +
           (index - (chunk << internode->metadata_per_chunk_log2)) *
               get_metadata_bytes(ctx->shape.topk);
}

DEVICE_INLINE uint32_t get_node_token_count(const struct warp_context *ctx, uint32_t net_peer) {
    return ctx->smem.sent_counts[net_peer];
}

/* The blocks' control warps send a peer's metadata chunks in round-robin order. A slot is free once
 * the sums of its tokens have arrived. */
DEVICE_INLINE int try_resend_metadata(const struct warp_context *ctx, uint32_t net_peer) {
    const struct kernel_params *params = ctx->params;
    const struct internode_params *internode = &params->internode;
    uint32_t *resent_count = &ctx->smem.resent_chunk_counts[net_peer],
             chunk = *resent_count * get_block_count() + get_block_index();
    uint32_t first_node_token =
        internode->cached_metadata_count + (chunk << internode->metadata_per_chunk_log2);
    uint32_t metadata_count =
        clip_length(first_node_token, 1u << internode->metadata_per_chunk_log2,
                    get_node_token_count(ctx, net_peer));
    if (!metadata_count) return PROGRESS_DONE;
    uint32_t slot_count = 1u << internode->buffer_sets.metadata_slot_count_log2,
             topk = ctx->shape.topk;
    uint32_t reduced_count =
        chunk < slot_count
            ? 0
            : first_node_token - ((slot_count - 1) << internode->metadata_per_chunk_log2);
    int progress =
        poll_stream(ctx, net_peer, CHANNEL_ROWS,
                    get_net_chunk_index(ctx, &params->chunking.layout, reduced_count, 0));
    if (progress != PROGRESS_MADE) return progress;

    char *dst_ptr = get_send_buffer(ctx, net_peer, CHANNEL_METADATA) +
                    get_resent_metadata_offset(ctx, chunk << internode->metadata_per_chunk_log2);
    const uint32_t *token_indices = params->internode.table.node_token_sources +
                                    params->internode.table.node_token_offsets[net_peer] +
                                    first_node_token;
    FOR_EACH_LANE (entry_index, metadata_count * topk) {
        uint32_t i = divide_by_reciprocal(entry_index, ctx->shape.topk_reciprocal),
                 k = entry_index - i * topk, token = token_indices[i];
        struct token_metadata *metadata =
            (struct token_metadata *)(dst_ptr + i * get_metadata_bytes(topk));
        if (k == 0) metadata->token = token;
        get_metadata_entries(metadata)[k] = params->table.entries[token * topk + k];
    }
    struct proxy_op op = {net_peer,
                          0,
                          CHANNEL_METADATA,
                          align_u32(metadata_count * get_metadata_bytes(topk), LINE_BYTES),
                          METADATA_CHUNK_BYTES,
                          internode->buffer_sets.metadata_slot_count_log2,
                          0};
    sync_warp();
    if (get_lane_index() == 0) {
        uint32_t fifo_slot = reserve_fifo_slot(ctx);
        fence_sys();
        post_proxy_op(ctx, fifo_slot, op, chunk);
        ++*resent_count;
    }
    sync_warp();
    return PROGRESS_MADE;
}

/* Sends all the metadata for which slots are free. */
DEVICE_INLINE int try_resend_all_metadata(const struct warp_context *ctx) {
    int merged = PROGRESS_DONE;
    ROLLED_FOR (uint32_t net_peer = 0; net_peer < ctx->params->internode.net_peer_count; net_peer++)
        for (int progress = PROGRESS_MADE; progress == PROGRESS_MADE;
             merged = merge_progress(merged, progress))
            progress = try_resend_metadata(ctx, net_peer);
    return merged;
}

/* Returns PROGRESS_MADE and sets *metadata, or returns the remote source's rank. The notify message
 * is checked first, since only matching arguments guarantee the metadata's size. */
DEVICE_INLINE int try_get_metadata(const struct warp_context *ctx, uint32_t net_peer,
                                   uint32_t node_token, uint32_t route_id,
                                   struct token_metadata **metadata) {
    const struct internode_params *internode = &ctx->params->internode;
    uint32_t index = node_token - internode->cached_metadata_count;
    if (node_token < internode->cached_metadata_count) {
        *metadata = (struct token_metadata *)get_cached_metadata(ctx, net_peer, node_token);
        return PROGRESS_MADE;
    }
    *metadata = (struct token_metadata *)(get_recv_buffer(ctx, net_peer, CHANNEL_METADATA) +
                                          get_resent_metadata_offset(ctx, index));
    bool is_present =
        get_lane_index() || (has_notify_arrived(ctx, net_peer, route_id, false) &&
                             has_stream_reached(ctx, net_peer, CHANNEL_METADATA,
                                                (index >> internode->metadata_per_chunk_log2) + 1));
    return warp_vote_all(is_present) ? (int)PROGRESS_MADE : (int)get_net_peer_rank(ctx, net_peer);
}

/* In an unreduced combine: the entries that have a row on this node. */
DEVICE_INLINE uint32_t find_forwarded_rows(const struct warp_context *ctx,
                                           const struct packed_entry *entries) {
    uint32_t row_mask = 0;
    FOR_EACH_OPERAND (k, ctx->shape.topk)
        row_mask |= (uint32_t)has_returned_row(ctx, get_local_entry(ctx, entries[LANE_OPERAND(k)]))
                    << k;
    return warp_reduce_or(row_mask);
}

/* Copies one slice of each of those rows to `chunk`, or to the ring of packed rows. */
DEVICE_INLINE void forward_unreduced_rows(struct warp_context *ctx,
                                          const struct ring_cursor *cursor,
                                          const struct operand *operands, uint32_t row_mask,
                                          char *chunk) {
    const struct chunk_layout *layout = get_chunk_layout(ctx, cursor->chunk_policy);
    uint32_t slice = get_slice_index(layout, cursor->next);
    char *dst_ptrs[OPERANDS_PER_LANE] = {};
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        uint32_t row_index = count_bits(row_mask & ((1u << k) - 1));
        dst_ptrs[LANE_OPERAND(k)] = has_packed_rows(ctx)
                                        ? get_packed_send_address(ctx, cursor, row_index) +
                                              get_net_row_offset(ctx, layout, 0, slice)
                                        : chunk + get_net_row_offset(ctx, layout, row_index, slice);
    }
    copy_operands(ctx, dst_ptrs, operands, row_mask, get_payload_bytes(ctx->params, layout, slice));
}

DEVICE_INLINE int try_forward_combine(struct warp_context *ctx, struct ring_scheduler *scheduler,
                                      uint32_t route_id, bool may_spin) {
    if (!scheduler->active_ring_count) return PROGRESS_DONE;
    select_next_ring(ctx, scheduler);
    struct served_src src = get_remote_src(ctx, &scheduler->cursor);
    const struct chunk_layout *layout = src.layout;
    uint32_t net_peer = scheduler->cursor.src_rank,
             node_token = scheduler->cursor.next >> layout->slice_count_log2;
    uint32_t slice = get_slice_index(layout, scheduler->cursor.next),
             chunk = get_net_chunk_index(ctx, layout, node_token, slice);
    struct token_metadata *metadata;
    int progress =
        poll_stream(ctx, net_peer, CHANNEL_CREDITS, get_required_credit_count(layout, chunk));
    if (progress == PROGRESS_MADE)
        progress = try_get_metadata(ctx, net_peer, node_token, route_id, &metadata);
    if (progress != PROGRESS_MADE) return progress;
    struct packed_entry entries[OPERANDS_PER_LANE] = {};
    FOR_EACH_OPERAND (k, ctx->shape.topk)
        entries[LANE_OPERAND(k)] = get_metadata_entries(metadata)[k];
    struct operand operands[OPERANDS_PER_LANE] = {};
    struct flag_condition conditions[OPERANDS_PER_LANE] = {};
    prepare_reduce(ctx, src, entries, is_combine_unreduced(ctx) ? metadata->token : 0, slice,
                   operands, conditions);
    if (ctx->eager_send)
        prefetch_operands(&ctx->staging, operands, ctx->params->group.local_rank,
                          get_payload_bytes(ctx->params, layout, slice));
    uint32_t row_mask = ctx->options.combine.unreduced ? find_forwarded_rows(ctx, entries) : 0;
    if (has_packed_rows(ctx))
        progress = poll_packed_ring(ctx, &scheduler->cursor, node_token, count_bits(row_mask));
    if (progress == PROGRESS_MADE)
        progress = poll_conditions(ctx, conditions, ctx->shape.topk, may_spin);
    if (progress != PROGRESS_MADE) return progress;

    char *dst_ptr = has_packed_rows(ctx) ? get_packed_send_address(ctx, &scheduler->cursor, 0)
                                         : get_send_buffer(ctx, net_peer, CHANNEL_ROWS) +
                                               get_net_chunk_offset(ctx, layout, chunk);
    struct proxy_op op = {net_peer,
                          0,
                          CHANNEL_ROWS,
                          get_net_chunk_stride(ctx, layout),
                          get_net_chunk_stride(ctx, layout),
                          layout->net_slot_count_log2,
                          0};
    if (ctx->options.combine.sums_weights && !slice) {
        float sums[OPERANDS_PER_LANE] = {};
        reduce_weights(ctx, src, entries, sums);
        FOR_EACH_OPERAND (k, ctx->shape.topk) ((float *)dst_ptr)[k] = sums[LANE_OPERAND(k)];
    }
    if (ctx->options.combine.unreduced) {
        forward_unreduced_rows(ctx, &scheduler->cursor, operands, row_mask, dst_ptr);
        op.bytes = get_net_row_offset(ctx, layout, count_bits(row_mask), 0);
        op.part_count_log2 = layout->net_part_count_log2;
    } else if (is_combine_quantized(ctx)) {
        write_quantized_sum(ctx, operands, dst_ptr + get_net_weights_bytes(ctx),
                            get_payload_bytes(ctx->params, layout, slice), QUANTIZED_BOTH);
    } else {
        drop_skipped_operands(ctx, operands);
        reduce_operands(&ctx->staging, operands, nullptr, nullptr,
                        dst_ptr + get_net_weights_bytes(ctx),
                        get_payload_bytes(ctx->params, layout, slice),
                        ctx->shape.by_expert ? REDUCE_WEIGHTED : REDUCE_PLAIN, USED_AGAIN);
    }
    if (has_packed_rows(ctx))
        chunk |= describe_packed_chunk(ctx, entries, metadata->token, row_mask, &op);
    uint32_t fifo_slot = get_lane_index() ? 0 : reserve_fifo_slot(ctx);
    release_chunks(ctx, src, operands, conditions);
    staging_release(&ctx->staging);
    if (get_lane_index() == 0) post_proxy_op(ctx, fifo_slot, op, chunk);
    return advance_ring_cursor(ctx, scheduler);
}
