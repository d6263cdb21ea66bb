/* Portable vector operations for arithmetic.h: 16 values at a time, as FP32. */
#pragma once
#include "kernels/common/row_conversion.h"

enum { VECTOR_LENGTH = 16 };

struct values {
    float elements[VECTOR_LENGTH];
};

ALWAYS_INLINE struct values broadcast_value(float value) {
    struct values values;
    for (int i = 0; i < VECTOR_LENGTH; i++) values.elements[i] = value;
    return values;
}

ALWAYS_INLINE struct values load_values(const char *row, uint32_t data_type) {
    struct values values;
    decode_values(values.elements, row, VECTOR_LENGTH, data_type);
    return values;
}

ALWAYS_INLINE void store_values(char *row, struct values values, uint32_t data_type) {
    encode_values(row, values.elements, VECTOR_LENGTH, data_type);
}

ALWAYS_INLINE struct values round_values(struct values values, uint32_t data_type) {
    for (int i = 0; i < VECTOR_LENGTH; i++)
        values.elements[i] = round_to_type(data_type, values.elements[i]);
    return values;
}

ALWAYS_INLINE struct values scale_values(struct values values, float factor) {
    for (int i = 0; i < VECTOR_LENGTH; i++) values.elements[i] *= factor;
    return values;
}

ALWAYS_INLINE struct values add_weighted(struct values sums, float weight, struct values values) {
    for (int i = 0; i < VECTOR_LENGTH; i++)
        sums.elements[i] = fmaf(weight, values.elements[i], sums.elements[i]);
    return sums;
}

/* In the next two, the last parameter is the type that the values were loaded from. */
ALWAYS_INLINE void store_e4m3(char *dst_ptr, struct values values, uint32_t) {
    for (int i = 0; i < VECTOR_LENGTH; i++) dst_ptr[i] = to_e4m3(values.elements[i]);
}

ALWAYS_INLINE void store_e2m1(char *dst_ptr, struct values values, uint32_t) {
    for (int i = 0; i < VECTOR_LENGTH; i += 2)
        dst_ptr[i / 2] = to_e2m1(values.elements[i]) | to_e2m1(values.elements[i + 1]) << 4;
}

/* Each of eight sums accumulates the products of its 16 bytes, in order. */
ALWAYS_INLINE void add_products(float *sums, const char *left, const char *right,
                                uint32_t data_type) {
    size_t values_per_sum = 16 / get_element_bytes(data_type);
    for (size_t sum = 0; sum < 8; sum++)
        for (size_t i = sum * values_per_sum; i < (sum + 1) * values_per_sum; i++)
            sums[sum] =
                fmaf(load_value(left, i, data_type), load_value(right, i, data_type), sums[sum]);
}
