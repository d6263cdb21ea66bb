/* Combine with the low-latency protocol.
 *
 *  1. Every rank posts its call header.
 *  2. It sends each row in-band at once (steps/in_band.h). By expert that is a row per top-k entry,
 *     so that destinations need no weights.
 *  3. Its last block waits for all headers, and checks them.
 *  4. It sums its tokens as their rows arrive.
 *
 * Given weights that must replace the route's are sent beside the rows, and no row waits for them.
 * The send launch of a split call runs steps 1 and 2.
 *
 * A call uses this protocol if no rank has more than low_latency.max_tokens tokens. That limit is
 * the same on all ranks, and each rank's route table has all token counts, so the ranks decide
 * alike with no communication. The host knows only its own count. So a rank within the limit always
 * launches this kernel, which otherwise runs the Simple protocol. */
#pragma once
#include "kernels/intranode/combine.h"
#include "kernels/intranode/dispatch.h"

DEVICE_INLINE uint32_t load_src_token_count(const struct warp_context *ctx, uint32_t src_rank) {
    return ctx->params->table.recv_summaries[min_u32(src_rank, ctx->shape.rank_count - 1)]
        .src_token_count;
}

/* A lane passes the token count of the rank with its index. */
DEVICE_INLINE bool are_all_sources_within_limit(const struct warp_context *ctx,
                                                uint32_t token_count) {
    ROLLED_FOR (uint32_t first = LANES; first < ctx->shape.rank_count; first += LANES)
        token_count = max_u32(token_count, load_src_token_count(ctx, first + get_lane_index()));
    return warp_vote_all(token_count <= ctx->params->low_latency.max_tokens);
}

/* Each of these arrays is first read at an index that another load gives, or after the rows are
 * sent. A small batch's records are at the start of theirs. */
DEVICE_INLINE void prefetch_routing(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    uint32_t entry_count = ctx->shape.token_count * ctx->shape.topk;
    prefetch_to_block(params->table.entries, entry_count * sizeof(struct packed_entry));
    if (!ctx->shape.by_expert) return;
    prefetch_to_block(params->table.recv_records, params->low_latency.prefetch_bytes);
    prefetch_to_block(params->weights, params->weights ? entry_count * sizeof(float) : 0);
}

/* The next two locate a returned row in its source's in-band buffer. */
DEVICE_INLINE uint32_t get_entry_row_offset(const struct warp_context *ctx, uint32_t token,
                                            uint32_t k) {
    return (token * ctx->shape.topk + k) * ctx->params->row_bytes;
}

DEVICE_INLINE uint32_t get_rank_token_row_offset(const struct warp_context *ctx, uint32_t dst_rank,
                                                 uint32_t rank_token_index) {
    return dst_rank * ctx->params->buffer_sets.in_band_src_bytes +
           rank_token_index * ctx->params->row_bytes;
}

/* A byte range of a row. */
struct row_slice {
    uint32_t offset, byte_count;
};

DEVICE_INLINE struct row_slice get_row_slice(const struct kernel_params *params, uint32_t slice,
                                             uint32_t slice_count_log2) {
    uint32_t slice_bytes =
        align_u32(ceil_shift(params->row_bytes, slice_count_log2), MIN_IN_BAND_SLICE_BYTES);
    struct row_slice range = {slice * slice_bytes,
                              clip_length(slice * slice_bytes, slice_bytes, params->row_bytes)};
    return range;
}

DEVICE_INLINE void send_row_slice(const struct warp_context *ctx, uint32_t src_rank, uint32_t row,
                                  uint32_t row_offset, struct row_slice slice) {
    const char *src_ptr =
        ctx->params->combine.rows + (uint64_t)row * ctx->params->row_bytes + slice.offset;
    FOR_EACH_BATCH (offset, slice.byte_count) {
        struct send_batch batch;
        load_send_batch(&batch, src_ptr + offset, slice.byte_count - offset);
        send_batch(&batch, get_in_band_buffer(ctx, src_rank), row_offset + slice.offset + offset);
    }
}

/* Sends one of the 2^part_count_log2 parts of a rank token. Parts divide its rows before they
 * divide any row, so that a token with several entries here takes no more rounds of loads. */
DEVICE_INLINE void send_record_part(const struct warp_context *ctx, uint32_t src_rank,
                                    const struct recv_entry *record, uint32_t part,
                                    uint32_t part_count_log2) {
    uint32_t token = record->row, rows[OPERANDS_PER_LANE] = {}, entry_mask = 0;
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        rows[LANE_OPERAND(k)] = record[1 + k].row;
        entry_mask |= (uint32_t)(record[1 + k].row >= 0) << k;
    }
    entry_mask = warp_reduce_or(entry_mask);
    uint32_t group_count_log2 = min_u32(ceil_log2(count_bits(entry_mask)), part_count_log2),
             entry_index = 0;
    struct row_slice slice =
        get_row_slice(ctx->params, part >> group_count_log2, part_count_log2 - group_count_log2);
    FOR_EACH_BIT (k, entry_mask)
        if (!((entry_index++ ^ part) & ((1u << group_count_log2) - 1)))
            send_row_slice(ctx, src_rank, get_operand_value(rows, k),
                           get_entry_row_offset(ctx, token, k), slice);
}

/* Step 2. Rank tokens are divided until each of the source's warps has a part. */
DEVICE_INLINE void send_rows(const struct warp_context *ctx, struct src_task task,
                             struct recv_summary summary) {
    const struct kernel_params *params = ctx->params;
    uint32_t part_count_log2 = max_u32(
        clip_length(ceil_log2(summary.rank_token_count), UINT32_MAX, ceil_log2(task.index_stride)),
        ceil_log2(ceil_shift(params->row_bytes, IN_BAND_CHUNK_BYTES_LOG2)));
    ROLLED_FOR (uint32_t item = task.first_index;
                item < summary.rank_token_count << part_count_log2; item += task.index_stride) {
        uint32_t index = item >> part_count_log2, part = item - (index << part_count_log2);
        if (ctx->shape.by_expert)
            send_record_part(
                ctx, task.src_rank,
                get_recv_record(&params->table, &ctx->shape, summary.first_index + index), part,
                part_count_log2);
        else
            send_row_slice(ctx, task.src_rank, summary.first_index + index,
                           get_rank_token_row_offset(ctx, params->group.rank, index),
                           get_row_slice(params, part, part_count_log2));
    }
}

/* The flag that carries an entry's weight. A combine has no other use for the count flags. */
DEVICE_INLINE uint64_t *get_weight_flag(struct peer_control_block *control, uint32_t entry_index) {
    static_assert(MAX_LOW_LATENCY_TOKENS * FERRY_MAX_TOPK <= MAX_BINS);
    return &control->counts[entry_index];
}

/* The next two replace the route's weights, at the sources and at the destinations. They start from
 * the last warps, which small batches do not use for sums. */
DEVICE_INLINE void post_given_weights(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    ROLLED_FOR (uint32_t token = get_item_stride(ctx) - 1 - get_first_item(ctx);
                token < ctx->shape.token_count; token += get_item_stride(ctx))
        FOR_EACH_OPERAND (k, ctx->shape.topk) {
            uint32_t entry_index = token * ctx->shape.topk + k,
                     dst_rank = unpack_entry(params->table.entries[entry_index]).dst_rank;
            float weight = load_given_weight(params, entry_index);
            params->table.entries[entry_index].weight = weight;
            if (dst_rank != INVALID_RANK)
                store_relaxed_sys(get_weight_flag(get_control_at_peer(ctx, dst_rank), entry_index),
                                  make_flag(ctx->epoch, float_to_bits(weight)));
        }
}

DEVICE_INLINE void record_given_weights(const struct warp_context *ctx, struct src_task task) {
    const struct kernel_params *params = ctx->params;
    struct recv_summary summary = params->table.recv_summaries[task.src_rank];
    ROLLED_FOR (uint32_t index = task.index_stride - 1 - task.first_index;
                index < summary.rank_token_count + summary.multi_entry_token_count;
                index += task.index_stride) {
        struct recv_entry *record =
            get_recv_record(&params->table, &ctx->shape, summary.first_index + index);
        FOR_EACH_OPERAND (k, ctx->shape.topk) {
            uint32_t weight_bits;
            if (record[1 + k].row >= 0 &&
                wait_for_flag(params, ctx->epoch,
                              get_weight_flag(get_control_from_peer(ctx, task.src_rank),
                                              record->row * ctx->shape.topk + k),
                              PHASE_ROWS, task.src_rank, &weight_bits))
                record[1 + k].weight = bits_to_float(weight_bits);
        }
    }
}

/* Step 3. The next kernel may start once every block has allowed it, so only this one must wait. */
DEVICE_INLINE bool check_headers_in_last_block(const struct warp_context *ctx, uint32_t route_id,
                                               bool ok) {
    if (!is_last_block()) return ok;
    FOR_EACH_THREAD (task, get_header_task_count(ctx))
        ok = ok && wait_for_header_word(ctx, task, route_id);
    if (!block_vote_all(ok)) return false;
    launch_dependents();
    return true;
}

/* Returns an entry with the weight that the sum applies. */
DEVICE_INLINE struct topk_entry load_weighted_entry(const struct warp_context *ctx,
                                                    uint32_t entry_index) {
    const struct kernel_params *params = ctx->params;
    struct topk_entry entry = unpack_entry(params->table.entries[entry_index]);
    if (!ctx->shape.by_expert || !params->header.weighting)
        entry.weight = 1;
    else if (ctx->options.combine.given_weights)
        entry.weight = load_given_weight(params, entry_index);
    return entry;
}

/* Step 4, for one slice of a token. Returns false if the group has failed. */
DEVICE_INLINE bool reduce_item(struct warp_context *ctx, uint32_t item) {
    const struct kernel_params *params = ctx->params;
    uint32_t slice_count_log2 = params->low_latency.slice_count_log2,
             token = item >> slice_count_log2, skipped_mask = 0;
    struct row_slice slice =
        get_row_slice(params, item - (token << slice_count_log2), slice_count_log2);
    char *buffer = get_in_band_buffer(ctx, params->group.rank);
    struct operand operands[OPERANDS_PER_LANE] = {};
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct topk_entry entry = load_weighted_entry(ctx, token * ctx->shape.topk + k);
        if (ctx->shape.by_expert ? entry.dst_rank == INVALID_RANK : !entry.rank_entry_count)
            continue;
        uint32_t row_offset =
            ctx->shape.by_expert
                ? get_entry_row_offset(ctx, token, k)
                : get_rank_token_row_offset(ctx, entry.dst_rank, entry.rank_token_index);
        operands[LANE_OPERAND(k)] =
            make_reduce_operand(buffer + row_offset + slice.offset, entry.dst_rank,
                                entry.rank_entry_count, entry.weight);
        if (ctx->shape.by_expert && ctx->options.combine.given_weights)
            skipped_mask |= (uint32_t)is_skipped_weight(entry.weight) << k;
    }
    uint64_t output_offset = (uint64_t)token * params->row_bytes + slice.offset;
    return reduce_in_band(ctx, operands, skipped_mask, get_bias_address(ctx, 0, output_offset),
                          get_bias_address(ctx, 1, output_offset),
                          params->combine.tokens + output_offset, slice.byte_count,
                          ctx->options.combine.single_reduction ? REDUCE_PARTIAL
                          : ctx->shape.by_expert                ? REDUCE_WEIGHTED
                                                                : REDUCE_PLAIN);
}

/* Returns false, having done nothing, if the call must use the Simple protocol. */
DEVICE_INLINE bool try_low_latency_combine(struct warp_context *ctx, bool replaces_weights) {
    const struct kernel_params *params = ctx->params;
    /* These loads are all in flight before any is used. */
    struct route_header route_header = *params->table.header;
    struct recv_summary summary =
        params->table.recv_summaries[get_src_task(ctx, get_first_item(ctx)).src_rank];
    uint32_t src_token_count = load_src_token_count(ctx, get_lane_index());
    prefetch_routing(ctx);
    if (!are_all_sources_within_limit(ctx, src_token_count)) return false;

    if (!has_recv_phase(params) || !is_last_block()) launch_dependents();
    bool ok = warp_vote_all(!ctx->failure) && check_route_fingerprint(ctx, route_header);
    post_call_header(ctx, ok && has_send_phase(params), route_header.id);
    bool moves_rows = ok && !route_header.overflow;
    if (moves_rows && has_send_phase(params)) {
        FOR_EACH_SRC_TASK (task_index, ctx) {
            struct src_task task = get_src_task(ctx, task_index);
            if (task_index != get_first_item(ctx))
                summary = params->table.recv_summaries[task.src_rank];
            send_rows(ctx, task, summary);
        }
        if (replaces_weights) post_given_weights(ctx);
    }
    if (!has_recv_phase(params)) {
        save_inputs_for_finish(ctx);
        return true;
    }

    if (!check_headers_in_last_block(ctx, route_header.id, ok)) return true;
    report_overflow(ctx, route_header);
    if (!moves_rows) return true;
    ROLLED_FOR (uint32_t item = get_first_item(ctx);
                item < ctx->shape.token_count << params->low_latency.slice_count_log2;
                item += get_item_stride(ctx))
        if (!reduce_item(ctx, item)) return true;
    if (replaces_weights)
        FOR_EACH_SRC_TASK (task_index, ctx)
            record_given_weights(ctx, get_src_task(ctx, task_index));
    count_combine_traffic(ctx, true);
    return true;
}

/* Stands for the end of a launch between two calls. It uses this rank's own done flags, which a
 * call on PATH_MAILBOX leaves unused. After a timeout, the second call sees the failure. */
DEVICE_INLINE void sync_grid(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    uint64_t *flags = get_control_from_peer(ctx, params->group.rank)->done;
    sync_block();
    if (is_first_thread()) {
        fence_sys();
        store_relaxed_sys(&flags[get_block_index()], make_flag(ctx->epoch, 0));
    }
    uint32_t value;
    FOR_EACH_THREAD (block, get_block_count())
        wait_for_flag(params, ctx->epoch, &flags[block], PHASE_DONE, params->group.rank, &value);
    sync_block();
}

/* With given weights, the Simple protocol takes two calls: a dispatch of the weights, and then the
 * combine. Ranks over the limit launch them separately. Others run both in the one launch. */
DEVICE_INLINE void run_attached_weights_dispatch(struct warp_context *ctx) {
    ctx->options.dispatch.cached_route = ctx->has_further_call = true;
    run_dispatch(ctx);
    staging_discard(&ctx->staging);
    sync_grid(ctx);
}
