/* The host's reduce primitive for inputs that arrive in-band; kernels/cuda/reduce_in_band.cuh
 * specifies it. It receives a column tile of every input, and then sums them as any others. */
#pragma once
#include "primitives.h"

#include "kernels/steps/in_band.h"

DEVICE_INLINE bool reduce_in_band(struct warp_context *ctx, const struct operand *operands,
                                  uint32_t skipped_mask, const char *bias, const char *second_bias,
                                  char *dst_ptr, uint32_t byte_count, enum reduce_kind kind) {
    const char *buffer = get_in_band_buffer(ctx, ctx->params->group.local_rank);
    uint32_t max_tile_bytes = ctx->staging.capacity / ctx->shape.topk / LINE_BYTES * LINE_BYTES;
    for (uint32_t offset = 0, tile_bytes; offset < byte_count; offset += tile_bytes) {
        tile_bytes = min_u32(byte_count - offset, max_tile_bytes);
        struct operand tiles[OPERANDS_PER_LANE] = {};
        FOR_EACH_OPERAND (k, ctx->shape.topk) {
            if (!operands[k].ptr) continue;
            char *tile = ctx->staging.data + k * tile_bytes;
            if (!receive_bytes(ctx, tile, operands[k].ptr - buffer + offset, tile_bytes,
                               operands[k].dst_rank))
                return false;
            tiles[k] = operands[k];
            tiles[k].ptr = skipped_mask >> k & 1 ? nullptr : tile;
        }
        reduce_operands(&ctx->staging, tiles, bias ? bias + offset : nullptr,
                        second_bias ? second_bias + offset : nullptr, dst_ptr + offset, tile_bytes,
                        kind, USED_ONCE);
    }
    return true;
}
