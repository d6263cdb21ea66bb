/* The reference's arithmetic, written from ferry.h alone. */
#pragma once
#include <stdint.h>

#include "ferry.h"

size_t get_row_byte_count(ferryDataType_t type, int value_count);

/* Convert between FP32 and BF16, FP16 or FP32, rounding as ferryCombine does. */
void reference_widen(ferryDataType_t type, const void *src, float *dst, int count);
void reference_narrow(ferryDataType_t type, const float *src, void *dst, int count);

/* sums = fmaf(weight, values, sums) */
void reference_accumulate(float *sums, float weight, const float *values, int count);

/* The dot product in the order of ferryDispatchArgs_t.weightGrads. */
float compute_ordered_dot(ferryDataType_t type, const float *left, const float *right, int count);

uint8_t reference_encode_e4m3(float value);
uint8_t reference_encode_e2m1(float value);

/* The exponent byte of the smallest power of two that is at least `value` and 2^-126. */
uint8_t reference_encode_ue8m0(float value);

ferryDataType_t get_quantized_type(ferryQuantize_t format);

/* For one row, without the padding of column-major scales. */
int get_quantized_scale_bytes(ferryQuantize_t format, int value_count);

/* Adds Q(values) of ferryCombine, times `weight`. */
void accumulate_quantized(ferryQuantize_t format, float *sums, float weight, const float *values,
                          int count);

/* Either output may be null. The padding of `scales` is not written. */
void quantize_row(ferryQuantize_t format, float global_scale, const float *values, int count,
                  uint8_t *payload, uint8_t *scales);
