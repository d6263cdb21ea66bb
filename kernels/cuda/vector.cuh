/* A 16-byte vector of a row as FP32 values. data_type is a constant wherever these are inlined. */
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/common/formats.h"

struct values {
    float elements[8]; /* FP32 rows use four */
};

#define FOR_EACH_VALUE(i, data_type)     \
    UNROLLED_FOR (int i = 0; i < 8; i++) \
        if (i < 4 || (data_type) != ferryFloat32)

DEVICE_INLINE struct values decode_vector(uint4 vector, uint32_t data_type) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    struct values values = {};
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        if (data_type == ferryFloat32) {
            values.elements[i] = bits_to_float(words[i]);
        } else if (data_type == ferryBfloat16) {
            values.elements[2 * i] = from_bfloat16(words[i]);
            values.elements[2 * i + 1] = bits_to_float(words[i] & 0xFFFF0000);
        } else {
            values.elements[2 * i] = __half2float(__ushort_as_half(words[i]));
            values.elements[2 * i + 1] = __half2float(__ushort_as_half(words[i] >> 16));
        }
    }
    return values;
}

DEVICE_INLINE uint4 encode_vector(struct values values, uint32_t data_type) {
    uint32_t words[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        if (data_type == ferryFloat32) {
            words[i] = to_float32(values.elements[i]);
        } else if (data_type == ferryBfloat16) {
            __nv_bfloat162 pair =
                __floats2bfloat162_rn(values.elements[2 * i], values.elements[2 * i + 1]);
            memcpy(&words[i], &pair, sizeof pair);
        } else {
            __half2 pair = __floats2half2_rn(values.elements[2 * i], values.elements[2 * i + 1]);
            memcpy(&words[i], &pair, sizeof pair);
        }
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
}

DEVICE_INLINE void add_vector(struct values *sums, uint4 vector, float weight, uint32_t data_type) {
    struct values values = decode_vector(vector, data_type);
    FOR_EACH_VALUE (i, data_type)
        sums->elements[i] = fmaf(weight, values.elements[i], sums->elements[i]);
}

DEVICE_INLINE float round_value(float value, uint32_t data_type) {
    if (data_type == ferryFloat32) return value;
    if (data_type == ferryFloat16) return __half2float(__float2half_rn(value));
    __nv_bfloat162 pair = __floats2bfloat162_rn(0, value); /* as a word, the rounded FP32 value */
    memcpy(&value, &pair, sizeof value);
    return value;
}

DEVICE_INLINE void add_rounded(struct values *sums, struct values values, uint32_t data_type) {
    FOR_EACH_VALUE (i, data_type) sums->elements[i] += round_value(values.elements[i], data_type);
}

/* Adds a partial sum of one input. It may be -0 where fmaf gives +0, which does not change a sum
 * that starts from +0. */
DEVICE_INLINE void add_product(struct values *sums, uint4 vector, float weight,
                               uint32_t data_type) {
    struct values values = decode_vector(vector, data_type);
    FOR_EACH_VALUE (i, data_type) values.elements[i] *= weight;
    add_rounded(sums, values, data_type);
}
