/* A warp's side of the connection to a network peer (common/wire.h). */
#pragma once
#include "kernels/steps/scheduler.h"

DEVICE_INLINE uint32_t get_net_peer_rank(const struct warp_context *ctx, uint32_t net_peer) {
    return ctx->smem.net_peers[net_peer].rank;
}

DEVICE_INLINE uint64_t get_channel_offset(const struct warp_context *ctx, enum channel channel) {
    const struct net_buffer_sets *buffer_sets = &ctx->params->internode.buffer_sets;
    return buffer_sets->offset + ctx->epoch_state.buffer_set * buffer_sets->stride +
           buffer_sets->channels[channel];
}

DEVICE_INLINE char *get_send_buffer(const struct warp_context *ctx, uint32_t net_peer,
                                    enum channel channel) {
    return ctx->smem.net_peers[net_peer].send_buffer + get_channel_offset(ctx, channel);
}

DEVICE_INLINE char *get_recv_buffer(const struct warp_context *ctx, uint32_t net_peer,
                                    enum channel channel) {
    const struct internode_params *internode = &ctx->params->internode;
    return internode->recv_buffers + net_peer * internode->buffer_bytes +
           get_channel_offset(ctx, channel);
}

DEVICE_INLINE uint32_t get_net_buffer_set(const struct warp_context *ctx) {
    return ctx->params->internode.buffer_sets.first_index + ctx->epoch_state.buffer_set;
}

DEVICE_INLINE const uint64_t *get_signal_address(const struct warp_context *ctx, uint32_t net_peer,
                                                 enum channel channel) {
    const struct internode_params *internode = &ctx->params->internode;
    return internode->signals + get_signal_index(net_peer, internode->buffer_set_count,
                                                 get_net_buffer_set(ctx), channel);
}

/* A lane reserves a slot some time before it fills it, to hide the atomic's latency. It must not
 * wait for a peer in between, since the proxy reads its FIFO in order. */
DEVICE_INLINE uint32_t reserve_fifo_slot(const struct warp_context *ctx) {
    return fetch_increment(
        &get_control(ctx->params, ctx->params->group.local_rank)->proxy_fifo_tail);
}

/* Call after releasing the data that `op` sends. */
DEVICE_INLINE void post_proxy_op(const struct warp_context *ctx, uint32_t fifo_slot,
                                 struct proxy_op op, uint32_t value) {
    const struct internode_params *internode = &ctx->params->internode;
    op.buffer_set = get_net_buffer_set(ctx);
    struct proxy_fifo_entry *fifo_entry =
        &internode->proxy_fifo[fifo_slot & internode->proxy_fifo_mask];
    store_pair_relaxed_sys(&fifo_entry->op, pack_proxy_op(op), make_flag(ctx->epoch, value));
}

/* The warp sends the message that it has written to the send buffer. A fence costs a microsecond,
 * so needs_fence is set only if the peer depends on those bytes. */
DEVICE_INLINE void send_message(const struct warp_context *ctx, uint32_t net_peer,
                                enum channel channel, uint32_t byte_count, bool needs_fence,
                                uint32_t value) {
    struct proxy_op op = {net_peer, 0, (uint32_t)channel, align_u32(byte_count, LINE_BYTES), 0,
                          0,        0};
    sync_warp();
    if (get_lane_index()) return;
    uint32_t fifo_slot = reserve_fifo_slot(ctx);
    if (needs_fence) fence_sys();
    post_proxy_op(ctx, fifo_slot, op, value);
}

/* Network rings use the same slices as mailboxes, but have a different slot count. */
DEVICE_INLINE uint32_t get_net_slot(const struct chunk_layout *layout, uint32_t chunk) {
    return chunk & ((1u << layout->net_slot_count_log2) - 1);
}

/* What precedes a combine's rows in a network chunk. */
DEVICE_INLINE uint32_t get_net_weights_bytes(const struct warp_context *ctx) {
    return ctx->options.combine.sums_weights ? (uint32_t)WEIGHTS_BYTES : 0;
}

/* Each slice in a network chunk is one part of it, and of its credit. */
DEVICE_INLINE uint32_t get_net_part_count_log2(const struct warp_context *ctx,
                                               const struct chunk_layout *layout) {
    return ctx->options.combine.unreduced ? layout->net_part_count_log2 : 0;
}

/* Returns the number of credits that must have arrived before `chunk` is written. */
DEVICE_INLINE uint32_t get_required_credit_count(const struct chunk_layout *layout,
                                                 uint32_t chunk) {
    return chunk >> layout->net_slot_count_log2 ? chunk + 1 - (1u << layout->net_slot_count_log2)
                                                : 0;
}

/* Whether a later one of the stream's chunk_count chunks reuses this chunk's slot. */
DEVICE_INLINE bool needs_credit(const struct chunk_layout *layout, uint32_t chunk,
                                uint32_t chunk_count) {
    return (chunk_count - chunk - 1) >> layout->net_slot_count_log2;
}

DEVICE_INLINE void return_credit(const struct warp_context *ctx, uint32_t fifo_slot,
                                 uint32_t net_peer, const struct chunk_layout *layout,
                                 uint32_t chunk) {
    struct proxy_op op = {net_peer,
                          0,
                          CHANNEL_CREDITS,
                          0,
                          0,
                          layout->net_slot_count_log2,
                          get_net_part_count_log2(ctx, layout)};
    post_proxy_op(ctx, fifo_slot, op, chunk);
}

DEVICE_INLINE bool has_signal_reached(const struct warp_context *ctx, uint64_t signal,
                                      uint32_t expected_count) {
    return signal >> 32 == ctx->epoch && (uint32_t)signal >= expected_count;
}

/* Reads a signal that many warps poll for expected_count. It is in host memory, where reads of one
 * line are serialised, so only one warp at a time reads it, and stores a copy in the buffer set. */
DEVICE_INLINE uint64_t read_signal(const struct warp_context *ctx, uint32_t net_peer,
                                   enum channel channel, uint32_t expected_count) {
    const uint64_t *signal = get_signal_address(ctx, net_peer, channel);
    uint64_t *device_copy = (uint64_t *)(ctx->self_buffer_set + ctx->params->buffer_sets.signals) +
                            net_peer * CHANNEL_COUNT + channel;
    uint64_t word = load_acquire_sys(device_copy);
    if (!(word & SIGNAL_BEING_READ) && !has_signal_reached(ctx, word, expected_count)) {
        word = fetch_or_acquire_gpu(device_copy, SIGNAL_BEING_READ);
        if (!(word & SIGNAL_BEING_READ))
            store_release_gpu(device_copy, word = load_acquire_host(signal));
    }
    return word & ~SIGNAL_BEING_READ;
}

/* Each block caches the highest count that it has seen of each signal. */
DEVICE_INLINE uint32_t *get_cached_signal(const struct warp_context *ctx, uint32_t net_peer,
                                          enum channel channel) {
    return &ctx->smem.latest_signals[net_peer * CHANNEL_COUNT + channel];
}

/* Whether a stream's count has reached expected_count; the lane may then read those chunks. */
DEVICE_INLINE bool has_stream_reached(const struct warp_context *ctx, uint32_t net_peer,
                                      enum channel channel, uint32_t expected_count) {
    if (!expected_count ||
        smem_load_acquire(get_cached_signal(ctx, net_peer, channel)) >= expected_count)
        return true;
    uint64_t signal = read_signal(ctx, net_peer, channel, expected_count);
    if (signal >> 32 != ctx->epoch) return false;
    smem_release_max(get_cached_signal(ctx, net_peer, channel), (uint32_t)signal);
    return (uint32_t)signal >= expected_count;
}

/* has_stream_reached for the whole warp. Returns the peer's rank, or PROGRESS_MADE. */
DEVICE_INLINE int poll_stream(const struct warp_context *ctx, uint32_t net_peer,
                              enum channel channel, uint32_t expected_count) {
    bool has_reached =
        get_lane_index() || has_stream_reached(ctx, net_peer, channel, expected_count);
    return warp_vote_all(has_reached) ? (int)PROGRESS_MADE : (int)get_net_peer_rank(ctx, net_peer);
}

enum { INVALID_NET_PEER = INVALID_RANK };

/* A token's single transfer to another node, for all its entries there, as seen by one entry. */
struct node_token {
    /* INVALID_NET_PEER unless the entry is on another node and, in an unreduced combine, has a row
     */
    uint32_t net_peer;
    uint32_t index;        /* among the source's node tokens for that node */
    uint32_t entry_index;  /* among the token's entries there; entry 0 represents all */
    uint32_t packed_index; /* of the entry's row, if rows are packed (packed_rows.h) */
};

DEVICE_INLINE bool is_first_remote_entry(struct node_token node_token) {
    return node_token.net_peer != INVALID_NET_PEER && !node_token.entry_index;
}

DEVICE_INLINE void find_node_tokens(const struct warp_context *ctx,
                                    const struct token_cursor *cursor,
                                    struct node_token *node_tokens) {
    uint32_t net_peers[OPERANDS_PER_LANE] = {INVALID_NET_PEER}, match_masks[OPERANDS_PER_LANE];
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct topk_entry entry = unpack_entry(cursor->entries[LANE_OPERAND(k)]);
        uint32_t dst_rank = entry.dst_rank;
        bool lacks_row =
            ctx->options.combine.unreduced && !ctx->shape.by_expert && !entry.rank_entry_count;
        bool is_remote = dst_rank != INVALID_RANK && !lacks_row &&
                         get_rank_location(ctx, dst_rank).node != ctx->params->internode.node;
        net_peers[LANE_OPERAND(k)] = is_remote ? (uint32_t)get_rank_location(ctx, dst_rank).net_peer
                                               : (uint32_t)INVALID_NET_PEER;
    }
    match_operands(net_peers, ctx->shape.topk, match_masks);
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct node_token node_token = {
            net_peers[LANE_OPERAND(k)], cursor->node_token_indices[LANE_OPERAND(k)],
            count_bits(match_masks[LANE_OPERAND(k)] & ((1u << k) - 1)), 0};
        node_tokens[LANE_OPERAND(k)] = node_token;
    }
}

/* Like poll_conditions, for a task that needs required_counts[k] on the channel of each of a
 * token's network peers. */
DEVICE_INLINE int poll_node_token_signals(const struct warp_context *ctx,
                                          const struct node_token *node_tokens,
                                          enum channel channel, const uint32_t *required_counts,
                                          bool may_spin) {
    ROLLED_FOR (uint32_t poll_count = may_spin ? SPIN_POLL_COUNT : 1;;) {
        uint32_t missing_rank = 0;
        FOR_EACH_OPERAND (k, ctx->shape.topk)
            if (is_first_remote_entry(node_tokens[LANE_OPERAND(k)]) &&
                !has_stream_reached(ctx, node_tokens[LANE_OPERAND(k)].net_peer, channel,
                                    required_counts[LANE_OPERAND(k)]))
                missing_rank = get_net_peer_rank(ctx, node_tokens[LANE_OPERAND(k)].net_peer) + 1;
        missing_rank = warp_reduce_max(missing_rank);
        if (!missing_rank || !--poll_count) return (int)missing_rank - 1;
    }
}

/* Merges the results of two attempts. */
DEVICE_INLINE int merge_progress(int progress, int other_progress) {
    return progress == PROGRESS_MADE || other_progress == PROGRESS_MADE ? (int)PROGRESS_MADE
           : progress >= 0                                              ? progress
                                                                        : other_progress;
}

/* A forwarder's warps process network rings as a destination's process mailbox rings. The cursor's
 * src_rank holds the network peer's index, and its first_index the remote source's rank. */
DEVICE_INLINE struct served_src get_remote_src(const struct warp_context *ctx,
                                               const struct ring_cursor *cursor) {
    struct served_src src = {1 + cursor->src_rank, cursor->first_index,
                             get_chunk_layout(ctx, cursor->chunk_policy)};
    return src;
}

DEVICE_INLINE void init_remote_ring(const struct warp_context *ctx,
                                    struct ring_scheduler *scheduler, uint32_t net_peer,
                                    uint32_t policy, uint32_t node_token_count) {
    uint32_t src_rank = get_net_peer_rank(ctx, net_peer);
    struct recv_summary summary = {0, 0, src_rank, 0, get_ring_policy(ctx, src_rank, policy)};
    init_ring_cursor(ctx, scheduler, net_peer, summary,
                     node_token_count << get_chunk_layout(ctx, policy)->slice_count_log2, 0);
}

DEVICE_INLINE char *get_cached_metadata(const struct warp_context *ctx, uint32_t net_peer,
                                        uint32_t node_token) {
    return ctx->params->internode.table.cached_metadata +
           ((uint64_t)net_peer * ctx->params->internode.cached_metadata_count + node_token) *
               get_metadata_bytes(ctx->shape.topk);
}
