/* Delay injection. delay_injection.mk includes this file before the protocol headers, which adds a
 * seeded delay to every flag access, in-band access and copy without changing the library's source.
 */
#pragma once
#ifdef __CUDACC__
#include "kernels/cuda/ptx.cuh"
#define DELAY_THREAD_ID (blockIdx.x << 10 | threadIdx.x)
#else
#include "backend/host/primitives.h"
#define DELAY_THREAD_ID 0
#endif

DEVICE_INLINE void sleep_ns(uint32_t nanoseconds) {
#ifdef __CUDACC__
    __nanosleep(nanoseconds);
#else
    nanosleep(&(struct timespec){.tv_nsec = nanoseconds}, nullptr);
#endif
}

/* Most accesses get no delay, some about the latency of a peer access, and a few far more than the
 * duration of a call. The hash varies between calls through a flag's epoch or a copy's address. */
DEVICE_INLINE uint64_t inject_delay(uint32_t line, const void *address, uint64_t word) {
    uint32_t hash = (uint32_t)(word >> 32) * 0x85EBCA6Bu + (uint32_t)word +
                    DELAY_THREAD_ID * 0xC2B2AE35u +
                    (uint32_t)(uintptr_t)address % (1 << 21) * 0x27D4EB2Fu + line + DELAY_SEED;
    hash = (hash ^ hash >> 15) * 0x9E3779B1u;
    hash = (hash ^ hash >> 13) * 0x9E3779B1u;
    if (hash < UINT32_MAX / 64) sleep_ns(hash < UINT32_MAX / 16384 ? 30000 : hash % 2000);
    return word;
}

#define store_relaxed_sys(word, value) store_relaxed_sys(word, inject_delay(__LINE__, word, value))
#define store_pair_relaxed_sys(words, first, second) \
    store_pair_relaxed_sys(words, first, inject_delay(__LINE__, words, second))
#define load_acquire_sys(word) inject_delay(__LINE__, word, load_acquire_sys(word))
#define load_acquire_host(word) inject_delay(__LINE__, word, load_acquire_host(word))
#define load_relaxed_sys(word) inject_delay(__LINE__, word, load_relaxed_sys(word))

#define store_vector_relaxed_sys(dst_ptr, vector) \
    (inject_delay(__LINE__, dst_ptr, (vector).mark), store_vector_relaxed_sys(dst_ptr, vector))
#define load_vector_relaxed_sys(src_ptr) \
    (inject_delay(__LINE__, src_ptr, 0), load_vector_relaxed_sys(src_ptr))
#define store_byte_relaxed_sys(byte, value) \
    store_byte_relaxed_sys(byte, inject_delay(__LINE__, byte, value))

#ifdef __CUDACC__
#define store_release_gpu(word, value) store_release_gpu(word, inject_delay(__LINE__, word, value))
#define load_acquire_gpu(word) inject_delay(__LINE__, word, load_acquire_gpu(word))
#define load_vector_async(dst_ptr, src_ptr) \
    (inject_delay(__LINE__, src_ptr, dst_ptr), load_vector_async(dst_ptr, src_ptr))
#define bulk_load(dst_ptr, src_ptr, ...) \
    (inject_delay(__LINE__, src_ptr, dst_ptr), bulk_load(dst_ptr, src_ptr, __VA_ARGS__))
#define bulk_store(dst_ptr, src_ptr, ...) \
    (inject_delay(__LINE__, dst_ptr, src_ptr), bulk_store(dst_ptr, src_ptr, __VA_ARGS__))
#else
#define staging_load(staging, offset, src_ptr, ...) \
    (inject_delay(__LINE__, src_ptr, 0), staging_load(staging, offset, src_ptr, __VA_ARGS__))
#endif
