/* The kernels that apply weights to dispatched rows, and their GPU primitive. */
#include "kernels/cuda/entry.cuh"

/* Scales byte_count staged bytes by `weight`. Returns the lane's `dot` plus their products with the
 * next byte_count staged bytes. */
DEVICE_INLINE float apply_weight_to_staged(const struct staging_buffer *staging, char *dst_ptr,
                                           uint32_t byte_count, float weight, bool has_forward,
                                           float dot, uint32_t data_type) {
    uint64_t policy = get_cache_policy(staging, USED_ONCE);
#pragma unroll 2
    for (uint32_t offset = get_lane_index() * VECTOR_BYTES; offset < byte_count;
         offset += WARP_VECTOR_BYTES) {
        const char *staged_ptr = staging->data + offset;
        struct values values = decode_vector(*(const uint4 *)staged_ptr, data_type);
        struct values forward_values = decode_vector(
            has_forward ? *(const uint4 *)(staged_ptr + byte_count) : uint4{}, data_type);
        FOR_EACH_VALUE (v, data_type) {
            dot = fmaf(values.elements[v], forward_values.elements[v], dot);
            values.elements[v] *= weight;
        }
        store_vector(dst_ptr + offset, encode_vector(values, data_type), policy);
    }
    return dot;
}

/* Scales a row, possibly in place. Returns its dot product with forward_row, if that is given. */
DEVICE_INLINE float apply_weight_to_row(struct staging_buffer *staging, char *dst_ptr,
                                        const char *row, const char *forward_row,
                                        uint32_t byte_count, float weight, uint32_t data_type) {
    uint32_t max_tile_bytes =
        staging->capacity / (forward_row ? 2 : 1) / WARP_VECTOR_BYTES * WARP_VECTOR_BYTES;
    float dot = 0;
    ROLLED_FOR (uint32_t offset = 0, tile_bytes; offset < byte_count; offset += tile_bytes) {
        tile_bytes = min_u32(byte_count - offset, max_tile_bytes);
        staging_reclaim(staging);
        staging_load(staging, 0, row + offset, tile_bytes, dst_ptr == row ? USED_ONCE : USED_AGAIN);
        if (forward_row)
            staging_load(staging, tile_bytes, forward_row + offset, tile_bytes, USED_ONCE);
        staging_wait_for_loads(staging);
        auto apply_typed = [&](uint32_t row_type) {
            return apply_weight_to_staged(staging, dst_ptr + offset, tile_bytes, weight,
                                          forward_row, dot, row_type);
        };
        dot = data_type == ferryBfloat16  ? apply_typed(ferryBfloat16)
              : data_type == ferryFloat16 ? apply_typed(ferryFloat16)
                                          : apply_typed(ferryFloat32);
    }
    UNROLLED_FOR (int lane_delta = LANES / 2; lane_delta; lane_delta /= 2)
        dot += __shfl_down_sync(FULL_WARP_MASK, dot, lane_delta);
    return bits_to_float(to_float32(dot));
}

#include "apply_weights.h"

template <enum kernel_variant variant> KERNEL ferry_apply_weights(KERNEL_PARAMS) {
    run_kernel<run_apply_weights, variant>(&params, true, false);
}

const kernel_set apply_weights_kernels =
    TWO_KERNELS(ferry_apply_weights<VARIANT_VECTOR>, ferry_apply_weights<VARIANT_BULK>);
