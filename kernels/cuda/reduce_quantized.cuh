/* The reduce primitive of a quantised combine. The warp sums one group at a time in registers, and
 * a lane has 16 of its values. */
#pragma once
#include <cuda_fp8.h>

#include "kernels/common/quantized_rows.h"
#include "quantize.cuh"
#include "reduce.cuh"

static_assert(GROUP_VALUE_COUNT == (int)LANES * VALUES_PER_LANE);

/* A lane's sums, as the values of two 16-bit vectors. */
struct group_sums {
    struct values halves[2];
};

DEVICE_INLINE void add_unquantized_group(struct group_sums *sums, const char *group, float weight,
                                         uint32_t data_type) {
    const uint4 *vectors = (const uint4 *)group + 2 * get_lane_index();
    if (data_type == ferryBfloat16)
        UNROLLED_FOR (int i = 0; i < 2; i++)
            add_vector(&sums->halves[i], vectors[i], weight, ferryBfloat16);
    else
        UNROLLED_FOR (int i = 0; i < 2; i++)
            add_vector(&sums->halves[i], vectors[i], weight, ferryFloat16);
}

DEVICE_INLINE void add_quantized_group(struct group_sums *sums, const char *group, float weight,
                                       uint32_t quantize) {
    float factor = weight * load_group_scale(group, get_lane_index() * VALUES_PER_LANE, quantize);
    uint4 codes = ((const uint4 *)(group + GROUP_SCALE_BYTES))[get_lane_index()];
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    UNROLLED_FOR (int i = 0; i < VALUES_PER_LANE / 2; i++) {
        __half2 pair = __nv_cvt_fp8x2_to_halfraw2(
            (__nv_fp8x2_storage_t)(words[i / 2] >> i % 2 * 16), __NV_E4M3);
        float *elements = &sums->halves[i / 4].elements[i % 4 * 2];
        elements[0] = fmaf(factor, __low2float(pair), elements[0]);
        elements[1] = fmaf(factor, __high2float(pair), elements[1]);
    }
}

/* Every lane calls this. The sums of those past the end of the row are 0. */
DEVICE_INLINE void store_quantized_group(char *group, struct group_sums sums, bool is_active,
                                         uint32_t quantize, uint64_t policy) {
    bool is_mxfp8 = quantize == ferryQuantizeMxfp8;
    uint32_t max_magnitude = 0, lane = get_lane_index();
    UNROLLED_FOR (int i = 0; i < VALUES_PER_LANE; i++)
        max_magnitude = max_u32(max_magnitude, float_to_bits(sums.halves[i / 8].elements[i % 8]) &
                                                   FLOAT_MAGNITUDE);
    UNROLLED_FOR (uint32_t lane_delta = 1; lane_delta < 8; lane_delta *= 2)
        if (lane_delta == 1 || !is_mxfp8)
            max_magnitude =
                max_u32(max_magnitude, __shfl_xor_sync(FULL_WARP_MASK, max_magnitude, lane_delta));
    struct block_scale scale =
        compute_combine_scale(max_magnitude, is_mxfp8 ? ferryQuantizeMxfp8 : ferryQuantizeFp8);

    /* Eight lanes have one word of scales in either format. */
    uint32_t word = is_mxfp8 ? scale.stored << lane % 8 / 2 * 8 : scale.stored;
    UNROLLED_FOR (uint32_t lane_delta = 2; lane_delta < 8; lane_delta *= 2)
        if (is_mxfp8) word |= __shfl_xor_sync(FULL_WARP_MASK, word, lane_delta);
    uint32_t words[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) words[i] = __shfl_sync(FULL_WARP_MASK, word, 8 * i);
    if (lane == 0) store_vector(group, make_uint4(words[0], words[1], words[2], words[3]), policy);

    uint2 low = to_e4m3_vector(sums.halves[0], scale.factor),
          high = to_e4m3_vector(sums.halves[1], scale.factor);
    if (is_active)
        store_vector(group + GROUP_SCALE_BYTES + lane * VECTOR_BYTES,
                     make_uint4(low.x, low.y, high.x, high.y), policy);
}

DEVICE_INLINE void store_unquantized_group(char *group, struct group_sums sums, uint32_t data_type,
                                           uint64_t policy) {
    UNROLLED_FOR (int i = 0; i < 2; i++)
        store_vector(group + (2 * get_lane_index() + i) * VECTOR_BYTES,
                     data_type == ferryBfloat16 ? encode_vector(sums.halves[i], ferryBfloat16)
                                                : encode_vector(sums.halves[i], ferryFloat16),
                     policy);
}

/* Loads one tile of the operands whose input_index is in [first, end), each `pitch` bytes apart. */
DEVICE_INLINE void stage_input_batch(struct staging_buffer *staging, struct operand operand,
                                     uint32_t input_index, uint32_t first, uint32_t end,
                                     uint32_t src_offset, uint32_t byte_count, uint32_t pitch) {
    if (input_index < first || input_index >= end) operand.ptr = nullptr;
    staging_reclaim(staging);
    staging_load_operands(staging, (input_index - first) * pitch, &operand,
                          get_active_operand_mask(&operand), src_offset, byte_count, USED_ONCE);
    staging_wait_for_loads(staging);
}

/* A tile is as many groups of every input as fit the staging buffer. If one group of each does not
 * fit, a tile is one group, and its inputs are staged in several batches. */
DEVICE_INLINE void reduce_quantized(struct staging_buffer *staging, const struct operand *operands,
                                    struct quantized_sum sum) {
    bool has_quantized_inputs = sum.conversion & QUANTIZED_INPUTS,
         has_quantized_output = sum.conversion & QUANTIZED_OUTPUT;
    uint32_t active_mask = get_active_operand_mask(operands), input_count = __popc(active_mask);
    uint32_t input_index = sum.in_topk_order ? __popc(active_mask & get_lower_lane_mask())
                                             : get_input_index_by_node(operands, active_mask);
    float input_weight = __shfl_sync(FULL_WARP_MASK, operands[0].weight,
                                     find_operand_for_lane(input_index, active_mask));
    uint32_t unquantized_bytes = get_unquantized_bytes(sum.byte_count),
             input_bytes = has_quantized_inputs ? sum.byte_count : unquantized_bytes,
             group_bytes = has_quantized_inputs ? GROUP_BYTES : GROUP_UNQUANTIZED_BYTES;
    uint32_t batch_size = staging->capacity / group_bytes,
             tile_group_count = max_u32(batch_size / max_u32(input_count, 1), 1),
             pitch = tile_group_count * group_bytes;
    uint64_t policy = get_cache_policy(staging, has_quantized_output ? USED_AGAIN : USED_ONCE);

    ROLLED_FOR (uint32_t group = 0, tile_group = 0; group < count_groups(sum.byte_count); group++) {
        uint32_t offset = group * GROUP_UNQUANTIZED_BYTES;
        bool is_active = offset + 2 * VECTOR_BYTES * get_lane_index() < unquantized_bytes;
        struct group_sums sums = {};
        UNROLLED_FOR (int i = 0; i < 2; i++)
            if (sum.biases[i] && is_active)
                add_unquantized_group(&sums, sum.biases[i] + offset, 1, staging->data_type);
        ROLLED_FOR (uint32_t first = 0; first < input_count; first += batch_size) {
            uint32_t end = min_u32(first + batch_size, input_count);
            if (!tile_group)
                stage_input_batch(staging, operands[0], input_index, first, end,
                                  group * group_bytes,
                                  clip_length(group * group_bytes, pitch, input_bytes), pitch);
            const char *src_ptr = staging->data + tile_group * group_bytes;
#pragma unroll 2
            for (uint32_t i = first; i < end; i++, src_ptr += pitch) {
                float weight = __shfl_sync(FULL_WARP_MASK, input_weight, i);
                if (!is_active) continue;
                if (has_quantized_inputs)
                    add_quantized_group(&sums, src_ptr, weight, sum.quantize);
                else
                    add_unquantized_group(&sums, src_ptr, weight, staging->data_type);
            }
        }
        if (has_quantized_output)
            store_quantized_group(sum.dst_ptr + group * GROUP_BYTES, sums, is_active, sum.quantize,
                                  policy);
        else if (is_active)
            store_unquantized_group(sum.dst_ptr + offset, sums, staging->data_type, policy);
        if (++tile_group == tile_group_count) tile_group = 0;
    }
}
