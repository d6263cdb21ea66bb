/* The flags that start and end a call: call headers, and completion of direct transfers.
 *
 * A header is posted without a fence. What it guarantees (outputs are free, inputs are ready) was
 * done by earlier launches, which had completed before this launch loaded its epoch state. */
#pragma once
#include "local_ranks.h"

DEVICE_INLINE uint32_t get_self_header_word(const struct kernel_params *params, uint32_t word,
                                            uint32_t route_id) {
    return word == HEADER_ROUTE_WORD ? route_id : get_header_word(&params->header, word);
}

/* The local ranks are distributed over the blocks. */
#define FOR_EACH_PEER_OF_BLOCK(peer, ctx)                                                        \
    ROLLED_FOR (uint32_t peer = get_block_index(); peer < (ctx)->params->group.local_rank_count; \
                peer += get_block_count())

/* The control warp writes the call header to every local rank, and advances the epoch. route_id
 * identifies the route that the call follows, or is 0. */
DEVICE_INLINE void post_call_header(const struct warp_context *ctx, bool with_header,
                                    uint32_t route_id) {
    if (!is_control_warp(ctx)) return;
    FOR_EACH_LANE (word, with_header && !ctx->failure ? (uint32_t)HEADER_WORDS : 0)
        FOR_EACH_PEER_OF_BLOCK (peer, ctx)
            store_relaxed_sys(
                &get_control_at_peer(ctx, peer)->header[word],
                make_flag(ctx->epoch, get_self_header_word(ctx->params, word, route_id)));
    advance_epoch(ctx);
}

/* Reports the first differing header word, since one mismatch causes others. A rank's header
 * differs from its own only if a finish launch is paired with another call's send launch. */
DEVICE_NOINLINE void report_argument_mismatch(const struct kernel_params *params,
                                              const struct peer_control_block *peer_control,
                                              uint32_t epoch, uint32_t peer, uint32_t route_id) {
    if (peer == params->group.rank) fail_group(params, FAILURE_SPLIT_MISMATCH, 0, peer);
    for (uint32_t word = 0, peer_value; word < HEADER_AGREED_WORDS; word++) {
        if (!wait_for_flag(params, epoch, &peer_control->header[word], PHASE_HEADER, peer,
                           &peer_value))
            return;
        if (peer_value == get_self_header_word(params, word, route_id)) continue;
        fail_group(params, FAILURE_ARGUMENT_MISMATCH, word, peer);
        return;
    }
}

DEVICE_INLINE uint32_t get_header_task_count(const struct warp_context *ctx) {
    return ctx->params->group.local_rank_count * HEADER_WORDS;
}

/* Copies one word of one header to shared memory, and checks it if ranks must agree on it. */
DEVICE_INLINE bool wait_for_header_word(const struct warp_context *ctx, uint32_t task,
                                        uint32_t route_id) {
    uint32_t local_rank = task / HEADER_WORDS, word = task % HEADER_WORDS, value;
    uint32_t peer = get_global_rank(ctx, local_rank);
    if (!wait_for_flag(ctx->params, ctx->epoch,
                       &get_control_from_peer(ctx, local_rank)->header[word], PHASE_HEADER, peer,
                       &value))
        return false;
    ((uint32_t *)ctx->smem.headers)[task] = value;
    bool must_match = word < HEADER_AGREED_WORDS || peer == ctx->params->group.rank;
    if (!must_match || value == get_self_header_word(ctx->params, word, route_id)) return true;
    report_argument_mismatch(ctx->params, get_control_from_peer(ctx, local_rank), ctx->epoch, peer,
                             route_id);
    return false;
}

/* Called by warps [0, notify_warp_count). Returns whether all of them succeeded and passed `ok`. */
DEVICE_INLINE bool wait_for_headers(const struct warp_context *ctx, uint32_t route_id, bool ok) {
    ROLLED_FOR (uint32_t task = get_thread_index(); ok && task < get_header_task_count(ctx);
                task += ctx->params->roles.notify_warp_count * LANES)
        ok = wait_for_header_word(ctx, task, route_id);
    return warp_group_vote_all(ctx->params->roles.notify_warp_count, ok);
}

/* Whether transfers between a source and a destination rank bypass the mailbox entirely. */
DEVICE_INLINE bool is_direct(const struct call_header *src_header,
                             const struct call_header *dst_header) {
    return !src_header->eager_send && dst_header->path == PATH_DIRECT;
}

/* Each block signals completion to the destination ranks whose memory it accessed directly, and the
 * last block waits for that signal from every source. The fence is needed only if has_written. */
DEVICE_INLINE bool finish_direct_transfers(struct warp_context *ctx, bool has_written, bool ok) {
    const struct kernel_params *params = ctx->params;
    const struct call_header *headers = ctx->smem.headers;
    if (!ctx->eager_send) {
        if (has_written) staging_flush(&ctx->staging);
        if (!block_vote_all(ok)) return false;
        /* A peer that aborted may have had its rows overwritten while this rank read them. */
        if (!has_written && is_control_warp(ctx)) check_group_failure(params);
        FOR_EACH_THREAD (dst_rank, params->group.local_rank_count) {
            if (!is_direct(&params->header, &headers[dst_rank])) continue;
            if (has_written) fence_sys();
            store_relaxed_sys(&get_control_at_peer(ctx, dst_rank)->done[get_block_index()],
                              make_flag(ctx->epoch, 0));
        }
    }
    if (!is_last_block() || params->header.path != PATH_DIRECT) return ok;
    if (ctx->eager_send && !block_vote_all(ok)) return false;
    ROLLED_FOR (uint32_t src_rank = ctx->warp_index, value;
                src_rank < params->group.local_rank_count; src_rank += params->roles.warp_count)
        if (is_direct(&headers[src_rank], &params->header))
            FOR_EACH_LANE (block, headers[src_rank].block_count)
                ok = ok && wait_for_flag(ctx->params, ctx->epoch,
                                         &get_control_from_peer(ctx, src_rank)->done[block],
                                         PHASE_DONE, get_global_rank(ctx, src_rank), &value);
    return ok;
}

/* Fails the group unless the route table was written for this group and shape. */
DEVICE_INLINE bool check_route_fingerprint(const struct warp_context *ctx,
                                           struct route_header route_header) {
    if (route_header.fingerprint == ctx->params->route_fingerprint) return true;
    if (get_lane_index() == 0)
        fail_group(ctx->params, FAILURE_INVALID_ROUTE, 0, ctx->params->group.rank);
    return false;
}
