/* The accesses of in-band transfers on a CPU. They act as single-copy atomic where the protocol
 * needs it: the half of a vector that holds the mark is stored last, and loaded first. */
#pragma once
#include "kernels/common/low_latency.h"

DEVICE_INLINE struct vector load_vector_relaxed_sys(const char *src_ptr) {
    uint64_t halves[2];
    halves[1] = __atomic_load_n((const uint64_t *)src_ptr + 1, __ATOMIC_ACQUIRE);
    halves[0] = __atomic_load_n((const uint64_t *)src_ptr, __ATOMIC_RELAXED);
    struct vector vector;
    memcpy(&vector, halves, sizeof vector);
    return vector;
}

DEVICE_INLINE void store_vector_relaxed_sys(char *dst_ptr, struct vector vector) {
    uint64_t halves[2];
    memcpy(halves, &vector, sizeof vector);
    __atomic_store_n((uint64_t *)dst_ptr, halves[0], __ATOMIC_RELAXED);
    __atomic_store_n((uint64_t *)dst_ptr + 1, halves[1], __ATOMIC_RELEASE);
}

DEVICE_INLINE uint32_t load_byte_relaxed_sys(const uint8_t *byte) {
    return __atomic_load_n(byte, __ATOMIC_RELAXED);
}

DEVICE_INLINE void store_byte_relaxed_sys(uint8_t *byte, uint32_t value) {
    __atomic_store_n(byte, value, __ATOMIC_RELAXED);
}
