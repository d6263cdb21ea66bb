/* The rows that a quantised combine transfers.
 *
 * A row is a sequence of groups, each of 16 bytes of scales and then 512 E4M3 values; the last may
 * have fewer values. A slice is whole groups, so it has its own scales, and slices of any size
 * concatenate to the same bytes. Rings and forwarders therefore move these rows like any others. */
#pragma once
#include "formats.h"

enum {
    GROUP_VALUE_COUNT = 512,
    GROUP_SCALE_BYTES = 16,
    GROUP_BYTES = GROUP_SCALE_BYTES + GROUP_VALUE_COUNT,
    GROUP_UNQUANTIZED_BYTES = 2 * GROUP_VALUE_COUNT,
};

HOST_DEVICE_INLINE uint32_t count_groups(uint32_t quantized_bytes) {
    return (quantized_bytes + GROUP_BYTES - 1) / GROUP_BYTES;
}

HOST_DEVICE_INLINE uint32_t get_quantized_bytes(uint32_t value_count) {
    return value_count +
           (value_count + GROUP_VALUE_COUNT - 1) / GROUP_VALUE_COUNT * GROUP_SCALE_BYTES;
}

/* Of the values in whole groups, or in the end of a row. */
HOST_DEVICE_INLINE uint32_t get_unquantized_bytes(uint32_t quantized_bytes) {
    return 2 * (quantized_bytes - count_groups(quantized_bytes) * GROUP_SCALE_BYTES);
}

/* Which side of a sum is quantised. Biases never are. */
enum conversion { QUANTIZED_OUTPUT = 1, QUANTIZED_INPUTS = 2, QUANTIZED_BOTH = 3 };

/* The arguments of the reduce_quantized primitive, beside its operands. It adds the biases and then
 * each operand times its weight, in FP32 with no rounding in between. */
struct quantized_sum {
    const char *biases[2];
    char *dst_ptr;
    uint32_t byte_count; /* when quantised */
    uint32_t quantize;
    enum conversion conversion;
    bool in_topk_order; /* otherwise in order of dst_rank */
};

/* max_magnitude is the largest of a block's FP32 bit patterns without their signs. Gradients can be
 * far below dispatch's minimum amax, and an overflow must not become a finite value. */
HOST_DEVICE_INLINE struct block_scale compute_combine_scale(uint32_t max_magnitude,
                                                            uint32_t quantize) {
    float amax = bits_to_float(min_u32(max_magnitude, FLOAT_INFINITY - 1));
    struct block_scale scale = compute_e4m3_scale(clamp_below(amax, 0x1p-100f), quantize);
    if (max_magnitude >= FLOAT_INFINITY) scale.factor = bits_to_float(FLOAT_MAGNITUDE);
    return scale;
}

HOST_DEVICE_INLINE float load_group_scale(const char *group, uint32_t value_index,
                                          uint32_t quantize) {
    return quantize == ferryQuantizeMxfp8
               ? bits_to_float((uint32_t)((const uint8_t *)group)[value_index / 32] << 23)
               : ((const float *)group)[value_index / 128];
}
