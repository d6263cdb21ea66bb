/* Element-wise reduction of rows for CollNet, with the type conversions that combine uses. */
#pragma once
#include <stddef.h>

/* The values of these two enums match ncclDataType_t and ncclRedOp_t. */
enum element_type {
    ELEMENT_INT8,
    ELEMENT_UINT8,
    ELEMENT_INT32,
    ELEMENT_UINT32,
    ELEMENT_INT64,
    ELEMENT_UINT64,
    ELEMENT_FLOAT16,
    ELEMENT_FLOAT32,
    ELEMENT_FLOAT64,
    ELEMENT_BFLOAT16,
    ELEMENT_TYPE_COUNT,
};

enum reduce_operation {
    REDUCE_SUM,
    REDUCE_PRODUCT,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_OPERATION_COUNT
};

struct reduction {
    int type, operation;
};

/* Returns 0 if the reduction is not supported. */
static inline size_t get_reduction_element_bytes(struct reduction reduction) {
    static const unsigned char element_bytes[ELEMENT_TYPE_COUNT] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    return (unsigned)reduction.type < ELEMENT_TYPE_COUNT &&
                   (unsigned)reduction.operation < REDUCE_OPERATION_COUNT
               ? element_bytes[reduction.type]
               : 0;
}

/* Reduces `rows` in order; `dst_ptr` may be one of them. 16-bit floats are accumulated in FP32 and
 * rounded once. Integers wrap. A maximum or minimum is NaN only if all its inputs are NaN. */
void reduce_rows(char *dst_ptr, const char *const *rows, int row_count, size_t bytes,
                 struct reduction reduction);
