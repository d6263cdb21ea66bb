/* ferryGroupAdmit: the members' side of joining. join.c is the other side.
 *
 *  1. The members agree on their mask, in which every joining rank is set.
 *  2. They gather the requests to join, and the lowest member sends each joining process all
 * addresses.
 *  3. In a new generation without those ranks in the mask, all connect as a new group does.
 *
 * If step 2 or 3 fails, the members restart with no rank joining. */
#include <stdio.h>
#include <unistd.h>

#include "mask.h"
#include "reconnect.h"
#include "setup.h"
#include "util/check.h"
#include "util/clock.h"

struct admission {
    struct group *group;
    struct rank_set masked; /* that the caller has asked for, including the joining ranks */
    struct rank_set joining;
    struct rank_set votes[MAX_RANKS]; /* each member's `joining` */
};

/* Step 1. */
static ferryResult_t agree_on_members(struct admission *admission) {
    struct group *group = admission->group;
    struct membership *membership = &group->elastic->membership;
    struct agreement agreement = {
        PURPOSE_RECONNECT,   admission->masked, get_collective_timeout_ms(group),
        &admission->joining, admission->votes,  sizeof admission->joining};
    enum agreement_result result = AGREEMENT_PREEMPTED;
    while (result == AGREEMENT_PREEMPTED && !has_rank(&membership->masked, group->rank)) {
        add_ranks(&agreement.masked, &membership->masked);
        result = agree_on_mask(group->bootstrap, membership, &agreement);
        if (result == AGREEMENT_PREEMPTED) join_recovery(group);
    }
    if (result == AGREEMENT_FAILED) return ferrySystemError;
    if (result != AGREEMENT_REACHED) {
        close_gate(group->elastic);
        group->elastic->has_request = false;
        leave_group(group);
        return FAIL(ferryRemoteError, "rank %d has been masked by the other ranks", group->rank);
    }
    return ferrySuccess;
}

static ferryResult_t check_members(const struct admission *admission) {
    const struct group *group = admission->group;
    const struct rank_set *masked = get_masked_ranks(group);
    FOR_EACH_UNMASKED (rank, &admission->masked, group->rank_count) {
        if (has_rank(masked, rank) && group->config.elasticity == ferryElasticManual)
            return FAIL(ferryRemoteError, "rank %d is not masked, but has exited or timed out",
                        rank);
        if (!has_rank(masked, rank) && !is_same_set(&admission->votes[rank], &admission->joining))
            return FAIL(ferryInvalidUsage, "ranks %d and %d disagree on which ranks are joining",
                        group->rank, rank);
    }
    return ferrySuccess;
}

/* What a member contributes to one round of step 2. */
struct join_request {
    struct bootstrap_address address; /* zero if it has no request for the rank */
    bool has_timed_out;
};

static ferryResult_t gather_join_request(struct group_setup *setup, int joining_rank,
                                         int64_t deadline_ms) {
    enum { POLL_INTERVAL_US = 5000 };
    struct join_request request = {}, requests[MAX_RANKS];
    for (;; usleep(POLL_INTERVAL_US)) {
        bootstrap_pop_join_request(setup->bootstrap, joining_rank, &request.address);
        request.has_timed_out = get_time_ms() > deadline_ms;
        TRY(setup_allgather(setup, &request, requests, sizeof request));
        FOR_EACH_UNMASKED (rank, &setup->masked, setup->rank_count) {
            request.has_timed_out |= requests[rank].has_timed_out;
            if (!requests[rank].address.socket_bytes) continue;
            bootstrap_adopt_address(setup->bootstrap, joining_rank, &requests[rank].address);
            return ferrySuccess;
        }
        if (request.has_timed_out)
            return FAIL(ferryTimeout,
                        "no process has called ferryGroupJoin as rank %d within %" PRId64 " ms",
                        joining_rank, get_collective_timeout_ms(setup->group));
    }
}

static ferryResult_t send_addresses(const struct group_setup *setup, const struct rank_set *joining,
                                    const struct rank_set *masked) {
    FOR_EACH_UNMASKED (rank, &setup->masked, setup->rank)
        return ferrySuccess; /* a lower member does */
    for (int joining_rank = 0; joining_rank < setup->rank_count; joining_rank++)
        FOR_EACH_UNMASKED (rank, masked, has_rank(joining, joining_rank) ? setup->rank_count : 0)
            TRY(bootstrap_send_address(setup->bootstrap, joining_rank, rank));
    return ferrySuccess;
}

/* Step 2. `masked` is the mask without the joining ranks. */
static ferryResult_t exchange_addresses(const struct admission *admission,
                                        const struct rank_set *masked) {
    struct group *group = admission->group;
    struct group_setup setup = make_group_setup(group, get_masked_ranks(group), "extend");
    int64_t deadline_ms = get_time_ms() + get_collective_timeout_ms(group);
    ferryResult_t result = open_setup(&setup);
    result = exchange_status(&setup, result ? result : check_members(admission));
    for (int rank = 0; !result && rank < group->rank_count; rank++)
        if (has_rank(&admission->joining, rank))
            result = gather_join_request(&setup, rank, deadline_ms);
    if (result == ferrySuccess)
        result = exchange_status(&setup, send_addresses(&setup, &admission->joining, masked));
    close_setup(&setup);
    return result;
}

/* Steps 2 and 3. */
static ferryResult_t connect_joining_ranks(const struct admission *admission) {
    struct group *group = admission->group;
    struct membership *membership = &group->elastic->membership;
    struct rank_set masked = membership->masked;
    remove_ranks(&masked, &admission->joining);
    TRY(exchange_addresses(admission, &masked));
    disconnect_elastic_group(group);
    membership->masked = masked;
    bootstrap_enter_generation(group->bootstrap,
                               get_next_generation(membership->generation, PURPOSE_RECONNECT),
                               &masked, get_collective_timeout_ms(group));
    ferryResult_t result = connect_elastic_group(group, "extend");
    if (result != ferrySuccess) add_ranks(&membership->masked, &admission->joining);
    return result;
}

static ferryResult_t admit_ranks(struct group *group, const uint8_t *joining) {
    enum { MAX_ATTEMPTS = 3 };
    struct elastic *elastic = group->elastic;
    struct admission admission = {group, elastic->membership.masked,
                                  .joining = make_rank_set(joining, group->rank_count)};
    add_ranks(&admission.masked, &admission.joining);
    if (elastic->has_request) add_ranks(&admission.masked, &elastic->requested_mask);
    ferryResult_t result = ferrySuccess, first_error = ferrySuccess;
    char message[LOG_MESSAGE_BYTES];
    for (int attempt_count = 0; attempt_count < MAX_ATTEMPTS; attempt_count++) {
        result = agree_on_members(&admission);
        if (has_rank(&elastic->membership.masked, group->rank)) return result;
        if (result == ferrySuccess) result = connect_joining_ranks(&admission);
        if (result == ferrySuccess) break;
        if (!first_error) snprintf(message, sizeof message, "%s", ferryGetLastError());
        first_error = first_error ? first_error : result;
        admission.joining = (struct rank_set){};
    }
    if (result != ferrySuccess) {
        close_gate(elastic);
        elastic->has_request = false;
        fail_mask_change(group, result);
    }
    if (first_error) set_last_error(message);
    return first_error;
}

ferryResult_t ferryGroupAdmit(ferryGroup_t handle, const uint8_t *joining) {
    struct group *group;
    TRY(get_elastic_group(handle, &group));
    REQUIRE(!joining || !joining[group->rank], "joining[%d] is set, but that is this rank",
            group->rank);
    return run_mask_call(group, admit_ranks, joining);
}
