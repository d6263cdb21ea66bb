/* The start and the end of a pass of an elastic group's launch: steps 4 and 5 of common/elastic.h.
 * `frozen` and `recovery` are the launch's arguments, and `params` is the copy of one for the
 * current view. */
#pragma once
#include "gate.h"
#include "kernels/steps/row_offsets.h"
#include "split.h"

DEVICE_INLINE void apply_view_to_internode(struct internode_params *internode,
                                           const struct internode_params *view) {
    internode->topology_table_bytes = view->topology_table_bytes;
    internode->node = view->node;
    internode->first_rank_index = view->first_rank_index;
    internode->net_peer_count = view->net_peer_count;
    internode->remote_src_count = view->remote_src_count;
    internode->remote_src_reciprocal = view->remote_src_reciprocal;
    internode->recv_buffers = view->recv_buffers;
    internode->packed_buffers = view->packed_buffers;
    internode->signals = view->signals;
    internode->proxy_fifo = view->proxy_fifo;
    internode->proxy_fifo_mask = view->proxy_fifo_mask;
}

DEVICE_INLINE void apply_view(struct kernel_params *params, const struct elastic_view *view) {
    params->route_fingerprint += (uint32_t)view->version;
    params->group.local_rank = view->local_rank;
    params->group.local_rank_count = view->local_rank_count;
    apply_view_to_internode(&params->internode, &view->internode);
    set_topology_table_offsets(&params->smem, view->internode.net_peer_count,
                               params->shape.rank_count);
    uint32_t grid_ring_warp_count = params->header.block_count * params->roles.ring_warp_count,
             remote_src_count = view->internode.remote_src_count;
    params->roles.warps_per_remote_src =
        compute_warps_per_remote_src(grid_ring_warp_count, remote_src_count);
    params->options.schedule.multi_peer_warps = grid_ring_warp_count < remote_src_count;

    uint32_t max_tokens = params->buffer_sets.max_tokens;
    bool is_split = params->launch_kind == LAUNCH_SEND || params->launch_kind == LAUNCH_FINISH;
    params->buffer_sets = *(is_split                              ? &view->split
                            : params->launch_kind == LAUNCH_LOCAL ? &view->local
                                                                  : &view->unsplit);
    params->buffer_sets.max_tokens = max_tokens;
    if (is_split && params->header.op == OP_COMBINE)
        params->buffer_sets.ring_bytes = view->split_combine_ring_bytes;
}

DEVICE_INLINE void copy_params(struct kernel_params *dst_params,
                               const struct kernel_params *src_params) {
    FOR_EACH_THREAD (i, sizeof *dst_params / sizeof(uint64_t))
        memcpy((uint64_t *)dst_params + i, (const uint64_t *)src_params + i, sizeof(uint64_t));
}

/* Step 4, for the whole block. A discarded launch has a known failure, and accesses only the
 * private region. */
DEVICE_INLINE enum pass_kind begin_pass(struct kernel_params *params,
                                        const struct kernel_params *frozen,
                                        const struct kernel_params *recovery) {
    const struct elastic_state *state = frozen->elastic.state;
    copy_params(params, frozen);
    wait_for_prior_grid();
    enum pass_kind pass_kind = (enum pass_kind)state->pass_kind;
    if (pass_kind == PASS_RESEND || pass_kind == PASS_REPAIR) copy_params(params, recovery);
    sync_block();
    bool is_discarded = pass_kind == PASS_DISCARD;
    FOR_EACH_THREAD (local_rank, is_discarded ? 0 : state->view.local_rank_count)
        params->group.regions[local_rank] = state->view.regions[local_rank];
    if (is_first_thread()) {
        params->exit = frozen->exit;
        params->exit.counts_completion = false;
        params->exit.known_failure = is_discarded;
        if (params->header.op == OP_DISPATCH) { /* see commit_dispatch */
            params->dispatch.totals = nullptr;
            params->dispatch.totals_int32 = nullptr;
        }
        if (is_discarded)
            params->buffer_sets = state->view.local;
        else
            apply_view(params, &state->view);
    }
    sync_block();
    return pass_kind;
}

/* For one block, after a pass that has succeeded. Only that pass may add to the totals. */
DEVICE_INLINE void commit_dispatch(const struct warp_context *ctx,
                                   const struct kernel_params *frozen) {
    const struct kernel_params *params = ctx->params;
    if (frozen->header.op != OP_DISPATCH || !has_recv_phase(frozen)) return;
    if (!ctx->options.dispatch.cached_route) save_counts(ctx);
    struct dispatch_io io = {};
    io.totals = frozen->dispatch.totals, io.totals_int32 = frozen->dispatch.totals_int32;
    if (!(io.totals || io.totals_int32) || params->table.header->overflow) return;
    FOR_EACH_THREAD (segment, get_segment_count(&ctx->shape, params->group.rank))
        write_segment_outputs(&io, segment, 0,
                              get_segment_row_counts(ctx)[get_self_first_segment(ctx) + segment]);
}

/* For one thread. Returns whether the launch has passed the gate again. One that is not collective
 * has no index on which ranks agree, and waits as if it had not begun. */
DEVICE_INLINE bool wait_for_next_view(const struct kernel_params *frozen) {
    enum { MAX_RETRY_COUNT = 3 }; /* a failure can recur without any rank being masked */
    struct elastic_state *state = frozen->elastic.state;
    struct elastic_status *status = frozen->elastic.status;
    if (!frozen->elastic.timeout_ms) return false;
    bool may_retry = frozen->elastic.is_automatic && state->retry_count++ < MAX_RETRY_COUNT;
    uint64_t progress =
        pack_progress(state->launch_count, frozen->launch_kind == LAUNCH_LOCAL ? LAUNCH_BLOCKED
                                           : may_retry                         ? LAUNCH_FAILED
                                                                               : LAUNCH_ABANDONED);
    fence_sys(); /* the supervisor reads the failure, and the FIFO, after the progress */
    store_relaxed_sys(&status->progress, progress);
    if (!wait_for_supervisor(frozen, ~(uint64_t)GATE_CLOSED, 2 * state->view.version)) return false;
    uint64_t failure = load_relaxed_sys(&status->view.failure);
    if (failure) store_relaxed_sys(&status->fatal_failure, failure);
    return may_retry && !failure &&
           pass_gate(frozen, pack_progress(state->launch_count, LAUNCH_RUNNING), progress);
}

/* For one thread. pass_signal is that word's value during the launch's last pass. */
DEVICE_INLINE void end_launch(const struct kernel_params *frozen, uint64_t pass_signal) {
    struct elastic_state *state = frozen->elastic.state;
    if (state->pass_kind == PASS_DISCARD && frozen->header.op == OP_DISPATCH) {
        /* The launch that applies weights skips a route that has an overflow. */
        struct route_header discarded_header = {frozen->route_fingerprint, 0, 1};
        *frozen->table.header = discarded_header;
    }
    store_relaxed_sys(&state->pass_signal, (pass_signal | UINT32_MAX) + 1);
    fence_sys(); /* the supervisor reads the FIFO after the progress */
    store_relaxed_sys(&frozen->elastic.status->progress,
                      pack_progress(state->launch_count, LAUNCH_IDLE));
    count_completion(frozen);
}

/* Step 5, for the last block to exit a pass. Returns whether another pass follows. */
DEVICE_NOINLINE bool select_next_pass(const struct kernel_params *frozen, bool has_failed,
                                      uint64_t pass_signal) {
    struct elastic_state *state = frozen->elastic.state;
    bool has_next_pass = false;
    if (has_failed && get_thread_index() < LANES)
        prepare_pass(frozen, is_first_thread() && wait_for_next_view(frozen));
    if (is_first_thread()) {
        has_next_pass =
            has_failed ? state->pass_kind != PASS_DISCARD : state->pass_kind == PASS_REPAIR;
        if (has_next_pass && !has_failed) state->pass_kind = PASS_CALL;
    }
    has_next_pass = !block_vote_all(!has_next_pass);
    if (has_failed && !has_next_pass) invalidate_outputs(frozen);
    sync_block();
    if (!is_first_thread()) return has_next_pass;
    if (has_next_pass)
        store_release_gpu(&state->pass_signal, pass_signal + 1);
    else
        end_launch(frozen, pass_signal);
    return has_next_pass;
}

/* For the first thread of any other block. The next launch may change the signal before this block
 * has read it, but then its upper half differs too. */
DEVICE_INLINE bool wait_for_next_pass(const struct kernel_params *frozen, uint64_t pass_signal) {
    const uint64_t *word = &frozen->elastic.state->pass_signal;
    uint64_t timeout_ms =
        4ull * frozen->elastic.timeout_ms; /* longer than the last block's waits */
    return frozen->elastic.is_automatic &&
           wait_for_change(frozen, word, UINT64_MAX, pass_signal, timeout_ms) &&
           load_acquire_host(word) == pass_signal + 1;
}

/* Every thread ends each pass here. Returns whether another pass follows. */
DEVICE_INLINE bool end_pass(struct warp_context *ctx, const struct kernel_params *frozen,
                            const struct kernel_params *recovery) {
    if (frozen->header.op == OP_DISPATCH && frozen->launch_kind == LAUNCH_SEND &&
        frozen->elastic.has_recovery_params)
        save_dispatch_inputs(frozen, recovery);
    uint64_t pass_signal =
        is_first_thread() ? load_relaxed_sys(&frozen->elastic.state->pass_signal) : 0;
    if (block_vote_all(!exit_call(ctx)))
        return !block_vote_all(!is_first_thread() || !wait_for_next_pass(frozen, pass_signal));
    bool is_discarded = ctx->params->exit.known_failure;
    bool has_failed =
        !block_vote_all(!is_first_thread() || is_discarded || !check_group_failure(ctx->params));
    if (!is_discarded && !has_failed) commit_dispatch(ctx, frozen);
    return select_next_pass(frozen, has_failed, pass_signal);
}
