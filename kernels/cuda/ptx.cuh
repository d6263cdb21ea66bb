/* All inline PTX. */
#pragma once
#include "kernels/common/low_latency.h"

#define ASSUME_SHARED(pointer) __builtin_assume(__isShared(pointer))

#if __CUDA_ARCH__ >= 900
#define ON_SM90(...) __VA_ARGS__
#else
#define ON_SM90(...)
#endif

/* ---- Flags that ranks signal with, at system scope ---- */

/* Rows stream through the L2 cache and would otherwise evict the flags. */
DEVICE_INLINE uint64_t create_evict_last_policy(void) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
    return policy;
}

DEVICE_INLINE uint64_t load_relaxed_sys(const uint64_t *word) {
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.L2::cache_hint.u64 %0, [%1], %2;"
                 : "=l"(value)
                 : "l"(word), "l"(create_evict_last_policy())
                 : "memory");
    return value;
}

DEVICE_INLINE uint64_t load_acquire_sys(const uint64_t *word) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.L2::cache_hint.u64 %0, [%1], %2;"
                 : "=l"(value)
                 : "l"(word), "l"(create_evict_last_policy())
                 : "memory");
    return value;
}

DEVICE_INLINE uint32_t load_counter_acquire_sys(const uint32_t *counter) {
    uint32_t value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

/* For a flag in host memory, which the cache should not retain. */
DEVICE_INLINE uint64_t load_acquire_host(const uint64_t *word) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

DEVICE_INLINE void store_relaxed_sys(uint64_t *word, uint64_t value) {
    asm volatile("st.relaxed.sys.global.L2::cache_hint.u64 [%0], %1, %2;"
                 :
                 : "l"(word), "l"(value), "l"(create_evict_last_policy())
                 : "memory");
}

/* One PCIe write, though each word may become visible without the other. */
DEVICE_INLINE void store_pair_relaxed_sys(uint64_t *words, uint64_t first, uint64_t second) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(words), "l"(first), "l"(second)
                 : "memory");
}

/* Only on this GPU's own memory: peers over PCIe may lack atomics. The scope is the system, since
 * peers store to the same words. */
DEVICE_INLINE bool compare_and_swap(uint64_t *word, uint64_t expected, uint64_t desired) {
    return atomicCAS_system((unsigned long long *)word, expected, desired) == expected;
}

/* Orders the writes that this thread has made, or observed at a barrier, before its later
 * stores. */
DEVICE_INLINE void fence_sys(void) {
    asm volatile("fence.acq_rel.sys;" : : : "memory");
}

/* Of two parties that each store a word and then load the other's, at least one sees the store. */
DEVICE_INLINE void store_before_later_loads(uint64_t *word, uint64_t value) {
    store_relaxed_sys(word, value);
    asm volatile("fence.sc.sys;" : : : "memory");
}

/* The same, for readers on this GPU. */
DEVICE_INLINE void fence_gpu(void) {
    asm volatile("fence.acq_rel.gpu;" : : : "memory");
}

/* The next three make what one thread has acquired visible to another thread on this GPU. */
DEVICE_INLINE void store_release_gpu(uint64_t *word, uint64_t value) {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

DEVICE_INLINE uint64_t load_acquire_gpu(const uint64_t *word) {
    uint64_t value;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

DEVICE_INLINE uint64_t fetch_or_acquire_gpu(uint64_t *word, uint64_t bits) {
    uint64_t old;
    asm volatile("atom.acquire.gpu.global.or.b64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(word), "l"(bits)
                 : "memory");
    return old;
}

DEVICE_INLINE void increment_release_gpu(uint32_t *counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"(counter) : "memory");
}

/* True for the last of block_count callers, which resets the counter and sees the others'
 * writes. */
DEVICE_INLINE bool count_block_exit(uint32_t *counter, uint32_t block_count) {
    uint32_t old;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(old)
                 : "l"(counter), "r"(block_count - 1)
                 : "memory");
    return old == block_count - 1;
}

DEVICE_INLINE void trap_launch(void) {
    asm volatile("trap;");
}

DEVICE_INLINE uint64_t get_time_ns(void) {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* __syncthreads_and for the thread_count threads that call this, which must be whole warps. */
DEVICE_INLINE bool named_barrier_vote_all(uint32_t thread_count, bool value) {
    uint32_t all;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.and.pred p, 1, %2, p; selp.u32 "
                 "%0, 1, 0, p; }"
                 : "=r"(all)
                 : "r"((uint32_t)value), "r"(thread_count)
                 : "memory");
    return all;
}

/* ---- In-band data, at system scope ---- */

/* A .b128 access is one scalar, and so is single-copy atomic; a .v4.u32 access would be four. */
DEVICE_INLINE struct vector load_vector_relaxed_sys(const char *src_ptr) {
    uint64_t low, high;
    asm volatile("{ .reg .b128 v; ld.relaxed.sys.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
                 : "=l"(low), "=l"(high)
                 : "l"(src_ptr)
                 : "memory");
    return {{(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high}, (uint32_t)(high >> 32)};
}

DEVICE_INLINE void store_vector_relaxed_sys(char *dst_ptr, struct vector vector) {
    asm volatile("{ .reg .b64 low, high; .reg .b128 v; mov.b64 low, {%1, %2}; "
                 "mov.b64 high, {%3, %4}; mov.b128 v, {low, high}; "
                 "st.relaxed.sys.global.b128 [%0], v; }"
                 :
                 : "l"(dst_ptr), "r"(vector.words[0]), "r"(vector.words[1]), "r"(vector.words[2]),
                   "r"(vector.mark)
                 : "memory");
}

DEVICE_INLINE uint32_t load_byte_relaxed_sys(const uint8_t *byte) {
    uint32_t value;
    asm volatile("ld.relaxed.sys.global.u8 %0, [%1];" : "=r"(value) : "l"(byte) : "memory");
    return value;
}

DEVICE_INLINE void store_byte_relaxed_sys(uint8_t *byte, uint32_t value) {
    asm volatile("st.relaxed.sys.global.u8 [%0], %1;" : : "l"(byte), "r"(value) : "memory");
}

/* ---- Programmatic dependent launch ---- */

DEVICE_INLINE void wait_for_prior_grid(void) {
    ON_SM90(asm volatile("griddepcontrol.wait;" : : : "memory"));
}

DEVICE_INLINE void trigger_dependent_launch(void) {
    ON_SM90(asm volatile("griddepcontrol.launch_dependents;"));
}

/* ---- Copies of 16 bytes a thread ---- */

DEVICE_INLINE uint32_t to_shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

DEVICE_INLINE void *to_generic_pointer(uint32_t address) {
    return __cvta_shared_to_generic(address);
}

DEVICE_INLINE void bulk_prefetch([[maybe_unused]] const void *src_ptr,
                                 [[maybe_unused]] uint32_t byte_count) {
    ON_SM90(asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(src_ptr),
                         "r"(byte_count)));
}

DEVICE_INLINE void prefetch_l1(const void *src_ptr) {
    asm volatile("prefetch.global.L1 [%0];" : : "l"(src_ptr));
}

/* Drops 128 bytes from the L2 cache without writing them back. This counts as a write. */
DEVICE_INLINE void discard_line(const void *line) {
    asm volatile("discard.global.L2 [%0], 128;" : : "l"(line) : "memory");
}

/* evict_first is for data that is not reused, and should not evict a mailbox from the L2 cache. */
DEVICE_INLINE uint64_t create_cache_policy(bool evict_first) {
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return evict_first ? first : normal;
}

/* No cache hint: with one, ptxas 13.0 can emit an instruction that the GPU rejects. */
DEVICE_INLINE void load_vector_async(uint32_t dst_address, const void *src_ptr) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(dst_address), "l"(src_ptr)
                 : "memory");
}

DEVICE_INLINE void wait_for_vector_loads(void) {
    asm volatile("cp.async.wait_all;" : : : "memory");
}

DEVICE_INLINE void commit_vector_loads(void) {
    asm volatile("cp.async.commit_group;" : : : "memory");
}

/* Waits for all of this thread's committed groups but the latest pending_count. */
template <int pending_count> DEVICE_INLINE void wait_for_vector_load_groups(void) {
    asm volatile("cp.async.wait_group %0;" : : "n"(pending_count) : "memory");
}

DEVICE_INLINE void store_vector(void *dst_ptr, uint4 value, uint64_t policy) {
    asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;"
                 :
                 : "l"(dst_ptr), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w),
                   "l"(policy));
}

/* ---- Bulk copies, which run in the async proxy ---- */

/* True for one lane of a converged warp, in a form that the compiler recognises. */
DEVICE_INLINE bool is_elected_lane(void) {
    uint32_t elected = 0;
    ON_SM90(asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected)));
    return elected;
}

DEVICE_INLINE void mbarrier_init([[maybe_unused]] uint32_t barrier) {
    ON_SM90(asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" : : "r"(barrier) : "memory"));
}

DEVICE_INLINE void mbarrier_invalidate([[maybe_unused]] uint32_t barrier) {
    ON_SM90(asm volatile("mbarrier.inval.shared::cta.b64 [%0];" : : "r"(barrier) : "memory"));
}

DEVICE_INLINE void mbarrier_arrive_expect_tx([[maybe_unused]] uint32_t barrier,
                                             [[maybe_unused]] uint32_t byte_count) {
    ON_SM90(asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier),
                         "r"(byte_count) : "memory"));
}

DEVICE_INLINE bool mbarrier_try_wait([[maybe_unused]] uint32_t barrier,
                                     [[maybe_unused]] uint32_t parity) {
    uint32_t passed = 1;
    ON_SM90(asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
                         "selp.u32 %0, 1, 0, p; }" : "=r"(passed) : "r"(barrier),
                         "r"(parity) : "memory"));
    return passed;
}

DEVICE_INLINE void bulk_load([[maybe_unused]] uint32_t dst_address,
                             [[maybe_unused]] const void *src_ptr,
                             [[maybe_unused]] uint32_t byte_count,
                             [[maybe_unused]] uint32_t barrier, [[maybe_unused]] uint64_t policy) {
    ON_SM90(asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::"
                         "cache_hint [%0], [%1], %2, [%3], %4;" : : "r"(dst_address),
                         "l"(src_ptr), "r"(byte_count), "r"(barrier), "l"(policy) : "memory"));
}

DEVICE_INLINE void bulk_store([[maybe_unused]] void *dst_ptr, [[maybe_unused]] uint32_t src_address,
                              [[maybe_unused]] uint32_t byte_count,
                              [[maybe_unused]] uint64_t policy) {
    ON_SM90(asm volatile(
        "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" : : "l"(
            dst_ptr),
        "r"(src_address), "r"(byte_count), "l"(policy) : "memory"));
}

DEVICE_INLINE void commit_bulk_stores(void) {
    ON_SM90(asm volatile("cp.async.bulk.commit_group;" : : : "memory"));
}

DEVICE_INLINE void wait_for_bulk_store_reads(void) {
    ON_SM90(asm volatile("cp.async.bulk.wait_group.read 0;" : : : "memory"));
}

DEVICE_INLINE void wait_for_bulk_store_writes(void) {
    ON_SM90(asm volatile("cp.async.bulk.wait_group 0;" : : : "memory"));
}

/* Orders this thread's ordinary accesses to shared memory before later bulk copies. */
DEVICE_INLINE void fence_proxy_async_shared(void) {
    ON_SM90(asm volatile("fence.proxy.async.shared::cta;" : : : "memory"));
}

/* Orders ordinary accesses to global memory, including those to flags, with bulk copies. */
DEVICE_INLINE void fence_proxy_async_global(void) {
    ON_SM90(asm volatile("fence.proxy.async.global;" : : : "memory"));
}

/* ---- Tensor cores ---- */

/* The warp loads four 8 x 8 matrices of 16-bit values. Lane 8 m + r passes row r of matrix m, and
 * lane 4 r + c receives word c of row r of each. */
DEVICE_INLINE uint4 load_matrices(const void *row) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(to_shared_address(row))
                 : "memory");
    return words;
}

#define MMA_16_8_16(type)                                                                         \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " \
                 "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                     \
                 : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y))

/* The warp adds the product of a 16 x 16 and a 16 x 8 matrix, in the fragments that PTX defines. */
template <ferryDataType_t data_type>
DEVICE_INLINE void multiply_accumulate(float sums[4], uint4 left, uint2 right) {
    if constexpr (data_type == ferryBfloat16)
        MMA_16_8_16("bf16");
    else
        MMA_16_8_16("f16");
}

/* ---- Conversions ---- */

#if __CUDA_ARCH__ >= 890
#define HAS_E4M3_CONVERSION
DEVICE_INLINE uint32_t convert_e4m3_pair(float low, float high) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif
