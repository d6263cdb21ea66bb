/* In-band transfers, the transport of the low-latency protocol: data carries its own arrival mark,
 * so a transfer needs no fence and no flag.
 *
 * The unit is a 16-byte vector, which one single-copy-atomic access writes or reads. Its last word
 * is the mark. An idle in-band buffer is all zeros, and a sender XORs the mark with IN_BAND_KEY. A
 * receiver polls until the mark is nonzero, and then zeroes the vector again.
 *
 * Any payload passes unchanged. The two words that XOR to 0 and 1 are both sent as MARK_ESCAPED,
 * and the vector's escape byte, which is polled and zeroed in the same way, tells them apart. The
 * key is a NaN in every format, and not one that arithmetic produces, so escapes are rare.
 *
 * Each vector that is sent must be received exactly once, by one lane, also in a call that
 * overflows; only a fatal error may leave one behind. The next store to its address is in a later
 * call on the same buffer set, whose sender has seen a header that the receiver posted after this
 * launch had ended (common/region.h). That store therefore follows the zeroing. */
#pragma once
#include "local_ranks.h"

enum {
    MARK_EMPTY = 0,
    MARK_ESCAPED = 1,
    LANE_STRIDE_BYTES = LANES * sizeof(struct vector), /* between the vectors of a lane */
    BATCH_BYTES = IN_BAND_BATCH_SIZE * LANE_STRIDE_BYTES,
};

DEVICE_INLINE char *get_in_band_buffer(const struct warp_context *ctx, uint32_t local_rank) {
    return get_buffer_set(ctx, local_rank) + ctx->params->buffer_sets.in_band;
}

/* The escape bytes lie below the buffer, in reverse order. */
DEVICE_INLINE uint8_t *get_escape_byte(char *buffer, uint32_t offset) {
    return (uint8_t *)buffer - 1 - offset / sizeof(struct vector);
}

#define FOR_EACH_BATCH(offset, byte_count) \
    ROLLED_FOR (uint32_t offset = 0; offset < (byte_count); offset += BATCH_BYTES)

/* A lane has a batch's vectors in flight at once. */
#define FOR_EACH_BATCH_VECTOR(i, vector_count)               \
    UNROLLED_FOR (size_t i = 0; i < IN_BAND_BATCH_SIZE; i++) \
        if (i < (vector_count))

/* Of this lane's first vector in contiguous bytes. */
DEVICE_INLINE uint32_t get_lane_offset(void) {
    return get_lane_index() * sizeof(struct vector);
}

/* The vectors that this lane has in byte_count contiguous bytes; it may exceed a batch. */
DEVICE_INLINE uint32_t count_lane_vectors(uint32_t byte_count) {
    return (byte_count + LANE_STRIDE_BYTES - 1 - get_lane_offset()) / LANE_STRIDE_BYTES;
}

/* One lane's part of a batch, loaded and marked. */
struct send_batch {
    struct vector vectors[IN_BAND_BATCH_SIZE];
    const struct vector *src_vectors; /* vector i is at index i * LANES */
    uint32_t vector_count;
    bool needs_escape;
};

DEVICE_INLINE void load_send_batch(struct send_batch *batch, const char *src_ptr,
                                   uint32_t byte_count) {
    batch->src_vectors = (const struct vector *)src_ptr + get_lane_index();
    batch->vector_count = count_lane_vectors(byte_count);
    UNROLLED_FOR (size_t i = 0; i < IN_BAND_BATCH_SIZE; i++) {
        batch->vectors[i].mark = 0;
        if (i < batch->vector_count) batch->vectors[i] = batch->src_vectors[i * LANES];
    }
    uint32_t min_mark = UINT32_MAX;
    UNROLLED_FOR (uint32_t i = 0; i < IN_BAND_BATCH_SIZE; i++)
        min_mark = min_u32(min_mark, batch->vectors[i].mark ^= IN_BAND_KEY);
    batch->needs_escape = min_mark <= MARK_ESCAPED;
}

DEVICE_NOINLINE void send_with_escapes(char *buffer, uint32_t offset,
                                       const struct vector *src_vectors, uint32_t vector_count) {
    ROLLED_FOR (size_t i = 0; i < min_u32(vector_count, IN_BAND_BATCH_SIZE);
                i++, offset += LANE_STRIDE_BYTES) {
        struct vector vector = src_vectors[i * LANES];
        vector.mark ^= IN_BAND_KEY;
        if (vector.mark <= MARK_ESCAPED) {
            store_byte_relaxed_sys(get_escape_byte(buffer, offset), 1 + vector.mark);
            vector.mark = MARK_ESCAPED;
        }
        store_vector_relaxed_sys(buffer + offset, vector);
    }
}

DEVICE_INLINE void send_batch(const struct send_batch *batch, char *buffer, uint32_t offset) {
    offset += get_lane_offset();
    if (batch->needs_escape) {
        send_with_escapes(buffer, offset, batch->src_vectors, batch->vector_count);
        return;
    }
    FOR_EACH_BATCH_VECTOR (i, batch->vector_count)
        store_vector_relaxed_sys(buffer + offset + i * LANE_STRIDE_BYTES, batch->vectors[i]);
}

/* Returns the index of a vector, loaded at offset + vector_offsets[i], that has not fully arrived.
 * If there is none, restores the escaped marks and returns IN_BAND_BATCH_SIZE. */
DEVICE_INLINE uint32_t resolve_marks(char *buffer, uint32_t offset, const uint32_t *vector_offsets,
                                     struct vector *vectors) {
    uint32_t missing_index = IN_BAND_BATCH_SIZE, escaped_mask = 0;
    UNROLLED_FOR (uint32_t i = 0; i < IN_BAND_BATCH_SIZE; i++)
        if (vectors[i].mark == MARK_EMPTY) missing_index = i;
    if (missing_index < IN_BAND_BATCH_SIZE) return missing_index;
    UNROLLED_FOR (uint32_t i = 0; i < IN_BAND_BATCH_SIZE; i++) {
        if (vectors[i].mark != MARK_ESCAPED) continue;
        uint32_t value = load_byte_relaxed_sys(get_escape_byte(buffer, offset + vector_offsets[i]));
        if (!value) return i;
        vectors[i].mark = value - 1;
        escaped_mask |= 1u << i;
    }
    UNROLLED_FOR (uint32_t i = 0; i < IN_BAND_BATCH_SIZE; i++)
        if (escaped_mask >> i & 1)
            store_byte_relaxed_sys(get_escape_byte(buffer, offset + vector_offsets[i]), 0);
    return IN_BAND_BATCH_SIZE;
}

/* One lane receives the vectors at offset + vector_offsets[i] in its rank's in-band buffer. Vector
 * i comes from rank peers[i * peer_stride]. Returns false if the group has failed. Every poll loads
 * all vectors again, so that none occupies registers while the timeout is checked. */
DEVICE_INLINE bool receive_vectors(const struct kernel_params *params, char *buffer,
                                   uint32_t offset, const uint32_t *vector_offsets,
                                   uint32_t vector_count, const uint32_t *peers,
                                   uint32_t peer_stride, struct vector *vectors) {
    const struct vector empty = {}, unused = {{}, IN_BAND_KEY};
    char *first_ptr = buffer + offset;
    for (struct timeout_state timeout = {};;) {
        uint32_t min_mark = UINT32_MAX;
        UNROLLED_FOR (uint32_t i = 0; i < IN_BAND_BATCH_SIZE; i++)
            vectors[i] =
                i < vector_count ? load_vector_relaxed_sys(first_ptr + vector_offsets[i]) : unused;
        UNROLLED_FOR (uint32_t i = 0; i < IN_BAND_BATCH_SIZE; i++)
            min_mark = min_u32(min_mark, vectors[i].mark);
        if (min_mark > MARK_ESCAPED) break;
        uint32_t missing_index = resolve_marks(buffer, offset, vector_offsets, vectors);
        if (missing_index == IN_BAND_BATCH_SIZE) break;
        if (!poll_timeout(params, &timeout, PHASE_ROWS, peers[missing_index * peer_stride]))
            return false;
    }
    FOR_EACH_BATCH_VECTOR (i, vector_count)
        store_vector_relaxed_sys(first_ptr + vector_offsets[i], empty);
    UNROLLED_FOR (uint32_t i = 0; i < IN_BAND_BATCH_SIZE; i++) vectors[i].mark ^= IN_BAND_KEY;
    return true;
}

/* The warp receives contiguous bytes from `peer`. Every lane sees them if this returns true. */
DEVICE_INLINE bool receive_bytes(const struct warp_context *ctx, char *dst_ptr, uint32_t offset,
                                 uint32_t byte_count, uint32_t peer) {
    char *buffer = get_in_band_buffer(ctx, ctx->params->group.local_rank);
    uint32_t vector_offsets[IN_BAND_BATCH_SIZE];
    UNROLLED_FOR (uint32_t i = 0; i < IN_BAND_BATCH_SIZE; i++)
        vector_offsets[i] = i * LANE_STRIDE_BYTES;
    bool ok = true;
    FOR_EACH_BATCH (batch_offset, ok ? byte_count : 0) {
        struct vector vectors[IN_BAND_BATCH_SIZE];
        uint32_t vector_count = count_lane_vectors(byte_count - batch_offset);
        ok = receive_vectors(ctx->params, buffer, offset + batch_offset + get_lane_offset(),
                             vector_offsets, vector_count, &peer, 0, vectors);
        FOR_EACH_BATCH_VECTOR (i, ok ? vector_count : 0)
            ((struct vector *)(dst_ptr + batch_offset) + get_lane_index())[i * LANES] = vectors[i];
    }
    return warp_vote_all(ok);
}

/* The grid's warps are divided equally among the source ranks. A warp serves one source, or several
 * if there are fewer warps than ranks, and takes every index_stride-th of that source's items. */
struct src_task {
    uint32_t src_rank, first_index, index_stride;
};

DEVICE_INLINE uint32_t get_warps_per_src(const struct warp_context *ctx) {
    return max_u32(divide_by_reciprocal(get_item_stride(ctx), ctx->shape.rank_count_reciprocal), 1);
}

/* The rotation by first_index spreads each source over all blocks. */
DEVICE_INLINE struct src_task get_src_task(const struct warp_context *ctx, uint32_t task_index) {
    uint32_t reciprocal = ctx->shape.rank_count_reciprocal,
             first_index = divide_by_reciprocal(task_index, reciprocal),
             position = task_index + first_index;
    struct src_task task = {position -
                                divide_by_reciprocal(position, reciprocal) * ctx->shape.rank_count,
                            first_index, get_warps_per_src(ctx)};
    return task;
}

#define FOR_EACH_SRC_TASK(task_index, ctx)                                     \
    ROLLED_FOR (uint32_t task_index = get_first_item(ctx);                     \
                task_index < (ctx)->shape.rank_count * get_warps_per_src(ctx); \
                task_index += get_item_stride(ctx))
