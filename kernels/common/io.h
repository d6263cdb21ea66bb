/* The caller's arrays, for each operation. */
#pragma once
#include "portable.h"

/* Received rows and their auxiliary arrays. */
struct dispatch_outputs {
    char *rows, *scales, *indices;
    float *weights;
    int32_t *sources;
    uint32_t index_type;
    uint32_t scale_pitch; /* 0 if scales are row-major */
};

struct count_io {
    int32_t *per_rank, *per_node, *per_expert, *recv_per_rank, *recv_per_expert, *capacity;
    uint8_t *token_in_rank;
    uint32_t is_local, reports_capacity;
};

struct dispatch_io {
    const char *tokens, *scales;
    const float *global_scale;
    uint64_t scale_column_stride;
    uint32_t expansion_log2; /* bytes of input for each byte that is sent */
    struct dispatch_outputs outputs;
    int32_t *counts, *offsets, *ends;
    int64_t *totals;
    uint32_t *totals_int32;
    uint32_t clear_unused; /* ferryClear_t */
};

struct ready_counters {
    const uint32_t *counters;
    uint32_t value, block_rows;
    uint32_t segment_stride; /* in counters, if segments are strided */
};

struct combine_io {
    const char *rows, *bias[2];
    char *tokens;
    const float *row_weights;
    float *token_weights;
    /* A send launch copies to these the inputs that its finish launch reads. */
    char *saved_bias[2];
    float *saved_weights;
    struct ready_counters ready;
};

struct apply_weights_io {
    char *rows;
    const char *forward_rows;
    float *weight_grads;
};

/* Writes a segment's element of every output that has one for each segment. */
HOST_DEVICE_INLINE void write_segment_outputs(const struct dispatch_io *io, uint32_t segment,
                                              uint32_t first_row, uint32_t row_count) {
    if (io->counts) io->counts[segment] = row_count;
    if (io->offsets) io->offsets[segment] = first_row;
    if (io->ends) io->ends[segment] = first_row + row_count;
    if (io->totals) io->totals[segment] += row_count;
    if (io->totals_int32) io->totals_int32[segment] += row_count;
}

HOST_DEVICE_INLINE int64_t load_typed_index(const void *indices, uint32_t index_type,
                                            uint64_t entry_index) {
    return index_type == ferryInt32 ? ((const int32_t *)indices)[entry_index]
                                    : ((const int64_t *)indices)[entry_index];
}

HOST_DEVICE_INLINE uint32_t get_index_bytes(uint32_t index_type) {
    return index_type == ferryInt32 ? sizeof(int32_t) : sizeof(int64_t);
}
