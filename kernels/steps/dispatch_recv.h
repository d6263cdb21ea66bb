/* Dispatch, receive side: stages a chunk, and writes its rows and auxiliary arrays. */
#pragma once
#include "aux_arrays.h"
#include "scheduler.h"

/* A staged slice of a rank token. If is_in_place, the source stored the payload directly in the
 * token's first output row. */
struct recv_chunk {
    const struct chunk_layout *layout;
    uint32_t src_rank, slice, offset, byte_count;
    uint32_t recv_index;               /* the row if by rank; the receive record if by expert */
    uint32_t first_multi_entry_record; /* of this source */
    bool is_in_place;
};

DEVICE_INLINE char *get_output_slice(const struct warp_context *ctx, const struct recv_chunk *chunk,
                                     uint32_t row) {
    return ctx->params->dispatch.outputs.rows + (uint64_t)row * ctx->params->row_bytes +
           chunk->offset;
}

DEVICE_INLINE void unpack_by_rank(struct warp_context *ctx, const struct recv_chunk *chunk) {
    if (!chunk->is_in_place)
        staging_store(&ctx->staging, chunk->layout->header_bytes,
                      get_output_slice(ctx, chunk, chunk->recv_index), chunk->byte_count,
                      USED_ONCE);
    const struct dispatch_outputs *outputs = &ctx->params->dispatch.outputs;
    struct packed_entry entries[OPERANDS_PER_LANE] = {};
    load_staged_entries(ctx, entries);
    write_aux_arrays_by_rank(ctx,
                             get_aux_arrays(ctx, outputs, chunk->src_rank, chunk->recv_index,
                                            chunk->slice * chunk->layout->scale_bytes),
                             ctx->params->group.local_rank, entries, chunk->layout, chunk->slice);
    if (!chunk->slice && get_lane_index() == 0)
        write_source(outputs, chunk->recv_index, chunk->src_rank, get_staged_metadata(ctx)->token);
}

DEVICE_INLINE void unpack_by_expert(struct warp_context *ctx, const struct recv_chunk *chunk) {
    const struct kernel_params *params = ctx->params;
    const struct dispatch_outputs *outputs = &params->dispatch.outputs;
    struct operand copies[OPERANDS_PER_LANE] = {};
    char *scales[OPERANDS_PER_LANE] = {};
    uint32_t rows[OPERANDS_PER_LANE] = {}, local_mask = 0, multi_entry_record = 0;
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct topk_entry entry = get_local_entry(ctx, get_staged_entries(ctx)[k]);
        if (entry.dst_rank != params->group.local_rank) continue;
        local_mask |= 1u << k;
        if (entry.is_second_entry)
            multi_entry_record = chunk->first_multi_entry_record + entry.rank_token_index;
        uint32_t local_expert = get_local_expert(ctx, entry, params->group.local_rank);
        rows[LANE_OPERAND(k)] = get_recv_row(ctx, chunk->src_rank, entry, local_expert);
        if (outputs->scales)
            scales[LANE_OPERAND(k)] =
                get_scales_address(ctx, outputs, local_expert, rows[LANE_OPERAND(k)],
                                   chunk->slice * chunk->layout->scale_bytes);
        if (chunk->byte_count &&
            !(entry.rank_entry_count ? chunk->is_in_place : ctx->options.dispatch.applies_weights))
            copies[LANE_OPERAND(k)] = make_store_operand(
                get_output_slice(ctx, chunk, rows[LANE_OPERAND(k)]), chunk->byte_count);
    }
    local_mask = warp_reduce_or(local_mask),
    multi_entry_record = warp_reduce_or(multi_entry_record);
    bool needs_reload =
        chunk->is_in_place && multi_entry_record && !ctx->options.dispatch.applies_weights;
    if (needs_reload)
        staging_load(
            &ctx->staging, chunk->layout->header_bytes,
            get_output_slice(ctx, chunk, get_operand_value(rows, find_lowest_bit(local_mask))),
            chunk->byte_count, USED_ONCE);
    else
        staging_store_operands(&ctx->staging, chunk->layout->header_bytes, copies, USED_ONCE);

    uint32_t scale_bytes = get_slice_scale_bytes(ctx, chunk->layout, chunk->slice);
    FOR_EACH_BIT (k, outputs->scales ? local_mask : 0)
        write_scales(ctx, get_operand_pointer(scales, k), outputs->scale_pitch,
                     get_staged_scales(ctx), scale_bytes);
    FOR_EACH_OPERAND (k, chunk->slice ? 0 : ctx->shape.topk) {
        struct recv_entry *record = get_recv_record(&params->table, &ctx->shape, chunk->recv_index);
        struct recv_entry recv_entry = {local_mask >> k & 1 ? (int32_t)rows[LANE_OPERAND(k)] : -1,
                                        get_staged_entries(ctx)[k].weight};
        record[1 + k] = recv_entry;
        if (multi_entry_record)
            get_recv_record(&params->table, &ctx->shape, multi_entry_record)[1 + k] = recv_entry;
        if (k == 0) record->row = get_staged_metadata(ctx)->token;
        if (k == 0 && multi_entry_record)
            get_recv_record(&params->table, &ctx->shape, multi_entry_record)->row =
                get_staged_metadata(ctx)->token;
        if (recv_entry.row < 0) continue;
        if (outputs->weights) outputs->weights[recv_entry.row] = recv_entry.weight;
        write_source(outputs, recv_entry.row, chunk->src_rank, get_staged_metadata(ctx)->token);
    }
    if (!needs_reload) return;
    staging_wait_for_loads(&ctx->staging);
    staging_store_operands(&ctx->staging, chunk->layout->header_bytes, copies, USED_ONCE);
}

/* Returns chunk `index` of a source's chunk_count. first_index is that of its recv_summary. */
DEVICE_INLINE struct recv_chunk make_recv_chunk(const struct warp_context *ctx,
                                                const struct chunk_layout *layout,
                                                uint32_t src_rank, uint32_t first_index,
                                                uint32_t index, uint32_t chunk_count) {
    uint32_t slice = get_slice_index(layout, index);
    struct recv_chunk chunk = {
        .layout = layout,
        .src_rank = src_rank,
        .slice = slice,
        .offset = slice * layout->slice_bytes,
        .byte_count = get_payload_bytes(ctx->params, layout, slice),
        .recv_index = first_index + (index >> layout->slice_count_log2),
        .first_multi_entry_record = first_index + (chunk_count >> layout->slice_count_log2),
        .is_in_place = false,
    };
    return chunk;
}

DEVICE_INLINE void unpack_chunk(struct warp_context *ctx, const struct recv_chunk *chunk) {
    if (ctx->shape.by_expert)
        unpack_by_expert(ctx, chunk);
    else
        unpack_by_rank(ctx, chunk);
}

DEVICE_INLINE void init_dispatch_ring(const struct warp_context *ctx,
                                      struct ring_scheduler *scheduler, uint32_t src_rank,
                                      struct recv_summary summary) {
    const struct call_header *src_header =
        &ctx->smem.headers[get_ring_to_src(ctx, src_rank).local_rank];
    bool bypasses_ring = is_direct(src_header, &ctx->params->header) ||
                         (!ctx->is_internode && src_header->in_band_policy);
    init_ring_cursor(ctx, scheduler, src_rank, summary,
                     bypasses_ring
                         ? 0
                         : summary.rank_token_count
                               << get_chunk_layout(ctx, summary.chunk_policy)->slice_count_log2,
                     0);
}

DEVICE_INLINE int try_dispatch_recv(struct warp_context *ctx, struct ring_scheduler *scheduler,
                                    bool may_spin) {
    if (!scheduler->active_ring_count) return PROGRESS_DONE;
    select_next_ring(ctx, scheduler);
    const struct ring_cursor *cursor = &scheduler->cursor;
    const struct chunk_layout *layout = get_chunk_layout(ctx, cursor->chunk_policy);
    struct mailbox_ring ring = get_ring_to_src(ctx, cursor->src_rank);
    uint32_t chunk_index = cursor->next;
    struct recv_chunk chunk = make_recv_chunk(ctx, layout, cursor->src_rank, cursor->first_index,
                                              chunk_index, cursor->end);
    chunk.is_in_place =
        ctx->params->header.path != PATH_MAILBOX && !ctx->smem.headers[ring.local_rank].eager_send;
    const char *src_ptr = get_recv_chunk(ctx, ring, layout, chunk_index);
    struct flag_condition full_conditions[OPERANDS_PER_LANE] = {
        make_full_condition(ctx, ring, layout, chunk_index)};
    int progress = poll_conditions(ctx, full_conditions, 1, may_spin);
    if (progress != PROGRESS_MADE) return progress;

    staging_reclaim(&ctx->staging);
    staging_load(&ctx->staging, 0, src_ptr,
                 layout->header_bytes + (chunk.is_in_place ? 0 : chunk.byte_count), USED_ONCE);
    staging_wait_for_loads(&ctx->staging);
    if (cursor->end - chunk_index - 1 > layout->slot_mask && get_lane_index() == 0)
        mark_slot_free(ctx, ring, layout, chunk_index);
    unpack_chunk(ctx, &chunk);
    return advance_ring_cursor(ctx, scheduler);
}
