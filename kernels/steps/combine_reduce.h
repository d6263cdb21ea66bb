/* Combine, reduce side: sums one slice of a token from its destination ranks' chunks and rows. */
#pragma once
#include "aux_arrays.h"
#include "combine_send.h"

/* An ingress rank reads its own rows in place, in any kind of memory, and sums them itself. */
DEVICE_INLINE bool is_read_in_place(const struct warp_context *ctx, struct served_src src,
                                    uint32_t dst_rank) {
    return dst_rank == ctx->params->group.local_rank && can_read_self_rows_in_place(ctx, src.rank);
}

DEVICE_INLINE bool is_pulled_from(const struct warp_context *ctx, struct served_src src,
                                  uint32_t dst_rank) {
    return is_read_in_place(ctx, src, dst_rank) ||
           (!ctx->eager_send && ctx->smem.headers[dst_rank].path == PATH_DIRECT);
}

DEVICE_INLINE bool is_pulled_from_all(const struct warp_context *ctx) {
    bool is_all_pulled = true;
    FOR_EACH_LANE (dst_rank, ctx->shape.rank_count)
        is_all_pulled = is_all_pulled && is_pulled_from(ctx, get_self_src(ctx), dst_rank);
    return warp_vote_all(is_all_pulled);
}

/* Whether a mailbox chunk is returned for the entry. Its rank_token_index locates the chunk. */
DEVICE_INLINE bool has_mailbox_chunk(const struct warp_context *ctx, struct served_src src,
                                     struct topk_entry entry) {
    if (entry.dst_rank == INVALID_RANK || is_read_in_place(ctx, src, entry.dst_rank)) return false;
    return is_pulled_from(ctx, src, entry.dst_rank)
               ? ctx->shape.by_expert && !is_combine_unreduced(ctx) && entry.is_second_entry
               : entry.rank_entry_count;
}

/* Returns the weight that dst_rank holds for `entry`, which is entry k of rank_token. */
DEVICE_INLINE float load_returned_weight(const struct warp_context *ctx, struct served_src src,
                                         uint32_t dst_rank, uint32_t rank_token,
                                         struct topk_entry entry, uint32_t k) {
    const struct kernel_params *params = ctx->params;
    if (!is_pulled_from(ctx, src, dst_rank))
        return get_slot_weights(ctx, ctx->self_buffer_set,
                                get_ring_to_dst(ctx, src, dst_rank).self_index, src.layout,
                                rank_token << src.layout->slice_count_log2)[k];
    const float *weights = dst_rank == params->group.local_rank
                               ? params->combine.row_weights
                               : (const float *)get_region_address(
                                     params, dst_rank, ctx->smem.headers[dst_rank].weights_offset);
    if (ctx->shape.by_expert)
        return entry.dst_rank == dst_rank ? weights[get_recorded_row(ctx, src, entry)] : 0;
    entry.dst_rank = dst_rank, entry.rank_token_index = rank_token;
    return weights[(uint64_t)get_recorded_row(ctx, src, entry) * ctx->shape.topk + k];
}

/* Sums this node's weights of a token, in order of destination rank. */
DEVICE_INLINE void reduce_weights(const struct warp_context *ctx, struct served_src src,
                                  const struct packed_entry *entries, float *sums) {
    enum { RANK_TOKEN_BITS = 25 };
    uint32_t topk = ctx->shape.topk;
    for (uint32_t min_rank = 0;;) {
        uint32_t next_key = UINT32_MAX;
        FOR_EACH_OPERAND (k, topk) {
            struct topk_entry entry = get_local_entry(ctx, entries[LANE_OPERAND(k)]);
            if (entry.rank_entry_count && entry.dst_rank >= min_rank)
                next_key =
                    min_u32(next_key, entry.dst_rank << RANK_TOKEN_BITS | entry.rank_token_index);
        }
        if ((next_key = ~warp_reduce_max(~next_key)) == UINT32_MAX) break;
        uint32_t dst_rank = next_key >> RANK_TOKEN_BITS,
                 rank_token = next_key - (dst_rank << RANK_TOKEN_BITS);
        FOR_EACH_OPERAND (k, topk)
            sums[LANE_OPERAND(k)] += load_returned_weight(
                ctx, src, dst_rank, rank_token, get_local_entry(ctx, entries[LANE_OPERAND(k)]), k);
        min_rank = dst_rank + 1;
    }
}

DEVICE_INLINE void write_token_weights(const struct warp_context *ctx, uint32_t token,
                                       const float *sums) {
    FOR_EACH_OPERAND (k, ctx->shape.topk)
        ctx->params->combine.token_weights[token * ctx->shape.topk + k] = sums[LANE_OPERAND(k)];
}

/* Returns the operand for one slice of an entry's row, or of its rank's partial sum. For an
 * unreduced row in a mailbox, locate_unreduced_rows corrects its address. */
DEVICE_INLINE struct operand get_reduce_operand(const struct warp_context *ctx,
                                                struct served_src src, struct topk_entry entry,
                                                uint32_t slice) {
    const struct kernel_params *params = ctx->params;
    const struct chunk_layout *layout = src.layout;
    uint32_t offset = slice * layout->slice_bytes;
    bool is_unreduced = is_combine_unreduced(ctx),
         is_in_place = is_read_in_place(ctx, src, entry.dst_rank);
    bool is_raw_row = ctx->shape.by_expert
                          ? is_unreduced || is_in_place ||
                                (entry.rank_entry_count == 1 && !is_combine_quantized(ctx))
                          : entry.rank_entry_count;
    if (entry.dst_rank == INVALID_RANK || !(is_raw_row || has_mailbox_chunk(ctx, src, entry)))
        return make_reduce_operand(nullptr, 0, false, 0);
    const char *src_ptr =
        get_recv_chunk(ctx, get_ring_to_dst(ctx, src, entry.dst_rank), layout,
                       entry.rank_token_index << layout->slice_count_log2 | slice);
    if (!is_raw_row) return make_reduce_operand(src_ptr, entry.dst_rank, true, 1);
    if (is_pulled_from(ctx, src, entry.dst_rank))
        src_ptr =
            (is_in_place ? params->combine.rows
                         : get_region_address(params, entry.dst_rank,
                                              ctx->smem.headers[entry.dst_rank].rows_offset)) +
            (uint64_t)get_recorded_row(ctx, src, entry) * params->row_bytes + offset;
    float weight = !ctx->shape.by_expert || !params->header.weighting ? 1 : entry.weight;
    return make_reduce_operand(src_ptr, entry.dst_rank, entry.rank_entry_count, weight);
}

/* Only a token's first entry on a rank has the index of its chunk, so the others look that up. */
DEVICE_INLINE void locate_unreduced_rows(const struct warp_context *ctx, struct served_src src,
                                         uint32_t token, uint32_t slice, struct operand *operands) {
    uint32_t dst_ranks[OPERANDS_PER_LANE] = {INVALID_RANK}, match_masks[OPERANDS_PER_LANE] = {};
    char *chunks[OPERANDS_PER_LANE] = {};
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct operand operand = operands[LANE_OPERAND(k)];
        bool is_in_mailbox = operand.ptr && !is_pulled_from(ctx, src, operand.dst_rank);
        dst_ranks[LANE_OPERAND(k)] = is_in_mailbox ? operand.dst_rank : (uint32_t)INVALID_RANK;
        chunks[LANE_OPERAND(k)] = operand.ptr;
    }
    match_operands(dst_ranks, ctx->shape.topk, match_masks);
    FOR_EACH_OPERAND (k,
                      max_u32(ctx->shape.topk, LANES)) { /* every lane takes part in the shuffle */
        uint32_t match_mask = match_masks[LANE_OPERAND(k)];
        char *chunk = get_operand_pointer(chunks, find_lowest_bit(match_mask));
        if (dst_ranks[LANE_OPERAND(k)] == INVALID_RANK) continue;
        operands[LANE_OPERAND(k)].ptr =
            holds_whole_batch(src.layout)
                ? get_unreduced_row_address(ctx, ctx->params->group.local_rank, src.index, token,
                                            k) +
                      slice * src.layout->slice_bytes
                : chunk + (uint64_t)count_bits(match_mask & ((1u << k) - 1)) *
                              get_plane_bytes(src.layout);
    }
}

/* Computes a slice's operands on this node, and the `full` conditions of their chunks. */
DEVICE_INLINE void prepare_reduce(const struct warp_context *ctx, struct served_src src,
                                  const struct packed_entry *entries, uint32_t token,
                                  uint32_t slice, struct operand *operands,
                                  struct flag_condition *conditions) {
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct topk_entry entry = get_local_entry(ctx, entries[LANE_OPERAND(k)]);
        if (has_mailbox_chunk(ctx, src, entry))
            conditions[LANE_OPERAND(k)] =
                make_full_condition(ctx, get_ring_to_dst(ctx, src, entry.dst_rank), src.layout,
                                    entry.rank_token_index << src.layout->slice_count_log2 | slice);
        operands[LANE_OPERAND(k)] = get_reduce_operand(ctx, src, entry, slice);
    }
    if (is_combine_unreduced(ctx)) locate_unreduced_rows(ctx, src, token, slice, operands);
}

/* On the source. Unless the combine is unreduced, the route already has the given weights. */
DEVICE_INLINE void apply_given_weights(const struct warp_context *ctx, uint32_t token,
                                       struct operand *operands) {
    FOR_EACH_OPERAND (
        k, is_combine_unreduced(ctx) && ctx->options.combine.given_weights ? ctx->shape.topk : 0)
        operands[LANE_OPERAND(k)].weight =
            load_given_weight(ctx->params, token * ctx->shape.topk + k);
    drop_skipped_operands(ctx, operands);
}

DEVICE_INLINE const char *get_bias_address(const struct warp_context *ctx, int bias_index,
                                           uint64_t offset) {
    return ctx->options.combine.has_bias && ctx->params->combine.bias[bias_index]
               ? ctx->params->combine.bias[bias_index] + offset
               : nullptr;
}

/* Sums one slice of a token into the output. Each kind of sum is a constant, for its inner loop. */
DEVICE_INLINE void reduce_token_slice(struct warp_context *ctx, const struct operand *operands,
                                      const struct chunk_layout *layout, uint32_t token,
                                      uint32_t slice) {
    uint64_t offset = get_unquantized_offset(ctx, token, slice * layout->slice_bytes);
    const char *bias = get_bias_address(ctx, 0, offset),
               *second_bias = get_bias_address(ctx, 1, offset);
    char *dst_ptr = ctx->params->combine.tokens + offset;
    uint32_t byte_count = get_payload_bytes(ctx->params, layout, slice);
    enum reduce_kind kind = ctx->shape.by_expert ? REDUCE_WEIGHTED : REDUCE_PLAIN;
    struct quantized_sum sum = {{bias, second_bias}, dst_ptr,
                                byte_count,          ctx->params->header.quantize,
                                QUANTIZED_INPUTS,    ctx->options.combine.single_reduction};
    if (is_combine_quantized(ctx))
        reduce_quantized(&ctx->staging, operands, sum);
    else if (ctx->options.combine.single_reduction)
        reduce_operands(&ctx->staging, operands, bias, second_bias, dst_ptr, byte_count,
                        REDUCE_PARTIAL, USED_ONCE);
    else if (ctx->is_internode)
        reduce_by_node(&ctx->staging, operands, bias, second_bias, dst_ptr, byte_count, kind);
    else
        reduce_operands(&ctx->staging, operands, bias, second_bias, dst_ptr, byte_count, kind,
                        USED_ONCE);
}

/* Quantised chunks share their first and last cache lines with their neighbours. */
DEVICE_INLINE void discard_chunks(const struct warp_context *ctx, const struct operand *operands,
                                  uint32_t operand_mask, uint32_t byte_count) {
    if (!is_combine_quantized(ctx)) {
        discard_operands(operands, operand_mask, byte_count);
        return;
    }
    struct operand lines[OPERANDS_PER_LANE] = {};
    FOR_EACH_OPERAND (k, ctx->shape.topk)
        lines[LANE_OPERAND(k)].ptr =
            (char *)align_u64((uintptr_t)operands[LANE_OPERAND(k)].ptr, LINE_BYTES);
    discard_operands(lines, operand_mask, clip_length(LINE_BYTES - 16, byte_count, byte_count));
}

/* A slot that the call will reuse is returned to its producer. Any other is discarded from the
 * cache. A forwarder has no rank token counts for its remote sources, so an internode call returns
 * all slots. */
DEVICE_INLINE void release_chunks(const struct warp_context *ctx, struct served_src src,
                                  const struct operand *operands,
                                  const struct flag_condition *conditions) {
    const struct chunk_layout *layout = src.layout;
    uint32_t discard_mask = 0;
    sync_warp();
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct flag_condition condition = conditions[LANE_OPERAND(k)];
        if (!condition.flag) continue;
        uint32_t bin = ctx->shape.by_expert && is_pulled_from(ctx, src, condition.local_rank)
                           ? get_multi_entry_bin(&ctx->shape, condition.local_rank)
                           : condition.local_rank;
        if (ctx->is_internode ||
            (ctx->smem.rank_token_counts[bin] << layout->slice_count_log2) - condition.chunk - 1 >
                layout->slot_mask)
            mark_slot_free(ctx, get_ring_to_dst(ctx, src, condition.local_rank), layout,
                           condition.chunk);
        else if (!ctx->options.combine.given_weights || operands[LANE_OPERAND(k)].ptr)
            discard_mask |= 1u << k;
    }
    if (!ctx->eager_send && !ctx->is_internode)
        discard_chunks(ctx, operands, warp_reduce_or(discard_mask), layout->slice_bytes);
}

/* After its first item, a warp claims the block's next work item whenever it is idle. */
DEVICE_INLINE void claim_work_item(const struct warp_context *ctx, struct token_cursor *cursor,
                                   const struct chunk_layout *layout) {
    uint32_t token_warp_count = ctx->params->roles.token_warp_count, item = INT32_MAX;
    if (token_warp_count * get_block_count() < ctx->shape.token_count << layout->slice_count_log2)
        item = (token_warp_count + warp_fetch_increment(&ctx->smem.work_queue->claimed_count)) *
                   get_block_count() +
               get_block_index();
    prepare_token_cursor(ctx, cursor, ctx->params->table.entries, layout, item);
}

DEVICE_INLINE int try_combine_reduce(struct warp_context *ctx, struct token_cursor *cursor,
                                     const struct chunk_layout *layout, bool may_spin) {
    const struct kernel_params *params = ctx->params;
    if (is_cursor_done(cursor)) return PROGRESS_DONE;
    uint32_t token = cursor->item >> layout->slice_count_log2,
             slice = get_slice_index(layout, cursor->item);
    struct operand operands[OPERANDS_PER_LANE] = {};
    struct flag_condition conditions[OPERANDS_PER_LANE] = {};
    struct served_src src = {0, params->group.rank, layout};
    prepare_reduce(ctx, src, cursor->entries, token, slice, operands, conditions);
    apply_given_weights(ctx, token, operands);
    /* An eager source would only wait now, so it prefetches its own rows. */
    if (ctx->eager_send && !must_send_rows(ctx->options.extended))
        prefetch_operands(&ctx->staging, operands, params->group.rank,
                          get_payload_bytes(params, layout, slice));
    int progress = poll_conditions(ctx, conditions, ctx->shape.topk, may_spin);
    if (progress != PROGRESS_MADE) return progress;

    if (ctx->options.combine.sums_weights && !slice) {
        float sums[OPERANDS_PER_LANE] = {};
        reduce_weights(ctx, src, cursor->entries, sums);
        write_token_weights(ctx, token, sums);
    }
    reduce_token_slice(ctx, operands, layout, token, slice);
    release_chunks(ctx, src, operands, conditions);
    if (may_spin || ctx->eager_send || is_token_warp(ctx))
        claim_work_item(ctx, cursor, layout);
    else
        cursor->end = 0; /* a work-stealing warp returns to its rings */
    return PROGRESS_MADE;
}
