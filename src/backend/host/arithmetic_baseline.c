/* The arithmetic for x86-64 CPUs without AVX2. */
#include "primitives.h"

#if HOST_AVX2
#include "values.h"

#include "arithmetic_quantized.h"

const struct arithmetic_ops baseline_arithmetic = {reduce_rows, reduce_quantized_rows,
                                                   quantize_payload, apply_weight};
#endif
