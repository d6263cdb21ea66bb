/* The host's reduce primitive of a quantised combine, in loops over a group that vectorise. */
#pragma once
#include "arithmetic.h"

ALWAYS_INLINE float from_e4m3(uint32_t code) {
    uint32_t magnitude = code & 0x7F, finite = float_to_bits(widen_code(magnitude, 3, 7));
    return bits_to_float((code & 0x80) << 24 | (magnitude == 0x7F ? FLOAT_MAGNITUDE : finite));
}

ALWAYS_INLINE void add_unquantized_group(float *restrict sums, const char *restrict group,
                                         float weight, size_t value_count, uint32_t data_type) {
    float values[GROUP_VALUE_COUNT];
    if (data_type == ferryBfloat16)
        decode_values(values, group, value_count, ferryBfloat16);
    else
        decode_values(values, group, value_count, ferryFloat16);
    for (size_t i = 0; i < value_count; i++) sums[i] = fmaf(weight, values[i], sums[i]);
}

ALWAYS_INLINE void add_quantized_group(float *restrict sums, const char *restrict group,
                                       float weight, size_t value_count, uint32_t quantize) {
    const uint8_t *codes = (const uint8_t *)group + GROUP_SCALE_BYTES;
    size_t block_size = get_quantize_block_size(quantize);
    for (size_t first = 0; first < value_count; first += block_size) {
        float factor = weight * load_group_scale(group, first, quantize);
        size_t end = min_u32(first + block_size, value_count);
        for (size_t i = first; i < end; i++) sums[i] = fmaf(factor, from_e4m3(codes[i]), sums[i]);
    }
}

/* The sums past value_count are 0. */
ALWAYS_INLINE void store_quantized_group(char *restrict group, const float *restrict sums,
                                         size_t value_count, uint32_t quantize) {
    size_t block_size = get_quantize_block_size(quantize),
           scale_bytes = get_quantize_scale_bytes(quantize);
    for (size_t first = 0; first < GROUP_VALUE_COUNT; first += block_size) {
        uint32_t max_magnitude = 0;
        for (size_t i = first; i < first + block_size; i++)
            max_magnitude = max_u32(max_magnitude, float_to_bits(sums[i]) & FLOAT_MAGNITUDE);
        struct block_scale scale = compute_combine_scale(max_magnitude, quantize);
        memcpy(group + first / block_size * scale_bytes, &scale.stored, scale_bytes);
        for (size_t i = first; i < first + block_size && i < value_count; i += VECTOR_LENGTH)
            store_e4m3(
                group + GROUP_SCALE_BYTES + i,
                scale_values(load_values((const char *)&sums[i], ferryFloat32), scale.factor),
                ferryFloat32);
    }
}

static void reduce_quantized_rows(struct staging_buffer *staging, const struct operand *operands,
                                  struct quantized_sum sum) {
    struct operand inputs[OPERANDS_PER_LANE];
    uint32_t input_count =
        sort_operands(operands, sum.in_topk_order ? REDUCE_PARTIAL : REDUCE_PLAIN, inputs);
    uint32_t total_value_count = get_unquantized_bytes(sum.byte_count) / 2;
    for (size_t group = 0; group < count_groups(sum.byte_count); group++) {
        size_t offset = group * GROUP_UNQUANTIZED_BYTES,
               value_count = clip_length(offset / 2, GROUP_VALUE_COUNT, total_value_count);
        float sums[GROUP_VALUE_COUNT] = {};
        for (int i = 0; i < 2; i++)
            if (sum.biases[i])
                add_unquantized_group(sums, sum.biases[i] + offset, 1, value_count,
                                      staging->data_type);
        for (const struct operand *input = inputs; input < inputs + input_count; input++) {
            if (sum.conversion & QUANTIZED_INPUTS)
                add_quantized_group(sums, input->ptr + group * GROUP_BYTES, input->weight,
                                    value_count, sum.quantize);
            else
                add_unquantized_group(sums, input->ptr + offset, input->weight, value_count,
                                      staging->data_type);
        }
        if (sum.conversion & QUANTIZED_OUTPUT)
            store_quantized_group(sum.dst_ptr + group * GROUP_BYTES, sums, value_count,
                                  sum.quantize);
        else
            encode_values(sum.dst_ptr + offset, sums, value_count, staging->data_type);
    }
}
