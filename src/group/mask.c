/* ferryGroupSetMask and ferryGroupGetMask. */
#include "mask.h"

#include "util/check.h"

ferryResult_t get_elastic_group(ferryGroup_t handle, struct group **group) {
    TRY(get_group(handle, group));
    if ((*group)->elastic) return ferrySuccess;
    return FAIL(ferryInvalidUsage,
                "this call needs a group that was created with config.elasticity");
}

static ferryResult_t prepare_mask_change(struct group *group) {
    TRY(check_not_suspended(group));
    TRY(group->backend->synchronize_device(group->backend_state));
    if (__atomic_load_n(group->errors.fatal_failure, __ATOMIC_ACQUIRE))
        group->last_finished_batch = group->last_sent_batch;
    return check_no_batch_in_flight(group);
}

ferryResult_t run_mask_call(struct group *group,
                            ferryResult_t function(struct group *, const uint8_t *),
                            const uint8_t *flags) {
    TRY(lock_group(group));
    ferryResult_t result = prepare_mask_change(group);
    lock_membership(group);
    if (result == ferrySuccess) result = function(group, flags);
    unlock_membership(group);
    pthread_mutex_unlock(&group->lock);
    return result;
}

static ferryResult_t request_mask(struct group *group, const uint8_t *mask) {
    struct elastic *elastic = group->elastic;
    if (!elastic->is_connected)
        return FAIL(ferryInvalidUsage,
                    "the group has no memory since a call failed; call ferryGroupAdmit");
    elastic->requested_mask = make_rank_set(mask, group->rank_count);
    add_ranks(&elastic->requested_mask, &group->topology.masked);
    elastic->has_request = true;
    close_gate(elastic);
    publish_mask(group);
    clear_fatal_failure(&group->errors);
    return ferrySuccess;
}

ferryResult_t ferryGroupSetMask(ferryGroup_t handle, const uint8_t *mask) {
    struct group *group;
    TRY(get_elastic_group(handle, &group));
    REQUIRE(!mask || !mask[group->rank], "mask[%d] is set, but this rank cannot mask itself",
            group->rank);
    return run_mask_call(group, request_mask, mask);
}

ferryResult_t ferryGroupGetMask(ferryGroup_t handle, const int32_t **mask) {
    struct group *group;
    TRY(get_elastic_group(handle, &group));
    TRY(check_not_null("mask", mask));
    *mask = group->elastic->status->mask;
    return ferrySuccess;
}
