/* Packed rows: how an unreduced combine crosses the network in compact split buffer sets.
 *
 * Any one connection may carry topk rows of every token, but all of a source's connections together
 * carry no more than that. So the source has one packed buffer, with topk rows per token, ordered
 * by node. The rows that one node returns for a token are adjacent there, and form one chunk.
 *
 * A forwarder may have to send that much to each of its remote sources. It appends the rows to a
 * ring in the send buffer, and reuses their space once the network has read them. That needs only
 * the peer's proxy or NIC, so a send launch still waits for no call on another node. A ring holds
 * at least topk rows, and the proxy sends chunks in order, so the lowest unsent chunk gets its
 * space. */
#pragma once
#include "net_peer.h"

DEVICE_INLINE bool has_packed_rows(const struct warp_context *ctx) {
    return ctx->options.compact_split && ctx->options.combine.unreduced;
}

DEVICE_INLINE uint32_t get_packed_stride(const struct warp_context *ctx) {
    return get_packed_row_stride(ctx->params->row_bytes, get_net_weights_bytes(ctx));
}

DEVICE_INLINE bool has_returned_row(const struct warp_context *ctx, struct topk_entry entry) {
    return entry.dst_rank != INVALID_RANK && (ctx->shape.by_expert || entry.rank_entry_count);
}

/* Computes the index of each entry's row in the source's packed buffer. */
DEVICE_INLINE void find_packed_indices(const struct warp_context *ctx,
                                       const struct packed_entry *entries, uint32_t token,
                                       uint32_t *packed_indices) {
    uint32_t topk = ctx->shape.topk, keys[OPERANDS_PER_LANE] = {};
    FOR_EACH_OPERAND (k, topk) {
        struct topk_entry entry = unpack_entry(entries[LANE_OPERAND(k)]);
        keys[LANE_OPERAND(k)] =
            has_returned_row(ctx, entry)
                ? get_rank_location(ctx, entry.dst_rank).node * FERRY_MAX_TOPK + k
                : UINT32_MAX;
        packed_indices[LANE_OPERAND(k)] = token * topk;
    }
    ROLLED_FOR (uint32_t other = 0; other < topk; other++) {
        uint32_t other_key = get_operand_value(keys, other);
        FOR_EACH_OPERAND (k, topk)
            packed_indices[LANE_OPERAND(k)] += other_key < keys[LANE_OPERAND(k)];
    }
}

DEVICE_INLINE const char *get_packed_recv_address(const struct warp_context *ctx,
                                                  uint32_t packed_index) {
    const struct internode_params *internode = &ctx->params->internode;
    return internode->packed_buffers +
           ctx->epoch_state.buffer_set * internode->buffer_sets.packed_bytes +
           (uint64_t)packed_index * get_packed_stride(ctx);
}

/* Of row `row_index` of the cursor's chunk. Call after poll_packed_ring. */
DEVICE_INLINE char *get_packed_send_address(const struct warp_context *ctx,
                                            const struct ring_cursor *cursor, uint32_t row_index) {
    uint32_t slot =
        (cursor->counted_row_count + row_index) % ctx->params->internode.packed_slot_count;
    return get_send_buffer(ctx, cursor->src_rank, CHANNEL_ROWS) +
           (uint64_t)slot * get_packed_stride(ctx);
}

/* Advances the cursor's counts to the rows of all node tokens before node_token. A split call's
 * route has cached all their metadata. */
DEVICE_INLINE void count_earlier_rows(const struct warp_context *ctx, struct ring_cursor *cursor,
                                      uint32_t node_token) {
    uint32_t topk = ctx->shape.topk, row_count = 0;
    if (node_token == cursor->counted_token_count) return;
    FOR_EACH_LANE (entry_index, (node_token - cursor->counted_token_count) * topk) {
        uint32_t i = divide_by_reciprocal(entry_index, ctx->shape.topk_reciprocal);
        struct token_metadata *metadata = (struct token_metadata *)get_cached_metadata(
            ctx, cursor->src_rank, cursor->counted_token_count + i);
        row_count += has_returned_row(
            ctx, get_local_entry(ctx, get_metadata_entries(metadata)[entry_index - i * topk]));
    }
    cursor->counted_token_count = node_token;
    cursor->counted_row_count += warp_reduce_max(warp_scan_inclusive(row_count));
}

/* Returns PROGRESS_MADE if the ring has space for node_token's rows, or else the peer's rank. */
DEVICE_INLINE int poll_packed_ring(const struct warp_context *ctx, struct ring_cursor *cursor,
                                   uint32_t node_token, uint32_t row_count) {
    count_earlier_rows(ctx, cursor, node_token);
    uint32_t end = cursor->counted_row_count + row_count;
    return poll_stream(ctx, cursor->src_rank, CHANNEL_CREDITS,
                       end - min_u32(end, ctx->params->internode.packed_slot_count));
}

/* Completes the proxy_op of a chunk, and returns the upper bits of its value. */
DEVICE_INLINE uint32_t describe_packed_chunk(const struct warp_context *ctx,
                                             const struct packed_entry *entries, uint32_t token,
                                             uint32_t row_mask, struct proxy_op *op) {
    uint32_t packed_indices[OPERANDS_PER_LANE] = {};
    find_packed_indices(ctx, entries, token, packed_indices);
    op->channel = CHANNEL_PACKED_ROWS;
    op->stride = get_packed_stride(ctx);
    op->bytes = count_bits(row_mask) * op->stride;
    op->slot_count_log2 = ceil_log2(ctx->params->buffer_sets.max_tokens);
    return get_operand_value(packed_indices, find_lowest_bit(row_mask)) << op->slot_count_log2;
}
