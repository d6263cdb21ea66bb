/* Warp and block primitives on the GPU. Each lane holds one operand. */
#pragma once
#include "kernels/cuda/ptx.cuh"

enum { LANES = 32, OPERANDS_PER_LANE = 1, SPIN_POLL_COUNT = 16, POLLS_PER_CHECK = 32 };
static_assert(FERRY_MAX_TOPK <= LANES);

#define FULL_WARP_MASK 0xFFFFFFFFu
#define FOR_EACH_OPERAND(k, n) \
    for (uint32_t k = get_lane_index(), once_ = 1; once_ && k < (n); once_ = 0)
#define LANE_OPERAND(k) 0

// clang-format off
DEVICE_INLINE uint32_t get_lane_index(void) { return threadIdx.x % LANES; }
DEVICE_INLINE uint32_t get_lower_lane_mask(void) { return (1u << get_lane_index()) - 1; }
/* The shuffle shows the compiler that the value, and so any branch on it, is warp-uniform. */
DEVICE_INLINE uint32_t get_warp_index(void) { return __shfl_sync(FULL_WARP_MASK, threadIdx.x / LANES, 0); }
DEVICE_INLINE uint32_t get_operand_value(const uint32_t *values, uint32_t k) { return __shfl_sync(FULL_WARP_MASK, values[0], k); }
DEVICE_INLINE char *get_operand_pointer(char *const *pointers, uint32_t k) { return (char *)__shfl_sync(FULL_WARP_MASK, (uintptr_t)pointers[0], k); }
DEVICE_INLINE uint32_t get_thread_index(void) { return threadIdx.x; }
DEVICE_INLINE uint32_t get_thread_count(void) { return blockDim.x; }
DEVICE_INLINE uint32_t get_block_index(void) { return blockIdx.x; }
DEVICE_INLINE uint32_t get_block_count(void) { return gridDim.x; }

DEVICE_INLINE void sync_warp(void) { __syncwarp(); }
DEVICE_INLINE uint32_t warp_reduce_or(uint32_t value) { return __reduce_or_sync(FULL_WARP_MASK, value); }
DEVICE_INLINE uint32_t warp_reduce_add(uint32_t value) { return __reduce_add_sync(FULL_WARP_MASK, value); }
DEVICE_INLINE void sync_block(void) { __syncthreads(); }
DEVICE_INLINE bool block_vote_all(bool value) { return __syncthreads_and(value); }
DEVICE_INLINE bool warp_group_vote_all(uint32_t warp_count, bool value) { return named_barrier_vote_all(warp_count * LANES, value); }

/* The next two also make what any lane has acquired visible to every lane. */
DEVICE_INLINE bool warp_vote_all(bool value) { __syncwarp(); return __all_sync(FULL_WARP_MASK, value); }
DEVICE_INLINE uint32_t warp_reduce_max(uint32_t value) { __syncwarp(); return __reduce_max_sync(FULL_WARP_MASK, value); }

/* For each operand in use, the mask of those with the same key. Unused keys are INVALID_RANK. */
DEVICE_INLINE void match_operands(const uint32_t *keys, uint32_t, uint32_t *masks) { masks[0] = __match_any_sync(FULL_WARP_MASK, keys[0]); }

/* Atomics on shared memory. The first returns the old value. */
DEVICE_INLINE uint32_t smem_fetch_or(uint32_t *word, uint32_t bits) { return atomicOr(word, bits); }
DEVICE_INLINE void smem_increment(uint32_t *word) { atomicAdd(word, 1); }

/* Increments once for the whole warp, and returns the old value. */
DEVICE_INLINE uint32_t warp_fetch_increment(uint32_t *word) { return __shfl_sync(FULL_WARP_MASK, get_lane_index() ? 0 : atomicAdd(word, 1), 0); }

/* A monotonic count in shared memory, with release and acquire semantics at block scope. */
DEVICE_INLINE void smem_release_max(uint32_t *count, uint32_t value) { __threadfence_block(); atomicMax(count, value); }
DEVICE_INLINE uint32_t smem_load_acquire(uint32_t *count) { uint32_t value = atomicOr(count, 0); __threadfence_block(); return value; }

/* On this GPU's own memory. */
DEVICE_INLINE uint32_t fetch_increment(uint32_t *counter) { return atomicAdd(counter, 1); }
DEVICE_INLINE void atomic_add_u64(uint64_t *word, uint64_t value) { atomicAdd((unsigned long long *)word, value); }

DEVICE_INLINE void pause_polling(uint32_t) {}
DEVICE_INLINE bool poll_interrupt(int (*const *)(void)) { return false; }
// clang-format on

DEVICE_INLINE char *get_dynamic_smem(void) {
    extern __shared__ __align__(128) char dynamic_smem[];
    return dynamic_smem;
}

/* Call only after every peer has started this call. Otherwise the next kernel could occupy the SMs
 * that another kernel needs before a peer can start it. */
DEVICE_INLINE void launch_dependents(void) {
    trigger_dependent_launch();
}

/* Returns the sum over this lane and the lower lanes, saturated at INT32_MAX. */
DEVICE_INLINE uint32_t warp_scan_inclusive(uint32_t value) {
    UNROLLED_FOR (uint32_t lane_delta = 1; lane_delta < LANES; lane_delta *= 2) {
        uint32_t lower_sum = __shfl_up_sync(FULL_WARP_MASK, value, lane_delta);
        if (get_lane_index() >= lane_delta) value = min_u32(value + lower_sum, INT32_MAX);
    }
    return value;
}
