/* The launch parameters of the router (kernels/router), and the layout of its memory.
 *
 * A token's logits have the same bits in any batch because the order of each sum depends only on
 * the hidden size. The columns are divided into slices, and each slice into ROUTER_WARP_COUNT
 * segments. A segment is one chain of tensor core operations from +0, a slice adds its segments in
 * order, and a logit adds its slices in order. Tile shapes only distribute that work. */
#pragma once
#include "portable.h"

enum {
    ROUTER_WARP_COUNT = 8,
    ROUTER_THREAD_COUNT = 32 * ROUTER_WARP_COUNT,
    ROUTER_COLUMN_STEP = 32, /* a segment has a multiple of this many columns */
    MAX_SEGMENT_COLUMNS = 256,
    MAX_SELECTOR_TOKENS = ROUTER_WARP_COUNT,

    /* The tile of few tokens, which is in shared memory whole. The padding puts adjacent rows in
     * different banks. */
    RESIDENT_TILE_TOKENS = 16,
    RESIDENT_TILE_EXPERTS = 8,
    RESIDENT_ROW_PADDING_BYTES = 16,

    /* The square tiles, which pass through a pipeline. */
    MIN_PIPELINED_TILE_ROWS = 32,
    PIPELINE_STAGE_COUNT = 3,
    PIPELINE_STAGE_BYTES = 32 * 1024,

    /* Of the largest resident tile. Every GPU from SM80 on has 99 KiB. */
    MAX_ROUTER_SMEM_BYTES =
        (RESIDENT_TILE_TOKENS + RESIDENT_TILE_EXPERTS) *
        (2 * ROUTER_WARP_COUNT * MAX_SEGMENT_COLUMNS + RESIDENT_ROW_PADDING_BYTES),
};

enum router_tile { TILE_RESIDENT, TILE_32, TILE_64, TILE_128, TILE_KIND_COUNT };

struct typed_array {
    const char *data;
    uint32_t data_type;
};

struct router_params {
    uint32_t token_count, hidden, expert_count, topk;
    uint32_t scoring, group_count, topk_group_count, group_score, index_type;
    uint32_t group_size, group_reciprocal;
    bool renormalizes, use_bulk_copies;
    float scale;

    const char *input, *weight;
    uint32_t data_type;
    struct typed_array bias, selection_bias;
    const int32_t *valid_token_count;
    const char *given_indices;
    char *indices;
    float *weights, *logits;

    /* [token_count, slice_count, partial_pitch]: in the workspace, or the caller's logits. */
    struct typed_array partial_logits;
    uint32_t slice_count, partial_pitch, segment_columns;

    /* Blocks [0, producer_count) compute partial logits, one tile and slice each. The remaining
     * blocks are selectors, and select the experts of a power of two of tokens each. */
    enum router_tile tile;
    uint32_t tile_tokens, producers_per_tile; /* per tile of tokens */
    uint32_t producer_count, selector_tokens_log2;
    uint64_t *ready_flags; /* [selectors, producers_per_tile] */
};

struct selector_token {
    uint32_t is_excluded; /* it selects no expert */
    float max_logit, softmax_divisor;
};

/* The byte offsets of a selector's arrays in shared memory. */
struct selector_layout {
    uint32_t biases, selection_biases; /* [experts] */
    uint32_t logits, keys;             /* [tokens, experts] */
    uint32_t group_keys;               /* [tokens, groups] */
    uint32_t tokens, bytes;
};

HOST_DEVICE_INLINE struct selector_layout get_selector_layout(const struct router_params *params) {
    uint32_t row_bytes = 4 * params->expert_count, token_count = 1u << params->selector_tokens_log2;
    struct selector_layout layout;
    layout.biases = 0;
    layout.selection_biases = row_bytes;
    layout.logits = 2 * row_bytes;
    layout.keys = layout.logits + token_count * row_bytes;
    layout.group_keys = layout.keys + token_count * row_bytes;
    layout.tokens = layout.group_keys + token_count * 4 * params->group_count;
    layout.bytes = layout.tokens + token_count * (uint32_t)sizeof(struct selector_token);
    return layout;
}

HOST_DEVICE_INLINE uint32_t get_resident_row_pitch(const struct router_params *params) {
    return 2 * ROUTER_WARP_COUNT * params->segment_columns + RESIDENT_ROW_PADDING_BYTES;
}
