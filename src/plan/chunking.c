/* See chunking.h. docs/performance.md has the measurements behind the constants. */
#include "chunking.h"

#include "defaults.h"
#include "kernels/common/operand.h"

enum {
    /* Up to so many tokens, a one-way transfer costs more than a copy. */
    MAX_EAGER_TOKENS = 16,
    MAX_PUSHED_TOKENS = 2,
    /* And up to so many, if each token's chunk header uses the mailbox anyway. */
    MAX_EAGER_TOKENS_WITH_HEADERS = 48,
    /* When a rank stores more than about this, a direct dispatch is slower with cache hints. */
    MAX_EVICT_FIRST_BYTES = 64 << 20,
    /* Across nodes every chunk is a proxy operation, so large batches use whole rows. Small ones
     * are sliced finer in combine than in dispatch, since the network idles until the first sum. */
    INTERNODE_SLICE_BYTES = 16384,
    NOMINAL_WARP_COUNT = 16, /* of a block; a chunk policy must not depend on one call's grid */
    PULLS_PER_WARP = 64,     /* enough to balance tokens with many and few rows */
    MIN_SLOT_COUNT = 4,      /* of a ring in combine */
};

/* A slot has space for so many rows. */
static uint32_t get_max_chunk_rows(const struct kernel_params *params) {
    return params->options.combine.unreduced ? params->shape.topk : 1;
}

/* Fits a layout's chunks to a mailbox ring; a ring_bytes of 0 means that it holds a whole batch. */
static void plan_mailbox_ring(const struct kernel_params *params, struct chunk_layout *layout,
                              uint32_t ring_bytes, uint32_t max_slot_count) {
    uint32_t slot_bytes =
        layout->chunk_bytes * (params->shape.by_expert ? get_max_chunk_rows(params) : 1);
    layout->slot_mask =
        ring_bytes ? min_u32(ring_bytes >> ceil_log2(slot_bytes), max_slot_count) - 1 : UINT32_MAX;
    /* A range lies within a row, has a lane for each chunk, and is at most a quarter of the ring.
     */
    layout->max_range_log2 = min_u32(min_u32(layout->slice_count_log2, ceil_log2(FERRY_MAX_TOPK)),
                                     ceil_log2(layout->slot_mask / 4 + 1));
}

static uint64_t compute_net_slot_bytes(const struct kernel_params *params,
                                       const struct chunk_layout *layout) {
    uint64_t row_pitch = params->options.combine.unreduced
                             ? get_net_row_pitch(layout, params->row_bytes)
                             : align_u32(layout->chunk_bytes, LINE_BYTES);
    return row_pitch * get_max_chunk_rows(params) +
           (params->options.combine.sums_weights ? WEIGHTS_BYTES : 0);
}

/* An unreduced combine's chunks have as many slices as leave the ring MIN_SLOT_COUNT slots. The
 * proxy's FIFO has an entry for each slice. */
static void plan_net_ring(const struct kernel_params *params, struct chunk_layout *layout) {
    const struct net_buffer_sets *sets = &params->internode.buffer_sets;
    bool is_unreduced = params->options.combine.unreduced;
    if (is_unreduced) layout->net_part_count_log2 = layout->slice_count_log2;
    layout->net_slot_count_log2 = WHOLE_BATCH_LOG2;
    if (!sets->ring_bytes_log2) return;
    uint32_t max_slot_bytes =
        min_u32((1u << sets->ring_bytes_log2) / MIN_SLOT_COUNT, MAX_NET_CHUNK_BYTES);
    while (is_unreduced && layout->net_part_count_log2 &&
           (compute_net_slot_bytes(params, layout) > max_slot_bytes ||
            sets->ring_slot_count >> layout->net_part_count_log2 < MIN_SLOT_COUNT))
        layout->net_part_count_log2--;
    layout->net_slot_count_log2 = min_u32(
        sets->ring_bytes_log2 - ceil_log2(compute_net_slot_bytes(params, layout)),
        ceil_log2(sets->ring_slot_count) - (is_unreduced ? layout->net_part_count_log2 : 0));
}

/* Bytes of payload for each byte of scale. */
static uint32_t get_payload_per_scale_log2(uint32_t quantize) {
    return quantize == ferryQuantizeNvfp4 ? 3 : quantize == ferryQuantizeFp8Ue8m0 ? 7 : 5;
}

static struct chunk_layout compute_chunk_layout(const struct kernel_params *params,
                                                uint32_t slice_count_log2) {
    uint32_t quantize = params->header.quantize;
    struct chunk_layout layout = {.slice_count_log2 = slice_count_log2};
    /* A slice is whole quantisation blocks, whose scales are whole words. */
    layout.slice_bytes = align_u32(ceil_shift(params->row_bytes, slice_count_log2),
                                   quantize == ferryQuantizeFp8Ue8m0 ? 4 * LINE_BYTES : LINE_BYTES);
    if (params->options.extended.quantizes_rows && slice_count_log2)
        layout.slice_bytes =
            GROUP_BYTES * ceil_shift(count_groups(params->row_bytes), slice_count_log2);
    if (params->header.op == OP_DISPATCH) {
        layout.scale_bytes =
            quantize ? layout.slice_bytes >> get_payload_per_scale_log2(quantize)
                     : align_u32(ceil_shift(params->header.scale_bytes, slice_count_log2), 16);
        layout.header_bytes =
            align_u32(get_metadata_bytes(params->shape.topk) + layout.scale_bytes, LINE_BYTES);
    }
    layout.chunk_bytes = layout.header_bytes + layout.slice_bytes;
    const struct buffer_sets *sets = &params->buffer_sets;
    plan_mailbox_ring(params, &layout, sets->ring_bytes_log2 ? sets->ring_bytes : 0,
                      sets->ring_slot_count);
    plan_net_ring(params, &layout);
    return layout;
}

static uint32_t compute_slice_count_log2(uint32_t row_bytes, uint32_t max_slice_bytes) {
    return ceil_log2((row_bytes + max_slice_bytes - 1) / max_slice_bytes);
}

uint32_t compute_max_slice_count_log2(uint32_t row_bytes) {
    return compute_slice_count_log2(row_bytes, MIN_COMBINE_SLICE_BYTES);
}

static uint32_t compute_min_combine_slice_log2(const struct kernel_params *params,
                                               const struct device *device) {
    uint32_t slice_bytes = is_internode(params)
                               ? INTERNODE_SLICE_BYTES
                               : compute_combine_slice_bytes(&params->shape, device);
    if (params->buffer_sets.ring_bytes_log2)
        slice_bytes = min_u32(slice_bytes, params->buffer_sets.ring_bytes / MIN_SLOT_COUNT >>
                                               ceil_log2(get_max_chunk_rows(params)));
    /* Whole-batch rings have no slots for finer slices than the minimum. */
    if (params->options.compact_split)
        slice_bytes = min_u32(slice_bytes, max_u32(FORWARDED_RING_BYTES / MIN_SLOT_COUNT >>
                                                       ceil_log2(get_max_chunk_rows(params)),
                                                   MIN_COMBINE_SLICE_BYTES));
    return compute_slice_count_log2(params->row_bytes, slice_bytes);
}

uint32_t compute_staged_bytes(const struct kernel_params *params,
                              const struct chunk_layout *layout) {
    return layout->header_bytes + (layout->slice_bytes << params->dispatch.expansion_log2);
}

/* A chunk must fit any destination's staging buffer. The source can enlarge its own by using fewer
 * warps. */
static uint32_t compute_min_dispatch_slice_log2(const struct kernel_params *params) {
    for (uint32_t slice_count_log2 = 0;; slice_count_log2++) {
        struct chunk_layout layout = compute_chunk_layout(params, slice_count_log2);
        if (layout.chunk_bytes <= MIN_STAGING_BYTES &&
            compute_staged_bytes(params, &layout) <= 2 * MIN_STAGING_BYTES)
            return slice_count_log2;
    }
}

/* The largest slice_count_log2 up to `max_log2` at which all tokens have at most `max_slices`. */
static uint32_t fit_slice_count_log2(uint32_t token_count, uint32_t max_slices, uint32_t max_log2) {
    uint32_t slice_count_log2 = 0;
    while (slice_count_log2 < max_log2 &&
           (uint64_t)max_u32(token_count, 1) << (slice_count_log2 + 1) <= max_slices)
        slice_count_log2++;
    return slice_count_log2;
}

uint32_t compute_chunk_policy(const struct shape *shape, uint32_t sm_count, bool is_internode) {
    uint32_t warp_count = sm_count * NOMINAL_WARP_COUNT;
    bool is_small =
        shape->token_count <= (shape->by_expert ? MAX_EAGER_TOKENS_WITH_HEADERS : MAX_EAGER_TOKENS);
    /* As many slices as there are warps to receive them from every rank, or to send them. */
    uint32_t max_slices =
        is_internode ? warp_count : warp_count / (is_small ? max_u32(shape->rank_count, 2) : 2);
    /* By expert, partial sums use the mailbox anyway, so pulling the rest only adds transfers. */
    bool is_pushed =
        shape->token_count <= (shape->by_expert ? MAX_EAGER_TOKENS : MAX_PUSHED_TOKENS);
    return fit_slice_count_log2(shape->token_count, min_u32(max_slices, MAX_SMALL_BATCH_SLICES),
                                MAX_POLICY_SLICE_LOG2) |
           (is_pushed ? CHUNK_POLICY_PUSHED : 0);
}

bool is_eager_send(const struct kernel_params *params, uint32_t chunk_policy) {
    if (params->launch_kind == LAUNCH_SEND) return true;
    if (is_internode(params)) return false;
    if (params->header.op == OP_COMBINE) return chunk_policy & CHUNK_POLICY_PUSHED;
    return params->shape.token_count <=
           (params->header.path == PATH_DIRECT ? MAX_EAGER_TOKENS : MAX_EAGER_TOKENS_WITH_HEADERS);
}

/* A few rows put no pressure on the cache, and long direct calls are slower with the hint. */
static bool uses_evict_first(const struct kernel_params *params) {
    const struct shape *shape = &params->shape;
    bool is_direct =
        !shape->by_expert && params->header.path == PATH_DIRECT && !is_internode(params);
    uint64_t stored_bytes =
        (uint64_t)shape->token_count * min_u32(shape->topk, shape->rank_count) * params->row_bytes;
    bool is_short = params->header.op == OP_COMBINE ? shape->token_count <= MAX_EAGER_TOKENS
                                                    : stored_bytes <= MAX_EVICT_FIRST_BYTES;
    return shape->token_count > MAX_PUSHED_TOKENS && (!is_direct || is_short);
}

struct chunking compute_chunking(const struct kernel_params *params, uint32_t chunk_policy,
                                 const struct device *device, uint32_t sm_count) {
    bool is_combine = params->header.op == OP_COMBINE;
    /* Below these slice sizes, more slices only add chunk headers and flags. */
    uint32_t max_log2 = ceil_log2(params->row_bytes / (is_combine ? 512 : 1024));
    uint32_t min_log2 = is_combine ? compute_min_combine_slice_log2(params, device)
                                   : compute_min_dispatch_slice_log2(params);
    if (params->options.extended.quantizes_rows) {
        /* A slice is at least a group. On the network it is padded to whole lines. */
        uint32_t group_count_log2 = ceil_log2(count_groups(params->row_bytes));
        min_log2 = min_u32(min_log2, group_count_log2);
        max_log2 = is_internode(params) ? 0 : group_count_log2;
    }
    uint32_t coarsening_log2 =
        is_internode(params) && !is_combine ? INTERNODE_DISPATCH_COARSENING_LOG2 : 0;

    struct chunking chunking = {.use_evict_first = uses_evict_first(params)};
    for (uint32_t policy_log2 = 0; policy_log2 <= MAX_POLICY_SLICE_LOG2; policy_log2++)
        chunking.layouts_by_policy[policy_log2] = compute_chunk_layout(
            params, max_u32(min_log2, clip_length(coarsening_log2, max_log2, policy_log2)));
    for (uint32_t i = 0; params->options.compact_split && i <= MAX_POLICY_SLICE_LOG2; i++) {
        chunking.forwarded_layouts[i] = chunking.layouts_by_policy[i];
        plan_mailbox_ring(params, &chunking.forwarded_layouts[i], FORWARDED_RING_BYTES,
                          FORWARDED_SLOT_COUNT);
    }
    chunking.layout = chunking.layouts_by_policy[chunk_policy & CHUNK_POLICY_SLICE_MASK];
    uint32_t max_pulls = sm_count * NOMINAL_WARP_COUNT * PULLS_PER_WARP;
    if (is_combine)
        chunking.pull_layout =
            compute_chunk_layout(params, fit_slice_count_log2(params->shape.token_count, max_pulls,
                                                              chunking.layout.slice_count_log2));
    return chunking;
}
