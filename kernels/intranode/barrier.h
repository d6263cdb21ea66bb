/* Intranode ferryBarrier: an exchange of call headers. */
#pragma once
#include "kernels/steps/exit.h"

DEVICE_INLINE void run_barrier(struct warp_context *ctx) {
    post_call_header(ctx, true, 0);
    wait_for_headers(ctx, 0, !ctx->failure);
}
