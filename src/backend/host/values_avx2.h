/* values.h with AVX2, FMA and F16C, bit for bit. */
#pragma once
#include <immintrin.h>

#include "kernels/common/row_conversion.h"

enum { VECTOR_LENGTH = 16 };

typedef uint32_t u32x8 __attribute__((vector_size(32)));
typedef uint16_t u16x16 __attribute__((vector_size(32)));

/* BF16 pairs unpack without a shuffle. Other types are loaded and stored as two halves. */
struct values {
    __m256 even, odd;
};

ALWAYS_INLINE struct values broadcast_value(float value) {
    return (struct values){_mm256_set1_ps(value), _mm256_set1_ps(value)};
}

ALWAYS_INLINE struct values split_pairs(__m256i pairs, uint32_t data_type) {
    if (data_type == ferryBfloat16)
        return (struct values){(__m256)_mm256_slli_epi32(pairs, 16),
                               (__m256)(pairs & _mm256_set1_epi32(~0xFFFF))};
    __m128i evens_first = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    pairs = _mm256_shuffle_epi8(pairs, _mm256_set_m128i(evens_first, evens_first));
    pairs = _mm256_permute4x64_epi64(pairs, _MM_SHUFFLE(3, 1, 2, 0));
    return (struct values){_mm256_cvtph_ps(_mm256_castsi256_si128(pairs)),
                           _mm256_cvtph_ps(_mm256_extracti128_si256(pairs, 1))};
}

ALWAYS_INLINE struct values load_values(const char *row, uint32_t data_type) {
    if (data_type == ferryBfloat16)
        return split_pairs(_mm256_loadu_si256((const __m256i *)row), data_type);
    if (data_type == ferryFloat16)
        return (struct values){_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)row)),
                               _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)row + 1))};
    return (struct values){_mm256_loadu_ps((const float *)row),
                           _mm256_loadu_ps((const float *)row + 8)};
}

/* Replaces every NaN with the one that a GPU produces. */
ALWAYS_INLINE __m256 canonicalize_nans(__m256 original, __m256 values) {
    return _mm256_blendv_ps(values, _mm256_set1_ps(bits_to_float(FLOAT_MAGNITUDE)),
                            _mm256_cmp_ps(original, original, _CMP_UNORD_Q));
}

/* Leaves each BF16 in the upper half of its lane. */
ALWAYS_INLINE __m256i round_to_bfloat16(__m256 values) {
    u32x8 bits = (u32x8)values;
    return (__m256i)canonicalize_nans(values, (__m256)(bits + 0x7FFF + (bits >> 16 & 1)));
}

ALWAYS_INLINE __m128i round_to_float16(__m256 values) {
    return _mm256_cvtps_ph(canonicalize_nans(values, values), _MM_FROUND_TO_NEAREST_INT);
}

ALWAYS_INLINE void store_values(char *row, struct values values, uint32_t data_type) {
    if (data_type == ferryBfloat16) {
        __m256i even = _mm256_srli_epi32(round_to_bfloat16(values.even), 16);
        _mm256_storeu_si256((__m256i *)row,
                            _mm256_blend_epi16(even, round_to_bfloat16(values.odd), 0xAA));
    } else if (data_type == ferryFloat16) {
        _mm_storeu_si128((__m128i *)row, round_to_float16(values.even));
        _mm_storeu_si128((__m128i *)row + 1, round_to_float16(values.odd));
    } else {
        _mm256_storeu_ps((float *)row, canonicalize_nans(values.even, values.even));
        _mm256_storeu_ps((float *)row + 8, canonicalize_nans(values.odd, values.odd));
    }
}

ALWAYS_INLINE __m256 round_vector(__m256 values, uint32_t data_type) {
    return data_type == ferryBfloat16
               ? (__m256)(round_to_bfloat16(values) & _mm256_set1_epi32(~0xFFFF))
           : data_type == ferryFloat16 ? _mm256_cvtph_ps(round_to_float16(values))
                                       : values;
}

ALWAYS_INLINE struct values round_values(struct values values, uint32_t data_type) {
    return (struct values){round_vector(values.even, data_type),
                           round_vector(values.odd, data_type)};
}

ALWAYS_INLINE struct values scale_values(struct values values, float factor) {
    return (struct values){values.even * factor, values.odd * factor};
}

ALWAYS_INLINE struct values add_weighted(struct values sums, float weight, struct values values) {
    return (struct values){_mm256_fmadd_ps(_mm256_set1_ps(weight), values.even, sums.even),
                           _mm256_fmadd_ps(_mm256_set1_ps(weight), values.odd, sums.odd)};
}

#define TO_FLOAT16(values, rounding)                                   \
    (u16x16) _mm256_set_m128i(_mm256_cvtps_ph((values).odd, rounding), \
                              _mm256_cvtps_ph((values).even, rounding))

/* Returns one code per byte. Scaled to FP16's bias, a small format's code is the high bits of the
 * FP16 code, subnormals included. The sum of the FP16 codes rounded down and up has one more bit, a
 * sticky bit that is set if they differ, so the value is in effect rounded once. */
ALWAYS_INLINE __m128i narrow_values(struct values values, uint32_t data_type, int width,
                                    int mantissa_bits, int bias, uint16_t max_code) {
    values = scale_values(values, 1.0f / (1 << (15 - bias)));
    u16x16 rounded_down = TO_FLOAT16(values, _MM_FROUND_TO_NEG_INF);
    u16x16 bound_sum = rounded_down + TO_FLOAT16(values, _MM_FROUND_TO_POS_INF); /* signs cancel */
    int dropped_bits = 11 - mantissa_bits;
    uint16_t sign = 1 << (width - 1), rounding_bias = (1 << (dropped_bits - 1)) - 1;
    u16x16 codes = (bound_sum + rounding_bias + (bound_sum >> dropped_bits & 1)) >> dropped_bits;
    codes = (u16x16)_mm256_min_epu16((__m256i)codes, _mm256_set1_epi16(max_code));
    codes |= rounded_down >> (16 - width) & sign;
    __m256i nans = _mm256_cmpgt_epi16((__m256i)(rounded_down & 0x7FFF), _mm256_set1_epi16(0x7C00));
    __m256i final_codes = _mm256_blendv_epi8((__m256i)codes, _mm256_set1_epi16(sign - 1), nans);
    __m128i even = _mm256_castsi256_si128(final_codes),
            odd = _mm256_extracti128_si256(final_codes, 1);
    if (data_type != ferryBfloat16) return _mm_packus_epi16(even, odd);
    return even | _mm_slli_epi16(odd, 8);
}

ALWAYS_INLINE void store_e4m3(char *dst_ptr, struct values values, uint32_t data_type) {
    _mm_storeu_si128((__m128i *)dst_ptr, narrow_values(values, data_type, 8, 3, 7, 0x7E));
}

ALWAYS_INLINE void store_e2m1(char *dst_ptr, struct values values, uint32_t data_type) {
    __m128i codes = narrow_values(values, data_type, 4, 1, 1, 7);
    __m128i pairs = _mm_maddubs_epi16(codes, _mm_set1_epi16(16 << 8 | 1));
    _mm_storel_epi64((__m128i *)dst_ptr, _mm_packus_epi16(pairs, pairs));
}

/* Lane i of words[j] gets word j of the row's i-th 16 bytes. */
ALWAYS_INLINE void load_transposed(__m256i *words, const char *row) {
    __m256i in[4];
    for (int i = 0; i < 4; i++)
        in[i] = _mm256_loadu2_m128i((const __m128i *)row + 4 + i, (const __m128i *)row + i);
    __m256i low = _mm256_unpacklo_epi32(in[0], in[1]), high = _mm256_unpackhi_epi32(in[0], in[1]);
    __m256i next_low = _mm256_unpacklo_epi32(in[2], in[3]);
    __m256i next_high = _mm256_unpackhi_epi32(in[2], in[3]);
    words[0] = _mm256_unpacklo_epi64(low, next_low);
    words[1] = _mm256_unpackhi_epi64(low, next_low);
    words[2] = _mm256_unpacklo_epi64(high, next_high);
    words[3] = _mm256_unpackhi_epi64(high, next_high);
}

ALWAYS_INLINE void add_products(float *sums, const char *left, const char *right,
                                uint32_t data_type) {
    __m256i lefts[4], rights[4];
    load_transposed(lefts, left);
    load_transposed(rights, right);
    __m256 sum = _mm256_loadu_ps(sums);
    for (int i = 0; i < 4; i++) {
        if (data_type == ferryFloat32) {
            sum = _mm256_fmadd_ps((__m256)lefts[i], (__m256)rights[i], sum);
        } else {
            struct values a = split_pairs(lefts[i], data_type),
                          b = split_pairs(rights[i], data_type);
            sum = _mm256_fmadd_ps(a.odd, b.odd, _mm256_fmadd_ps(a.even, b.even, sum));
        }
    }
    _mm256_storeu_ps(sums, sum);
}
