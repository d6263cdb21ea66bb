/* A combine's readiness counters: it sends a rank token once the kernel that produces its rows,
 * which may still be running, has released them.
 *
 * Rows become ready by expert, and a ring is ordered by token. So a warp looks at its next
 * READY_WINDOW ranges of chunks, and sends the first that is ready. It passes its lowest unsent
 * range only for slots that need no credit, so that range is still the one that a ring waits for
 * (mailbox.h). */
#pragma once
#include "scheduler.h"

enum { READY_WINDOW = FERRY_MAX_TOPK }; /* one for each operand, and each bit of sent_range_mask */

DEVICE_INLINE bool is_row_ready(const struct warp_context *ctx, uint32_t row) {
    const struct ready_counters *ready = &ctx->params->combine.ready;
    uint32_t segment = ctx->shape.strided ? row / ctx->shape.capacity : 0,
             block = (row - segment * ctx->shape.capacity) / ready->block_rows;
    return load_counter_acquire_sys(&ready->counters[segment * ready->segment_stride + block]) >=
           ready->value;
}

/* recv_index is the row if by rank, and the receive record if by expert. */
DEVICE_INLINE bool is_rank_token_ready(const struct warp_context *ctx, uint32_t recv_index) {
    if (!ctx->shape.by_expert) return is_row_ready(ctx, recv_index);
    const struct recv_entry *record = get_recv_record(&ctx->params->table, &ctx->shape, recv_index);
    ROLLED_FOR (uint32_t k = 0; k < ctx->shape.topk; k++)
        if (record[1 + k].row >= 0 && !is_row_ready(ctx, record[1 + k].row)) return false;
    return true;
}

/* Returns the first chunk of the warp's range `index`, counted from its lowest unsent one. */
DEVICE_INLINE uint32_t get_window_chunk(const struct warp_context *ctx,
                                        const struct ring_cursor *cursor, uint32_t index) {
    return cursor->next + (index * get_warps_per_ring(ctx, RING_MAILBOX) << cursor->range_log2);
}

/* Returns a bit for each range of the window that may be sent. Every lane may then read its rows.
 */
DEVICE_INLINE uint32_t find_ready_ranges(const struct warp_context *ctx,
                                         const struct ring_cursor *cursor) {
    const struct chunk_layout *layout = get_chunk_layout(ctx, cursor->chunk_policy);
    uint32_t ready_mask = 0;
    FOR_EACH_OPERAND (index, READY_WINDOW) {
        uint32_t chunk = get_window_chunk(ctx, cursor, index);
        if (chunk < cursor->end && !(cursor->sent_range_mask >> index & 1) &&
            (!index || chunk <= layout->slot_mask) &&
            is_rank_token_ready(ctx, cursor->first_index + (chunk >> layout->slice_count_log2)))
            ready_mask |= 1u << index;
    }
    sync_warp();
    return warp_reduce_or(ready_mask);
}

DEVICE_INLINE int complete_window_range(const struct warp_context *ctx,
                                        struct ring_scheduler *scheduler, uint32_t index) {
    uint32_t *sent_mask = &scheduler->cursor.sent_range_mask;
    for (*sent_mask |= 1u << index; *sent_mask & 1; *sent_mask >>= 1)
        advance_ring_cursor(ctx, scheduler);
    return PROGRESS_MADE;
}
