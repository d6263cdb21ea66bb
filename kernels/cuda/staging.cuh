/* A warp's staging buffer: the shared memory through which it moves rows.
 *
 * One use is staging_reclaim, any number of loads, staging_wait_for_loads, and any number of
 * stores. A warp has one buffer and waits for each load; the block's other warps provide the
 * pipelining. With use_bulk_copies the TMA unit moves the data; without, as on SM80, every lane
 * moves 16 bytes at a time. The whole warp calls each of these functions. */
#pragma once
#include "kernels.h"
#include "kernels/common/operand.h"
#include "warp.cuh"

enum { VECTOR_BYTES = 16, WARP_VECTOR_BYTES = LANES * VECTOR_BYTES };

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr bool HAS_BULK_COPIES = false;
#else
constexpr bool HAS_BULK_COPIES = true;
#endif

struct staging_buffer {
    char *data;
    uint32_t capacity;
    bool use_bulk_copies; /* a constant wherever it is used */
    uint32_t data_type;   /* of reductions */
    uint32_t mbarrier;
    uint32_t parity;        /* of the mbarrier phase that the next wait completes */
    uint32_t pending_bytes; /* loaded since the last wait */
    bool use_bfloat16_adds; /* a constant of the kernel; see reduce_bfloat16_pairs */
    bool use_evict_first;   /* for USED_ONCE */
};

#define FOR_EACH_VECTOR(offset, byte_count)                                               \
    ROLLED_FOR (uint32_t offset = get_lane_index() * VECTOR_BYTES; offset < (byte_count); \
                offset += WARP_VECTOR_BYTES)

/* Call after ordinary writes to the buffer, before its next load or store. */
DEVICE_INLINE void staging_fence_writes(struct staging_buffer *staging) {
    if (staging->use_bulk_copies) fence_proxy_async_shared();
    sync_warp();
}

DEVICE_INLINE void staging_init(struct staging_buffer *staging, uint32_t warp_index, char *data,
                                uint32_t capacity) {
    __shared__ uint64_t barriers[KERNEL_MAX_WARPS];
    staging->data = data;
    staging->capacity = capacity;
    staging->mbarrier = to_shared_address(&barriers[warp_index]);
    staging->parity = staging->pending_bytes = 0;
    if (staging->use_bulk_copies && get_lane_index() == 0) mbarrier_init(staging->mbarrier);
    staging_fence_writes(staging);
}

/* An idle buffer must be destroyed before staging_init is called again. */
DEVICE_INLINE void staging_destroy(struct staging_buffer *staging) {
    if (staging->use_bulk_copies && get_lane_index() == 0) mbarrier_invalidate(staging->mbarrier);
}

/* Switches an idle buffer from vector copies to bulk copies, if the GPU has them. */
DEVICE_INLINE void staging_enable_bulk_copies(struct staging_buffer *staging) {
    staging->use_bulk_copies = HAS_BULK_COPIES;
    staging_init(staging, get_warp_index(), staging->data, staging->capacity);
}

/* Waits until no store reads the buffer. */
DEVICE_INLINE void staging_reclaim(struct staging_buffer *staging) {
    if (staging->use_bulk_copies) wait_for_bulk_store_reads();
    sync_warp();
}

DEVICE_INLINE char *get_operand_address(const struct operand *operands, uint32_t k) {
    return get_operand_pointer(&operands[0].ptr, k);
}

DEVICE_INLINE uint32_t get_active_operand_mask(const struct operand *operands) {
    return __ballot_sync(FULL_WARP_MASK, operands[0].ptr != nullptr);
}

DEVICE_INLINE uint64_t get_cache_policy(const struct staging_buffer *staging,
                                        enum cache_hint reuse) {
    return create_cache_policy(staging->use_evict_first && reuse == USED_ONCE);
}

DEVICE_INLINE void staging_load(struct staging_buffer *staging, uint32_t offset,
                                const char *src_ptr, uint32_t byte_count, enum cache_hint reuse) {
    uint32_t dst_ptr = to_shared_address(staging->data) + offset;
    staging->pending_bytes += byte_count;
    if (!staging->use_bulk_copies) {
        FOR_EACH_VECTOR (vector_offset, byte_count)
            load_vector_async(dst_ptr + vector_offset, src_ptr + vector_offset);
    } else if (byte_count && is_elected_lane()) {
        fence_proxy_async_global();
        bulk_load(dst_ptr, src_ptr, byte_count, staging->mbarrier,
                  get_cache_policy(staging, reuse));
    }
}

/* Loads from src_offset of each operand in active_mask, to the `offset` that its lane passes. */
DEVICE_INLINE void staging_load_operands(struct staging_buffer *staging, uint32_t offset,
                                         const struct operand *operands, uint32_t active_mask,
                                         uint32_t src_offset, uint32_t byte_count,
                                         enum cache_hint reuse) {
    if (!staging->use_bulk_copies) {
        FOR_EACH_BIT (k, active_mask)
            staging_load(staging, __shfl_sync(FULL_WARP_MASK, offset, k),
                         get_operand_address(operands, k) + src_offset, byte_count, reuse);
        return;
    }
    staging->pending_bytes += __popc(active_mask) * byte_count;
    fence_proxy_async_global();
    if (operands[0].ptr)
        bulk_load(to_shared_address(staging->data) + offset, operands[0].ptr + src_offset,
                  byte_count, staging->mbarrier, get_cache_policy(staging, reuse));
}

/* Afterwards every lane sees the loaded data, and all lanes' writes to the buffer. */
DEVICE_INLINE void staging_wait_for_loads(struct staging_buffer *staging) {
    if (staging->use_bulk_copies) {
        if (get_lane_index() == 0)
            mbarrier_arrive_expect_tx(staging->mbarrier, staging->pending_bytes);
        while (!mbarrier_try_wait(staging->mbarrier, staging->parity)) continue;
        staging->parity ^= 1;
    } else {
        wait_for_vector_loads();
    }
    staging->pending_bytes = 0;
    sync_warp();
}

/* Reclaims a buffer that may have loads in flight. */
DEVICE_INLINE void staging_discard(struct staging_buffer *staging) {
    if (staging->pending_bytes) staging_wait_for_loads(staging);
    staging_reclaim(staging);
}

DEVICE_INLINE void staging_store(struct staging_buffer *staging, uint32_t offset, char *dst_ptr,
                                 uint32_t byte_count, enum cache_hint reuse) {
    if (!staging->use_bulk_copies) {
        FOR_EACH_VECTOR (vector_offset, byte_count)
            store_vector(dst_ptr + vector_offset,
                         *(const uint4 *)(staging->data + offset + vector_offset),
                         get_cache_policy(staging, reuse));
        return;
    }
    if (byte_count && is_elected_lane()) {
        fence_proxy_async_global();
        bulk_store(dst_ptr, to_shared_address(staging->data) + offset, byte_count,
                   get_cache_policy(staging, reuse));
    }
    commit_bulk_stores();
}

DEVICE_INLINE void store_vectors(const char *src_ptr, const struct operand *operands,
                                 uint32_t active_mask, uint64_t policy) {
    constexpr uint32_t BATCH_SIZE = 3; /* vectors that a lane holds while it loops over operands */
    ROLLED_FOR (uint32_t first = 0, max_bytes = warp_reduce_max(operands[0].bytes);
                first < max_bytes; first += BATCH_SIZE * WARP_VECTOR_BYTES) {
        uint32_t vector_offset = first + get_lane_index() * VECTOR_BYTES;
        uint4 vectors[BATCH_SIZE];
        UNROLLED_FOR (uint32_t i = 0; i < BATCH_SIZE; i++)
            vectors[i] = *(const uint4 *)(src_ptr + min_u32(vector_offset + i * WARP_VECTOR_BYTES,
                                                            max_bytes - VECTOR_BYTES));
        FOR_EACH_BIT (k, active_mask) {
            char *dst_ptr = get_operand_address(operands, k) + vector_offset;
            uint32_t byte_count = __shfl_sync(FULL_WARP_MASK, operands[0].bytes, k);
            UNROLLED_FOR (uint32_t i = 0; i < BATCH_SIZE; i++)
                if (vector_offset + i * WARP_VECTOR_BYTES < byte_count)
                    store_vector(dst_ptr + i * WARP_VECTOR_BYTES, vectors[i], policy);
        }
    }
}

/* Stores from `offset` to every active operand, and returns whether there is one. No active operand
 * may have a size of 0. */
DEVICE_INLINE bool staging_store_operands(struct staging_buffer *staging, uint32_t offset,
                                          const struct operand *operands, enum cache_hint reuse) {
    uint32_t active_mask = get_active_operand_mask(operands);
    if (!staging->use_bulk_copies) {
        store_vectors(staging->data + offset, operands, active_mask,
                      get_cache_policy(staging, reuse));
    } else if (active_mask) {
        fence_proxy_async_global();
        if (operands[0].ptr)
            bulk_store(operands[0].ptr, to_shared_address(staging->data) + offset,
                       operands[0].bytes, get_cache_policy(staging, reuse));
        commit_bulk_stores();
    }
    return active_mask;
}

/* Completes the warp's stores, so that they act as ordinary writes that every lane has observed. */
DEVICE_INLINE void staging_flush(struct staging_buffer *staging) {
    if (staging->use_bulk_copies) {
        wait_for_bulk_store_writes();
        fence_proxy_async_global();
    }
    sync_warp();
}

/* Orders the warp's stores before any flag that a lane stores next. */
DEVICE_INLINE void staging_release(struct staging_buffer *staging) {
    staging_flush(staging);
    fence_sys();
}

/* Starts an L2 prefetch of data that some rank is about to load. */
DEVICE_INLINE void prefetch_bytes(struct staging_buffer *staging, const char *src_ptr,
                                  uint32_t byte_count) {
    if (staging->use_bulk_copies && byte_count && is_elected_lane())
        bulk_prefetch(src_ptr, byte_count);
}

/* The block's threads start to fetch up to 32 bytes each into its L1 cache. */
DEVICE_INLINE void prefetch_to_block(const void *src_ptr, uint32_t byte_count) {
    uint32_t offset = get_thread_index() * 32;
    if (offset < byte_count) prefetch_l1((const char *)src_ptr + offset);
}

DEVICE_INLINE void prefetch_operands(struct staging_buffer *staging, const struct operand *operands,
                                     uint32_t dst_rank, uint32_t byte_count) {
    if (staging->use_bulk_copies && byte_count && operands[0].ptr &&
        operands[0].dst_rank == dst_rank)
        bulk_prefetch(operands[0].ptr, byte_count);
}

/* Avoids the write-back of the operands in operand_mask: whole lines that this call has
 * consumed. */
DEVICE_INLINE void discard_operands(const struct operand *operands, uint32_t operand_mask,
                                    uint32_t byte_count) {
    FOR_EACH_BIT (k, operand_mask) {
        const char *ptr = get_operand_address(operands, k);
        FOR_EACH_LANE (line, byte_count / 128) discard_line(ptr + line * 128);
    }
}

DEVICE_INLINE void clear_vector(char *dst_ptr) {
    *(uint4 *)dst_ptr = make_uint4(0, 0, 0, 0);
}

DEVICE_INLINE void copy_vector(char *dst_ptr, const char *src_ptr) {
    *(uint4 *)dst_ptr = *(const uint4 *)src_ptr;
}
