/* Recovery: detects failed ranks, and creates a group without them. */
#include "bootstrap/socket_bootstrap.h"
#include "elastic.h"
#include "util/check.h"

ferryResult_t ferryGroupFindFailed(ferryGroup_t handle, uint8_t *failed) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(check_not_null("failed", failed));
    TRY(lock_group(group));
    lock_membership(group);
    struct rank_set unresponsive = *get_masked_ranks(group);
    bootstrap_begin_generation(group->bootstrap, &unresponsive, get_liveness_timeout_ms(group));
    ferryResult_t result = bootstrap_check_liveness(group->bootstrap, &unresponsive);
    unlock_membership(group);
    pthread_mutex_unlock(&group->lock);
    for (int rank = 0; !result && rank < group->rank_count; rank++)
        failed[rank] = has_rank(&unresponsive, rank);
    return result;
}

ferryResult_t ferryGroupReset(ferryGroup_t handle, const uint8_t *mask, const ferryConfig_t *config,
                              ferryGroup_t *fresh) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(check_not_null("fresh", fresh));
    REQUIRE(!mask || !mask[group->rank], "mask[%d] is set, but this rank cannot mask itself",
            group->rank);
    TRY(lock_group(group));
    lock_membership(group);
    struct rank_set masked = make_rank_set(mask, group->rank_count);
    add_ranks(&masked, get_masked_ranks(group));
    bootstrap_begin_generation(group->bootstrap, &masked, get_collective_timeout_ms(group));
    ferryResult_t result =
        has_rank(&masked, group->rank)
            ? FAIL(ferryRemoteError, "rank %d has been masked, so it cannot reset the group",
                   group->rank)
            : shrink_group(group, &masked, config ? config : &group->config, fresh);
    unlock_membership(group);
    pthread_mutex_unlock(&group->lock);
    return result;
}
