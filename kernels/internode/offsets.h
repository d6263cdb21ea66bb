/* Internode row offsets. The counts of all ranks would be too many for every rank to read, so each
 * destination rank computes the offsets of its own segments, and replies to every ingress rank with
 * the base rows of the sources that it serves.
 *
 * That reveals an overflow only within the destination's node. Forwarders therefore send their
 * remote sources an overflow status, concurrently with the rows. None is sent if the count records
 * already prove that every capacity suffices, as they usually do in decode. */
#pragma once
#include "kernels/steps/row_offsets.h"
#include "notify.h"

DEVICE_INLINE uint32_t get_count_word(const struct warp_context *ctx, uint32_t src_rank,
                                      enum count_record_word word) {
    return ctx->smem.count_records[word * ctx->shape.rank_count + src_rank];
}

DEVICE_INLINE uint32_t get_src_chunk_policy(const struct warp_context *ctx, uint32_t src_rank) {
    return get_count_word(ctx, src_rank, RECORD_BATCH) % (1 << RECORD_POLICY_BITS);
}

/* Every rank computes the same result. */
DEVICE_INLINE struct count_summary summarize_counts(const struct warp_context *ctx) {
    const struct shape *shape = &ctx->shape;
    uint32_t max_rows = 0, total_rows = 0, min_capacity = INT32_MAX;
    bool is_pushed = true;
    FOR_EACH_LANE (src_rank, shape->rank_count) {
        max_rows = max_u32(max_rows, get_count_word(ctx, src_rank, RECORD_MAX_ROWS));
        total_rows =
            min_u32(total_rows + get_count_word(ctx, src_rank, RECORD_MAX_ROWS), INT32_MAX);
        min_capacity = min_u32(min_capacity, get_count_word(ctx, src_rank, RECORD_CAPACITY));
        is_pushed = is_pushed && get_src_chunk_policy(ctx, src_rank) & CHUNK_POLICY_PUSHED;
    }
    uint64_t segment_row_bound =
        warp_reduce_max(shape->by_expert ? warp_scan_inclusive(total_rows) : max_rows);
    uint64_t segment_count =
        shape->by_expert ? ctx->params->internode.max_local_experts : shape->rank_count;
    uint64_t row_bound = shape->strided ? segment_row_bound
                                        : segment_count * pad_row_count((uint32_t)segment_row_bound,
                                                                        shape->alignment);
    struct count_summary summary = {0, row_bound > ~warp_reduce_max(~min_capacity),
                                    warp_vote_all(is_pushed)};
    return summary;
}

/* Called by the whole block. Turns each expert's entry counts into smem.src_offsets, and fills the
 * other arrays that a destination rank has in an intranode call. */
DEVICE_INLINE void compute_self_offsets(const struct warp_context *ctx, bool counts_experts) {
    const struct kernel_params *params = ctx->params;
    const struct smem *smem = &ctx->smem;
    uint32_t rank_count = ctx->shape.rank_count;
    if (counts_experts) {
        ROLLED_FOR (uint32_t segment = ctx->warp_index;
                    segment < params->internode.max_local_experts;
                    segment += params->roles.warp_count) {
            uint32_t *entry_counts = smem->src_offsets + segment * rank_count;
            uint32_t total = compute_packed_offsets(entry_counts, rank_count, 1, entry_counts);
            if (get_lane_index() == 0) smem->expert_totals[segment] = total;
        }
        sync_block();
    }
    ROLLED_FOR (uint32_t task = ctx->warp_index; task < 4; task += params->roles.warp_count) {
        if (task == 0) {
            uint32_t required_capacity =
                compute_segment_offsets(&ctx->shape, get_segment_row_counts(ctx),
                                        get_segment_count(&ctx->shape, params->group.rank),
                                        params->header.capacity, smem->segment_offsets);
            FOR_EACH_LANE (local_rank, get_block_index() ? 0 : params->group.local_rank_count)
                store_relaxed_sys(&get_control_at_peer(ctx, local_rank)->required_capacity,
                                  make_flag(ctx->epoch, required_capacity));
            if (get_lane_index() == 0)
                smem->required_capacities[params->group.local_rank] = required_capacity;
        } else if (task == 1) {
            struct count_summary summary = summarize_counts(ctx);
            if (get_lane_index() == 0) *smem->count_summary = summary;
        } else if (task == 2) {
            compute_record_offsets(ctx, smem->rank_token_counts,
                                   ctx->shape.by_expert ? rank_count : 0);
        } else if (params->header.op == OP_DISPATCH && params->launch_kind == LAUNCH_UNSPLIT) {
            compute_packed_offsets(smem->sent_counts + get_node_bin(params, 0),
                                   params->internode.node_count, 1, smem->node_token_offsets);
        }
    }
    sync_block();
}

/* An ingress rank's offset replies are [served source, local rank, segment]. */
DEVICE_INLINE uint64_t *get_offset_replies(const struct warp_context *ctx, uint32_t local_rank) {
    return (uint64_t *)(get_buffer_set(ctx, local_rank) + ctx->params->buffer_sets.offset_replies);
}

DEVICE_INLINE void post_offset_replies(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    uint32_t rank_count = ctx->shape.rank_count, segment_count = params->internode.buckets_per_rank;
    ROLLED_FOR (uint32_t i = get_first_item(ctx) * LANES + get_lane_index();
                i < segment_count * rank_count; i += get_item_stride(ctx) * LANES) {
        uint32_t segment = divide_by_reciprocal(i, ctx->shape.rank_count_reciprocal),
                 src_rank = i - segment * rank_count;
        if (is_masked(ctx, src_rank)) continue;
        struct rank_location location = get_rank_location(ctx, src_rank);
        uint32_t row = !ctx->shape.by_expert ? ctx->smem.segment_offsets[src_rank]
                       : segment < get_local_expert_count(&ctx->shape, params->group.rank)
                           ? ctx->smem.segment_offsets[segment] + ctx->smem.src_offsets[i]
                           : 0;
        store_relaxed_sys(
            &get_offset_replies(
                ctx,
                location.ingress_rank)[(location.served_src_index * params->group.local_rank_count +
                                        params->group.local_rank) *
                                           segment_count +
                                       segment],
            make_flag(ctx->epoch, row));
    }
}

/* Called by the whole block. */
DEVICE_INLINE enum offsets_status wait_for_offset_replies(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    uint32_t local_rank_count = params->group.local_rank_count;
    bool ok = true, has_capacity = true;
    FOR_EACH_THREAD (task, local_rank_count + get_internode_base_row_count(params)) {
        uint32_t i = task - local_rank_count;
        uint32_t local_rank = task < local_rank_count
                                  ? task
                                  : i / params->internode.buckets_per_rank % local_rank_count;
        uint32_t *value = task < local_rank_count ? &ctx->smem.required_capacities[local_rank]
                                                  : &ctx->smem.base_rows[i];
        ok = ok && wait_for_flag(params, ctx->epoch,
                                 task < local_rank_count
                                     ? &get_control_from_peer(ctx, local_rank)->required_capacity
                                     : get_offset_replies(ctx, params->group.local_rank) + i,
                                 PHASE_OFFSETS, get_global_rank(ctx, local_rank), value);
        has_capacity = has_capacity && (task >= local_rank_count ||
                                        *value <= ctx->smem.headers[local_rank].capacity);
    }
    if (block_vote_all(ok && has_capacity)) return OFFSETS_VALID;
    return block_vote_all(ok) ? OFFSETS_OVERFLOW : OFFSETS_FAILED;
}

/* The signal tells whether the node overflowed; the message has a payload only if it did. */
DEVICE_INLINE void send_overflow_status(const struct warp_context *ctx, bool has_capacity) {
    FOR_EACH_CONTROL_TASK (
        net_peer, ctx,
        ctx->smem.count_summary->may_overflow ? ctx->params->internode.remote_src_count : 0) {
        if (!has_capacity && get_lane_index() == 0)
            *(uint64_t *)get_send_buffer(ctx, net_peer, CHANNEL_OVERFLOW_STATUS) =
                get_first_overflow(ctx);
        send_message(ctx, net_peer, CHANNEL_OVERFLOW_STATUS, has_capacity ? 0 : sizeof(uint64_t),
                     !has_capacity, !has_capacity);
    }
}

/* One warp stores the overflow of the lowest overflowing rank in smem.count_summary. */
DEVICE_INLINE bool wait_for_overflow_status(const struct warp_context *ctx, bool has_capacity) {
    uint64_t first_overflow = has_capacity ? UINT64_MAX : get_first_overflow(ctx);
    bool ok = true;
    FOR_EACH_LANE (net_peer, ctx->smem.count_summary->may_overflow
                                 ? ctx->params->internode.net_peer_count
                                 : 0) {
        uint32_t has_overflow;
        if (!ctx->smem.net_peers[net_peer].node_rank_count) continue;
        ok = ok &&
             wait_for_flag(ctx->params, ctx->epoch,
                           get_signal_address(ctx, net_peer, CHANNEL_OVERFLOW_STATUS),
                           PHASE_OVERFLOW_STATUS, get_net_peer_rank(ctx, net_peer), &has_overflow);
        if (!ok || !has_overflow) continue;
        uint64_t word = *(const uint64_t *)get_recv_buffer(ctx, net_peer, CHANNEL_OVERFLOW_STATUS);
        if (word < first_overflow) first_overflow = word;
    }
    uint32_t rank = ~warp_reduce_max(~(uint32_t)(first_overflow >> 32));
    if (first_overflow != UINT64_MAX && first_overflow >> 32 == rank)
        ctx->smem.count_summary->overflow = first_overflow;
    return ok;
}
