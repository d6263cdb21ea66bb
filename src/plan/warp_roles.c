/* See warp_roles.h. docs/performance.md has the measurements behind the ratios. */
#include "warp_roles.h"

#include "defaults.h"

/* The slices of this rank's tokens that each block processes. */
static uint32_t get_block_item_count(const struct kernel_params *params) {
    uint32_t block_count = params->header.block_count;
    return ((params->shape.token_count << params->chunking.layout.slice_count_log2) + block_count -
            1) /
           block_count;
}

/* With few sending warps, early tokens complete early, and their destinations can receive them
 * meanwhile. In a long call those warps only send, since receiving would make them the bottleneck.
 */
static struct warp_roles compute_dispatch_roles(const struct kernel_params *params,
                                                uint32_t warp_count) {
    const struct call_header *header = &params->header;
    uint32_t item_count = get_block_item_count(params);
    bool is_staggered =
        header->op == OP_DISPATCH && !header->eager_send && header->path != PATH_DIRECT;
    uint32_t token_warp_count =
        is_staggered ? compute_send_warp_count(&params->shape, warp_count) : warp_count;
    bool is_specialised = item_count > warp_count && token_warp_count < warp_count;
    bool exempts_senders = header->eager_send && item_count <= warp_count / 2;
    return (struct warp_roles){
        .token_warp_count = token_warp_count,
        .ring_warp_count = is_specialised ? warp_count - token_warp_count : warp_count,
        .notify_warp_count = exempts_senders ? warp_count - item_count : warp_count,
    };
}

static bool may_send_combine_rows(const struct kernel_params *params) {
    return params->header.op == OP_COMBINE &&
           (params->shape.by_expert || params->header.path != PATH_DIRECT);
}

/* While there is plenty of both kinds of work, some warps only reduce: that frees slots, and should
 * not have to wait for a fence. */
static bool is_combine_specialised(const struct kernel_params *params, uint32_t warp_count) {
    return !is_internode(params) && may_send_combine_rows(params) && !params->header.eager_send &&
           get_block_item_count(params) > warp_count && warp_count > 1;
}

static bool uses_work_stealing(const struct kernel_params *params, uint32_t warp_count) {
    enum { MIN_ITEMS_PER_WARP = 8 };
    return is_combine_specialised(params, warp_count) &&
           get_block_item_count(params) > MIN_ITEMS_PER_WARP * warp_count;
}

static struct warp_roles compute_combine_roles(const struct kernel_params *params,
                                               uint32_t warp_count) {
    enum { WORDS_PER_NOTIFY_WARP = 128 };
    const struct shape *shape = &params->shape;
    uint32_t word_count = shape->rank_count * HEADER_WORDS + get_bucket_count(shape);
    bool is_specialised = is_combine_specialised(params, warp_count);
    uint32_t token_warp_divisor = uses_work_stealing(params, warp_count) ? 4
                                  : shape->by_expert                     ? 3
                                                                         : 2;
    struct warp_roles roles = {
        .token_warp_count =
            is_specialised ? max_u32(warp_count / token_warp_divisor, 1) : warp_count,
        .ring_warp_count = warp_count,
        .sends_before_headers =
            params->header.eager_send || (may_send_combine_rows(params) && !is_specialised),
    };
    uint32_t busy_warp_count = min_u32(get_block_item_count(params), roles.token_warp_count);
    roles.notify_warp_count =
        min_u32(max_u32(busy_warp_count, 1 + word_count / WORDS_PER_NOTIFY_WARP), warp_count);
    if (is_specialised)
        roles.ring_warp_count -= roles.token_warp_count;
    else if (roles.notify_warp_count <= warp_count / 4)
        roles.ring_warp_count -= roles.notify_warp_count;
    return roles;
}

/* Network streams are sent in order, so a warp that is busy with another task blocks the rest. In a
 * long combine, where tasks take longest, half of the warps reduce, the control warp resends token
 * metadata, and the others serve rings. */
static struct warp_roles compute_internode_roles(const struct kernel_params *params,
                                                 uint32_t warp_count) {
    bool is_specialised = params->header.op == OP_COMBINE && !params->header.eager_send &&
                          get_block_item_count(params) > warp_count && warp_count > 2;
    return (struct warp_roles){
        .token_warp_count = is_specialised ? warp_count / 2 : warp_count,
        .ring_warp_count = is_specialised ? warp_count - warp_count / 2 - 1 : warp_count,
        .notify_warp_count = warp_count,
    };
}

struct warp_roles compute_warp_roles(const struct kernel_params *params, uint32_t warp_count) {
    struct warp_roles roles = is_internode(params) ? compute_internode_roles(params, warp_count)
                              : params->header.op == OP_COMBINE
                                  ? compute_combine_roles(params, warp_count)
                                  : compute_dispatch_roles(params, warp_count);
    uint32_t grid_ring_warp_count = params->header.block_count * roles.ring_warp_count;
    uint32_t remote_src_count = params->internode.remote_src_count;
    roles.warp_count = warp_count;
    roles.warps_per_ring = max_u32(grid_ring_warp_count / params->shape.rank_count, 1);
    roles.warps_per_ring_reciprocal = compute_reciprocal(roles.warps_per_ring);
    roles.warps_per_remote_src =
        compute_warps_per_remote_src(grid_ring_warp_count, remote_src_count);
    /* About what memory delivers while the headers are in flight. */
    roles.prefetch_bytes = get_block_item_count(params) > warp_count ? 4096 : 2048;
    return roles;
}

/* Batches pay off for short rows, if each warp sends several and a ring holds one of each warp. */
static bool uses_batched_send(const struct kernel_params *params, uint32_t warps_per_ring) {
    enum { MIN_BATCHES_PER_WARP = 8, MIN_BATCHES_PER_RING = 4 };
    uint32_t slice_count_log2 = params->chunking.layout.slice_count_log2;
    return may_send_combine_rows(params) && !params->header.eager_send && !is_internode(params) &&
           !params->options.extended.waits_for_rows && slice_count_log2 < SEND_BATCH_LOG2 &&
           params->shape.token_count << slice_count_log2 >= MIN_BATCHES_PER_WARP * warps_per_ring
                                                                << SEND_BATCH_LOG2 &&
           params->chunking.layouts_by_policy[0].slot_mask >=
               (max_u32(warps_per_ring, MIN_BATCHES_PER_RING) << SEND_BATCH_LOG2) - 1;
}

struct schedule compute_schedule(const struct kernel_params *params, const struct warp_roles *roles,
                                 const struct histogram_plan *histogram) {
    uint32_t grid_ring_warp_count = params->header.block_count * roles->ring_warp_count;
    return (struct schedule){
        .tiled = histogram->tile_count,
        .multi_ring_warps = grid_ring_warp_count < params->shape.rank_count,
        .multi_peer_warps = grid_ring_warp_count < params->internode.remote_src_count,
        .work_stealing = uses_work_stealing(params, roles->warp_count),
        .batched_send = uses_batched_send(params, roles->warps_per_ring),
    };
}
