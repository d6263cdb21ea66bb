/* Notify messages: the first message of a call on each connection.
 *
 * A notify message holds the sender's call header and, from a source to its forwarder, the source's
 * count record for every rank on that node, which the forwarder posts to them. Its signal is a
 * digest of the arguments that ranks must agree on, so the header is read only to report a
 * mismatch. Local ranks compare their headers, so the two checks cover the group. */
#pragma once
#include "kernels/steps/exit.h"
#include "net_peer.h"

DEVICE_INLINE uint32_t get_notify_digest(const struct warp_context *ctx, uint32_t route_id) {
    return (ctx->params->internode.digest ^ route_id) % SIGNAL_BEING_READ;
}

/* Control tasks are distributed over all warps of all blocks, starting with the control warps. */
#define FOR_EACH_CONTROL_TASK(task, ctx, n)                              \
    ROLLED_FOR (uint32_t task = get_first_control_task(ctx); task < (n); \
                task += get_item_stride(ctx))

DEVICE_INLINE uint32_t get_first_control_task(const struct warp_context *ctx) {
    uint32_t warp_count = ctx->params->roles.warp_count,
             rotated_index = ctx->warp_index + warp_count - warp_count / 2;
    return (rotated_index < warp_count ? rotated_index : rotated_index - warp_count) *
               get_block_count() +
           get_block_index();
}

/* Returns the maximum number of rows that this source adds to any segment. */
DEVICE_INLINE uint32_t get_max_segment_rows(const struct warp_context *ctx) {
    uint32_t max_rows = 0, first = ctx->shape.by_expert ? get_expert_bin(&ctx->shape, 0) : 0;
    FOR_EACH_LANE (i, get_bucket_count(&ctx->shape))
        max_rows = max_u32(max_rows, ctx->smem.sent_counts[first + i]);
    return warp_reduce_max(max_rows);
}

/* A barrier's count record is one word of any value, which signals only the source's arrival. */
DEVICE_INLINE bool has_counts(const struct warp_context *ctx) {
    return ctx->params->internode.record_word_count > 1;
}

DEVICE_INLINE uint32_t compute_count_word(const struct warp_context *ctx, uint32_t dst_rank,
                                          uint32_t word, uint32_t max_rows) {
    const struct kernel_params *params = ctx->params;
    const uint32_t *sent_counts = ctx->smem.sent_counts;
    uint32_t local_expert = word - RECORD_ENTRIES;
    switch (word) {
    case RECORD_BATCH:
        return params->header.token_count << RECORD_POLICY_BITS | params->header.chunk_policy |
               (has_counts(ctx) && sent_counts[get_invalid_index_bin(params)]
                    ? RECORD_HAS_INVALID_INDEX
                    : 0);
    case RECORD_CAPACITY: return params->header.capacity;
    case RECORD_MAX_ROWS: return max_rows;
    case RECORD_NODE_TOKENS:
        return sent_counts[get_node_bin(params, get_rank_location(ctx, dst_rank).node)];
    case RECORD_RANK_TOKENS: return sent_counts[dst_rank];
    case RECORD_MULTI_ENTRY_TOKENS: return sent_counts[get_multi_entry_bin(&ctx->shape, dst_rank)];
    default:
        return local_expert < get_local_expert_count(&ctx->shape, dst_rank)
                   ? sent_counts[get_expert_bin(
                         &ctx->shape, get_first_expert(&ctx->shape, dst_rank) + local_expert)]
                   : 0;
    }
}

/* A destination rank's count records are [word, source rank]. */
DEVICE_INLINE uint64_t *get_count_records(const struct warp_context *ctx, uint32_t local_rank) {
    return (uint64_t *)(get_buffer_set(ctx, local_rank) + ctx->params->buffer_sets.count_records);
}

DEVICE_INLINE void post_count_word(const struct warp_context *ctx, uint32_t local_rank,
                                   uint32_t src_rank, uint32_t word, uint32_t value) {
    store_relaxed_sys(&get_count_records(ctx, local_rank)[word * ctx->shape.rank_count + src_rank],
                      make_flag(ctx->epoch, value));
}

DEVICE_INLINE void send_notify(const struct warp_context *ctx, uint32_t net_peer, uint32_t route_id,
                               uint32_t max_rows) {
    const struct internode_params *internode = &ctx->params->internode;
    struct net_peer peer = ctx->smem.net_peers[net_peer];
    uint32_t *message = (uint32_t *)get_send_buffer(ctx, net_peer, CHANNEL_NOTIFY);
    uint32_t word_count = has_counts(ctx) ? peer.node_rank_count * internode->record_word_count : 0;
    FOR_EACH_LANE (word, HEADER_AGREED_WORDS)
        message[word] = get_self_header_word(ctx->params, word, route_id);
    FOR_EACH_LANE (i, word_count) {
        uint32_t local_rank = divide_by_reciprocal(i, internode->record_words_reciprocal);
        message[NOTIFY_HEADER_BYTES / 4 + i] =
            compute_count_word(ctx, ctx->smem.ranks_by_node[peer.first_rank_index + local_rank],
                               i - local_rank * internode->record_word_count, max_rows);
    }
    send_message(ctx, net_peer, CHANNEL_NOTIFY, NOTIFY_HEADER_BYTES + 4 * word_count, word_count,
                 get_notify_digest(ctx, route_id));
}

/* Sends the notify messages, and posts the count records, if any, to the local ranks. The whole
 * block must have written smem.sent_counts. */
DEVICE_INLINE void send_notifies_and_counts(const struct warp_context *ctx, uint32_t route_id) {
    const struct kernel_params *params = ctx->params;
    uint32_t net_peer_count = params->internode.net_peer_count,
             word_count = params->internode.record_word_count;
    FOR_EACH_CONTROL_TASK (task, ctx,
                           net_peer_count + (word_count ? params->group.local_rank_count : 0)) {
        uint32_t max_rows = has_counts(ctx) ? get_max_segment_rows(ctx) : 0,
                 local_rank = task - net_peer_count;
        if (task < net_peer_count) {
            send_notify(ctx, task, route_id, max_rows);
            continue;
        }
        FOR_EACH_LANE (word, word_count)
            post_count_word(
                ctx, local_rank, params->group.rank, word,
                compute_count_word(ctx, get_global_rank(ctx, local_rank), word, max_rows));
    }
}

DEVICE_NOINLINE void report_notify_mismatch(const struct kernel_params *params,
                                            const uint32_t *message, uint32_t peer_rank) {
    uint32_t word = 0;
    while (word < HEADER_ROUTE_WORD && message[word] == get_header_word(&params->header, word))
        word++;
    fail_group(params, FAILURE_ARGUMENT_MISMATCH, word, peer_rank);
}

/* Whether the peer's notify message has arrived and matches. A mismatch fails the group, which the
 * waiting lane detects at its next timeout check. With is_only_reader, the lane reads the signal
 * directly. */
DEVICE_INLINE bool has_notify_arrived(const struct warp_context *ctx, uint32_t net_peer,
                                      uint32_t route_id, bool is_only_reader) {
    if (smem_load_acquire(get_cached_signal(ctx, net_peer, CHANNEL_NOTIFY))) return true;
    uint64_t signal = is_only_reader
                          ? load_acquire_host(get_signal_address(ctx, net_peer, CHANNEL_NOTIFY))
                          : read_signal(ctx, net_peer, CHANNEL_NOTIFY, 0);
    if (signal >> 32 != ctx->epoch) return false;
    bool is_match = (uint32_t)signal == get_notify_digest(ctx, route_id);
    if (is_match)
        smem_release_max(get_cached_signal(ctx, net_peer, CHANNEL_NOTIFY), 1);
    else
        report_notify_mismatch(ctx->params,
                               (const uint32_t *)get_recv_buffer(ctx, net_peer, CHANNEL_NOTIFY),
                               get_net_peer_rank(ctx, net_peer));
    return is_match;
}

/* Waits for this warp's notify messages, and posts their count records to the local ranks. */
DEVICE_INLINE bool receive_notifies(const struct warp_context *ctx, uint32_t route_id) {
    const struct internode_params *internode = &ctx->params->internode;
    FOR_EACH_CONTROL_TASK (net_peer, ctx, internode->net_peer_count) {
        struct timeout_state timeout = {};
        bool ok = true;
        while (ok && !get_lane_index() && !has_notify_arrived(ctx, net_peer, route_id, true))
            ok =
                poll_timeout(ctx->params, &timeout, PHASE_NOTIFY, get_net_peer_rank(ctx, net_peer));
        if (!warp_vote_all(ok)) return false;
        const uint32_t *records =
            (const uint32_t *)(get_recv_buffer(ctx, net_peer, CHANNEL_NOTIFY) +
                               NOTIFY_HEADER_BYTES);
        FOR_EACH_LANE (i, net_peer < internode->remote_src_count
                              ? ctx->params->group.local_rank_count * internode->record_word_count
                              : 0) {
            uint32_t local_rank = divide_by_reciprocal(i, internode->record_words_reciprocal);
            post_count_word(ctx, local_rank, get_net_peer_rank(ctx, net_peer),
                            i - local_rank * internode->record_word_count,
                            has_counts(ctx) ? records[i] : 0);
        }
    }
    return true;
}

/* A masked source's count record is empty, and constrains neither capacity nor chunk policy. */
DEVICE_INLINE uint32_t get_masked_count_word(uint32_t word) {
    return word == RECORD_CAPACITY ? INT32_MAX : word == RECORD_BATCH ? CHUNK_POLICY_PUSHED : 0;
}

DEVICE_INLINE bool wait_for_count_word(const struct warp_context *ctx, uint32_t i) {
    uint32_t word = divide_by_reciprocal(i, ctx->shape.rank_count_reciprocal),
             src_rank = i - word * ctx->shape.rank_count;
    if (!is_masked(ctx, src_rank))
        return wait_for_flag(ctx->params, ctx->epoch,
                             &get_count_records(ctx, ctx->params->group.local_rank)[i],
                             PHASE_COUNTS, src_rank, &ctx->smem.count_records[i]);
    ctx->smem.count_records[i] = ctx->is_elastic && ctx->options.dispatch.cached_route
                                     ? get_saved_counts(ctx->params).words[i]
                                     : get_masked_count_word(word);
    return true;
}

/* The whole block copies the local ranks' headers and all count records to shared memory. */
DEVICE_INLINE bool wait_for_count_records(const struct warp_context *ctx, uint32_t route_id) {
    uint32_t header_task_count = get_header_task_count(ctx);
    uint32_t task_count =
        header_task_count + ctx->params->internode.record_word_count * ctx->shape.rank_count;
    bool ok = receive_notifies(ctx, route_id);
    ROLLED_FOR (uint32_t task = get_reverse_thread_index(0); ok && task < task_count;
                task += get_thread_count())
        ok = task < header_task_count ? wait_for_header_word(ctx, task, route_id)
                                      : wait_for_count_word(ctx, task - header_task_count);
    return block_vote_all(ok);
}
