/* Group creation: a rank's local state, which connect.c then connects to the other ranks. */
#include <stdlib.h>

#include "elastic.h"
#include "monitor.h"
#include "setup.h"
#include "supervisor.h"
#include "util/check.h"
#include "util/host_description.h"
#include "util/settings.h"
#include "util/system.h"

ferryResult_t init_local_state(struct group_setup *setup, int ordinal,
                               const ferryConfig_t *config) {
    struct group *group = setup->group = calloc(1, sizeof *group);
    if (!group)
        return FAIL(ferryOutOfMemory, "cannot allocate host memory for a group of %d ranks",
                    setup->rank_count);
    group->rank = setup->rank;
    group->rank_count = setup->rank_count;
    group->lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    group->counters_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    TRY(register_group(group, &group->handle));
    TRY(settings_check());
    TRY(complete_config(config, group->rank_count, &group->config));
    REQUIRE(!group->config.elasticity || group->config.maxRanks == group->rank_count,
            "config.maxRanks is %d, but the group has %d ranks", group->config.maxRanks,
            group->rank_count);
    TRY(select_backend(&group->config.backend, &group->backend));
    TRY(group->backend->open(ordinal, &group->backend_state, &group->device, &group->host_status));
    if (group->config.elasticity) TRY(open_elastic(group, &setup->masked));
    group->errors = (struct error_state){.host_status = group->host_status,
                                         .fatal_failure =
                                             group->elastic ? &group->elastic->status->fatal_failure
                                                            : &group->host_status->failure,
                                         .lock = PTHREAD_MUTEX_INITIALIZER};
    TRY(create_monitor(&group->errors, group->config.timeoutMs, &group->monitor));
    arena_init(&group->arena, group->config.arenaBytes);
    TRY(fill_random_bytes(&group->nonce, sizeof group->nonce));
    const struct group *parent = setup->parent;
    group->node_name =
        parent ? parent->node_name : compute_node_name(config ? config->nodeId : nullptr);
    group->rail = parent ? parent->topology.rail_by_rank[parent->rank]
                         : find_gpu_index(get_host_description(), group->device.bus_id);
    return group->elastic ? start_supervisor(group) : ferrySuccess;
}

static ferryResult_t set_up_group(struct group_setup *setup, int ordinal,
                                  const ferryConfig_t *config, ferryGroup_t *group) {
    ferryResult_t result = open_setup(setup);
    result = connect_group(setup, result ? result : init_local_state(setup, ordinal, config));
    close_setup(setup);
    if (result != ferrySuccess) {
        group_free(setup->group);
        return result;
    }
    lock_membership(setup->group);
    if (setup->group->elastic) setup->group->elastic->is_connected = true;
    unlock_membership(setup->group);
    *group = setup->group->handle;
    return ferrySuccess;
}

/* Every rank must reach the first allgather, so an invalid config is reported later. */
static int get_max_rank_count(const ferryConfig_t *config, int rank_count) {
    bool has_max_ranks = config && config->size >= sizeof *config &&
                         config->maxRanks > rank_count && config->maxRanks <= MAX_RANKS;
    return has_max_ranks ? config->maxRanks : rank_count;
}

ferryResult_t group_create(int rank, int rank_count, ferryAllgather_t allgather, void *context,
                           int ordinal, const ferryConfig_t *config, ferryGroup_t *group) {
    TRY(check_not_null("group", group));
    TRY(check_range("ranks", rank_count, 1, MAX_RANKS));
    TRY(check_range("rank", rank, 0, rank_count - 1));
    REQUIRE(allgather, "allgather is NULL");
    struct group_setup setup = {.allgather = allgather,
                                .allgather_context = context,
                                .rank = rank,
                                .rank_count = get_max_rank_count(config, rank_count)};
    for (int absent_rank = rank_count; absent_rank < setup.rank_count; absent_rank++)
        add_rank(&setup.masked, absent_rank);
    return set_up_group(&setup, ordinal, config, group);
}

ferryResult_t shrink_group(struct group *parent, const struct rank_set *masked,
                           const ferryConfig_t *config, ferryGroup_t *group) {
    struct group_setup setup = {.bootstrap = parent->bootstrap,
                                .parent = parent,
                                .rank = parent->rank,
                                .rank_count = parent->rank_count,
                                .masked = *masked};
    return set_up_group(&setup, parent->device.ordinal, config, group);
}

ferryResult_t ferryGroupCreateWithAllgather(int rank, int ranks, ferryAllgather_t allgather,
                                            void *context, const ferryConfig_t *config,
                                            ferryGroup_t *group) {
    return group_create(rank, ranks, allgather, context, -1, config, group);
}
