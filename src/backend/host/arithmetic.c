/* The default arithmetic: AVX2 on x86-64, portable C elsewhere. */
#include "primitives.h"

#if HOST_AVX2
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif
#include "values_avx2.h"
#else
#include "values.h"
#endif

#include "arithmetic_quantized.h"

#if HOST_AVX2 && defined(__clang__)
#pragma clang attribute pop
#endif

const struct arithmetic_ops default_arithmetic = {reduce_rows, reduce_quantized_rows,
                                                  quantize_payload, apply_weight};
