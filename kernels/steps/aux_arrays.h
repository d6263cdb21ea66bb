/* The auxiliary arrays of received rows (scales, indices, weights and sources), written from the
 * chunk header in the staging buffer. */
#pragma once
#include "row_offsets.h"

DEVICE_INLINE struct token_metadata *get_staged_metadata(const struct warp_context *ctx) {
    return (struct token_metadata *)ctx->staging.data;
}

DEVICE_INLINE struct packed_entry *get_staged_entries(const struct warp_context *ctx) {
    return get_metadata_entries(get_staged_metadata(ctx));
}

/* Each lane loads its operands' entries from the staging buffer. */
DEVICE_INLINE void load_staged_entries(const struct warp_context *ctx,
                                       struct packed_entry *entries) {
    FOR_EACH_OPERAND (k, ctx->shape.topk) entries[LANE_OPERAND(k)] = get_staged_entries(ctx)[k];
}

DEVICE_INLINE char *get_staged_scales(const struct warp_context *ctx) {
    return ctx->staging.data + get_metadata_bytes(ctx->shape.topk);
}

DEVICE_INLINE uint32_t get_payload_bytes(const struct kernel_params *params,
                                         const struct chunk_layout *layout, uint32_t slice) {
    return clip_length(slice * layout->slice_bytes, layout->slice_bytes, params->row_bytes);
}

DEVICE_INLINE char *get_region_address(const struct kernel_params *params, uint32_t local_rank,
                                       uint32_t region_offset) {
    return region_offset
               ? params->group.regions[local_rank] + (uint64_t)region_offset * REGION_OFFSET_UNIT
               : nullptr;
}

/* Returns the outputs of a destination rank that uses a direct path. */
DEVICE_INLINE struct dispatch_outputs get_peer_outputs(const struct warp_context *ctx,
                                                       uint32_t dst_rank) {
    const struct kernel_params *params = ctx->params;
    const struct call_header *header = &ctx->smem.headers[dst_rank];
    struct dispatch_outputs outputs = {
        get_region_address(params, dst_rank, header->rows_offset),
        get_region_address(params, dst_rank, header->scales_offset),
        get_region_address(params, dst_rank, header->indices_offset),
        (float *)get_region_address(params, dst_rank, header->weights_offset),
        (int32_t *)get_region_address(params, dst_rank, header->sources_offset),
        header->index_type,
        0};
    return outputs;
}

/* Returns the address of byte `offset` of a row's scales. If column-major, offset % 4 must be 0. */
DEVICE_INLINE char *get_scales_address(const struct warp_context *ctx,
                                       const struct dispatch_outputs *outputs, uint32_t segment,
                                       uint32_t row, uint32_t offset) {
    uint32_t row_bytes = ctx->params->header.scale_bytes;
    uint64_t pitch = outputs->scale_pitch, word = row + offset / 4 * pitch;
    if (!pitch) return outputs->scales + (uint64_t)row * row_bytes + offset;
    if (ctx->shape.strided)
        word += segment * (ceil_shift(row_bytes, 2) * pitch - ctx->shape.capacity);
    return outputs->scales + 4 * word;
}

/* Writes zeros if src_ptr is null. */
DEVICE_INLINE void write_scales(const struct warp_context *ctx, char *dst_ptr, uint32_t pitch,
                                const char *src_ptr, uint32_t byte_count) {
    if (ctx->options.dispatch.unaligned_scales && !pitch && ctx->params->header.scale_bytes % 4) {
        FOR_EACH_LANE (i, byte_count) dst_ptr[i] = src_ptr ? src_ptr[i] : 0;
        return;
    }
    FOR_EACH_LANE (i, ceil_shift(byte_count, 2))
        ((uint32_t *)dst_ptr)[(uint64_t)i * max_u32(pitch, 1)] =
            src_ptr ? ((const uint32_t *)src_ptr)[i] : 0;
}

DEVICE_INLINE uint32_t get_slice_scale_bytes(const struct warp_context *ctx,
                                             const struct chunk_layout *layout, uint32_t slice) {
    return clip_length(slice * layout->scale_bytes, layout->scale_bytes,
                       ctx->params->header.scale_bytes);
}

/* The addresses of one row in the auxiliary arrays; null for an array that is absent. */
struct aux_arrays {
    char *scales, *indices, *weights;
    uint32_t index_type, scale_pitch;
};

DEVICE_INLINE struct aux_arrays get_aux_arrays(const struct warp_context *ctx,
                                               const struct dispatch_outputs *outputs,
                                               uint32_t segment, uint32_t row,
                                               uint32_t scale_offset) {
    uint64_t entry_index = (uint64_t)row * (ctx->shape.by_expert ? 1 : ctx->shape.topk);
    struct aux_arrays aux = {nullptr, nullptr, nullptr, outputs->index_type, outputs->scale_pitch};
    if (outputs->scales) aux.scales = get_scales_address(ctx, outputs, segment, row, scale_offset);
    if (outputs->indices)
        aux.indices = outputs->indices + entry_index * get_index_bytes(aux.index_type);
    if (outputs->weights) aux.weights = (char *)(outputs->weights + entry_index);
    return aux;
}

DEVICE_INLINE void write_topk_entry(struct aux_arrays aux, uint32_t k, int32_t expert,
                                    float weight) {
    if (aux.weights) ((float *)aux.weights)[k] = weight;
    if (!aux.indices) return;
    if (aux.index_type == ferryInt32)
        ((int32_t *)aux.indices)[k] = expert;
    else
        ((int64_t *)aux.indices)[k] = expert;
}

DEVICE_INLINE void write_source(const struct dispatch_outputs *outputs, uint32_t row,
                                int32_t src_rank, int32_t token) {
    if (!outputs->sources) return;
    outputs->sources[2 * (uint64_t)row] = src_rank;
    outputs->sources[2 * (uint64_t)row + 1] = token;
}

/* Writes a slice's scales and, with slice 0, the row's indices and weights, for the by-rank
 * layout. */
DEVICE_INLINE void write_aux_arrays_by_rank(const struct warp_context *ctx, struct aux_arrays aux,
                                            uint32_t dst_rank, const struct packed_entry *entries,
                                            const struct chunk_layout *layout, uint32_t slice) {
    if (aux.scales)
        write_scales(ctx, aux.scales, aux.scale_pitch, get_staged_scales(ctx),
                     get_slice_scale_bytes(ctx, layout, slice));
    FOR_EACH_OPERAND (k, slice ? 0 : ctx->shape.topk) {
        struct topk_entry entry = get_local_entry(ctx, entries[LANE_OPERAND(k)]);
        bool is_local = entry.dst_rank == dst_rank;
        write_topk_entry(aux, k,
                         is_local ? (int32_t)get_local_expert(ctx, entry, entry.dst_rank) : -1,
                         is_local ? entry.weight : 0);
    }
}

/* A block writes the segments' row counts and offsets, or zeros unless has_received. */
DEVICE_INLINE void write_segment_counts(const struct warp_context *ctx, bool has_received) {
    const struct shape *shape = &ctx->shape;
    const struct dispatch_io *io = &ctx->params->dispatch;
    uint32_t first_segment = get_self_first_segment(ctx),
             segment_count = get_segment_count(shape, ctx->params->group.rank);
    FOR_EACH_THREAD (segment, segment_count)
        write_segment_outputs(
            io, segment, has_received ? ctx->smem.segment_offsets[first_segment + segment] : 0,
            has_received ? get_segment_row_counts(ctx)[first_segment + segment] : 0);
    if (is_first_thread() && io->offsets)
        io->offsets[segment_count] =
            !has_received    ? 0
            : shape->strided ? segment_count * shape->capacity
                             : ctx->smem.required_capacities[ctx->params->group.local_rank];
}
