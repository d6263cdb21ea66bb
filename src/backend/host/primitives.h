/* The host's data primitives. kernels/cuda/staging.cuh specifies each of them. */
#pragma once
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "kernels/common/operand.h"
#include "kernels/common/params.h"
#include "vector_access.h"
#include "warp.h"

enum { CACHE_LINE_BYTES = 64 };

struct staging_buffer {
    char *data;
    uint32_t capacity;
    uint32_t data_type; /* of reductions */
    /* Stores bypass the cache, even if a peer reads the data next: it may not share this cache, and
     * then reads from memory faster. */
    bool use_nontemporal_stores;
    /* The data after the last load is likely loaded next, so it is prefetched meanwhile. */
    const char *prefetch_ptr;
    uint32_t prefetch_byte_count;
};

DEVICE_INLINE void staging_init(struct staging_buffer *staging, uint32_t, char *data,
                                uint32_t capacity) {
    staging->data = data;
    staging->capacity = capacity;
    staging->prefetch_ptr = data;
}

DEVICE_INLINE void staging_load(struct staging_buffer *staging, uint32_t offset,
                                const char *src_ptr, uint32_t byte_count, enum cache_hint) {
    if (!byte_count) return;
    memcpy(staging->data + offset, src_ptr, byte_count);
    if (byte_count > staging->prefetch_byte_count)
        staging->prefetch_ptr = src_ptr + byte_count, staging->prefetch_byte_count = byte_count;
}

/* Non-temporal stores do not read the line first, but only staging_flush orders them. */
DEVICE_INLINE void copy_nontemporal(char *dst_ptr, const char *src_ptr, uint32_t byte_count) {
#ifdef __SSE2__
#pragma GCC unroll 4
    for (size_t copy_offset = 0; copy_offset < byte_count; copy_offset += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(dst_ptr + copy_offset),
                         _mm_load_si128((const __m128i *)(src_ptr + copy_offset)));
#else
    memcpy(dst_ptr, src_ptr, byte_count);
#endif
}

DEVICE_INLINE void staging_flush(const struct staging_buffer *) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

DEVICE_INLINE void staging_store(struct staging_buffer *staging, uint32_t offset, char *dst_ptr,
                                 uint32_t byte_count, enum cache_hint) {
    const char *src_ptr = staging->data + offset;
    if (!staging->use_nontemporal_stores) {
        if (byte_count) memcpy(dst_ptr, src_ptr, byte_count);
        return;
    }
    const char *prefetch_ptr = staging->prefetch_ptr;
    uint32_t copy_offset = 0;
    for (; copy_offset + CACHE_LINE_BYTES <= min_u32(byte_count, staging->prefetch_byte_count);
         copy_offset += CACHE_LINE_BYTES) {
        __builtin_prefetch(prefetch_ptr + copy_offset);
        copy_nontemporal(dst_ptr + copy_offset, src_ptr + copy_offset, CACHE_LINE_BYTES);
    }
    copy_nontemporal(dst_ptr + copy_offset, src_ptr + copy_offset, byte_count - copy_offset);
    staging->prefetch_ptr += copy_offset, staging->prefetch_byte_count -= copy_offset;
}

DEVICE_INLINE bool staging_store_operands(struct staging_buffer *staging, uint32_t offset,
                                          const struct operand *operands, enum cache_hint reuse) {
    bool has_operand = false;
    FOR_EACH_OPERAND (k, OPERANDS_PER_LANE) {
        if (operands[k].ptr)
            staging_store(staging, offset, operands[k].ptr, operands[k].bytes, reuse);
        has_operand = has_operand || operands[k].ptr;
    }
    return has_operand;
}

/* Copies are synchronous. */
#define staging_wait_for_loads(staging) (void)(staging)
#define staging_reclaim(staging) (void)(staging)
#define staging_fence_writes(staging) (void)(staging)
#define staging_release(staging) staging_flush(staging)
#define prefetch_bytes(staging, src_ptr, byte_count) ((void)(src_ptr), (void)(byte_count))
#define discard_operands(operands, operand_mask, byte_count) \
    ((void)(operands), (void)(operand_mask), (void)(byte_count))
#define prefetch_operands(staging, operands, dst_rank, byte_count) (void)(byte_count)
#define staging_discard(staging) (void)(staging)
#define staging_enable_bulk_copies(staging) (void)(staging)
#define prefetch_to_block(src_ptr, byte_count) (void)(byte_count)

DEVICE_INLINE char *get_operand_address(const struct operand *operands, uint32_t k) {
    return operands[k].ptr;
}

DEVICE_INLINE void clear_vector(char *dst_ptr) {
    memset(dst_ptr, 0, 16);
}

DEVICE_INLINE void copy_vector(char *dst_ptr, const char *src_ptr) {
    memcpy(dst_ptr, src_ptr, 16);
}

void reduce_by_node(struct staging_buffer *staging, const struct operand *operands,
                    const char *bias, const char *second_bias, char *dst_ptr, uint32_t byte_count,
                    enum reduce_kind kind);

struct arithmetic_ops {
    void (*reduce)(struct staging_buffer *staging, const struct operand *operands, const char *bias,
                   const char *second_bias, char *dst_ptr, uint32_t byte_count,
                   enum reduce_kind kind, enum cache_hint reuse);
    void (*reduce_quantized_rows)(struct staging_buffer *staging, const struct operand *operands,
                                  struct quantized_sum sum);
    void (*quantize)(struct staging_buffer *staging, uint32_t offset, uint32_t byte_count,
                     char *scales, uint32_t data_type, uint32_t quantize,
                     const float *global_scale);
    float (*apply_weight)(const struct staging_buffer *staging, char *dst_ptr, const char *row,
                          const char *forward_row, uint32_t byte_count, float weight,
                          uint32_t data_type);
};

extern const struct arithmetic_ops default_arithmetic, baseline_arithmetic;

/* ThreadSanitizer's build is the one that tests values.h on x86. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define HOST_AVX2 1
#else
#define HOST_AVX2 0
#endif

DEVICE_INLINE const struct arithmetic_ops *get_arithmetic(void) {
#if HOST_AVX2
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return &baseline_arithmetic;
#endif
    return &default_arithmetic;
}

#define reduce_operands get_arithmetic()->reduce
#define reduce_quantized get_arithmetic()->reduce_quantized_rows
#define apply_weight_to_row get_arithmetic()->apply_weight
#define quantize_staged get_arithmetic()->quantize
