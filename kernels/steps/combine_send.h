/* Combine, send side: writes rows, or partial sums of rows, to the source ranks' rings. */
#pragma once
#include "ready_rows.h"

/* Whether a mailbox chunk has a row for each entry. By rank it has one row in any combine. */
DEVICE_INLINE bool is_combine_unreduced(const struct warp_context *ctx) {
    return ctx->shape.by_expert && ctx->options.combine.unreduced;
}

DEVICE_INLINE bool is_combine_quantized(const struct warp_context *ctx) {
    return ctx->options.extended.quantizes_rows;
}

/* In one of the caller's arrays of rows, for `offset` in a row as it is transferred. */
DEVICE_INLINE uint64_t get_unquantized_offset(const struct warp_context *ctx, uint32_t row,
                                              uint32_t offset) {
    return (uint64_t)row * get_unquantized_row_bytes(ctx->params, is_combine_quantized(ctx)) +
           (is_combine_quantized(ctx) ? get_unquantized_bytes(offset) : offset);
}

/* Quantises the weighted sum of the operands: the caller's rows in top-k order, or with
 * QUANTIZED_BOTH partial sums in rank order. */
DEVICE_INLINE void write_quantized_sum(struct warp_context *ctx, const struct operand *operands,
                                       char *dst_ptr, uint32_t byte_count,
                                       enum conversion conversion) {
    struct quantized_sum sum = {{nullptr, nullptr}, dst_ptr,
                                byte_count,         ctx->params->header.quantize,
                                conversion,         conversion == QUANTIZED_OUTPUT};
    reduce_quantized(&ctx->staging, operands, sum);
}

DEVICE_INLINE void write_quantized_row(struct warp_context *ctx, char *dst_ptr, const char *src_ptr,
                                       uint32_t byte_count) {
    struct operand operands[OPERANDS_PER_LANE] = {};
    FOR_EACH_OPERAND (k, 1) operands[LANE_OPERAND(k)] = make_reduce_operand(src_ptr, 0, true, 1);
    write_quantized_sum(ctx, operands, dst_ptr, byte_count, QUANTIZED_OUTPUT);
}

DEVICE_INLINE bool holds_whole_batch(const struct chunk_layout *layout) {
    return layout->slot_mask == UINT32_MAX;
}

/* If they hold a whole batch, an ingress rank's rings for one source together hold a row per entry.
 */
DEVICE_INLINE char *get_unreduced_row_address(const struct warp_context *ctx, uint32_t ingress_rank,
                                              uint32_t src_index, uint32_t token, uint32_t k) {
    const struct kernel_params *params = ctx->params;
    return get_buffer_set(ctx, ingress_rank) + params->buffer_sets.rings +
           src_index * params->group.local_rank_count * params->buffer_sets.ring_bytes +
           (uint64_t)(token * params->shape.topk + k) * params->row_bytes;
}

/* Otherwise, the distance between the rows of an unreduced chunk. */
DEVICE_INLINE uint32_t get_plane_bytes(const struct chunk_layout *layout) {
    return (layout->slot_mask + 1) * layout->chunk_bytes;
}

DEVICE_INLINE void drop_skipped_operands(const struct warp_context *ctx, struct operand *operands) {
    FOR_EACH_OPERAND (k, ctx->options.combine.given_weights ? ctx->shape.topk : 0)
        if (is_skipped_weight(operands[LANE_OPERAND(k)].weight))
            operands[LANE_OPERAND(k)].ptr = nullptr;
}

DEVICE_INLINE void copy_through_staging(struct warp_context *ctx, char *dst_ptr,
                                        const char *src_ptr, uint32_t byte_count) {
    ROLLED_FOR (uint32_t offset = 0, tile_bytes; offset < byte_count; offset += tile_bytes) {
        tile_bytes = min_u32(byte_count - offset, ctx->staging.capacity);
        staging_reclaim(&ctx->staging);
        staging_load(&ctx->staging, 0, src_ptr + offset, tile_bytes, USED_ONCE);
        staging_wait_for_loads(&ctx->staging);
        staging_store(&ctx->staging, 0, dst_ptr + offset, tile_bytes, USED_AGAIN);
    }
}

/* The same for each operand in operand_mask, all of which share one wait for their loads. */
DEVICE_INLINE void copy_operands(struct warp_context *ctx, char *const *dst_ptrs,
                                 const struct operand *operands, uint32_t operand_mask,
                                 uint32_t byte_count) {
    uint32_t max_tile_bytes =
        ctx->staging.capacity / max_u32(count_bits(operand_mask), 1) / LINE_BYTES * LINE_BYTES;
    ROLLED_FOR (uint32_t offset = 0, tile_bytes; offset < byte_count; offset += tile_bytes) {
        tile_bytes = min_u32(byte_count - offset, max_tile_bytes);
        uint32_t load_count = 0, store_count = 0;
        staging_reclaim(&ctx->staging);
        FOR_EACH_BIT (k, operand_mask)
            staging_load(&ctx->staging, load_count++ * tile_bytes,
                         get_operand_address(operands, k) + offset, tile_bytes, USED_ONCE);
        staging_wait_for_loads(&ctx->staging);
        FOR_EACH_BIT (k, operand_mask)
            staging_store(&ctx->staging, store_count++ * tile_bytes,
                          get_operand_pointer(dst_ptrs, k) + offset, tile_bytes, USED_AGAIN);
    }
}

/* Whether an ingress rank reads its own rows for this source in place. For its own tokens, a split
 * call would do so in the finish launch, when the caller may have reused the rows. */
DEVICE_INLINE bool can_read_self_rows_in_place(const struct warp_context *ctx, uint32_t src_rank) {
    const struct kernel_params *params = ctx->params;
    return !must_send_rows(ctx->options.extended) &&
           (params->launch_kind == LAUNCH_UNSPLIT || src_rank != params->group.rank);
}

DEVICE_INLINE bool is_pulled_by(const struct kernel_params *params, uint32_t policy) {
    return params->header.path == PATH_DIRECT && !(policy & CHUNK_POLICY_PUSHED);
}

/* Adjacent chunks of one rank token. */
struct chunk_range {
    uint32_t offset, byte_count; /* in the row */
    uint32_t recv_index;         /* the row if by rank; the receive record if by expert */
    char *dst_ptr;
    float *weights; /* null unless weights are sent with the range */
};

DEVICE_INLINE const char *get_input_slice(const struct warp_context *ctx,
                                          const struct chunk_range *range, uint32_t row) {
    return ctx->params->combine.rows + get_unquantized_offset(ctx, row, range->offset);
}

DEVICE_INLINE void send_range_by_rank(struct warp_context *ctx, const struct chunk_range *range) {
    FOR_EACH_OPERAND (k, range->weights ? ctx->shape.topk : 0)
        range->weights[k] =
            ctx->params->combine.row_weights[(uint64_t)range->recv_index * ctx->shape.topk + k];
    const char *src_ptr = get_input_slice(ctx, range, range->recv_index);
    if (is_combine_quantized(ctx))
        write_quantized_row(ctx, range->dst_ptr, src_ptr, range->byte_count);
    else
        copy_through_staging(ctx, range->dst_ptr, src_ptr, range->byte_count);
}

DEVICE_INLINE void send_unreduced_rows(struct warp_context *ctx, const struct ring_cursor *cursor,
                                       const struct chunk_range *range,
                                       const struct operand *operands, uint32_t entry_mask) {
    const struct chunk_layout *layout = get_chunk_layout(ctx, cursor->chunk_policy);
    char *dst_ptrs[OPERANDS_PER_LANE] = {};
    FOR_EACH_OPERAND (k, ctx->shape.topk)
        dst_ptrs[LANE_OPERAND(k)] =
            holds_whole_batch(layout)
                ? get_unreduced_row_address(
                      ctx, get_ring_to_src(ctx, cursor->src_rank).local_rank,
                      ctx->is_internode ? get_rank_location(ctx, cursor->src_rank).served_src_index
                                        : 0,
                      get_recv_record(&ctx->params->table, &ctx->shape, range->recv_index)->row,
                      k) +
                      range->offset
                : range->dst_ptr +
                      (uint64_t)count_bits(entry_mask & ((1u << k) - 1)) * get_plane_bytes(layout);
    if (!is_combine_quantized(ctx)) {
        copy_operands(ctx, dst_ptrs, operands, entry_mask, range->byte_count);
        return;
    }
    FOR_EACH_BIT (k, entry_mask)
        write_quantized_row(ctx, get_operand_pointer(dst_ptrs, k), get_operand_address(operands, k),
                            range->byte_count);
}

DEVICE_INLINE void send_range_by_expert(struct warp_context *ctx, const struct ring_cursor *cursor,
                                        const struct chunk_range *range,
                                        const struct recv_entry *recv_entries) {
    const struct kernel_params *params = ctx->params;
    struct operand operands[OPERANDS_PER_LANE] = {};
    uint32_t entry_mask = 0;
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct recv_entry recv_entry = recv_entries[LANE_OPERAND(k)];
        if (range->weights)
            range->weights[k] =
                recv_entry.row >= 0 ? params->combine.row_weights[recv_entry.row] : 0;
        if (recv_entry.row < 0 || !range->byte_count) continue;
        entry_mask |= 1u << k;
        operands[LANE_OPERAND(k)] =
            make_reduce_operand(get_input_slice(ctx, range, recv_entry.row), 0, false,
                                params->header.weighting ? recv_entry.weight : 1);
    }
    entry_mask = warp_reduce_or(entry_mask);
    if (is_combine_unreduced(ctx)) {
        send_unreduced_rows(ctx, cursor, range, operands, entry_mask);
    } else if (is_combine_quantized(ctx)) {
        drop_skipped_operands(ctx, operands);
        write_quantized_sum(ctx, operands, range->dst_ptr, range->byte_count, QUANTIZED_OUTPUT);
    } else if (entry_mask & (entry_mask - 1)) {
        drop_skipped_operands(ctx, operands);
        reduce_operands(&ctx->staging, operands, nullptr, nullptr, range->dst_ptr,
                        range->byte_count, REDUCE_PARTIAL, USED_AGAIN);
    } else if (entry_mask) {
        copy_through_staging(ctx, range->dst_ptr,
                             get_operand_address(operands, find_lowest_bit(entry_mask)),
                             range->byte_count);
    }
}

DEVICE_INLINE bool is_send_batched(const struct warp_context *ctx) {
    return !ctx->is_internode && ctx->options.schedule.batched_send;
}

DEVICE_INLINE void load_recv_entries(const struct warp_context *ctx,
                                     const struct ring_cursor *cursor, uint32_t chunk,
                                     struct recv_entry *recv_entries) {
    uint32_t record = cursor->first_index +
                      (chunk >> get_chunk_layout(ctx, cursor->chunk_policy)->slice_count_log2);
    FOR_EACH_OPERAND (k, ctx->shape.by_expert ? ctx->shape.topk : 0)
        recv_entries[LANE_OPERAND(k)] =
            get_recv_record(&ctx->params->table, &ctx->shape, record)[1 + k];
}

/* Writes chunk_count chunks of one rank token, starting at `chunk`. */
DEVICE_INLINE void send_chunk_range(struct warp_context *ctx, const struct ring_cursor *cursor,
                                    uint32_t chunk, uint32_t chunk_count,
                                    const struct recv_entry *recv_entries) {
    const struct kernel_params *params = ctx->params;
    const struct chunk_layout *layout = get_chunk_layout(ctx, cursor->chunk_policy);
    struct mailbox_ring ring = get_ring_to_src(ctx, cursor->src_rank);
    uint32_t offset = get_slice_index(layout, chunk) * layout->slice_bytes;
    struct chunk_range range = {
        offset, clip_length(offset, layout->slice_bytes * chunk_count, params->row_bytes),
        cursor->first_index + (chunk >> layout->slice_count_log2),
        get_send_chunk(ctx, ring, layout, chunk), nullptr};
    if (ctx->options.combine.sums_weights && !get_slice_index(layout, chunk) &&
        !is_pulled_by(params, cursor->chunk_policy))
        range.weights = get_slot_weights(ctx, get_buffer_set(ctx, ring.local_rank), ring.peer_index,
                                         layout, chunk);
    if (ctx->shape.by_expert)
        send_range_by_expert(ctx, cursor, &range, recv_entries);
    else
        send_range_by_rank(ctx, &range);
}

DEVICE_INLINE int try_combine_send(struct warp_context *ctx, struct ring_scheduler *scheduler,
                                   bool may_spin) {
    if (!scheduler->active_ring_count) return PROGRESS_DONE;
    select_next_ring(ctx, scheduler);
    const struct ring_cursor *cursor = &scheduler->cursor;
    const struct chunk_layout *layout = get_chunk_layout(ctx, cursor->chunk_policy);
    struct mailbox_ring ring = get_ring_to_src(ctx, cursor->src_rank);
    uint32_t chunk_count = 1u << cursor->range_log2, chunks_per_range = chunk_count;
    if (is_send_batched(ctx)) {
        chunk_count = min_u32(chunk_count, cursor->end - cursor->next);
        chunks_per_range = min_u32(chunk_count, 1u << layout->slice_count_log2);
    }
    uint32_t window_index = 0;
    if (ctx->options.extended.waits_for_rows) {
        uint32_t ready_mask = find_ready_ranges(ctx, cursor);
        if (!ready_mask) return BLOCKED_BY_PRODUCER;
        window_index = find_lowest_bit(ready_mask);
    }
    uint32_t first_chunk = get_window_chunk(ctx, cursor, window_index);
    struct recv_entry recv_entries[OPERANDS_PER_LANE] = {}, next_entries[OPERANDS_PER_LANE] = {};
    load_recv_entries(ctx, cursor, first_chunk, next_entries);
    if (first_chunk > layout->slot_mask) {
        struct flag_condition credits[OPERANDS_PER_LANE] = {};
        FOR_EACH_OPERAND (i, chunk_count)
            credits[LANE_OPERAND(i)] = make_free_condition(ctx, ring, layout, first_chunk + i);
        int progress = poll_conditions(ctx, credits, chunk_count, may_spin);
        if (progress != PROGRESS_MADE) return progress;
    }

    uint32_t offset = 0;
    do {
        FOR_EACH_OPERAND (k, ctx->shape.topk)
            recv_entries[LANE_OPERAND(k)] = next_entries[LANE_OPERAND(k)];
        if (offset + chunks_per_range < chunk_count)
            load_recv_entries(ctx, cursor, first_chunk + offset + chunks_per_range, next_entries);
        send_chunk_range(ctx, cursor, first_chunk + offset, chunks_per_range, recv_entries);
    } while ((offset += chunks_per_range) < chunk_count);
    staging_release(&ctx->staging);
    FOR_EACH_OPERAND (i, chunk_count) mark_slot_full(ctx, ring, layout, first_chunk + i);
    if (ctx->options.extended.waits_for_rows)
        return complete_window_range(ctx, scheduler, window_index);
    return advance_ring_cursor(ctx, scheduler);
}

/* Prefetches a source's first rows while this rank's header is in flight to that source. */
DEVICE_INLINE void prefetch_pulled_rows(struct warp_context *ctx,
                                        const struct ring_scheduler *scheduler,
                                        struct recv_summary summary) {
    const struct kernel_params *params = ctx->params;
    uint64_t end = (uint64_t)summary.rank_token_count * params->row_bytes,
             offset = scheduler->ring_warp_index * params->roles.prefetch_bytes;
    if (ctx->shape.by_expert || !is_pulled_by(params, summary.chunk_policy) || offset >= end)
        return;
    prefetch_bytes(
        &ctx->staging,
        params->combine.rows + (uint64_t)summary.first_index * params->row_bytes + offset,
        end - offset < params->roles.prefetch_bytes ? end - offset : params->roles.prefetch_bytes);
}

/* Whether the source has too many tokens for a split call, and so has not made this call. */
DEVICE_INLINE bool is_over_split_limit(const struct kernel_params *params,
                                       struct recv_summary summary) {
    return summary.src_token_count > params->buffer_sets.max_tokens;
}

/* A warp takes several chunks of a row at once, provided that no warp is left idle. With
 * batched_send it takes at least 2^SEND_BATCH_LOG2 chunks. */
DEVICE_INLINE void init_combine_ring(const struct warp_context *ctx,
                                     struct ring_scheduler *scheduler, uint32_t src_rank,
                                     struct recv_summary summary) {
    const struct kernel_params *params = ctx->params;
    summary.chunk_policy = get_ring_policy(ctx, src_rank, summary.chunk_policy);
    const struct chunk_layout *layout = get_chunk_layout(ctx, summary.chunk_policy);
    bool is_in_place = get_ring_to_src(ctx, src_rank).local_rank == params->group.local_rank &&
                       can_read_self_rows_in_place(ctx, src_rank);
    if (is_pulled_by(params, summary.chunk_policy))
        summary.first_index += summary.rank_token_count,
            summary.rank_token_count =
                is_combine_unreduced(ctx) ? 0 : summary.multi_entry_token_count;
    uint32_t chunk_count = is_over_split_limit(params, summary) || is_in_place
                               ? 0
                               : summary.rank_token_count << layout->slice_count_log2;
    uint32_t round_count =
        divide_by_reciprocal(min_u32(chunk_count, UINT16_MAX) + params->roles.warps_per_ring - 1,
                             params->roles.warps_per_ring_reciprocal);
    uint32_t range_log2 = min_u32(ceil_log2(round_count), layout->max_range_log2);
    init_ring_cursor(ctx, scheduler, src_rank, summary, chunk_count,
                     is_send_batched(ctx) ? max_u32(range_log2, SEND_BATCH_LOG2) : range_log2);
}
