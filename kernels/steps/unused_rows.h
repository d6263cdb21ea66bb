/* Dispatch output rows that receive no token: padding, and rows outside all segments. */
#pragma once
#include "aux_arrays.h"

/* One warp clears a row's indices, weights and source; with clears_payload, its data too. */
DEVICE_INLINE void clear_row(const struct warp_context *ctx, uint32_t segment, uint32_t row,
                             bool clears_payload) {
    const struct kernel_params *params = ctx->params;
    const struct dispatch_outputs *outputs = &params->dispatch.outputs;
    struct aux_arrays aux = get_aux_arrays(ctx, outputs, segment, row, 0);
    FOR_EACH_LANE (i, clears_payload ? params->row_bytes / 16 : 0)
        clear_vector(outputs->rows + (uint64_t)row * params->row_bytes + (uint64_t)i * 16);
    if (aux.scales && clears_payload)
        write_scales(ctx, aux.scales, aux.scale_pitch, nullptr, params->header.scale_bytes);
    FOR_EACH_LANE (k, ctx->shape.by_expert ? 1 : ctx->shape.topk) {
        write_topk_entry(aux, k, -1, 0);
        if (k == 0) write_source(outputs, row, -1, -1);
    }
}

DEVICE_INLINE void clear_padding(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    uint32_t alignment = params->shape.alignment, first_segment = get_self_first_segment(ctx);
    if (!ctx->options.dispatch.padded) return;
    uint32_t item_count = get_segment_count(&params->shape, params->group.rank) * (alignment - 1);
    for (uint32_t item = get_first_item(ctx); item < item_count; item += get_item_stride(ctx)) {
        uint32_t segment = item / (alignment - 1),
                 row_count = get_segment_row_counts(ctx)[first_segment + segment];
        uint32_t row = row_count + item % (alignment - 1);
        if (row < pad_row_count(row_count, alignment))
            clear_row(ctx, segment, ctx->smem.segment_offsets[first_segment + segment] + row, true);
    }
}

/* Applies dispatch.clear_unused to rows first_row, first_row + row_stride and so on, except the
 * first segment_row_counts[segment] rows of each strided segment, if that array is given. It is not
 * inlined because most calls clear nothing, and small calls are bound by instruction fetch. */
DEVICE_NOINLINE void clear_unused_rows(const struct kernel_params *params,
                                       const uint32_t *segment_row_counts, uint32_t first_row,
                                       uint32_t row_stride) {
    struct warp_context ctx = {};
    ctx.params = params, ctx.shape = params->shape, ctx.options = params->options;
    uint32_t row_count =
        params->dispatch.clear_unused ? get_row_count(&ctx.shape, params->group.rank) : 0;
    ROLLED_FOR (uint32_t row = first_row; row < row_count; row += row_stride) {
        uint32_t segment = ctx.shape.strided ? row / ctx.shape.capacity : 0;
        if (!segment_row_counts ||
            row - segment * ctx.shape.capacity >= segment_row_counts[segment])
            clear_row(&ctx, segment, row, params->dispatch.clear_unused == ferryClearAll);
    }
}

/* Called by every warp of the grid, after the segments are known to fit the capacity. */
DEVICE_INLINE void clear_rows_outside_segments(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    if (!params->dispatch.clear_unused) return;
    uint32_t packed_row_count =
        ctx->shape.strided ? 0 : ctx->smem.required_capacities[params->group.local_rank];
    uint32_t first_row = packed_row_count + get_first_item(ctx);
    if (first_row >= get_row_count(&ctx->shape, params->group.rank)) return;
    clear_unused_rows(params,
                      ctx->shape.strided ? get_segment_row_counts(ctx) + get_self_first_segment(ctx)
                                         : nullptr,
                      first_row, get_item_stride(ctx));
}
