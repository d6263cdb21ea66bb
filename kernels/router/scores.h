/* The router's score functions. They use only correctly rounded operations, so that every backend
 * computes the same bits; the exponentials of libm and of CUDA differ. */
#pragma once
#include "kernels/common/formats.h"

/* exp(x) for x <= 0, as 2^n times the Taylor series of the remainder. Results below the normal
 * range are 0. */
DEVICE_INLINE float compute_exponential(float x) {
    const float rounding_bias = 0x1.8p23f, log2_e = 1.44269504f;
    const float ln2_high = 0.693145752f, ln2_low = 1.42860677e-6f;
    float biased_exponent = fmaf(x, log2_e, rounding_bias), n = biased_exponent - rounding_bias;
    float remainder = fmaf(n, -ln2_low, fmaf(n, -ln2_high, x)), series = 1.0f / 5040;
    const float coefficients[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED_FOR (int i = 0; i < 7; i++) series = fmaf(series, remainder, coefficients[i]);
    float power = bits_to_float((float_to_bits(biased_exponent) + 127) << 23);
    return x < -87 ? 0 : series * power;
}

/* log(1 + x) for x in [0, 1], as the series of 2 atanh(x / (2 + x)). */
DEVICE_INLINE float compute_log1p(float x) {
    float ratio = x / (2 + x), square = ratio * ratio, series = 2.0f / 15;
    const float coefficients[] = {2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2};
    UNROLLED_FOR (int i = 0; i < 7; i++) series = fmaf(series, square, coefficients[i]);
    return series * ratio;
}

/* Only softmax uses max_logit and softmax_divisor. */
DEVICE_INLINE float compute_score(uint32_t scoring, float logit, float max_logit,
                                  float softmax_divisor) {
    bool is_softmax = scoring == ferrySoftmax;
    float exponential = compute_exponential(is_softmax ? logit - max_logit : -fabsf(logit));
    if (scoring == ferrySqrtSoftplus)
        return sqrtf(clamp_below(logit, 0) + compute_log1p(exponential));
    return (is_softmax || logit < 0 ? exponential : 1) /
           (is_softmax ? softmax_divisor : 1 + exponential);
}
