/* Waits with a timeout, and fatal errors.
 *
 * A failure is written to the control block of every rank on the node, where all waits poll it, and
 * the proxies forward it to other nodes. One expired timeout therefore ends the call on every rank,
 * and later calls transfer no data. */
#pragma once
#include "warp.h"

/* Ends a failed graph replay, after the host has logged the error message. */
DEVICE_INLINE void trap_after_log(const struct kernel_params *params) {
    enum { LOG_TIMEOUT_NS = 2000000000 };
    fence_sys();
    uint64_t deadline_ns = get_time_ns() + LOG_TIMEOUT_NS;
    while (!load_acquire_host(&params->group.host_status->is_failure_logged) &&
           get_time_ns() < deadline_ns)
        continue;
    trap_launch();
}

/* Returns whether the group has failed, and if so copies the failure to host_status. Every path
 * that aborts a call runs this, so a launch with params->traps never ends with invalid outputs. */
DEVICE_INLINE bool check_group_failure(const struct kernel_params *params) {
    uint64_t failure = load_relaxed_sys(&get_control(params, params->group.local_rank)->failure);
    if (!failure) return false;
    store_relaxed_sys(&params->group.host_status->failure, failure);
    if (params->exit.traps) trap_after_log(params);
    return true;
}

DEVICE_INLINE void broadcast_failure(const struct kernel_params *params, uint64_t failure) {
    if (compare_and_swap(&get_control(params, params->group.local_rank)->failure, 0, failure))
        ROLLED_FOR (uint32_t local_rank = 0; local_rank < params->group.local_rank_count;
                    local_rank++)
            store_relaxed_sys(&get_control(params, local_rank)->failure, failure);
    check_group_failure(params);
    fence_sys(); /* peers must see the failure before this rank's memory is reused */
}

DEVICE_INLINE uint64_t make_call_failure(const struct kernel_params *params, enum failure_kind kind,
                                         uint32_t detail, uint32_t peer) {
    struct failure failure = {(uint8_t)kind, (uint8_t)params->header.op, (uint16_t)detail,
                              (uint16_t)params->group.rank, (uint16_t)peer};
    return pack_failure(failure);
}

DEVICE_NOINLINE void fail_group(const struct kernel_params *params, enum failure_kind kind,
                                uint32_t detail, uint32_t peer) {
    broadcast_failure(params, make_call_failure(params, kind, detail, peer));
}

/* The state of one wait. Zero it at the start, and again after any progress. */
struct timeout_state {
    uint32_t poll_count;
    uint32_t start_ms; /* host_status.running_ms at the first read of host_status */
    uint64_t since_ns; /* get_time_ns at the first check, then at the latest read of host_status */
};

/* Several lanes may wait for the same peer; overlapping intervals are counted once. */
DEVICE_INLINE void count_wait_time(struct peer_counters *traffic, uint64_t since_ns,
                                   uint64_t now_ns) {
    enum { RESOLUTION_NS = 4000 };
    uint64_t until_ns = load_relaxed_sys(&traffic->waited_until);
    if (now_ns > until_ns + RESOLUTION_NS &&
        compare_and_swap(&traffic->waited_until, until_ns, now_ns))
        atomic_add_u64(&traffic->waited_ns, now_ns - (until_ns > since_ns ? until_ns : since_ns));
}

DEVICE_INLINE bool has_rank_bit(const uint64_t *bitmap, uint32_t rank) {
    return load_relaxed_sys(&bitmap[rank / 64]) >> rank % 64 & 1;
}

/* Returns why `peer` can send nothing more in this phase, or 0. A remote rank's counts arrive
 * through its forwarder, so they can arrive after its own connection has closed. */
DEVICE_INLINE uint32_t get_peer_failure_kind(const struct host_status *status, enum phase phase,
                                             uint32_t peer) {
    if (has_rank_bit(status->exited, peer)) return FAILURE_PEER_EXITED;
    return phase != PHASE_COUNTS && has_rank_bit(status->disconnected, peer) ? FAILURE_DISCONNECTED
                                                                             : 0;
}

/* Returns the next state of the wait, with since_ns = 0 if the wait has failed. Registers used here
 * are unavailable to the polling loops, so this makes no out-of-line calls.
 *
 * Later phases have longer timeouts, so that the rank that reports a peer is one that waits for it
 * directly. A peer may have exited just after sending the awaited data, so such a wait continues
 * until the next check; bit 0 of since_ns records that. */
DEVICE_NOINLINE struct timeout_state check_timeout(const struct kernel_params *params,
                                                   struct timeout_state state, enum phase phase,
                                                   uint32_t peer) {
    /* host_status is in host memory, where a GPU's reads of one cache line are serialised. */
    enum { STATUS_INTERVAL_NS = 10000000 };
    const struct timeout_state failed = {};
    if (check_group_failure(params)) return failed;
    uint64_t now_ns = (get_time_ns() & ~1ull) + 2;
    if (!state.since_ns) state.since_ns = now_ns;
    count_wait_time(get_peer_traffic(params, peer), state.since_ns, now_ns);
    if (now_ns < state.since_ns + STATUS_INTERVAL_NS) return state;

    const struct host_status *status = params->group.host_status;
    uint32_t running_ms = (uint32_t)load_relaxed_sys(&status->running_ms);
    uint32_t kind = get_peer_failure_kind(status, phase, peer),
             saw_peer_failure = state.since_ns & 1;
    state.since_ns = now_ns | saw_peer_failure | (kind != 0);
    if (!state.start_ms) state.start_ms = running_ms;
    if (!saw_peer_failure) kind = 0;
    uint32_t timeout_ms =
        params->group.timeout_ms +
        params->group.timeout_ms / 8 * (phase == PHASE_READY ? 0 : min_u32(phase, PHASE_COUNTS));
    if (!kind && running_ms - state.start_ms > timeout_ms) kind = FAILURE_TIMEOUT;
    if (poll_interrupt(&status->is_interrupted)) kind = FAILURE_INTERRUPTED;
    uint64_t failure = load_relaxed_sys(&status->failure);
    if (!failure && !kind) return state;
    broadcast_failure(params,
                      failure ? failure
                              : make_call_failure(params, (enum failure_kind)kind, phase, peer));
    return failed;
}

DEVICE_INLINE bool poll_timeout(const struct kernel_params *params, struct timeout_state *timeout,
                                enum phase phase, uint32_t peer) {
    pause_polling(++timeout->poll_count);
    if (timeout->poll_count % POLLS_PER_CHECK) return true;
    *timeout = check_timeout(params, *timeout, phase, peer);
    return timeout->since_ns;
}

/* One lane waits for a flag of this epoch, and may then read the data released before it. */
DEVICE_INLINE bool wait_for_flag(const struct kernel_params *params, uint32_t epoch,
                                 const uint64_t *flag, enum phase phase, uint32_t peer,
                                 uint32_t *value) {
    struct timeout_state timeout = {};
    for (;;) {
        uint64_t flag_value = load_acquire_sys(flag);
        *value = (uint32_t)flag_value;
        if (flag_value >> 32 == epoch) return true;
        if (!poll_timeout(params, &timeout, phase, peer)) return false;
    }
}
