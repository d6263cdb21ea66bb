/* The router's kernels: logits and selection in one launch.
 *
 * Producer blocks write partial logits to the workspace, and then set a flag for each selector
 * block of their tokens. A selector waits for its flags and clears them, so a launch leaves none
 * set, and the workspace needs no initialisation: other data equals READY_FLAG with a probability
 * of 2^-64, and partial logits never do, since both of its halves are signalling NaNs.
 *
 * Producers wait for nothing, and a GPU starts blocks in the order of their indices. Selectors come
 * last, so they wait only for blocks that are running, however few SMs are free. */
#include "tiles.cuh"

#include "selection.h"

constexpr uint64_t READY_FLAG = 0xFF9D3A577FA6C1E3;

/* Tens of seconds. Polls, unlike a clock, stop while the process is descheduled. */
constexpr uint32_t MAX_POLL_COUNT = 1 << 27;

/* A dependent kernel therefore starts only after all work before this one is complete, which a
 * dispatch with a router relies on. */
DEVICE_INLINE void wait_for_inputs(void) {
    wait_for_prior_grid();
    trigger_dependent_launch();
}

/* Thread i sets the flag of the tile's selector i, if there is one. */
DEVICE_INLINE uint64_t *get_producer_flag(const struct router_params *params,
                                          const struct tile *tile) {
    uint32_t row = get_thread_index() << params->selector_tokens_log2;
    if (row >= params->tile_tokens || tile->first_token + row >= params->token_count)
        return nullptr;
    size_t selector_index = (tile->first_token + row) >> params->selector_tokens_log2;
    return &params->ready_flags[selector_index * params->producers_per_tile + tile->producer];
}

template <ferryDataType_t data_type, enum router_tile tile_kind>
DEVICE_INLINE void run_producer(const struct router_params *params, char *smem_base) {
    constexpr uint32_t size = 1 << tile_kind >> TILE_32;
    constexpr uint32_t tile_experts =
        size ? size * MIN_PIPELINED_TILE_ROWS : (uint32_t)RESIDENT_TILE_EXPERTS;
    struct tile tile = locate_tile(params, tile_experts);
    /* The weights move to the L2 cache while the previous kernel runs. That kernel may still write
     * them, as a cast does, so a copy in shared memory could be stale. */
    if (!tile.first_token && get_thread_index() < tile_experts)
        bulk_prefetch(get_expert_slice(params, &tile, get_thread_index()), tile.slice_bytes);
    uint64_t *flag = get_producer_flag(params, &tile);
    wait_for_inputs();
    if constexpr (size)
        multiply_pipelined_tile<data_type, size>(params, &tile, smem_base);
    else
        multiply_resident_tile<data_type>(params, &tile, smem_base);
    sync_block();
    if (flag) store_release_gpu(flag, READY_FLAG);
}

DEVICE_INLINE void run_selector(const struct router_params *params, char *smem_base) {
    uint32_t selector_index = get_block_index() - params->producer_count;
    struct selector selector = make_selector(params, selector_index, smem_base);
    uint64_t *flags = params->ready_flags + (size_t)selector_index * params->producers_per_tile;
    wait_for_inputs();
    load_selector_constants(&selector);
    FOR_EACH_BLOCK_THREAD (i, params->producers_per_tile) {
        for (uint32_t poll_count = 0; load_acquire_gpu(&flags[i]) != READY_FLAG; poll_count++)
            if (poll_count == MAX_POLL_COUNT) trap_launch();
        flags[i] = 0;
    }
    sync_block();
    select_experts(&selector);
}

template <ferryDataType_t data_type, enum router_tile tile_kind>
static __global__
__launch_bounds__(ROUTER_THREAD_COUNT, tile_kind == TILE_128 ? 1 : 2) void ferry_router(
    const __grid_constant__ struct router_params params) {
    if (get_block_index() < params.producer_count)
        run_producer<data_type, tile_kind>(&params, get_dynamic_smem());
    else
        run_selector(&params, get_dynamic_smem());
}

#define BOTH_TYPES(tile) {ferry_router<ferryBfloat16, tile>, ferry_router<ferryFloat16, tile>}

const router_kernel router_kernels[TILE_KIND_COUNT][2] = {
    BOTH_TYPES(TILE_RESIDENT), BOTH_TYPES(TILE_32), BOTH_TYPES(TILE_64), BOTH_TYPES(TILE_128)};
