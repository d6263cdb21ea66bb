/* Row offsets: from every rank's counts, the output row of each entry on each destination rank.
 *
 * All ranks receive all counts and capacities, and compute the same prefix sums. After a single
 * one-way transfer, a source can therefore store a row at its final address, and every rank has
 * detected any overflow. */
#pragma once
#include "histogram.h"

/* smem.rank_token_counts has one extra row: each source's number of tokens with invalid indices. */
DEVICE_INLINE uint32_t get_invalid_token_count(const struct warp_context *ctx, uint32_t src_rank) {
    return ctx->smem.rank_token_counts[ctx->shape.rank_count * ctx->shape.rank_count + src_rank];
}

DEVICE_INLINE bool wait_for_rank_token_count(const struct warp_context *ctx, uint32_t task) {
    uint32_t dst_rank = divide_by_reciprocal(task, ctx->shape.rank_count_reciprocal);
    uint32_t src_rank = task - dst_rank * ctx->shape.rank_count;
    uint32_t bin = dst_rank < ctx->shape.rank_count ? dst_rank : get_invalid_index_bin(ctx->params);
    return wait_for_flag(ctx->params, ctx->epoch,
                         &get_control_from_peer(ctx, src_rank)->counts[bin], PHASE_COUNTS, src_rank,
                         &ctx->smem.rank_token_counts[task]);
}

DEVICE_INLINE bool wait_for_multi_entry_count(const struct warp_context *ctx, uint32_t src_rank) {
    return wait_for_flag(ctx->params, ctx->epoch,
                         &get_control_from_peer(ctx, src_rank)
                              ->counts[get_multi_entry_bin(&ctx->shape, ctx->params->group.rank)],
                         PHASE_COUNTS, src_rank, &ctx->smem.multi_entry_token_counts[src_rank]);
}

DEVICE_INLINE bool wait_for_expert_counts(const struct warp_context *ctx, uint32_t expert) {
    const struct kernel_params *params = ctx->params;
    uint32_t rank_count = ctx->shape.rank_count,
             local_expert = expert - get_first_expert(&ctx->shape, params->group.rank);
    bool is_local = local_expert < get_local_expert_count(&ctx->shape, params->group.rank);
    uint32_t prefix_sum = 0, total = 0;
    bool ok = scan_flag_column(
        ctx, &get_control_from_peer(ctx, 0)->counts[get_expert_bin(&ctx->shape, expert)],
        sizeof(struct peer_control_block), rank_count, false, params->group.rank, &prefix_sum,
        is_local ? &ctx->smem.src_offsets[local_expert * rank_count] : nullptr, &total);
    ctx->smem.lower_rank_counts[expert] = prefix_sum;
    ctx->smem.expert_totals[expert] = total;
    return ok;
}

/* Copies headers and counts to shared memory, on different notify warps so that loads overlap. */
DEVICE_INLINE bool wait_for_counts(const struct warp_context *ctx, uint32_t route_id,
                                   bool counts_experts) {
    uint32_t headers_end = get_header_task_count(ctx),
             rank_tokens_end = headers_end + (ctx->shape.rank_count + 1) * ctx->shape.rank_count;
    uint32_t multi_entry_end = rank_tokens_end + ctx->shape.rank_count,
             experts_begin = align_u32(multi_entry_end, LANES);
    uint32_t task_count =
        counts_experts ? experts_begin + ctx->shape.expert_count : rank_tokens_end;
    bool ok = true;
    ROLLED_FOR (uint32_t task = get_reverse_thread_index(0); ok && task < task_count;
                task += ctx->params->roles.notify_warp_count * LANES) {
        if (task < headers_end)
            ok = wait_for_header_word(ctx, task, route_id);
        else if (task < rank_tokens_end)
            ok = wait_for_rank_token_count(ctx, task - headers_end);
        else if (counts_experts && task < multi_entry_end)
            ok = wait_for_multi_entry_count(ctx, task - rank_tokens_end);
        else if (counts_experts && task >= experts_begin)
            ok = wait_for_expert_counts(ctx, task - experts_begin);
    }
    return warp_group_vote_all(ctx->params->roles.notify_warp_count, ok);
}

DEVICE_INLINE uint32_t pad_row_count(uint32_t row_count, uint32_t alignment) {
    return alignment > 1 ? min_u32((row_count + alignment - 1) / alignment * alignment, INT32_MAX)
                         : row_count;
}

/* The next two write each segment's first row to `offsets`, and return the required capacity. */
DEVICE_INLINE uint32_t compute_packed_offsets(const uint32_t *row_counts, uint32_t segment_count,
                                              uint32_t alignment, uint32_t *offsets) {
    uint32_t end = 0;
    ROLLED_FOR (uint32_t segment = get_lane_index(); segment - get_lane_index() < segment_count;
                segment += LANES) {
        uint32_t padded_count =
            segment < segment_count ? pad_row_count(row_counts[segment], alignment) : 0;
        uint32_t inclusive_sum = min_u32(end + warp_scan_inclusive(padded_count), INT32_MAX);
        if (segment < segment_count) offsets[segment] = inclusive_sum - padded_count;
        end = warp_reduce_max(inclusive_sum);
    }
    return end;
}

DEVICE_INLINE uint32_t compute_strided_offsets(const uint32_t *row_counts, uint32_t segment_count,
                                               uint32_t stride, uint32_t *offsets) {
    uint32_t max_rows = 0;
    FOR_EACH_LANE (segment, segment_count) {
        offsets[segment] = segment * stride;
        max_rows = max_u32(max_rows, row_counts[segment]);
    }
    return warp_reduce_max(max_rows);
}

DEVICE_INLINE uint32_t compute_segment_offsets(const struct shape *shape,
                                               const uint32_t *row_counts, uint32_t segment_count,
                                               uint32_t capacity, uint32_t *offsets) {
    return shape->strided
               ? compute_strided_offsets(row_counts, segment_count, capacity, offsets)
               : compute_packed_offsets(row_counts, segment_count, shape->alignment, offsets);
}

/* Computes each source's first receive record from its token counts for this rank. */
DEVICE_INLINE void compute_record_offsets(const struct warp_context *ctx,
                                          const uint32_t *rank_token_counts, uint32_t src_count) {
    FOR_EACH_LANE (src_rank, src_count)
        ctx->smem.recv_record_offsets[src_rank] =
            rank_token_counts[src_rank] + ctx->smem.multi_entry_token_counts[src_rank];
    compute_packed_offsets(ctx->smem.recv_record_offsets, src_count, 1,
                           ctx->smem.recv_record_offsets);
}

/* Returns the index of a rank's first segment in smem.segment_offsets and in the row counts. */
DEVICE_INLINE uint32_t get_first_segment(const struct shape *shape, uint32_t dst_rank) {
    return shape->by_expert ? get_first_expert(shape, dst_rank) : dst_rank * shape->rank_count;
}

DEVICE_INLINE uint32_t get_self_first_segment(const struct warp_context *ctx) {
    return ctx->is_internode ? 0 : get_first_segment(&ctx->shape, ctx->params->group.rank);
}

DEVICE_INLINE const uint32_t *get_segment_row_counts(const struct warp_context *ctx) {
    return ctx->shape.by_expert ? ctx->smem.expert_totals : ctx->smem.rank_token_counts;
}

/* Returns false if a destination rank assigned to this notify warp has too little capacity. */
DEVICE_INLINE bool compute_all_segment_offsets(const struct warp_context *ctx) {
    const struct shape *shape = &ctx->shape;
    const struct smem *smem = &ctx->smem;
    bool has_capacity = true;
    ROLLED_FOR (uint32_t dst_rank = get_reverse_warp_index(ctx); dst_rank < shape->rank_count;
                dst_rank += ctx->params->roles.notify_warp_count) {
        uint32_t first_segment = get_first_segment(shape, dst_rank),
                 segment_count = get_segment_count(shape, dst_rank);
        uint32_t capacity = smem->headers[dst_rank].capacity;
        uint32_t required_capacity =
            compute_segment_offsets(shape, get_segment_row_counts(ctx) + first_segment,
                                    segment_count, capacity, smem->segment_offsets + first_segment);
        if (get_lane_index() == 0) smem->required_capacities[dst_rank] = required_capacity;
        has_capacity = has_capacity && required_capacity <= capacity;
    }
    if (shape->by_expert && get_reverse_warp_index(ctx) == ctx->params->roles.notify_warp_count - 1)
        compute_record_offsets(
            ctx, smem->rank_token_counts + ctx->params->group.rank * shape->rank_count,
            shape->rank_count);
    return has_capacity;
}

enum offsets_status { OFFSETS_FAILED, OFFSETS_OVERFLOW, OFFSETS_VALID };

/* Called by the whole block, which waits for its notify warps. The others may send meanwhile. */
DEVICE_INLINE enum offsets_status compute_row_offsets(const struct warp_context *ctx,
                                                      uint32_t route_id, bool counts_experts) {
    bool is_notify_warp = get_reverse_warp_index(ctx) < ctx->params->roles.notify_warp_count;
    bool ok = !is_notify_warp || wait_for_counts(ctx, route_id, counts_experts);
    if (block_vote_all(ok && (!is_notify_warp || compute_all_segment_offsets(ctx))))
        return OFFSETS_VALID;
    return block_vote_all(ok) ? OFFSETS_OVERFLOW : OFFSETS_FAILED;
}

/* Returns the output row of this rank's first entry in a bucket. */
DEVICE_INLINE uint32_t get_base_row(const struct warp_context *ctx, uint32_t bucket) {
    const struct kernel_params *params = ctx->params;
    return ctx->shape.by_expert
               ? ctx->smem.segment_offsets[bucket] + ctx->smem.lower_rank_counts[bucket]
               : ctx->smem.segment_offsets[bucket * ctx->shape.rank_count + params->group.rank];
}

/* Returns the output row of a local entry at its destination rank. */
DEVICE_INLINE uint64_t get_dst_row(const struct warp_context *ctx, struct served_src src,
                                   struct topk_entry entry) {
    if (ctx->is_internode) return get_recorded_row(ctx, src, entry);
    return get_base_row(ctx, get_bucket(&ctx->shape, entry)) +
           get_index_in_bucket(&ctx->shape, entry);
}

/* Returns the overflow of the lowest local rank with too little capacity; one must exist. */
DEVICE_INLINE uint64_t get_first_overflow(const struct warp_context *ctx) {
    uint32_t local_rank = 0;
    while (ctx->smem.required_capacities[local_rank] <= ctx->smem.headers[local_rank].capacity)
        local_rank++;
    return pack_overflow(get_global_rank(ctx, local_rank),
                         ctx->smem.required_capacities[local_rank]);
}

/* Returns this rank's output row for an entry from src_rank whose local expert is `segment`. */
DEVICE_INLINE uint32_t get_recv_row(const struct warp_context *ctx, uint32_t src_rank,
                                    struct topk_entry entry, uint32_t segment) {
    return ctx->smem.segment_offsets[ctx->is_internode ? segment : entry.expert] +
           ctx->smem.src_offsets[segment * ctx->shape.rank_count + src_rank] +
           entry.expert_entry_index;
}

DEVICE_INLINE struct recv_summary get_recv_summary(const struct warp_context *ctx,
                                                   uint32_t src_rank) {
    const struct smem *smem = &ctx->smem;
    uint32_t pair_index = ctx->params->group.rank * ctx->shape.rank_count + src_rank;
    struct recv_summary summary = {
        smem->rank_token_counts[pair_index],
        ctx->shape.by_expert ? smem->multi_entry_token_counts[src_rank] : 0,
        ctx->shape.by_expert ? smem->recv_record_offsets[src_rank]
                             : smem->segment_offsets[pair_index],
        smem->headers[src_rank].token_count, smem->headers[src_rank].chunk_policy};
    return summary;
}
