/* Host-only conversion of rows to and from FP32, in batches and in loops that vectorise. */
#pragma once
#include "formats.h"

/* The clones' resolver would run before ThreadSanitizer's runtime. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#define MULTIVERSIONED \
    __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), flatten))
#else
#define MULTIVERSIONED
#endif

#define ALWAYS_INLINE static inline __attribute__((always_inline))

enum { CONVERSION_BATCH_SIZE = 512 };

static inline uint32_t get_element_bytes(uint32_t data_type) {
    return data_type == ferryFloat32 ? 4 : 2;
}

static inline float round_to_type(uint32_t data_type, float value) {
    return data_type == ferryBfloat16  ? from_bfloat16(to_bfloat16(value))
           : data_type == ferryFloat16 ? from_float16(to_float16(value))
                                       : value;
}

static inline void decode_values(float *restrict values, const char *restrict row, size_t count,
                                 uint32_t data_type) {
    for (size_t i = 0; i < count; i++) values[i] = load_value(row, i, data_type);
}

static inline void encode_values(char *restrict row, const float *restrict values, size_t count,
                                 uint32_t data_type) {
    if (data_type == ferryBfloat16)
        for (size_t i = 0; i < count; i++) ((uint16_t *)row)[i] = to_bfloat16(values[i]);
    else if (data_type == ferryFloat16)
        for (size_t i = 0; i < count; i++) ((uint16_t *)row)[i] = to_float16(values[i]);
    else
        for (size_t i = 0; i < count; i++) ((uint32_t *)row)[i] = to_float32(values[i]);
}
