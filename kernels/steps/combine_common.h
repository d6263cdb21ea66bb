/* The parts of combine that the intranode and internode drivers share. */
#pragma once
#include "combine_reduce.h"
#include "combine_send.h"
#include "exit.h"

DEVICE_INLINE uint32_t get_grid_thread_index(void) {
    return get_block_index() * get_thread_count() + get_thread_index();
}

DEVICE_INLINE uint32_t get_grid_thread_count(void) {
    return get_block_count() * get_thread_count();
}

/* Called by every thread. If the dispatch overflowed, the combine writes nothing else. */
DEVICE_INLINE void report_overflow(const struct warp_context *ctx,
                                   struct route_header route_header) {
    if (!route_header.overflow) return;
    if (is_first_thread() && is_last_block())
        store_relaxed_sys(&ctx->params->group.host_status->overflow, route_header.overflow);
    fill_tokens_with_nan(ctx->params, get_grid_thread_index(), get_grid_thread_count());
}

/* Called by every thread of a send launch. */
DEVICE_INLINE void save_inputs_for_finish(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    const struct combine_io *io = &params->combine;
    uint32_t first = get_grid_thread_index(), stride = get_grid_thread_count();
    uint32_t weight_count =
        ctx->options.combine.given_weights ? ctx->shape.token_count * ctx->shape.topk : 0;
    ROLLED_FOR (uint32_t i = first; i < weight_count; i += stride)
        io->saved_weights[i] = load_given_weight(params, i);
    uint64_t vector_count = get_unquantized_offset(ctx, ctx->shape.token_count, 0) / 16;
    UNROLLED_FOR (int bias = 0; bias < 2; bias++)
        ROLLED_FOR (uint64_t i = first; get_bias_address(ctx, bias, 0) && i < vector_count;
                    i += stride)
            copy_vector(io->saved_bias[bias] + 16 * i, io->bias[bias] + 16 * i);
}

/* Prepares the warp's first work item or, in a send launch, saves the inputs. Then posts the call
 * header. Returns false if the group has failed or the route table is invalid. */
DEVICE_INLINE bool begin_combine(const struct warp_context *ctx, struct token_cursor *cursor,
                                 struct route_header route_header) {
    const struct kernel_params *params = ctx->params;
    if (has_recv_phase(params))
        prepare_token_cursor(ctx, cursor, params->table.entries, &params->chunking.layout,
                             get_first_token_item(ctx));
    else
        save_inputs_for_finish(ctx);
    bool ok = warp_vote_all(!ctx->failure) && check_route_fingerprint(ctx, route_header);
    post_call_header(ctx, ok && has_send_phase(params), route_header.id);
    return ok;
}

DEVICE_INLINE void count_combine_traffic(const struct warp_context *ctx, bool is_enabled) {
    const struct route_table *table = &ctx->params->table;
    FOR_EACH_COUNTED_PEER (peer, ctx, is_enabled)
        count_traffic(ctx, peer, table->recv_summaries[peer].rank_token_count,
                      table->sent_counts[peer]);
}

/* Updates the traffic counters and completes the direct transfers. An internode combine is eager
 * on all ranks or on none, and an eager one has no direct transfers. */
DEVICE_INLINE void end_combine(struct warp_context *ctx, bool ok) {
    count_combine_traffic(ctx, ok && has_recv_phase(ctx->params));
    if (!ctx->is_internode || !ctx->eager_send) finish_direct_transfers(ctx, false, ok);
}
