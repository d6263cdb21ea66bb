/* ferryGroupSuspend and ferryGroupResume. The addresses of the regions and the network buffers stay
 * reserved, and resuming maps new memory there, so the parameters of captured launches stay valid.
 * New memory is zero, which is also the state in which a new group starts. */
#include "reconnect.h"
#include "setup.h"
#include "util/check.h"

static void release_memory(struct group *group) {
    group->is_suspended = true;
    if (group->elastic) {
        disconnect_elastic_group(group);
        group->backend->release_memory(&group->elastic->private_region);
        return;
    }
    detach_counters(group);
    if (group->net_context) {
        net_context_disconnect(group->net_context);
        net_buffers_suspend(&group->net_context->buffers, group->backend);
    }
    for (int local_rank = 0; local_rank < group->local_rank_count; local_rank++) {
        struct shared_mapping *shared = group->mappings[local_rank];
        /* A rank in this process releases its region itself. Only imported ones have no key. */
        if (local_rank == group->local_rank || !shared->key)
            group->backend->release_memory(&shared->mapping);
    }
}

static struct group_setup begin_collective(struct group *group, const char *action) {
    bootstrap_begin_generation(group->bootstrap, get_masked_ranks(group),
                               get_collective_timeout_ms(group));
    struct group_setup setup = make_group_setup(group, get_masked_ranks(group), action);
    setup.keeps_topology = true;
    return setup;
}

static ferryResult_t wait_until_idle(struct group *group) {
    TRY(check_no_batch_in_flight(group));
    TRY(group->backend->synchronize_device(group->backend_state));
    return check_failure(&group->errors);
}

/* Once the ranks have exchanged their status, none accesses another's memory. */
static ferryResult_t agree_to_suspend(struct group *group, ferryResult_t result) {
    if (has_rank(get_masked_ranks(group), group->rank))
        return FAIL(ferryRemoteError, "rank %d has been masked by the other ranks", group->rank);
    if (!result && group->elastic && group->elastic->has_request)
        result =
            FAIL(ferryInvalidUsage, "the mask from ferryGroupSetMask has not taken effect yet; "
                                    "call ferryBarrier with acrossRanks first");
    struct group_setup setup = begin_collective(group, "suspend");
    ferryResult_t setup_result = open_setup(&setup);
    result = exchange_status(&setup, setup_result ? setup_result : result);
    close_setup(&setup);
    return result;
}

static ferryResult_t suspend_group(struct group *group) {
    if (group->is_suspended) return ferrySuccess;
    ferryResult_t result = wait_until_idle(group);
    lock_membership(group);
    result = agree_to_suspend(group, result);
    if (result == ferrySuccess) release_memory(group);
    unlock_membership(group);
    return result;
}

static ferryResult_t resume_group(struct group *group) {
    if (!group->is_suspended) return ferrySuccess;
    lock_membership(group);
    struct group_setup setup = begin_collective(group, "resume");
    ferryResult_t result;
    if (group->elastic) {
        result = connect_elastic_group(group, setup.action);
    } else {
        result = connect_group(&setup, open_setup(&setup));
        close_setup(&setup);
    }
    if (result == ferrySuccess)
        group->is_suspended = false;
    else
        release_memory(group);
    unlock_membership(group);
    return result;
}

static ferryResult_t run_locked(ferryGroup_t handle, ferryResult_t function(struct group *)) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(lock_group(group));
    ferryResult_t result = function(group);
    pthread_mutex_unlock(&group->lock);
    return result;
}

ferryResult_t ferryGroupSuspend(ferryGroup_t handle) {
    return run_locked(handle, suspend_group);
}

ferryResult_t ferryGroupResume(ferryGroup_t handle) {
    return run_locked(handle, resume_group);
}
