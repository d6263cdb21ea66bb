/* The subset of CUDA C++ that Ferry's kernels use, emulated on a CPU to test them without a GPU.
 *
 * A block is a thread, and each of its lanes is a fiber that runs until it must wait. Lanes run in
 * a shuffled order and asynchronous copies complete as late as allowed, so a missing wait produces
 * wrong data. This tests neither the GPU's memory model nor its speed. */
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>
#include <vector_functions.h>

#include <algorithm>

#undef __global__
#undef __grid_constant__
#undef __launch_bounds__
#undef __shared__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ thread_local

struct simt_copy {
    void *dst_ptr;
    const void *src_ptr;
    uint32_t byte_count;
};

enum simt_queue { SIMT_VECTOR_LOADS, SIMT_BULK_STORES, SIMT_QUEUE_COUNT };

extern thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;

/* Returns every lane's value. All 32 lanes must call this from the same source `line`. */
const uint64_t *simt_exchange_values(uint64_t value, int line);
bool simt_block_vote_all(bool value);
bool simt_named_barrier_vote_all(uint32_t thread_count, bool value);
void simt_yield();

void simt_count_peer_bytes(const void *address, uint32_t byte_count);
void simt_defer_copy(simt_queue queue, simt_copy copy);
void simt_complete_copies(simt_queue queue);
void simt_commit_vector_loads();
void simt_complete_load_groups(size_t pending_count);
void simt_bulk_load(simt_copy copy);
void simt_expect_bytes(uint32_t byte_count);
bool simt_mbarrier_try_wait(uint32_t parity);
void simt_invalidate_mbarrier();

/* PTX's ldmatrix.x4, and its mma.m16n8k16 with FP32 sums that are rounded toward zero. */
uint4 simt_load_matrices(const void *row);
void simt_multiply_accumulate(float sums[4], uint4 left, uint2 right, bool is_bfloat16);

template <class Fold> uint32_t simt_fold(uint64_t value, int line, Fold fold) {
    const uint64_t *values = simt_exchange_values(value, line);
    uint32_t result = 0;
    for (uint32_t lane = 0; lane < 32; lane++) result = fold(result, values[lane], lane);
    return result;
}

template <class Value> Value simt_shuffle(Value value, int src_lane, int line) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    const uint64_t *values = simt_exchange_values(bits, line);
    if (src_lane >= 0 && src_lane < 32) memcpy(&value, &values[src_lane], sizeof value);
    return value;
}

static inline uint32_t simt_max_halves(uint32_t a, uint32_t b) {
    return std::max(a >> 16, b >> 16) << 16 | std::max(a & 0xFFFF, b & 0xFFFF);
}

#define SIMT_LANE ((int)threadIdx.x % 32)
#define SIMT_FOLD(value, expression)                                                          \
    simt_fold(value, __LINE__,                                                                \
              [&](uint32_t sum, uint64_t other, [[maybe_unused]] uint32_t lane) -> uint32_t { \
                  return expression;                                                          \
              })

#define __syncthreads() simt_block_vote_all(true)
#define __syncthreads_and simt_block_vote_all
#define __syncwarp() simt_exchange_values(0, __LINE__)
#define __ballot_sync(mask, value) SIMT_FOLD(value, sum | (other != 0) << lane)
#define __all_sync(mask, value) (__ballot_sync(mask, value) == (mask))
#define __match_any_sync(mask, value) SIMT_FOLD(value, sum | (other == (uint64_t)(value)) << lane)
#define __reduce_or_sync(mask, value) SIMT_FOLD(value, sum | other)
#define __reduce_max_sync(mask, value) SIMT_FOLD(value, other > sum ? other : sum)
#define __reduce_add_sync(mask, value) SIMT_FOLD(value, sum + other)
#define __shfl_sync(mask, value, src_lane) simt_shuffle(value, src_lane, __LINE__)
#define __shfl_up_sync(mask, value, lane_delta) \
    simt_shuffle(value, SIMT_LANE - (lane_delta), __LINE__)
#define __shfl_down_sync(mask, value, lane_delta) \
    simt_shuffle(value, SIMT_LANE + (lane_delta), __LINE__)
#define __shfl_xor_sync(mask, value, lane_delta) \
    simt_shuffle(value, SIMT_LANE ^ (lane_delta), __LINE__)
#define atomicOr(word, bits) __atomic_fetch_or(word, bits, __ATOMIC_RELAXED)
#define atomicAdd(word, value) __atomic_fetch_add(word, value, __ATOMIC_RELAXED)
#define atomicMax(word, value) (*(word) = std::max(*(word), value))
#define __threadfence_block() (void)0
#define __vmaxu2 simt_max_halves
#define __popc __builtin_popcount
