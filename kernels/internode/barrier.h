/* Internode ferryBarrier: an exchange of call headers, notify messages and count records. */
#pragma once
#include "notify.h"

DEVICE_INLINE void run_barrier_internode(struct warp_context *ctx) {
    post_call_header(ctx, true, 0);
    if (block_vote_all(!ctx->failure)) {
        send_notifies_and_counts(ctx, 0);
        if (wait_for_count_records(ctx, 0)) launch_dependents();
    }
}
