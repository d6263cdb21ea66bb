/* Reduction loops for each element type, written for the compiler to vectorise. */
#include "reduce.h"

#include "kernels/common/row_conversion.h"

/* Sums and products are computed in type `wrapping`, which is unsigned for integers. */
#define DEFINE_ACCUMULATE(name, type, wrapping)                                              \
    static inline void name(type *restrict accumulator, const type *restrict inputs,         \
                            size_t element_count, int operation) {                           \
        if (operation == REDUCE_SUM)                                                         \
            for (size_t i = 0; i < element_count; i++)                                       \
                accumulator[i] = (wrapping)accumulator[i] + (wrapping)inputs[i];             \
        else if (operation == REDUCE_PRODUCT)                                                \
            for (size_t i = 0; i < element_count; i++)                                       \
                accumulator[i] = (wrapping)accumulator[i] * (wrapping)inputs[i];             \
        else if (operation == REDUCE_MAX)                                                    \
            for (size_t i = 0; i < element_count; i++)                                       \
                accumulator[i] = inputs[i] > accumulator[i] || isnan((double)accumulator[i]) \
                                     ? inputs[i]                                             \
                                     : accumulator[i];                                       \
        else                                                                                 \
            for (size_t i = 0; i < element_count; i++)                                       \
                accumulator[i] = inputs[i] < accumulator[i] || isnan((double)accumulator[i]) \
                                     ? inputs[i]                                             \
                                     : accumulator[i];                                       \
    }

DEFINE_ACCUMULATE(accumulate_int8, int8_t, uint8_t)
DEFINE_ACCUMULATE(accumulate_uint8, uint8_t, uint8_t)
DEFINE_ACCUMULATE(accumulate_int32, int32_t, uint32_t)
DEFINE_ACCUMULATE(accumulate_uint32, uint32_t, uint32_t)
DEFINE_ACCUMULATE(accumulate_int64, int64_t, uint64_t)
DEFINE_ACCUMULATE(accumulate_uint64, uint64_t, uint64_t)
DEFINE_ACCUMULATE(accumulate_float, float, float)
DEFINE_ACCUMULATE(accumulate_double, double, double)

static inline void accumulate_batch(void *accumulator, const void *inputs, size_t element_count,
                                    struct reduction reduction) {
    switch (reduction.type) {
    case ELEMENT_INT8:
        accumulate_int8(accumulator, inputs, element_count, reduction.operation);
        break;
    case ELEMENT_UINT8:
        accumulate_uint8(accumulator, inputs, element_count, reduction.operation);
        break;
    case ELEMENT_INT32:
        accumulate_int32(accumulator, inputs, element_count, reduction.operation);
        break;
    case ELEMENT_UINT32:
        accumulate_uint32(accumulator, inputs, element_count, reduction.operation);
        break;
    case ELEMENT_INT64:
        accumulate_int64(accumulator, inputs, element_count, reduction.operation);
        break;
    case ELEMENT_UINT64:
        accumulate_uint64(accumulator, inputs, element_count, reduction.operation);
        break;
    case ELEMENT_FLOAT64:
        accumulate_double(accumulator, inputs, element_count, reduction.operation);
        break;
    default: accumulate_float(accumulator, inputs, element_count, reduction.operation);
    }
}

MULTIVERSIONED void reduce_rows(char *dst_ptr, const char *const *rows, int row_count, size_t bytes,
                                struct reduction reduction) {
    size_t element_bytes = get_reduction_element_bytes(reduction);
    bool is_16_bit = reduction.type == ELEMENT_FLOAT16 || reduction.type == ELEMENT_BFLOAT16;
    uint32_t narrow_type = reduction.type == ELEMENT_FLOAT16 ? ferryFloat16 : ferryBfloat16;
    for (size_t offset = 0; element_bytes && offset < bytes;
         offset += CONVERSION_BATCH_SIZE * element_bytes) {
        size_t element_count = bytes - offset < CONVERSION_BATCH_SIZE * element_bytes
                                   ? (bytes - offset) / element_bytes
                                   : CONVERSION_BATCH_SIZE;
        alignas(64) union {
            float floats[CONVERSION_BATCH_SIZE];
            uint64_t uint64s[CONVERSION_BATCH_SIZE];
        } accumulator;
        float values[CONVERSION_BATCH_SIZE];
        if (is_16_bit)
            decode_values(accumulator.floats, rows[0] + offset, element_count, narrow_type);
        else
            memcpy(&accumulator, rows[0] + offset, element_count * element_bytes);
        for (int row = 1; row < row_count; row++) {
            if (is_16_bit) decode_values(values, rows[row] + offset, element_count, narrow_type);
            accumulate_batch(&accumulator, is_16_bit ? (const char *)values : rows[row] + offset,
                             element_count, reduction);
        }
        if (is_16_bit)
            encode_values(dst_ptr + offset, accumulator.floats, element_count, narrow_type);
        else
            memcpy(dst_ptr + offset, &accumulator, element_count * element_bytes);
    }
}
