/* Assignment of chunks to warps: those in other ranks' rings, and those of this rank's tokens. */
#pragma once
#include "mailbox.h"

/* warps_per_ring warps process each source rank's mailbox ring in round-robin order. With fewer
 * warps than rings, each warp processes several and stores their cursors in shared memory. A
 * forwarder's network rings, one per remote source, are scheduled in the same way. */
enum ring_kind { RING_MAILBOX, RING_NETWORK };

struct ring_scheduler {
    enum ring_kind kind;
    uint32_t first_ring, ring_warp_index;
    uint32_t active_ring_count; /* rings with chunks left */
    struct ring_cursor cursor;
};

DEVICE_INLINE uint32_t get_ring_count(const struct warp_context *ctx, enum ring_kind kind) {
    return kind == RING_MAILBOX ? ctx->shape.rank_count : ctx->params->internode.remote_src_count;
}

DEVICE_INLINE uint32_t get_warps_per_ring(const struct warp_context *ctx, enum ring_kind kind) {
    return kind == RING_MAILBOX ? ctx->params->roles.warps_per_ring
                                : ctx->params->roles.warps_per_remote_src;
}

DEVICE_INLINE bool has_multiple_rings(const struct warp_context *ctx,
                                      const struct ring_scheduler *scheduler) {
    return scheduler->kind == RING_MAILBOX ? ctx->options.schedule.multi_ring_warps
                                           : ctx->options.schedule.multi_peer_warps;
}

DEVICE_INLINE struct ring_cursor *get_ring_cursors(const struct warp_context *ctx,
                                                   const struct ring_scheduler *scheduler) {
    return scheduler->kind == RING_MAILBOX ? ctx->smem.ring_cursors : ctx->smem.remote_src_cursors;
}

DEVICE_INLINE uint32_t get_ring_stride(const struct warp_context *ctx,
                                       const struct ring_scheduler *scheduler) {
    return has_multiple_rings(ctx, scheduler)
               ? ctx->params->roles.ring_warp_count * get_block_count()
               : (uint32_t)MAX_RANKS;
}

DEVICE_INLINE struct ring_scheduler make_ring_scheduler(const struct warp_context *ctx,
                                                        enum ring_kind kind) {
    uint32_t ring_count_reciprocal = kind == RING_MAILBOX
                                         ? ctx->shape.rank_count_reciprocal
                                         : ctx->params->internode.remote_src_reciprocal;
    /* Index 0 of each ring goes to the last warps of all blocks; no block serves only one ring. */
    uint32_t index = get_reverse_warp_index(ctx) * get_block_count() + get_block_index(),
             ring_warp_index = divide_by_reciprocal(index, ring_count_reciprocal);
    uint32_t ring = index + ring_warp_index -
                    divide_by_reciprocal(index + ring_warp_index, ring_count_reciprocal) *
                        get_ring_count(ctx, kind);
    struct ring_scheduler scheduler = {kind, ring, ring_warp_index, 0, {}};
    if (ring_warp_index >= get_warps_per_ring(ctx, kind) ||
        get_reverse_warp_index(ctx) >= ctx->params->roles.ring_warp_count)
        scheduler.first_ring = MAX_RANKS; /* this warp has no ring */
    return scheduler;
}

#define FOR_EACH_RING(ring, ctx, scheduler)                    \
    ROLLED_FOR (uint32_t ring = (scheduler)->first_ring;       \
                ring < get_ring_count(ctx, (scheduler)->kind); \
                ring += get_ring_stride(ctx, scheduler))

DEVICE_INLINE const struct chunk_layout *get_chunk_layout(const struct warp_context *ctx,
                                                          uint32_t policy) {
    const struct chunking *chunking = &ctx->params->chunking;
    return (is_compact_split(ctx) && policy & CHUNK_POLICY_FORWARDED
                ? chunking->forwarded_layouts
                : chunking->layouts_by_policy) +
           (policy & CHUNK_POLICY_SLICE_MASK);
}

/* Returns the chunk policy of a source's ring on this node, given the source's own. */
DEVICE_INLINE uint32_t get_ring_policy(const struct warp_context *ctx, uint32_t src_rank,
                                       uint32_t policy) {
    bool is_forwarded = is_compact_split(ctx) && get_rank_location(ctx, src_rank).served_src_index;
    return is_forwarded ? policy | CHUNK_POLICY_FORWARDED : policy;
}

DEVICE_INLINE void save_ring_cursor(const struct warp_context *ctx,
                                    const struct ring_scheduler *scheduler) {
    sync_warp();
    if (get_lane_index() == 0)
        get_ring_cursors(ctx, scheduler)[scheduler->cursor.src_rank] = scheduler->cursor;
    sync_warp();
}

DEVICE_INLINE void init_ring_cursor(const struct warp_context *ctx,
                                    struct ring_scheduler *scheduler, uint32_t ring,
                                    struct recv_summary summary, uint32_t chunk_count,
                                    uint32_t range_log2) {
    struct ring_cursor cursor = {ring,
                                 summary.first_index,
                                 summary.chunk_policy,
                                 scheduler->ring_warp_index << range_log2,
                                 chunk_count,
                                 range_log2,
                                 {0},
                                 0};
    scheduler->cursor = cursor;
    scheduler->active_ring_count += cursor.next < cursor.end;
    if (has_multiple_rings(ctx, scheduler)) save_ring_cursor(ctx, scheduler);
}

/* Switches to the next ring that has chunks left; active_ring_count must be nonzero. */
DEVICE_INLINE void select_next_ring(const struct warp_context *ctx,
                                    struct ring_scheduler *scheduler) {
    if (!has_multiple_rings(ctx, scheduler)) return;
    save_ring_cursor(ctx, scheduler);
    do {
        uint32_t ring = scheduler->cursor.src_rank + get_ring_stride(ctx, scheduler);
        scheduler->cursor = get_ring_cursors(
            ctx,
            scheduler)[ring < get_ring_count(ctx, scheduler->kind) ? ring : scheduler->first_ring];
    } while (scheduler->cursor.next >= scheduler->cursor.end);
}

DEVICE_INLINE int advance_ring_cursor(const struct warp_context *ctx,
                                      struct ring_scheduler *scheduler) {
    scheduler->cursor.next += get_warps_per_ring(ctx, scheduler->kind)
                              << scheduler->cursor.range_log2;
    scheduler->active_ring_count -= scheduler->cursor.next >= scheduler->cursor.end;
    return PROGRESS_MADE;
}

/* A warp's position in this rank's tokens. Token warps take work items in round-robin order. */
struct token_cursor {
    uint32_t item, end; /* token << slice_count_log2 | slice */
    struct packed_entry entries[OPERANDS_PER_LANE];
    uint32_t node_token_indices[OPERANDS_PER_LANE]; /* internode only */
};

DEVICE_INLINE bool is_token_warp(const struct warp_context *ctx) {
    return ctx->warp_index < ctx->params->roles.token_warp_count;
}

DEVICE_INLINE uint32_t get_first_token_item(const struct warp_context *ctx) {
    return is_token_warp(ctx) ? get_first_item(ctx) : INT32_MAX;
}

DEVICE_INLINE uint32_t get_next_token_item(const struct warp_context *ctx,
                                           const struct token_cursor *cursor) {
    return cursor->item + ctx->params->roles.token_warp_count * get_block_count();
}

DEVICE_INLINE bool is_cursor_done(const struct token_cursor *cursor) {
    return cursor->item >= cursor->end;
}

/* Loads the item's entries, unless `entries` is null, ahead of their use. */
DEVICE_INLINE void prepare_token_cursor(const struct warp_context *ctx, struct token_cursor *cursor,
                                        const struct packed_entry *entries,
                                        const struct chunk_layout *layout, uint32_t item) {
    cursor->item = item;
    cursor->end = ctx->shape.token_count << layout->slice_count_log2;
    FOR_EACH_OPERAND (k, is_cursor_done(cursor) || !entries ? 0 : ctx->shape.topk) {
        uint32_t entry_index = (item >> layout->slice_count_log2) * ctx->shape.topk + k;
        cursor->entries[LANE_OPERAND(k)] = entries[entry_index];
        if (ctx->is_internode)
            cursor->node_token_indices[LANE_OPERAND(k)] =
                ctx->params->internode.table.node_token_indices[entry_index];
    }
}
