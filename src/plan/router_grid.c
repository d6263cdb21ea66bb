/* See router_grid.h. */
#include "router_grid.h"

#include <sys/param.h>

#include "util/check.h"

static uint32_t get_slice_count(const struct router_params *params) {
    return howmany(params->hidden, ROUTER_WARP_COUNT * MAX_SEGMENT_COLUMNS);
}

static size_t get_partial_logits_bytes(const struct router_params *params) {
    return (size_t)params->token_count * get_slice_count(params) *
           align_u32(params->expert_count, RESIDENT_TILE_EXPERTS) * sizeof(float);
}

/* The narrowest tile, with a selector for each token, has the most flags. */
size_t compute_router_workspace_bytes(const struct router_params *params) {
    size_t logit_count = get_partial_logits_bytes(params) / sizeof(float);
    return logit_count * sizeof(float) + logit_count / RESIDENT_TILE_EXPERTS * sizeof(uint64_t);
}

static uint32_t get_tile_rows(enum router_tile tile) {
    return MIN_PIPELINED_TILE_ROWS << (tile - TILE_32);
}

/* A block is bound by the rows that it loads from the L2 cache, so this minimises the rows of the
 * busiest SM. */
static enum router_tile choose_tile(const struct router_params *params, uint32_t sm_count) {
    if (params->token_count <= RESIDENT_TILE_TOKENS) return TILE_RESIDENT;
    enum router_tile best_tile = TILE_32;
    uint64_t min_row_count = UINT64_MAX;
    for (enum router_tile tile = TILE_32; tile < TILE_KIND_COUNT; tile++) {
        uint64_t rows = get_tile_rows(tile);
        uint64_t block_count = howmany(params->token_count, rows) *
                               howmany(params->expert_count, rows) * params->slice_count;
        uint64_t row_count = howmany(block_count, sm_count) * rows;
        if (row_count <= min_row_count) best_tile = tile, min_row_count = row_count;
    }
    return best_tile;
}

/* Returns the shared memory of a producer. */
static uint32_t plan_producers(struct router_params *params, uint32_t sm_count, char *workspace) {
    params->slice_count = get_slice_count(params);
    params->segment_columns = align_u32(
        howmany(params->hidden, params->slice_count * ROUTER_WARP_COUNT), ROUTER_COLUMN_STEP);
    params->partial_logits = (struct typed_array){workspace, ferryFloat32};
    params->partial_pitch = align_u32(params->expert_count, RESIDENT_TILE_EXPERTS);
    params->ready_flags = (uint64_t *)(workspace + get_partial_logits_bytes(params));
    params->tile = choose_tile(params, sm_count);
    bool is_resident = params->tile == TILE_RESIDENT;
    params->tile_tokens = is_resident ? RESIDENT_TILE_TOKENS : get_tile_rows(params->tile);
    uint32_t tile_experts = is_resident ? RESIDENT_TILE_EXPERTS : params->tile_tokens;
    params->producers_per_tile = howmany(params->expert_count, tile_experts) * params->slice_count;
    if (!is_resident) return PIPELINE_STAGE_COUNT * PIPELINE_STAGE_BYTES;
    return (tile_experts + params->token_count) * get_resident_row_pitch(params);
}

/* A selector takes a power of two of tokens, so that they are in one tile. */
static void plan_selectors(struct router_params *params, uint32_t sm_count) {
    params->selector_tokens_log2 =
        ceil_log2(min_u32(howmany(params->token_count, sm_count), MAX_SELECTOR_TOKENS));
    while (params->selector_tokens_log2 &&
           get_selector_layout(params).bytes > MAX_ROUTER_SMEM_BYTES)
        params->selector_tokens_log2--;
}

ferryResult_t plan_router_launch(struct router_launch *launch, const struct device *device,
                                 uint32_t sm_count, char *workspace) {
    struct router_params *params = &launch->params;
    if (!params->token_count) return ferrySuccess;
    params->use_bulk_copies = device->has_bulk_copies;
    plan_selectors(params, sm_count);
    launch->smem_bytes = get_selector_layout(params).bytes;
    uint64_t producer_count = 0;
    if (params->weight) {
        launch->smem_bytes =
            max_u32(launch->smem_bytes, plan_producers(params, sm_count, workspace));
        producer_count = (uint64_t)howmany(params->token_count, params->tile_tokens) *
                         params->producers_per_tile;
    } else {
        params->partial_logits = (struct typed_array){params->input, params->data_type};
        params->slice_count = 1;
        params->partial_pitch = params->expert_count;
    }
    uint64_t block_count =
        producer_count + ceil_shift(params->token_count, params->selector_tokens_log2);
    REQUIRE(block_count <= INT32_MAX,
            "a router with tokens=%u, hidden=%u and experts=%u needs %" PRIu64
            " blocks; the limit is %d",
            params->token_count, params->hidden, params->expert_count, block_count, INT32_MAX);
    params->producer_count = producer_count;
    launch->block_count = block_count;
    return ferrySuccess;
}
