/* The emulator's replacement for kernels/cuda/ptx.cuh. */
#pragma once
#include "backend/host/vector_access.h"
#include "util/clock.h"

#define ASSUME_SHARED(pointer) (void)(pointer)

/* Shared addresses are offsets from this variable. */
inline thread_local char simt_origin;

// clang-format off
DEVICE_INLINE uint64_t load_relaxed_sys(const uint64_t *word) { simt_yield(); return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
DEVICE_INLINE uint64_t load_acquire_sys(const uint64_t *word) { return load_relaxed_sys(word); }
DEVICE_INLINE uint32_t load_counter_acquire_sys(const uint32_t *counter) { simt_yield(); return __atomic_load_n(counter, __ATOMIC_ACQUIRE); }
DEVICE_INLINE void store_relaxed_sys(uint64_t *word, uint64_t value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
DEVICE_INLINE void store_pair_relaxed_sys(uint64_t *words, uint64_t first, uint64_t second) { store_relaxed_sys(words, first), store_relaxed_sys(words + 1, second); }
DEVICE_INLINE bool compare_and_swap(uint64_t *word, uint64_t expected, uint64_t desired) { return __sync_bool_compare_and_swap(word, expected, desired); }
DEVICE_INLINE uint64_t load_acquire_host(const uint64_t *word) { return load_acquire_sys(word); }
DEVICE_INLINE void store_release_gpu(uint64_t *word, uint64_t value) { store_relaxed_sys(word, value); }
DEVICE_INLINE uint64_t load_acquire_gpu(const uint64_t *word) { return load_acquire_sys(word); }
DEVICE_INLINE uint64_t fetch_or_acquire_gpu(uint64_t *word, uint64_t bits) { simt_yield(); return __atomic_fetch_or(word, bits, __ATOMIC_ACQUIRE); }
DEVICE_INLINE void increment_release_gpu(uint32_t *counter) { __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE); }
DEVICE_INLINE bool count_block_exit(uint32_t *counter, uint32_t block_count) { return __atomic_add_fetch(counter, 1, __ATOMIC_ACQ_REL) == block_count && !(*counter = 0); }
DEVICE_INLINE void trap_launch(void) { abort(); }
DEVICE_INLINE void store_before_later_loads(uint64_t *word, uint64_t value) { __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST); }
DEVICE_INLINE void fence_sys(void) {}
DEVICE_INLINE void fence_gpu(void) {}
DEVICE_INLINE void wait_for_prior_grid(void) {}
DEVICE_INLINE void trigger_dependent_launch(void) {}
DEVICE_INLINE bool named_barrier_vote_all(uint32_t thread_count, bool value) { return simt_named_barrier_vote_all(thread_count, value); }
DEVICE_INLINE void bulk_prefetch(const void *, uint32_t) {}
DEVICE_INLINE void prefetch_l1(const void *) {}
DEVICE_INLINE void discard_line(const void *line) { memset((void *)line, 0xCC, 128); }
DEVICE_INLINE bool is_elected_lane(void) { return SIMT_LANE == 7; }
DEVICE_INLINE uint64_t create_cache_policy(bool) { return 0; }
DEVICE_INLINE void fence_proxy_async_shared(void) {}
DEVICE_INLINE void fence_proxy_async_global(void) {}

DEVICE_INLINE uint32_t to_shared_address(const void *pointer) { return (uintptr_t)pointer - (uintptr_t)&simt_origin; }
DEVICE_INLINE void *to_generic_pointer(uint32_t address) { return (void *)((uintptr_t)&simt_origin + (int32_t)address); }

DEVICE_INLINE void load_vector_async(uint32_t dst_address, const void *src_ptr) { simt_defer_copy(SIMT_VECTOR_LOADS, {to_generic_pointer(dst_address), src_ptr, 16}); }
DEVICE_INLINE void wait_for_vector_loads(void) { simt_complete_copies(SIMT_VECTOR_LOADS); }
DEVICE_INLINE void commit_vector_loads(void) { simt_commit_vector_loads(); }
template <int pending_count> DEVICE_INLINE void wait_for_vector_load_groups(void) { simt_complete_load_groups(pending_count); }
DEVICE_INLINE uint4 load_matrices(const void *row) { return simt_load_matrices(row); }
template <ferryDataType_t data_type> DEVICE_INLINE void multiply_accumulate(float sums[4], uint4 left, uint2 right) { simt_multiply_accumulate(sums, left, right, data_type == ferryBfloat16); }
DEVICE_INLINE void store_vector(void *dst_ptr, uint4 value, uint64_t) { simt_count_peer_bytes(dst_ptr, 16); *(uint4 *)dst_ptr = value; }

DEVICE_INLINE void mbarrier_init(uint32_t) {}
DEVICE_INLINE void mbarrier_invalidate(uint32_t) { simt_invalidate_mbarrier(); }
DEVICE_INLINE void mbarrier_arrive_expect_tx(uint32_t, uint32_t byte_count) { simt_expect_bytes(byte_count); }
DEVICE_INLINE bool mbarrier_try_wait(uint32_t, uint32_t parity) { return simt_mbarrier_try_wait(parity); }
DEVICE_INLINE void bulk_load(uint32_t dst_address, const void *src_ptr, uint32_t byte_count, uint32_t, uint64_t) { simt_bulk_load({to_generic_pointer(dst_address), src_ptr, byte_count}); }
DEVICE_INLINE void bulk_store(void *dst_ptr, uint32_t src_address, uint32_t byte_count, uint64_t) { simt_defer_copy(SIMT_BULK_STORES, {dst_ptr, to_generic_pointer(src_address), byte_count}); }
DEVICE_INLINE void commit_bulk_stores(void) {}
DEVICE_INLINE void wait_for_bulk_store_reads(void) { simt_complete_copies(SIMT_BULK_STORES); }
DEVICE_INLINE void wait_for_bulk_store_writes(void) { simt_complete_copies(SIMT_BULK_STORES); }

/* A lane lets the others run while it polls. */
DEVICE_INLINE struct vector simt_poll_vector(const char *src_ptr) { struct vector vector = load_vector_relaxed_sys(src_ptr); if (!vector.mark) simt_yield(); return vector; }
DEVICE_INLINE void simt_send_vector(char *dst_ptr, struct vector vector) { simt_count_peer_bytes(dst_ptr, 16); store_vector_relaxed_sys(dst_ptr, vector); }
#define load_vector_relaxed_sys simt_poll_vector
#define store_vector_relaxed_sys simt_send_vector
// clang-format on
