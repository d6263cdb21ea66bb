/* Warp and block primitives on the host: the calling thread is one block of one single-lane
 * warp. */
#pragma once
#include <sched.h>

#include "kernels/common/portable.h"
#include "util/clock.h"

enum { LANES = 1, OPERANDS_PER_LANE = FERRY_MAX_TOPK, SPIN_POLL_COUNT = 1, POLLS_PER_CHECK = 16 };

#define FOR_EACH_OPERAND(k, n) for (uint32_t k = 0; k < min_u32(n, OPERANDS_PER_LANE); k++)
#define LANE_OPERAND(k) (k)

// clang-format off
DEVICE_INLINE uint32_t get_lane_index(void) { return 0; }
DEVICE_INLINE uint32_t get_warp_index(void) { return 0; }
DEVICE_INLINE uint32_t get_thread_index(void) { return 0; }
DEVICE_INLINE uint32_t get_thread_count(void) { return 1; }
DEVICE_INLINE uint32_t get_block_index(void) { return 0; }
DEVICE_INLINE uint32_t get_block_count(void) { return 1; }

DEVICE_INLINE void sync_warp(void) {}
DEVICE_INLINE bool warp_vote_all(bool value) { return value; }
DEVICE_INLINE uint32_t warp_reduce_or(uint32_t value) { return value; }
DEVICE_INLINE uint32_t warp_reduce_add(uint32_t value) { return value; }
DEVICE_INLINE uint32_t warp_reduce_max(uint32_t value) { return value; }
DEVICE_INLINE uint32_t warp_scan_inclusive(uint32_t value) { return value; }
DEVICE_INLINE uint32_t get_operand_value(const uint32_t *values, uint32_t k) { return values[k]; }
DEVICE_INLINE char *get_operand_pointer(char *const *pointers, uint32_t k) { return pointers[k]; }
DEVICE_INLINE bool warp_group_vote_all(uint32_t, bool value) { return value; }
DEVICE_INLINE void sync_block(void) {}
DEVICE_INLINE bool block_vote_all(bool value) { return value; }

DEVICE_INLINE void wait_for_prior_grid(void) {}
DEVICE_INLINE void launch_dependents(void) {}

/* Ordering is cheap on a CPU, so every flag access is acquire or release, and fences are empty. */
DEVICE_INLINE uint64_t load_acquire_sys(const uint64_t *word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
DEVICE_INLINE uint32_t load_counter_acquire_sys(const uint32_t *counter) { return __atomic_load_n(counter, __ATOMIC_ACQUIRE); }
DEVICE_INLINE uint64_t load_relaxed_sys(const uint64_t *word) { return load_acquire_sys(word); }
DEVICE_INLINE void store_relaxed_sys(uint64_t *word, uint64_t value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
DEVICE_INLINE void store_before_later_loads(uint64_t *word, uint64_t value) { __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST); }
DEVICE_INLINE uint64_t load_acquire_host(const uint64_t *word) { return load_acquire_sys(word); }
DEVICE_INLINE void store_release_gpu(uint64_t *word, uint64_t value) { store_relaxed_sys(word, value); }
DEVICE_INLINE uint64_t fetch_or_acquire_gpu(uint64_t *word, uint64_t bits) { return __atomic_fetch_or(word, bits, __ATOMIC_ACQUIRE); }
DEVICE_INLINE void increment_release_gpu(uint32_t *counter) { __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE); }
DEVICE_INLINE bool count_block_exit(uint32_t *, uint32_t) { return true; }
DEVICE_INLINE void trap_launch(void) {} /* only graph replays trap, and the host has none */
DEVICE_INLINE bool poll_interrupt(int (*const *is_interrupted)(void)) { return *is_interrupted && (*is_interrupted)(); }
DEVICE_INLINE void fence_sys(void) {}
DEVICE_INLINE void fence_gpu(void) {}
DEVICE_INLINE void smem_release_max(uint32_t *count, uint32_t value) { *count = max_u32(*count, value); }
DEVICE_INLINE uint32_t smem_load_acquire(const uint32_t *count) { return *count; }
DEVICE_INLINE uint32_t fetch_increment(uint32_t *counter) { return (*counter)++; }
DEVICE_INLINE void atomic_add_u64(uint64_t *word, uint64_t value) { __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
// clang-format on

DEVICE_INLINE void store_pair_relaxed_sys(uint64_t *words, uint64_t first, uint64_t second) {
    store_relaxed_sys(&words[0], first);
    store_relaxed_sys(&words[1], second);
}

DEVICE_INLINE void match_operands(const uint32_t *keys, uint32_t operand_count, uint32_t *masks) {
    for (uint32_t remaining_mask = (uint32_t)((1ull << operand_count) - 1), match_mask;
         remaining_mask; remaining_mask -= match_mask) {
        uint32_t key = keys[find_lowest_bit(remaining_mask)];
        match_mask = 0;
        FOR_EACH_BIT (k, remaining_mask) match_mask |= (uint32_t)(keys[k] == key) << k;
        FOR_EACH_BIT (k, match_mask) masks[k] = match_mask;
    }
}

DEVICE_INLINE uint32_t smem_fetch_or(uint32_t *word, uint32_t bits) {
    uint32_t old = *word;
    *word |= bits;
    return old;
}

DEVICE_INLINE void smem_increment(uint32_t *word) {
    ++*word;
}

DEVICE_INLINE uint32_t warp_fetch_increment(uint32_t *word) {
    return (*word)++;
}

DEVICE_INLINE bool compare_and_swap(uint64_t *word, uint64_t expected, uint64_t desired) {
    return __atomic_compare_exchange_n(word, &expected, desired, false, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
}

/* Yields, since the peer may need this core; a long wait sleeps. */
DEVICE_INLINE void pause_polling(uint32_t poll_count) {
    if (poll_count < 2000)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = 50000}, nullptr);
}
