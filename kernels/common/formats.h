/* Number formats and quantisation, value by value. Everything rounds to nearest even. The code is
 * free of branches so that host loops vectorise; a GPU uses its own conversions where it has them.
 */
#pragma once
#include <math.h>

#include "portable.h"

HOST_DEVICE_INLINE uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

HOST_DEVICE_INLINE float bits_to_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

enum { FLOAT_INFINITY = 0x7F800000, FLOAT_MAGNITUDE = 0x7FFFFFFF };

/* The code of a magnitude in a format with fewer mantissa bits and a smaller exponent bias, which
 * may exceed the format's largest code. */
HOST_DEVICE_INLINE uint32_t narrow_magnitude(uint32_t magnitude, uint32_t mantissa_bits,
                                             uint32_t bias) {
    uint32_t dropped = 23 - mantissa_bits, rebias = (127 - bias) << 23;
    uint32_t normal =
        (magnitude - rebias + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
    /* Adding a constant whose ULP is one subnormal step makes the adder round. */
    uint32_t rounding_bias = rebias + ((dropped + 1) << 23);
    uint32_t subnormal =
        float_to_bits(bits_to_float(magnitude) + bits_to_float(rounding_bias)) - rounding_bias;
    return magnitude < rebias + (1u << 23) ? subnormal : normal;
}

/* The inverse, for finite codes. */
HOST_DEVICE_INLINE float widen_code(uint32_t code, uint32_t mantissa_bits, uint32_t bias) {
    uint32_t rebias = (127 - bias) << 23, normal = (code << (23 - mantissa_bits)) + rebias;
    float subnormal = bits_to_float(normal + (1u << 23)) - bits_to_float(rebias + (1u << 23));
    return code >> mantissa_bits ? bits_to_float(normal) : subnormal;
}

HOST_DEVICE_INLINE float from_bfloat16(uint32_t code) {
    return bits_to_float(code << 16);
}

HOST_DEVICE_INLINE uint32_t to_bfloat16(float value) {
    uint32_t bits = float_to_bits(value);
    return (bits & FLOAT_MAGNITUDE) > FLOAT_INFINITY ? 0x7FFF
                                                     : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

HOST_DEVICE_INLINE float from_float16(uint32_t code) {
    uint32_t magnitude = code & 0x7FFF, finite = float_to_bits(widen_code(magnitude, 10, 15));
    return bits_to_float((code & 0x8000) << 16 |
                         (magnitude >= 0x7C00 ? magnitude << 13 | FLOAT_INFINITY : finite));
}

HOST_DEVICE_INLINE uint32_t to_float16(float value) {
    uint32_t bits = float_to_bits(value), magnitude = bits & FLOAT_MAGNITUDE;
    uint32_t code = (bits >> 16 & 0x8000) | min_u32(narrow_magnitude(magnitude, 10, 15), 0x7C00);
    return magnitude > FLOAT_INFINITY ? 0x7FFF : code;
}

HOST_DEVICE_INLINE bool is_nan(float value) {
    return (float_to_bits(value) & FLOAT_MAGNITUDE) > FLOAT_INFINITY;
}

HOST_DEVICE_INLINE uint32_t to_float32(float value) {
    return is_nan(value) ? (uint32_t)FLOAT_MAGNITUDE : float_to_bits(value);
}

HOST_DEVICE_INLINE float decode_16_bits(uint32_t code, uint32_t data_type) {
    return data_type == ferryBfloat16 ? from_bfloat16(code) : from_float16(code);
}

HOST_DEVICE_INLINE float load_value(const char *row, size_t i, uint32_t data_type) {
    return data_type == ferryFloat32 ? ((const float *)row)[i]
                                     : decode_16_bits(((const uint16_t *)row)[i], data_type);
}

HOST_DEVICE_INLINE uint32_t to_e4m3(float value) {
    uint32_t bits = float_to_bits(value), magnitude = bits & FLOAT_MAGNITUDE;
    uint32_t code = (bits >> 24 & 0x80) | min_u32(narrow_magnitude(magnitude, 3, 7), 0x7E);
    return magnitude > FLOAT_INFINITY ? 0x7F : code;
}

HOST_DEVICE_INLINE uint32_t to_e2m1(float value) {
    uint32_t bits = float_to_bits(value), magnitude = bits & FLOAT_MAGNITUDE;
    uint32_t code = (bits >> 28 & 8) | min_u32(narrow_magnitude(magnitude, 1, 1), 7);
    return magnitude > FLOAT_INFINITY ? 7 : code;
}

HOST_DEVICE_INLINE uint32_t get_quantize_block_size(uint32_t quantize) {
    return quantize == ferryQuantizeNvfp4 ? 16 : quantize == ferryQuantizeMxfp8 ? 32 : 128;
}

HOST_DEVICE_INLINE uint32_t get_quantize_scale_bytes(uint32_t quantize) {
    return quantize == ferryQuantizeFp8 || quantize == ferryQuantizeFp8Pow2 ? 4 : 1;
}

/* A value's contribution to its block's amax. */
HOST_DEVICE_INLINE float get_finite_magnitude(float value) {
    return fabsf(value) < INFINITY ? fabsf(value) : 0;
}

/* On the host, fmaxf is a library call. */
HOST_DEVICE_INLINE float clamp_below(float value, float minimum) {
#ifdef __CUDA_ARCH__
    return fmaxf(value, minimum);
#else
    return value > minimum ? value : minimum;
#endif
}

struct block_scale {
    uint32_t stored;
    float factor; /* for the block's values */
};

HOST_DEVICE_INLINE struct block_scale compute_e4m3_scale(float amax, uint32_t quantize) {
    struct block_scale scale;
    /* amax / 448: one correction makes the product the rounded quotient, faster than a division. */
    float quotient = amax * (1.0f / 448);
    scale.stored = float_to_bits(fmaf(fmaf(quotient, -448, amax), 1.0f / 448, quotient));
    if (quantize == ferryQuantizeFp8) {
        scale.factor = 448 / amax;
        return scale;
    }
    uint32_t exponent = max_u32(ceil_shift(scale.stored, 23), 1);
    scale.stored = quantize == ferryQuantizeFp8Pow2 ? exponent << 23 : exponent;
    scale.factor = bits_to_float((254 - exponent) << 23);
    return scale;
}

HOST_DEVICE_INLINE struct block_scale compute_block_scale(float amax, uint32_t quantize,
                                                          float global_scale) {
    if (quantize == ferryQuantizeNvfp4) {
        struct block_scale scale;
        scale.stored = to_e4m3(amax * (global_scale / 6));
        float decoded = copysignf(widen_code(scale.stored & 0x7F, 3, 7), global_scale);
        scale.factor = decoded != 0 ? global_scale / decoded : 0;
        return scale;
    }
    if (quantize != ferryQuantizeMxfp8) amax = clamp_below(amax, 1e-4f);
    return compute_e4m3_scale(amax, quantize);
}
