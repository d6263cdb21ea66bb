/* A warp's state in a call: its indices, its addresses in the current buffer set, and its epoch. */
#pragma once
#include "smem.h"

struct warp_context {
    const struct kernel_params *params;
    struct shape shape; /* a copy, so that a kernel can make by_expert a constant */
    struct kernel_options options;
    bool eager_send;
    bool has_further_call; /* the launch continues with a call that peers may not have begun */
    bool is_internode;     /* the group has a topology table; a constant of the kernel */
    bool is_elastic;       /* a constant of the kernel too */
    uint32_t warp_index;   /* in the block */
    struct smem smem;
    struct staging_buffer staging;
    struct epoch_state epoch_state;
    uint32_t epoch;
    uint64_t buffer_set_offset; /* in any rank's region */
    char *self_buffer_set;
    uint64_t failure; /* as this lane loaded it on entry */
};

/* Block-wide loops start from the last thread, or skipped_warp_count warps before it, because small
 * batches use the first warps to move rows. */
#define FOR_EACH_THREAD(i, n) FOR_EACH_THREAD_AFTER (i, n, 0)
#define FOR_EACH_THREAD_AFTER(i, n, skipped_warp_count)                             \
    ROLLED_FOR (uint32_t i = get_reverse_thread_index(skipped_warp_count); i < (n); \
                i += get_thread_count())

DEVICE_INLINE uint32_t get_reverse_thread_index(uint32_t skipped_warp_count) {
    uint32_t shifted = get_thread_index() + skipped_warp_count * LANES;
    return (shifted < get_thread_count() ? get_thread_count() : 2 * get_thread_count()) - 1 -
           shifted;
}

DEVICE_INLINE uint32_t get_reverse_warp_index(const struct warp_context *ctx) {
    return ctx->params->roles.warp_count - 1 - ctx->warp_index;
}

/* The control warp posts the call header and advances the epoch. It is the warp least likely to
 * count or send. */
DEVICE_INLINE bool is_control_warp(const struct warp_context *ctx) {
    return ctx->warp_index == ctx->params->roles.warp_count / 2;
}

DEVICE_INLINE bool is_first_thread(void) {
    return get_thread_index() == 0;
}

/* The last block does the once-per-launch work; small batches assign it the fewest work items. */
DEVICE_INLINE bool is_last_block(void) {
    return get_block_index() == get_block_count() - 1;
}

/* An unsplit launch has both phases. A split call has one launch for each. */
DEVICE_INLINE bool has_send_phase(const struct kernel_params *params) {
    return params->launch_kind != LAUNCH_FINISH;
}

DEVICE_INLINE bool has_recv_phase(const struct kernel_params *params) {
    return params->launch_kind != LAUNCH_SEND;
}

/* Consecutive work items go to different blocks, so that a few items spread over all SMs. */
DEVICE_INLINE uint32_t get_first_item(const struct warp_context *ctx) {
    return ctx->warp_index * get_block_count() + get_block_index();
}

DEVICE_INLINE uint32_t get_item_stride(const struct warp_context *ctx) {
    return ctx->params->roles.warp_count * get_block_count();
}

DEVICE_INLINE struct control_block *get_control(const struct kernel_params *params,
                                                uint32_t local_rank) {
    return (struct control_block *)params->group.regions[local_rank];
}

DEVICE_INLINE struct peer_counters *get_peer_traffic(const struct kernel_params *params,
                                                     uint32_t rank) {
    return &get_control(params, params->group.local_rank)->counters[rank];
}

DEVICE_INLINE char *get_buffer_set(const struct warp_context *ctx, uint32_t local_rank) {
    return ctx->params->group.regions[local_rank] + ctx->buffer_set_offset;
}

DEVICE_INLINE struct peer_control_block *get_control_at_peer(const struct warp_context *ctx,
                                                             uint32_t local_rank) {
    return (struct peer_control_block *)get_buffer_set(ctx, local_rank) +
           ctx->params->group.local_rank;
}

DEVICE_INLINE struct peer_control_block *get_control_from_peer(const struct warp_context *ctx,
                                                               uint32_t local_rank) {
    return (struct peer_control_block *)ctx->self_buffer_set + local_rank;
}

/* Called by every thread of the launch, with the constants of ctx->shape and ctx->staging set. No
 * statement here waits for a load, so that the call's first loads overlap these. */
DEVICE_INLINE void init_warp_context(struct warp_context *ctx, const struct kernel_params *params,
                                     char *smem_base) {
    ctx->params = params;
    ctx->warp_index = get_warp_index();
    ctx->smem = map_smem(smem_base, params);
    staging_init(&ctx->staging, ctx->warp_index,
                 ctx->smem.staging_buffers + ctx->warp_index * params->smem.staging_bytes,
                 params->smem.staging_bytes);
    const struct control_block *control = get_control(params, params->group.local_rank);
    FOR_EACH_THREAD (i, params->smem.zeroed_bytes / 16)
        clear_vector((char *)ctx->smem.histogram + 16 * i);
    FOR_EACH_THREAD (i, ctx->is_internode ? params->internode.topology_table_bytes / 16 : 0)
        copy_vector((char *)ctx->smem.net_peers + 16 * i,
                    params->internode.topology_table + 16 * i);
    if (!params->low_latency.overlaps_router) wait_for_prior_grid();
    uint64_t packed_state =
        load_relaxed_sys(&control->epoch_states[params->launch_kind][get_block_index()]);
    ctx->failure = params->exit.known_failure;
    if (!ctx->failure) ctx->failure = load_relaxed_sys(&control->failure);
    sync_block(); /* all threads have loaded the epoch state, so it may be advanced */
    ctx->epoch_state = unpack_epoch_state(packed_state);
    ctx->epoch = compute_epoch(ctx->epoch_state.call_count);
    ctx->buffer_set_offset =
        params->buffer_sets.offset + ctx->epoch_state.buffer_set * params->buffer_sets.stride;
    ctx->self_buffer_set = params->group.regions[params->group.local_rank] + ctx->buffer_set_offset;
}

/* Every WRAP_INTERVAL wraps, clears the stale flags in one batch of this buffer set. A full scan of
 * the largest set takes far fewer calls than there are epochs, so a stale flag is cleared before
 * its epoch is reused. */
DEVICE_INLINE void clear_stale_flags(const struct warp_context *ctx) {
    enum { WRAP_INTERVAL = 256, FLAG_BATCH_SIZE = 4096 };
    if (ctx->epoch_state.wrap_count % WRAP_INTERVAL || get_block_index()) return;
    uint64_t *flags = (uint64_t *)ctx->self_buffer_set;
    uint32_t flag_count = (uint32_t)(ctx->params->buffer_sets.weights / sizeof *flags);
    uint32_t first = ctx->epoch_state.wrap_count / WRAP_INTERVAL %
                     ((flag_count + FLAG_BATCH_SIZE - 1) / FLAG_BATCH_SIZE) * FLAG_BATCH_SIZE;
    FOR_EACH_THREAD (i, min_u32(FLAG_BATCH_SIZE, flag_count - first)) {
        uint64_t flag = load_relaxed_sys(&flags[first + i]);
        if (is_stale_flag(flag, ctx->epoch)) compare_and_swap(&flags[first + i], flag, 0);
    }
}

/* Called once by the control warp of each block. */
DEVICE_INLINE void advance_epoch(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    struct epoch_state next = ctx->epoch_state;
    next.call_count++;
    if (++next.buffer_set == params->buffer_sets.count) next.buffer_set = 0, next.wrap_count++;
    uint64_t *copies =
        get_control(params, params->group.local_rank)->epoch_states[params->launch_kind];
    /* The last block also updates the copies of blocks that this launch does not have. */
    FOR_EACH_LANE (i, is_last_block() ? MAX_BLOCKS - get_block_index() : 1)
        store_relaxed_sys(&copies[get_block_index() + i], pack_epoch_state(next));
}
