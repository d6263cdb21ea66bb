/* Dispatch's chunks as in-band transfers. They are those of a mailbox ring, and each source has an
 * equal part of the in-band buffer, which holds all that it sends. */
#pragma once
#include "dispatch_recv.h"
#include "dispatch_send.h"
#include "in_band.h"

DEVICE_INLINE uint32_t get_in_band_chunk_offset(const struct kernel_params *params,
                                                uint32_t src_rank,
                                                const struct chunk_layout *layout, uint32_t chunk) {
    return src_rank * params->buffer_sets.in_band_src_bytes + chunk * layout->chunk_bytes;
}

/* Sends all of the warp's work items. It never waits for a peer. */
DEVICE_INLINE void send_in_band_chunks(struct warp_context *ctx, struct sender *sender) {
    const struct kernel_params *params = ctx->params;
    const struct chunk_layout *layout = &params->chunking.layout;
    for (; !is_cursor_done(&sender->cursor); finish_item(ctx, sender)) {
        uint32_t slice = get_slice_index(layout, sender->cursor.item), dst_mask = 0,
                 dst_ranks[OPERANDS_PER_LANE] = {}, offsets[OPERANDS_PER_LANE] = {};
        FOR_EACH_OPERAND (k, ctx->shape.topk) {
            struct topk_entry entry = unpack_entry(sender->cursor.entries[LANE_OPERAND(k)]);
            dst_mask |= (uint32_t)(entry.rank_entry_count != 0) << k;
            dst_ranks[LANE_OPERAND(k)] = entry.dst_rank;
            offsets[LANE_OPERAND(k)] = get_in_band_chunk_offset(
                params, params->group.rank, layout,
                entry.rank_token_index << layout->slice_count_log2 | slice);
        }
        dst_mask = warp_reduce_or(dst_mask);
        stage_chunk(ctx, sender);
        uint32_t byte_count = layout->header_bytes + get_payload_bytes(params, layout, slice);
        FOR_EACH_BATCH (offset, byte_count) {
            struct send_batch batch;
            load_send_batch(&batch, ctx->staging.data + offset, byte_count - offset);
            FOR_EACH_BIT (k, dst_mask)
                send_batch(&batch, get_in_band_buffer(ctx, get_operand_value(dst_ranks, k)),
                           get_operand_value(offsets, k) + offset);
        }
    }
}

/* Whether any source's header has in_band_policy set, if is_in_band, or clear otherwise. */
DEVICE_INLINE bool has_src_of_protocol(const struct warp_context *ctx, bool is_in_band) {
    bool has_none = true;
    FOR_EACH_LANE (src_rank, ctx->shape.rank_count)
        has_none = has_none && (ctx->smem.headers[src_rank].in_band_policy != 0) != is_in_band;
    return !warp_vote_all(has_none);
}

/* Called by every warp once the row offsets are known. After an overflow the chunks are received
 * but not unpacked. Returns false if the group has failed. */
DEVICE_INLINE bool receive_in_band_chunks(struct warp_context *ctx, bool has_capacity) {
    FOR_EACH_SRC_TASK (task_index, ctx) {
        struct src_task task = get_src_task(ctx, task_index);
        uint32_t policy = ctx->smem.headers[task.src_rank].in_band_policy;
        const struct chunk_layout *layout = get_chunk_layout(ctx, policy);
        struct recv_summary summary = get_recv_summary(ctx, task.src_rank);
        uint32_t chunk_count = policy ? summary.rank_token_count << layout->slice_count_log2 : 0;
        ROLLED_FOR (uint32_t index = task.first_index; index < chunk_count;
                    index += task.index_stride) {
            struct recv_chunk chunk = make_recv_chunk(ctx, layout, task.src_rank,
                                                      summary.first_index, index, chunk_count);
            staging_reclaim(&ctx->staging);
            if (!receive_bytes(ctx, ctx->staging.data,
                               get_in_band_chunk_offset(ctx->params, task.src_rank, layout, index),
                               layout->header_bytes + chunk.byte_count, task.src_rank))
                return false;
            staging_fence_writes(&ctx->staging);
            if (has_capacity) unpack_chunk(ctx, &chunk);
        }
    }
    return true;
}
