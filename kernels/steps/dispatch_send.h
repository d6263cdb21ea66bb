/* Dispatch, send side: builds a chunk in the staging buffer and stores it to every destination. */
#pragma once
#include "aux_arrays.h"
#include "scheduler.h"

struct sender {
    struct token_cursor cursor;
    bool is_preloaded;                  /* the load of the cursor's item has been issued */
    bool is_quantized;                  /* and its rows are quantised too */
    bool is_staged, is_sent_to_network; /* internode progress of that item */
};

DEVICE_INLINE bool is_untiled(const struct warp_context *ctx) {
    return !ctx->options.schedule.tiled && !ctx->options.dispatch.cached_route;
}

DEVICE_INLINE void prepare_sender(const struct warp_context *ctx, struct sender *sender,
                                  uint32_t item) {
    const struct kernel_params *params = ctx->params;
    struct token_cursor *cursor = &sender->cursor;
    prepare_token_cursor(ctx, cursor, is_untiled(ctx) ? nullptr : params->table.entries,
                         &params->chunking.layout, item);
    if (!is_untiled(ctx) || is_cursor_done(cursor)) return;
    assign_token_indices(ctx, get_batch_pass(ctx, ctx->smem.entries),
                         item >> params->chunking.layout.slice_count_log2, cursor->entries,
                         cursor->node_token_indices);
}

/* Stages one slice of the scales that the caller passed with the tokens. */
DEVICE_INLINE void stage_input_scales(struct warp_context *ctx, const struct chunk_layout *layout,
                                      uint32_t token, uint32_t slice) {
    const struct dispatch_io *io = &ctx->params->dispatch;
    uint32_t row_bytes = ctx->params->header.scale_bytes, offset = slice * layout->scale_bytes;
    uint32_t byte_count = clip_length(offset, layout->scale_bytes, row_bytes);
    uint64_t stride = io->scale_column_stride;
    char *dst_ptr = get_staged_scales(ctx);
    if (!ctx->options.dispatch.unaligned_scales) {
        staging_load(&ctx->staging, get_metadata_bytes(ctx->shape.topk),
                     io->scales + (uint64_t)token * row_bytes + offset, byte_count, USED_ONCE);
    } else if (row_bytes % 4 == 0) {
        const uint32_t *src_ptr =
            (const uint32_t *)io->scales + (uint64_t)token * (stride ? 1 : row_bytes / 4);
        FOR_EACH_LANE (i, byte_count / 4)
            ((uint32_t *)dst_ptr)[i] = src_ptr[(offset / 4 + i) * (stride ? stride : 1)];
    } else {
        FOR_EACH_LANE (i, align_u32(byte_count, 4))
            dst_ptr[i] = i < byte_count ? io->scales[(uint64_t)token * row_bytes + offset + i] : 0;
    }
}

DEVICE_INLINE const char *get_item_input(const struct kernel_params *params, uint32_t item) {
    uint64_t offset =
        (uint64_t)(item >> params->chunking.layout.slice_count_log2) * params->row_bytes +
        get_slice_index(&params->chunking.layout, item) * params->chunking.layout.slice_bytes;
    return params->dispatch.tokens + (offset << params->dispatch.expansion_log2);
}

DEVICE_INLINE uint32_t get_item_input_bytes(const struct kernel_params *params, uint32_t item) {
    return get_payload_bytes(params, &params->chunking.layout,
                             get_slice_index(&params->chunking.layout, item))
           << params->dispatch.expansion_log2;
}

DEVICE_INLINE void load_item(struct warp_context *ctx, uint32_t item) {
    const struct kernel_params *params = ctx->params;
    const struct chunk_layout *layout = &params->chunking.layout;
    uint32_t token = item >> layout->slice_count_log2, slice = get_slice_index(layout, item);
    staging_load(&ctx->staging, layout->header_bytes, get_item_input(params, item),
                 get_item_input_bytes(params, item), USED_ONCE);
    if (params->dispatch.scales) stage_input_scales(ctx, layout, token, slice);
    if (get_lane_index() == 0) get_staged_metadata(ctx)->token = token;
}

/* Overlaps the load of the first rows with the count exchange. Rows that are sent at once are
 * staged. Others would delay the SM's flag accesses, so they are only prefetched to the cache. */
DEVICE_INLINE void preload_first_item(struct warp_context *ctx, struct sender *sender) {
    uint32_t item = get_first_token_item(ctx);
    if (item >> ctx->params->chunking.layout.slice_count_log2 >= ctx->shape.token_count) return;
    sender->is_preloaded = ctx->eager_send || ctx->is_internode;
    if (sender->is_preloaded)
        load_item(ctx, item);
    else
        prefetch_bytes(&ctx->staging, get_item_input(ctx->params, item),
                       get_item_input_bytes(ctx->params, item));
}

/* Waits for the item's load, and quantises it if the call asks for that. */
DEVICE_INLINE void quantize_loaded_item(struct warp_context *ctx, uint32_t item) {
    const struct kernel_params *params = ctx->params;
    staging_wait_for_loads(&ctx->staging);
    if (params->header.quantize)
        quantize_staged(&ctx->staging, params->chunking.layout.header_bytes,
                        get_item_input_bytes(params, item), get_staged_scales(ctx),
                        params->header.data_type, params->header.quantize,
                        params->dispatch.global_scale);
}

DEVICE_INLINE void stage_chunk(struct warp_context *ctx, struct sender *sender) {
    const struct kernel_params *params = ctx->params;
    const struct token_cursor *cursor = &sender->cursor;
    uint32_t slice = get_slice_index(&params->chunking.layout, cursor->item);
    if (!sender->is_preloaded) {
        staging_reclaim(&ctx->staging);
        load_item(ctx, cursor->item);
    }
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct packed_entry entry = cursor->entries[LANE_OPERAND(k)];
        if (ctx->options.dispatch.cached_route && params->weights) {
            uint32_t entry_index =
                (cursor->item >> params->chunking.layout.slice_count_log2) * ctx->shape.topk + k;
            entry.weight = params->header.weighting ? load_given_weight(params, entry_index)
                                                    : params->weights[entry_index];
            if (!slice) params->table.entries[entry_index].weight = entry.weight;
        }
        get_staged_entries(ctx)[k] = entry;
    }
    if (!sender->is_quantized) quantize_loaded_item(ctx, cursor->item);
    sender->is_preloaded = sender->is_quantized = false;
    staging_fence_writes(&ctx->staging);
}

/* Frees the staging buffer, which another task may need while this one is blocked. */
DEVICE_INLINE void discard_staged_chunk(struct warp_context *ctx, struct sender *sender) {
    if (sender->is_preloaded) {
        staging_discard(&ctx->staging);
        staging_fence_writes(&ctx->staging);
    }
    sender->is_preloaded = sender->is_staged = false;
}

DEVICE_INLINE void finish_item(const struct warp_context *ctx, struct sender *sender) {
    const struct token_cursor *cursor = &sender->cursor;
    if (is_untiled(ctx) && !get_slice_index(&ctx->params->chunking.layout, cursor->item))
        record_token_entries(ctx, cursor->item >> ctx->params->chunking.layout.slice_count_log2,
                             cursor->entries, cursor->node_token_indices);
    prepare_sender(ctx, sender, get_next_token_item(ctx, cursor));
}

/* The destinations of a staged chunk on this node. */
struct store_targets {
    struct operand chunks[OPERANDS_PER_LANE], rows[OPERANDS_PER_LANE];
    struct flag_condition credits[OPERANDS_PER_LANE];
    uint32_t direct_mask; /* the lane's entries whose destination uses PATH_DIRECT */
};

/* Only an eager source calls this with has_offsets false. */
DEVICE_INLINE void prepare_stores(const struct warp_context *ctx, struct served_src src,
                                  const struct packed_entry *entries, uint32_t slice,
                                  bool has_offsets, struct store_targets *stores) {
    const struct kernel_params *params = ctx->params;
    const struct chunk_layout *layout = src.layout;
    uint32_t byte_count = get_payload_bytes(params, layout, slice);
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct topk_entry entry = get_local_entry(ctx, entries[LANE_OPERAND(k)]);
        if (!entry.rank_entry_count) continue;
        const struct call_header *dst_header = &ctx->smem.headers[entry.dst_rank];
        uint32_t path = has_offsets && !ctx->eager_send ? dst_header->path : (uint32_t)PATH_MAILBOX;
        uint32_t chunk = entry.rank_token_index << layout->slice_count_log2 | slice;
        if (path == PATH_DIRECT && !ctx->shape.by_expert) {
            stores->direct_mask |= 1u << k;
        } else {
            struct mailbox_ring ring = get_ring_to_dst(ctx, src, entry.dst_rank);
            stores->credits[LANE_OPERAND(k)] = make_free_condition(ctx, ring, layout, chunk);
            stores->chunks[LANE_OPERAND(k)] =
                make_store_operand(get_send_chunk(ctx, ring, layout, chunk),
                                   layout->header_bytes + (path == PATH_MAILBOX ? byte_count : 0));
        }
        if (path == PATH_MAILBOX || !byte_count) continue;
        stores->rows[LANE_OPERAND(k)] = make_store_operand(
            get_region_address(params, entry.dst_rank, dst_header->rows_offset) +
                get_dst_row(ctx, src, entry) * params->row_bytes + slice * layout->slice_bytes,
            byte_count);
    }
}

/* Writes the auxiliary arrays for the entries in direct_mask. Lanes compute all addresses in
 * parallel, since doing so serially would dominate the time of short rows. */
DEVICE_INLINE void write_peer_aux_arrays(const struct warp_context *ctx, struct served_src src,
                                         uint32_t direct_mask, uint32_t slice) {
    struct packed_entry entries[OPERANDS_PER_LANE] = {};
    char *scales[OPERANDS_PER_LANE] = {}, *indices[OPERANDS_PER_LANE] = {},
         *weights[OPERANDS_PER_LANE] = {};
    uint32_t dst_ranks[OPERANDS_PER_LANE] = {}, index_types[OPERANDS_PER_LANE] = {};
    load_staged_entries(ctx, entries);
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        if (!(direct_mask >> k & 1)) continue;
        struct topk_entry entry = get_local_entry(ctx, entries[LANE_OPERAND(k)]);
        struct dispatch_outputs outputs = get_peer_outputs(ctx, entry.dst_rank);
        uint32_t row = get_dst_row(ctx, src, entry);
        struct aux_arrays aux =
            get_aux_arrays(ctx, &outputs, src.rank, row, slice * src.layout->scale_bytes);
        scales[LANE_OPERAND(k)] = aux.scales;
        indices[LANE_OPERAND(k)] = aux.indices;
        weights[LANE_OPERAND(k)] = aux.weights;
        dst_ranks[LANE_OPERAND(k)] = entry.dst_rank;
        index_types[LANE_OPERAND(k)] = aux.index_type;
        if (!slice) write_source(&outputs, row, src.rank, get_staged_metadata(ctx)->token);
    }
    FOR_EACH_BIT (k, direct_mask) {
        struct aux_arrays aux = {get_operand_pointer(scales, k), get_operand_pointer(indices, k),
                                 get_operand_pointer(weights, k), get_operand_value(index_types, k),
                                 0};
        write_aux_arrays_by_rank(ctx, aux, get_operand_value(dst_ranks, k), entries, src.layout,
                                 slice);
    }
}

DEVICE_INLINE void issue_stores(struct warp_context *ctx, struct served_src src,
                                const struct packed_entry *entries, uint32_t slice,
                                bool has_offsets, const struct store_targets *stores) {
    const struct chunk_layout *layout = src.layout;
    /* Auxiliary arrays go first: after the rows, each small store would queue behind them. */
    uint32_t direct_mask =
        has_offsets && !ctx->shape.by_expert ? warp_reduce_or(stores->direct_mask) : 0;
    if (direct_mask) write_peer_aux_arrays(ctx, src, direct_mask, slice);
    if (has_offsets)
        staging_store_operands(&ctx->staging, layout->header_bytes, stores->rows,
                               ctx->shape.by_expert ? USED_AGAIN : USED_ONCE);
    if (!staging_store_operands(&ctx->staging, 0, stores->chunks, USED_AGAIN)) return;
    staging_release(&ctx->staging);
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        struct topk_entry entry = get_local_entry(ctx, entries[LANE_OPERAND(k)]);
        if (stores->chunks[LANE_OPERAND(k)].ptr && (!ctx->is_internode || entry.rank_entry_count))
            mark_slot_full(ctx, get_ring_to_dst(ctx, src, entry.dst_rank), layout,
                           entry.rank_token_index << layout->slice_count_log2 | slice);
    }
}

DEVICE_INLINE int try_dispatch_send(struct warp_context *ctx, struct sender *sender,
                                    bool has_offsets, bool may_spin) {
    const struct chunk_layout *layout = &ctx->params->chunking.layout;
    const struct token_cursor *cursor = &sender->cursor;
    if (is_cursor_done(cursor)) return PROGRESS_DONE;
    uint32_t slice = get_slice_index(layout, cursor->item);
    struct store_targets stores = {};
    prepare_stores(ctx, get_self_src(ctx), cursor->entries, slice, has_offsets, &stores);
    int progress = cursor->item > layout->slot_mask
                       ? poll_conditions(ctx, stores.credits, ctx->shape.topk, may_spin)
                       : PROGRESS_MADE;
    if (progress != PROGRESS_MADE) {
        discard_staged_chunk(ctx, sender);
        return progress;
    }

    stage_chunk(ctx, sender);
    issue_stores(ctx, get_self_src(ctx), cursor->entries, slice, has_offsets, &stores);
    finish_item(ctx, sender);
    return PROGRESS_MADE;
}
