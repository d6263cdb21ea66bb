/* The gate launch of an elastic group: steps 1 to 3 of common/elastic.h. It is one warp. Its
 * parameters are those of the launch that follows, whose only region is the rank's private one. */
#pragma once
#include "kernels/steps/exit.h"
#include "route_repair.h"

DEVICE_INLINE uint64_t pack_progress(uint64_t launch_count, enum launch_state launch_state) {
    return launch_count * LAUNCH_STATE_COUNT + launch_state;
}

/* One thread waits until the bits of *word in `mask` differ from `value`. A short wait does not
 * read the clock, which is in host memory. */
DEVICE_NOINLINE bool wait_for_change(const struct kernel_params *params, const uint64_t *word,
                                     uint64_t mask, uint64_t value, uint64_t timeout_ms) {
    enum { STATUS_INTERVAL_NS = 1000000 };
    const struct host_status *host_status = params->group.host_status;
    uint64_t deadline_ms = 0, check_time_ns = get_time_ns() + STATUS_INTERVAL_NS;
    for (uint32_t poll_count = 1; (load_acquire_host(word) & mask) == value; poll_count++) {
        pause_polling(poll_count);
        if (poll_count % POLLS_PER_CHECK || get_time_ns() < check_time_ns) continue;
        check_time_ns = get_time_ns() + STATUS_INTERVAL_NS;
        uint64_t running_ms = load_relaxed_sys(&host_status->running_ms);
        if (!deadline_ms) deadline_ms = running_ms + timeout_ms;
        bool is_interrupted = poll_interrupt(&host_status->is_interrupted);
        if (!is_interrupted && running_ms <= deadline_ms) continue;
        store_relaxed_sys(&params->elastic.status->fatal_failure,
                          make_call_failure(params,
                                            is_interrupted ? FAILURE_INTERRUPTED : FAILURE_TIMEOUT,
                                            PHASE_MASK, params->group.rank));
        params->elastic.state->has_lost_supervisor = true;
        return false;
    }
    return true;
}

/* The same for the gate word. */
DEVICE_INLINE bool wait_for_supervisor(const struct kernel_params *params, uint64_t mask,
                                       uint64_t value) {
    return wait_for_change(params, &params->elastic.status->gate, mask, value,
                           params->elastic.timeout_ms);
}

/* Step 1, for one thread. Returns false if the gate has stayed closed. */
DEVICE_INLINE bool pass_gate(const struct kernel_params *params, uint64_t running_progress,
                             uint64_t waiting_progress) {
    struct elastic_status *status = params->elastic.status;
    for (;;) {
        store_before_later_loads(&status->progress, running_progress);
        if (!(load_acquire_host(&status->gate) & GATE_CLOSED)) return true;
        store_relaxed_sys(&status->progress, waiting_progress);
        if (!wait_for_supervisor(params, GATE_CLOSED, GATE_CLOSED)) return false;
    }
}

DEVICE_INLINE void copy_from_host(void *dst_ptr, const void *src_ptr, uint32_t byte_count) {
    FOR_EACH_LANE (i, byte_count / sizeof(uint64_t))
        ((uint64_t *)dst_ptr)[i] = load_relaxed_sys((const uint64_t *)src_ptr + i);
    sync_warp();
}

/* Step 2. Launches that are not collective keep their epochs, which no other rank shares. */
DEVICE_INLINE void adopt_view(const struct kernel_params *params) {
    struct elastic_state *state = params->elastic.state;
    const struct elastic_view *view = &state->view;
    copy_from_host(&state->view, &params->elastic.status->view, sizeof *view);
    if (view->failure) return;
    copy_from_host((char *)view->internode.topology_table, params->elastic.status + 1,
                   view->internode.topology_table_bytes);
    struct control_block *control = (struct control_block *)view->regions[view->local_rank];
    struct epoch_state epoch_state = {view->first_call_count, 0, 0};
    FOR_EACH_LANE (i, (uint32_t)LAUNCH_LOCAL * MAX_BLOCKS)
        control->epoch_states[i / MAX_BLOCKS][i % MAX_BLOCKS] = pack_epoch_state(epoch_state);
    if (get_lane_index()) return;
    store_relaxed_sys(&control->failure, 0);
    control->proxy_fifo_tail = state->sent_batch_mask = 0;
}

/* A route's fingerprint includes the version of its view, or 0 if its dispatch was discarded. Any
 * other fingerprint is for the call to report. */
DEVICE_INLINE enum pass_kind select_pass_for_route(const struct kernel_params *params) {
    const struct elastic_view *view = &params->elastic.state->view;
    if (params->header.op != OP_COMBINE && !params->options.dispatch.cached_route) return PASS_CALL;
    uint32_t version = params->table.header->fingerprint - params->route_fingerprint;
    if (version > view->version) return PASS_CALL;
    /* Nothing would be written to the rows that the route has for masked sources. */
    bool receives_rows = params->header.op == OP_DISPATCH && params->row_bytes;
    if (version == view->version)
        return receives_rows && *get_saved_counts(params).is_repaired ? PASS_DISCARD : PASS_CALL;
    return version < view->first_route_version || params->table.header->overflow || receives_rows
               ? PASS_DISCARD
               : PASS_REPAIR;
}

DEVICE_INLINE enum pass_kind select_collective_pass(const struct kernel_params *params) {
    struct elastic_state *state = params->elastic.state;
    uint32_t batch_bit = 1u << params->header.batch % 32;
    if (params->launch_kind == LAUNCH_SEND) state->sent_batch_mask &= ~batch_bit;
    if (state->launch_count <= state->view.first_valid_launch) return PASS_DISCARD;
    if (params->launch_kind == LAUNCH_FINISH)
        return state->sent_batch_mask & batch_bit    ? PASS_CALL
               : params->elastic.has_recovery_params ? PASS_RESEND
                                                     : PASS_DISCARD;
    enum pass_kind pass_kind = select_pass_for_route(params);
    if (params->launch_kind == LAUNCH_SEND && pass_kind != PASS_DISCARD)
        state->sent_batch_mask |= batch_bit;
    return pass_kind;
}

/* Step 3, for one thread. state->launch_count includes this launch. */
DEVICE_INLINE enum pass_kind select_pass(const struct kernel_params *params) {
    struct elastic_state *state = params->elastic.state;
    uint64_t *fatal_failure = &params->elastic.status->fatal_failure;
    if (state->view.failure) store_relaxed_sys(fatal_failure, state->view.failure);
    state->has_lost_supervisor = state->has_lost_supervisor && load_relaxed_sys(fatal_failure);
    if (state->view.failure || state->has_lost_supervisor) return PASS_DISCARD;
    if (params->launch_kind == LAUNCH_LOCAL) return PASS_CALL;
    enum pass_kind pass_kind = select_collective_pass(params);
    if (pass_kind == PASS_DISCARD) store_relaxed_sys(&params->group.host_status->mask_changed, 1);
    return pass_kind;
}

/* Steps 2 and 3, for one warp. Only its first lane's has_passed_gate counts. */
DEVICE_NOINLINE void prepare_pass(const struct kernel_params *params, bool has_passed_gate) {
    struct elastic_state *state = params->elastic.state;
    bool is_current = warp_vote_all(get_lane_index() || !has_passed_gate ||
                                    load_relaxed_sys(&params->elastic.status->view.version) ==
                                        state->view.version);
    sync_warp();
    if (!is_current) adopt_view(params);
    sync_warp();
    enum pass_kind pass_kind =
        !get_lane_index() && has_passed_gate ? select_pass(params) : PASS_DISCARD;
    if (!warp_vote_all(pass_kind != PASS_REPAIR)) repair_source_route(params);
    /* A dispatch of weights is itself the dispatch that completes the repair. */
    if (pass_kind == PASS_REPAIR && params->header.op == OP_DISPATCH) pass_kind = PASS_CALL;
    if (!get_lane_index()) state->pass_kind = pass_kind;
}

/* Stream ordering counts in the private region, whose address never changes. */
DEVICE_INLINE void count_completion(const struct kernel_params *params) {
    if (params->exit.counts_completion)
        increment_release_gpu(&get_control(params, 0)->completed_launch_count);
}

DEVICE_INLINE void run_gate(const struct kernel_params *params) {
    struct elastic_state *state = params->elastic.state;
    bool has_passed_gate = false;
    wait_for_prior_grid();
    if (!get_lane_index()) {
        uint64_t blocked_progress = pack_progress(state->launch_count, LAUNCH_BLOCKED);
        state->launch_count += params->launch_kind != LAUNCH_LOCAL;
        state->retry_count = 0;
        has_passed_gate =
            pass_gate(params, pack_progress(state->launch_count, LAUNCH_RUNNING), blocked_progress);
    }
    prepare_pass(params, has_passed_gate);
    sync_warp();
    if (!get_lane_index()) count_completion(params);
}
