/* See mask_change.h. */
#include "mask_change.h"

#include <stdio.h>
#include <sys/param.h>

#include "plan/elastic_limits.h"
#include "setup.h"
#include "util/backoff.h"

struct vote {
    uint64_t allocation;
    uint64_t launch_index; /* of the rank's next launch */
    uint64_t first_route_launch;
    uint64_t first_valid_launch;   /* of its view, as such an index */
    uint64_t failure;              /* of the launch that waits for this change, or 0 */
    uint32_t call_count;           /* a bound on those of the epochs that it has used */
    bool is_incomplete, can_retry; /* of the launch before launch_index */
};

static uint64_t load_failure(const struct group *group) {
    return __atomic_load_n(&group->host_status->failure, __ATOMIC_ACQUIRE);
}

static uint64_t make_failure(const struct group *group, enum failure_kind kind, int detail) {
    return pack_failure(
        (struct failure){.kind = kind, .detail = detail, .reporting_rank = group->rank});
}

static enum failure_kind get_failure_kind(uint64_t word) {
    struct failure failure;
    memcpy(&failure, &word, sizeof failure);
    return failure.kind;
}

static void abort_launches(struct group *group) {
    __atomic_compare_exchange_n(&group->host_status->failure, &(uint64_t){0},
                                make_failure(group, FAILURE_MASK_CHANGING, 0), false,
                                __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

static int64_t get_running_ms(const struct group *group) {
    return __atomic_load_n(&group->host_status->running_ms, __ATOMIC_RELAXED);
}

/* Step 1. Returns false if the device has not ended its launch in time. */
static bool stop_launches(struct group *group) {
    close_gate(group->elastic);
    int64_t deadline_ms = get_running_ms(group) + get_creation_timeout_ms(&group->config);
    for (struct backoff backoff = BOOTSTRAP_BACKOFF;
         get_launch_progress(group->elastic).state == LAUNCH_RUNNING; sleep_with_backoff(&backoff))
        if (get_running_ms(group) > deadline_ms || bootstrap_check_interrupt(group->bootstrap))
            return false;
    return true;
}

static void close_connections(struct group *group) {
    if (group->net_context) net_context_disconnect(group->net_context);
    __atomic_store_n(&group->host_status->failure, 0, __ATOMIC_RELEASE);
}

void end_view(struct group *group) {
    abort_launches(group); /* so that the proxy does not wait for a masked peer */
    close_connections(group);
}

void fail_mask_change(struct group *group, ferryResult_t result) {
    set_mask_change_error(&group->errors, ferryGetLastError());
    publish_failure(group, make_failure(group, FAILURE_MASK_CHANGE_FAILED, result));
}

/* Aborts nothing, since peers may still be completing the last call that this rank took part in. */
void leave_group(struct group *group) {
    struct membership *membership = &group->elastic->membership;
    add_rank(&membership->masked, group->rank);
    close_connections(group);
    publish_failure(group, make_failure(group, FAILURE_MASKED, 0));
    const uint16_t *local_ranks = get_node_ranks(&group->topology, group->internode.node);
    for (int i = 0; i < group->local_rank_count; i++)
        if (local_ranks[i] != group->rank)
            bootstrap_send_stop_notice(group->bootstrap, local_ranks[i], membership->generation);
}

/* A launch that tests the closed gate is LAUNCH_RUNNING for a moment. Such a vote discards it. */
static struct vote make_vote(const struct group *group) {
    enum { MAX_PASSES_PER_VIEW = 2 }; /* of one launch */
    const struct elastic *elastic = group->elastic;
    const struct elastic_view *view = &elastic->status->view;
    struct launch_progress progress = get_launch_progress(elastic);
    uint64_t valid_count =
        progress.launch_count - MIN(progress.launch_count, view->first_valid_launch);
    bool has_failed = progress.state == LAUNCH_FAILED || progress.state == LAUNCH_ABANDONED;
    return (struct vote){.allocation = elastic->allocation,
                         .launch_index = progress.launch_count + elastic->launch_offset,
                         .first_valid_launch = view->first_valid_launch + elastic->launch_offset,
                         .first_route_launch = elastic->first_route_launch,
                         .failure = has_failed ? load_failure(group) : 0,
                         .call_count = view->first_call_count + MAX_PASSES_PER_VIEW * valid_count,
                         .is_incomplete = has_failed || progress.state == LAUNCH_RUNNING,
                         .can_retry = progress.state == LAUNCH_FAILED};
}

/* What the ranks conclude from all votes. */
struct vote_summary {
    uint64_t first_valid_launch, first_route_launch, fatal_failure;
    uint32_t call_count;
    struct rank_set masked; /* including the late ranks */
    int stale_rank;         /* whose banks are of another allocation, or -1 */
};

static struct vote_summary summarize_votes(const struct group *group, const struct vote *votes) {
    const struct membership *membership = &group->elastic->membership;
    struct vote_summary summary = {.masked = membership->masked, .stale_rank = -1};
    const struct vote *first_vote = nullptr;
    uint64_t timed_out_index = UINT64_MAX; /* after the earliest launch that has timed out */
    uint64_t first_incomplete_launch = UINT64_MAX;
    FOR_EACH_UNMASKED (rank, &membership->masked, group->rank_count) {
        const struct vote *vote = &votes[rank];
        enum failure_kind kind = get_failure_kind(vote->failure);
        if (!first_vote || (int32_t)(vote->call_count - summary.call_count) > 0)
            summary.call_count = vote->call_count;
        if (!first_vote) first_vote = vote;
        if (vote->allocation != first_vote->allocation) summary.stale_rank = rank;
        summary.first_valid_launch =
            MAX(summary.first_valid_launch,
                MAX(vote->launch_index - vote->can_retry, vote->first_valid_launch));
        summary.first_route_launch = MAX(summary.first_route_launch, vote->first_route_launch);
        first_incomplete_launch =
            MIN(first_incomplete_launch, vote->launch_index - vote->is_incomplete);
        if (kind == FAILURE_TIMEOUT) timed_out_index = MIN(timed_out_index, vote->launch_index);
        if (kind == FAILURE_ARGUMENT_MISMATCH || kind == FAILURE_INVALID_ROUTE ||
            kind == FAILURE_SPLIT_MISMATCH || kind == FAILURE_INTERRUPTED)
            summary.fatal_failure = vote->failure;
    }
    /* A launch that only some ranks complete may write a route on only those. */
    if (first_incomplete_launch < summary.first_valid_launch)
        summary.first_route_launch = summary.first_valid_launch;
    FOR_EACH_UNMASKED (rank, &membership->masked, group->rank_count)
        if (timed_out_index != UINT64_MAX && !votes[rank].failure &&
            votes[rank].launch_index < timed_out_index)
            add_rank(&summary.masked, rank);
    return summary;
}

/* Members have stopped their launches, so only masked ranks can still write. */
static bool is_bank_free(struct group *group, const struct bank *bank) {
    for (int rank = 0; rank < group->rank_count; rank++)
        if (has_rank(&bank->writers, rank) && has_rank(&group->elastic->membership.masked, rank) &&
            !bootstrap_has_stopped(group->bootstrap, rank, bank->generation))
            return false;
    return true;
}

/* Prefers the bank that was used longest ago, since a GPU may run a launch for a moment after its
 * process has exited. */
static ferryResult_t select_bank(struct group *group, int64_t timeout_ms, uint8_t *selected) {
    static_assert(BANK_COUNT == 2);
    struct elastic *elastic = group->elastic;
    int64_t deadline_ms = get_running_ms(group) + timeout_ms / 2;
    int older = elastic->banks[1].generation < elastic->banks[0].generation;
    for (struct backoff backoff = BOOTSTRAP_BACKOFF;; sleep_with_backoff(&backoff)) {
        *selected = is_bank_free(group, &elastic->banks[older]) ? older : !older;
        if (is_bank_free(group, &elastic->banks[*selected])) break;
        TRY(bootstrap_check_interrupt(group->bootstrap));
        TRY(bootstrap_receive(group->bootstrap));
        if (get_running_ms(group) > deadline_ms)
            return FAIL(ferryTimeout,
                        "masked ranks that are stalled may write to both banks of "
                        "rank %d; end their processes, or call ferryGroupAdmit",
                        group->rank);
    }
    struct bank *bank = &elastic->banks[*selected];
    *bank = (struct bank){.generation = elastic->membership.generation + 1};
    int node = elastic->topology.node_by_rank[group->rank];
    for (int i = 0; i < get_node_rank_count(&elastic->topology, node); i++)
        add_rank(&bank->writers, get_node_ranks(&elastic->topology, node)[i]);
    return ferrySuccess;
}

/* The state of one change. */
struct mask_change {
    struct group *group;
    struct agreement agreement;
    struct vote votes[MAX_RANKS];
    struct vote_summary summary;
    bool is_request_agreed;
};

static ferryResult_t prepare_view(const struct mask_change *change, struct group_setup *setup,
                                  uint8_t *bank) {
    struct group *group = change->group;
    struct elastic *elastic = group->elastic;
    if (!elastic->is_connected || change->summary.stale_rank >= 0)
        return FAIL(ferryInvalidUsage,
                    "rank %d has other memory than its peers expect; call ferryGroupAdmit",
                    elastic->is_connected ? change->summary.stale_rank : group->rank);
    if (group->config.elasticity == ferryElasticManual)
        FOR_EACH_UNMASKED (rank, &elastic->requested_mask, group->rank_count)
            if (has_rank(&elastic->membership.masked, rank))
                return FAIL(ferryRemoteError,
                            "rank %d is not in the mask of rank %d, but has exited, timed out or "
                            "been masked by another rank",
                            rank, group->rank);
    mask_topology(&elastic->topology, &group->topology, &elastic->membership.masked);
    TRY(check_peer_counts(&elastic->topology, group->rank,
                          compute_peer_capacities(&group->topology, group->internode.node),
                          "ferryGroupAdmit allocates for the current ranks"));
    TRY(select_bank(group, change->agreement.timeout_ms, bank));
    if (elastic->topology.node_count == 1) return ferrySuccess;
    return net_context_listen(group->net_context, &setup->net_info);
}

/* Step 3. */
static ferryResult_t connect_view(const struct mask_change *change, struct group_setup *setup,
                                  uint8_t *banks) {
    struct group *group = change->group;
    uint8_t bank = 0;
    end_view(group);
    ferryResult_t result = open_setup(setup);
    TRY(exchange_status(setup, result ? result : prepare_view(change, setup, &bank)));
    TRY(setup_allgather(setup, &bank, banks, sizeof bank));
    if (group->elastic->topology.node_count == 1) return ferrySuccess;
    TRY(connect_nodes(setup));
    return exchange_status(setup, net_context_start_proxy(group->net_context));
}

static void log_recovery(struct group *group, uint64_t failure) {
    char message[LOG_MESSAGE_BYTES];
    report_failure_word(&group->errors, failure);
    int length = snprintf(message, sizeof message, "%.256s; rank %d continues without ranks {",
                          ferryGetLastError(), group->rank);
    const char *separator = "";
    for (int rank = 0; rank < group->rank_count && length < LOG_MESSAGE_BYTES - 16; rank++) {
        if (!has_rank(&group->elastic->membership.masked, rank)) continue;
        length += snprintf(message + length, sizeof message - length, "%s%d", separator, rank);
        separator = ", ";
    }
    snprintf(message + length, sizeof message - length, "}");
    log_async_error(message);
}

/* Steps 3 and 4. */
static ferryResult_t start_view(struct mask_change *change, uint64_t failure) {
    /* More than a masked rank's launches can be ahead of every survivor's. */
    enum { CALL_COUNT_GAP = 8 * FERRY_MAX_SPLIT_DEPTH };
    struct group *group = change->group;
    struct elastic *elastic = group->elastic;
    struct group_setup setup = make_group_setup(group, &elastic->membership.masked, "reconnect");
    uint8_t banks[MAX_RANKS];
    ferryResult_t result = connect_view(change, &setup, banks);
    close_setup(&setup);
    TRY(result);
    if (change->is_request_agreed) elastic->has_request = false;
    if (change->agreement.purpose == PURPOSE_RECOVERY) {
        log_recovery(group, failure);
        __atomic_store_n(&group->host_status->mask_changed, 1, __ATOMIC_RELEASE);
    }
    bool keeps_routes = !change->is_request_agreed &&
                        change->summary.first_route_launch == elastic->first_route_launch;
    elastic->first_route_launch = change->summary.first_route_launch;
    publish_view(group, (struct view_start){
                            change->summary.first_valid_launch - elastic->launch_offset,
                            change->summary.call_count + CALL_COUNT_GAP, banks, keeps_routes});
    return ferrySuccess;
}

/* Step 2. Once every rank is known to have made its request, a recovery can complete it. */
static enum agreement_result run_agreement(struct mask_change *change) {
    struct group *group = change->group;
    struct elastic *elastic = group->elastic;
    struct agreement *agreement = &change->agreement;
    for (;;) {
        struct vote vote = make_vote(group);
        agreement->vote = &vote;
        enum agreement_result result =
            agree_on_mask(group->bootstrap, &elastic->membership, agreement);
        agreement->vote = nullptr;
        if (result != AGREEMENT_REACHED) return result;
        change->summary = summarize_votes(group, change->votes);
        agreement->masked = change->summary.masked;
        if (agreement->purpose == PURPOSE_SET_MASK) {
            elastic->launch_offset += change->summary.first_valid_launch - vote.launch_index;
            elastic->status->view.first_valid_launch = get_launch_progress(elastic).launch_count;
            elastic->first_route_launch = change->summary.first_route_launch =
                change->summary.first_valid_launch;
            change->is_request_agreed = true;
        }
        if (has_rank(&agreement->masked, group->rank)) {
            elastic->membership.masked = agreement->masked;
            elastic->membership.generation++;
            return AGREEMENT_MASKED;
        }
        if (is_same_set(&agreement->masked, &elastic->membership.masked)) return result;
        elastic->membership.masked = agreement->masked;
    }
}

static void begin_recovery(struct mask_change *change) {
    change->agreement.purpose = PURPOSE_RECOVERY;
    change->agreement.masked = change->group->elastic->membership.masked;
    change->agreement.timeout_ms = change->group->config.timeoutMs;
}

static void change_mask(struct group *group, enum purpose purpose) {
    enum { MAX_ATTEMPTS_PER_MASK = 3 };
    struct elastic *elastic = group->elastic;
    struct mask_change change = {group, .agreement = {purpose, elastic->requested_mask,
                                                      get_creation_timeout_ms(&group->config),
                                                      .votes = change.votes,
                                                      .vote_bytes = sizeof *change.votes}};
    if (purpose == PURPOSE_RECOVERY) begin_recovery(&change);
    uint64_t failure = load_failure(group);
    ferryResult_t result = ferrySuccess;
    for (int attempt_count = 0; attempt_count < MAX_ATTEMPTS_PER_MASK; attempt_count++) {
        struct rank_set proposal = change.agreement.masked;
        enum agreement_result agreement_result = run_agreement(&change);
        if (agreement_result == AGREEMENT_PREEMPTED) {
            begin_recovery(&change);
            failure = make_failure(group, FAILURE_MASK_CHANGING, 0);
            attempt_count = -1;
            continue;
        }
        if (agreement_result == AGREEMENT_MASKED || change.summary.fatal_failure) {
            if (change.agreement.purpose == PURPOSE_SET_MASK) elastic->has_request = false;
            if (agreement_result == AGREEMENT_MASKED)
                leave_group(group);
            else
                publish_failure(group, change.summary.fatal_failure);
            return;
        }
        result =
            agreement_result == AGREEMENT_FAILED ? ferrySystemError : start_view(&change, failure);
        if (result == ferrySuccess) return;
        if (!is_same_set(&proposal, &change.agreement.masked)) attempt_count = 0;
    }
    if (purpose == PURPOSE_SET_MASK) elastic->has_request = false;
    fail_mask_change(group, result);
}

void join_recovery(struct group *group) {
    abort_launches(group);
    if (stop_launches(group)) change_mask(group, PURPOSE_RECOVERY);
}

void handle_membership_events(struct group *group) {
    struct elastic *elastic = group->elastic;
    bool is_automatic = group->config.elasticity == ferryElasticAutomatic,
         is_working = !elastic->status->view.failure;
    if (bootstrap_receive(group->bootstrap)) return;
    enum agreement_result event = check_membership(group->bootstrap, &elastic->membership);
    bool is_masked = has_rank(&elastic->membership.masked, group->rank);
    if (is_masked && (event == AGREEMENT_MASKED || is_working)) {
        if (stop_launches(group)) leave_group(group);
    } else if (is_working && (event == AGREEMENT_PREEMPTED || load_failure(group))) {
        if (is_automatic)
            join_recovery(group);
        else if (stop_launches(group))
            publish_failure(group, load_failure(group));
    } else if (elastic->has_request && get_launch_progress(elastic).state == LAUNCH_BLOCKED) {
        change_mask(group, PURPOSE_SET_MASK);
    }
}
