/* Dispatch with the low-latency protocol, by a source that has few tokens.
 *
 *  1. The rank posts its call header and counts, as in intranode/dispatch.h.
 *  2. It sends its chunks in-band at once (steps/in_band.h). Headers, counts and chunks all cross
 *     the link in the same one-way transfer, with no fence.
 *  3. It waits for all headers and counts, and computes the row offsets.
 *  4. It receives the chunks of every source that sent in-band.
 *  5. It receives from any other sources with the Simple protocol.
 *
 * Each source selects its own protocol and names it in its header, and the kernels of both
 * protocols receive both. Ranks therefore need no common bound on their token counts. The send
 * launch of a split call runs steps 1 and 2. */
#pragma once
#include "kernels/intranode/dispatch.h"

/* Step 5. */
DEVICE_INLINE bool receive_ring_chunks(struct warp_context *ctx) {
    staging_enable_bulk_copies(&ctx->staging);
    struct sender finished_sender = {};
    return run_dispatch_loop(ctx, &finished_sender);
}

/* The router lets this kernel start only once all earlier work is complete (router/router.cu), so
 * everything but its outputs can be read before the wait. */
DEVICE_INLINE void quantize_during_router(struct warp_context *ctx, struct sender *sender) {
    sender->is_quantized = sender->is_preloaded;
    if (sender->is_preloaded) quantize_loaded_item(ctx, get_first_token_item(ctx));
    wait_for_prior_grid();
}

DEVICE_INLINE void run_low_latency_dispatch(struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    /* These hold in every such launch, and remove their branches from the kernel. */
    ctx->eager_send = true;
    ctx->options.dispatch.cached_route = ctx->options.dispatch.applies_weights = false;
    ctx->options.schedule.tiled = false;

    /* So few rows delay no other load, and their own load then waits for none. */
    struct sender sender = {};
    if (has_send_phase(params)) preload_first_item(ctx, &sender);
    if (params->low_latency.overlaps_router) quantize_during_router(ctx, &sender);
    /* A send launch ends whatever its peers do, so the next kernel cannot block them. */
    if (!has_recv_phase(params)) launch_dependents();
    begin_dispatch(ctx);
    bool ok;
    if (has_send_phase(params)) {
        ok = finish_untiled_histogram(ctx);
        if (ok) prepare_sender(ctx, &sender, get_first_token_item(ctx));
        send_in_band_chunks(ctx, &sender);
    } else {
        ok = block_vote_all(!ctx->failure);
    }
    if (!ok || !has_recv_phase(params)) return;

    enum offsets_status status = begin_recv_phase(ctx, 0);
    if (status == OFFSETS_FAILED) return;
    ok = receive_in_band_chunks(ctx, status == OFFSETS_VALID);
    if (status != OFFSETS_VALID) return;
    if (__builtin_expect(ok && has_src_of_protocol(ctx, false), false))
        ok = receive_ring_chunks(ctx);
    end_recv_phase(ctx, ok);
}
