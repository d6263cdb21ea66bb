/* Validation of the public API's arguments. Each error message names the argument. */
#pragma once
#include <inttypes.h>
#include <string.h>

#include "log.h"

static inline ferryResult_t check_not_null(const char *name, const void *pointer) {
    return pointer ? ferrySuccess : FAIL(ferryInvalidArgument, "%s is NULL", name);
}

static inline ferryResult_t check_range(const char *name, int64_t value, int64_t min, int64_t max) {
    if (value >= min && value <= max) return ferrySuccess;
    return FAIL(ferryInvalidArgument, "%s is %" PRId64 "; it must be from %" PRId64 " to %" PRId64,
                name, value, min, max);
}

#define REQUIRE(condition, ...)                                           \
    do {                                                                  \
        if (!(condition)) return FAIL(ferryInvalidArgument, __VA_ARGS__); \
    } while (0)

/* Accepts a struct from a newer header if every byte from `known_bytes` on is zero. */
static inline ferryResult_t check_struct(const char *name, const void *pointer, size_t min_bytes,
                                         size_t known_bytes) {
    enum { MAX_STRUCT_BYTES = 1024 };
    TRY(check_not_null(name, pointer));
    size_t size = *(const size_t *)pointer;
    REQUIRE(size >= min_bytes && size <= MAX_STRUCT_BYTES,
            "%s.size is %zu; set it to the struct's size, %zu", name, size, known_bytes);
    for (size_t offset = known_bytes; offset < size; offset++)
        REQUIRE(!((const char *)pointer)[offset],
                "%s.size is %zu and byte %zu is nonzero; this version of Ferry supports only the "
                "first %zu bytes",
                name, size, offset, known_bytes);
    return ferrySuccess;
}

#define CHECK_STRUCT(name, pointer) \
    check_struct(name, pointer, sizeof *(pointer), sizeof *(pointer))

/* Validates and copies a struct whose first version had `min_bytes`. Fields beyond the caller's
 * size are zero in `copy`. */
static inline ferryResult_t copy_struct(const char *name, const void *pointer, size_t min_bytes,
                                        void *copy, size_t copy_bytes) {
    TRY(check_struct(name, pointer, min_bytes, copy_bytes));
    size_t size = *(const size_t *)pointer;
    memset(copy, 0, copy_bytes);
    memcpy(copy, pointer, size < copy_bytes ? size : copy_bytes);
    return ferrySuccess;
}
