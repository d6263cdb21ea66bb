/* The reference implementation: the contents of every array of a batch before and after Ferry's
 * calls. It shares no code with the library, and generates one row at a time, so that batches of
 * many gigabytes can be checked. */
#pragma once
#include "routing_plan.h"

enum array_id {
    INDICES,
    WEIGHTS,
    TOKENS,
    SCALES,
    GLOBAL_SCALE,
    PLACEMENT_TABLE,
    FORWARD_ROWS,
    EXPERT_ROWS,
    ROW_WEIGHTS,
    GIVEN_WEIGHTS,
    COMBINE_INDICES,
    BIAS_0,
    BIAS_1,

    TOKENS_PER_RANK,
    TOKENS_PER_NODE,
    TOKENS_PER_EXPERT,
    TOKEN_IN_RANK,
    RECV_PER_RANK,
    RECV_PER_EXPERT,
    RECV_CAPACITY,

    RECV_ROWS,
    RECV_SCALES,
    RECV_INDICES,
    RECV_WEIGHTS,
    RECV_SOURCES,
    RECV_COUNTS,
    RECV_OFFSETS,
    RECV_ENDS,
    EXPERT_TOTALS,
    EXPERT_TOTALS_INT32,
    WEIGHT_GRADS,

    COMBINED,
    TOKEN_WEIGHTS,
    ARRAY_COUNT,
};

struct reference;

/* Writes one row over poison, which must remain wherever Ferry must not write. */
typedef void row_writer(struct reference *reference, int64_t row, void *out);

struct array {
    const char *name;
    int64_t row_count; /* 0 if the workload has no such array */
    size_t row_bytes;
    size_t element_bytes, alignment;
    row_writer *write_initial;  /* null for poison */
    row_writer *write_expected; /* null if unspecified */
    bool accepts_any_nan;       /* an expected NaN matches any NaN */
};

struct reference {
    struct plan plan;
    struct array arrays[ARRAY_COUNT];
    void *scratch_row; /* large enough for a row or its scales */
    float *values, *partial_sum, *node_sum, *total;
    uint8_t *received_scales; /* row-major; generated on first use */
};

void reference_create(struct reference *reference, const struct workload *workload, int rank,
                      int rank_count, const uint16_t *rank_nodes);
void reference_destroy(struct reference *reference);

/* The scaleColumnStride of a workload that sends its scales in columns; else 0. */
int64_t get_scale_column_stride(const struct plan *plan);
