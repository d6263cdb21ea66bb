/* Qualifiers, loops and integer helpers for code that both backends compile.
 *
 * The headers under kernels/ are the protocol. They compile as C for the host backend and as CUDA
 * for the GPU, on top of the backend's warp and data primitives (src/backend/host/warp.h,
 * kernels/cuda/warp.cuh). A call runs as blocks of warps, each of LANES lanes in step. The host has
 * one block of one warp of one lane: the calling thread. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "ferry.h"

#ifdef __CUDACC__
#define HOST_DEVICE_INLINE static __host__ __device__ __forceinline__
#define DEVICE_INLINE static __device__ __forceinline__
#define DEVICE_NOINLINE static __device__ __noinline__
#define UNROLLED_FOR(...) _Pragma("unroll") for (__VA_ARGS__)
#define ROLLED_FOR(...) _Pragma("unroll 1") for (__VA_ARGS__) /* most loops here iterate once */
#else
#define HOST_DEVICE_INLINE static inline
#define DEVICE_INLINE static inline
#define DEVICE_NOINLINE static inline
#define UNROLLED_FOR(...) for (__VA_ARGS__)
#define ROLLED_FOR(...) for (__VA_ARGS__)
#endif

#define FOR_EACH_LANE(i, count) ROLLED_FOR (uint32_t i = get_lane_index(); i < (count); i += LANES)

/* Iterates over the set bits of a 32-bit mask, lowest first. */
#define FOR_EACH_BIT(bit, mask)                                          \
    ROLLED_FOR (uint32_t remaining_ = (mask), bit;                       \
                remaining_ && (bit = find_lowest_bit(remaining_), true); \
                remaining_ &= remaining_ - 1)

HOST_DEVICE_INLINE uint32_t min_u32(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

HOST_DEVICE_INLINE uint32_t max_u32(uint32_t a, uint32_t b) {
    return a > b ? a : b;
}

/* These two round up to `alignment`, which is a power of two. */
HOST_DEVICE_INLINE uint32_t align_u32(uint32_t value, uint32_t alignment) {
    return (value + alignment - 1) & ~(alignment - 1);
}

HOST_DEVICE_INLINE uint64_t align_u64(uint64_t value, uint64_t alignment) {
    return (value + alignment - 1) & ~(alignment - 1);
}

HOST_DEVICE_INLINE uint32_t ceil_shift(uint32_t value, uint32_t shift) {
    return (value + (1u << shift) - 1) >> shift;
}

HOST_DEVICE_INLINE uint32_t ceil_log2(uint32_t value) {
#ifdef __CUDA_ARCH__
    return value > 1 ? 32 - __clz(value - 1) : 0;
#else
    return value > 1 ? 32 - __builtin_clz(value - 1) : 0;
#endif
}

HOST_DEVICE_INLINE uint32_t find_lowest_bit(uint32_t mask) {
#ifdef __CUDA_ARCH__
    return __ffs(mask) - 1;
#else
    return __builtin_ctz(mask);
#endif
}

HOST_DEVICE_INLINE uint32_t count_bits(uint32_t mask) {
#ifdef __CUDA_ARCH__
    return __popc(mask);
#else
    return __builtin_popcount(mask);
#endif
}

/* The length of the part of [offset, offset + length) that lies below `end`. */
HOST_DEVICE_INLINE uint32_t clip_length(uint32_t offset, uint32_t length, uint32_t end) {
    return min_u32(length, end - min_u32(offset, end));
}

/* Division by a fixed-point multiplication, which is ten times faster on a GPU. It is exact while
 * dividend * divisor < 2^31. */
HOST_DEVICE_INLINE uint32_t compute_reciprocal(uint32_t divisor) {
    return divisor ? (uint32_t)(((1ull << 31) + divisor - 1) / divisor) : 0;
}

HOST_DEVICE_INLINE uint32_t divide_by_reciprocal(uint32_t dividend, uint32_t reciprocal) {
    return (uint32_t)((uint64_t)(2 * dividend) * reciprocal >> 32);
}
