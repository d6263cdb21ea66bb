/* The parts of dispatch that the intranode and internode drivers share. */
#pragma once
#include "dispatch_recv.h"
#include "dispatch_send.h"
#include "exit.h"

/* Posts the call header, if the launch has a send phase. Returns the header of a cached route. */
DEVICE_INLINE struct route_header begin_dispatch(const struct warp_context *ctx) {
    bool has_send = has_send_phase(ctx->params);
    struct route_header route_header = {};
    if (ctx->options.dispatch.cached_route) route_header = *ctx->params->table.header;
    /* The first indices are loaded before any rows, or they would queue behind them. */
    if (has_send && !ctx->options.dispatch.cached_route)
        count_pass_entries(ctx, get_first_pass(ctx), ctx->shape.by_expert);
    post_call_header(ctx, has_send, route_header.id);
    return route_header;
}

/* The whole block completes the histogram and posts it. Returns false if the group has failed. */
DEVICE_INLINE bool build_histogram(struct warp_context *ctx, struct sender *sender,
                                   struct route_header route_header) {
    preload_first_item(ctx, sender);
    return ctx->options.dispatch.cached_route ? post_cached_histogram(ctx, route_header)
           : ctx->options.schedule.tiled      ? finish_tiled_histogram(ctx)
                                              : finish_untiled_histogram(ctx);
}

DEVICE_INLINE void record_route_header(const struct warp_context *ctx, uint64_t overflow) {
    const struct kernel_params *params = ctx->params;
    struct route_header route_header = {params->route_fingerprint,
                                        ctx->epoch << 1 | (params->launch_kind == LAUNCH_FINISH),
                                        overflow};
    if (overflow) store_relaxed_sys(&params->group.host_status->overflow, overflow);
    if (!ctx->options.dispatch.cached_route) *params->table.header = route_header;
}

/* Clears the rows that received no token, and completes the direct transfers. Call only if the
 * segments fit the capacity. */
DEVICE_INLINE bool complete_dispatch_outputs(struct warp_context *ctx, bool ok) {
    clear_padding(ctx);
    clear_rows_outside_segments(ctx);
    return finish_direct_transfers(ctx, true, ok);
}
