/* A group's ID, and ferryGroupJoin. admit.c describes the protocol. */
#include "group_id.h"
#include "mask.h"
#include "monitor.h"
#include "reconnect.h"
#include "setup.h"
#include "util/backoff.h"
#include "util/check.h"
#include "util/clock.h"

#define ID_MAGIC "ferryid"

ferryResult_t ferryGroupGetId(ferryGroup_t handle, ferryGroupId_t *id) {
    struct group *group;
    TRY(get_elastic_group(handle, &group));
    TRY(check_not_null("id", id));
    struct group_id contents;
    memset(&contents, 0, sizeof contents); /* the padding too, since the ID leaves the process */
    memcpy(contents.magic, ID_MAGIC, sizeof contents.magic);
    contents.version = FERRY_VERSION;
    contents.limits = group->elastic->limits;
    contents.address = bootstrap_get_addresses(group->bootstrap)[group->rank];
    contents.config = group->config;
    *id = (ferryGroupId_t){};
    memcpy(id, &contents, sizeof contents);
    return ferrySuccess;
}

static ferryResult_t parse_id(const ferryGroupId_t *id, struct group_id *contents) {
    TRY(check_not_null("id", id));
    memcpy(contents, id, sizeof *contents);
    const ferryConfig_t *config = &contents->config;
    REQUIRE(!memcmp(contents->magic, ID_MAGIC, sizeof contents->magic) && config->elasticity &&
                config->maxRanks <= MAX_RANKS && contents->limits.node_count == config->maxNodes &&
                config->maxNodes > 0 && contents->limits.node_size > 0 &&
                contents->limits.node_size <= MAX_LOCAL_RANKS &&
                contents->address.socket_bytes <= sizeof contents->address.socket,
            "id is not from ferryGroupGetId");
    REQUIRE(contents->version == FERRY_VERSION, "id is from version %d of Ferry, and this is %d",
            contents->version, FERRY_VERSION);
    return ferrySuccess;
}

static ferryResult_t merge_config(const ferryConfig_t *given, ferryConfig_t *config) {
    config->size = sizeof *config;
    config->nodeId = nullptr;
    if (!given) return ferrySuccess;
    ferryConfig_t local;
    TRY(copy_struct("config", given, MIN_CONFIG_BYTES, &local, sizeof local));
    config->sms = local.sms;
    config->timeoutMs = local.timeoutMs;
    config->arenaBytes = local.arenaBytes;
    config->nodeId = local.nodeId;
    return ferrySuccess;
}

/* Whether a member has begun a generation with this rank, and all addresses for it have arrived. */
static bool find_admission(const struct group *group, uint64_t *generation,
                           struct rank_set *masked) {
    for (int rank = 0; rank < group->rank_count; rank++) {
        const struct rank_set *peer_masked;
        *generation = bootstrap_get_peer_generation(group->bootstrap, rank, &peer_masked);
        *masked = *peer_masked;
        if (*generation % PURPOSE_COUNT != PURPOSE_RECONNECT || has_rank(masked, group->rank))
            continue;
        FOR_EACH_UNMASKED (peer, masked, group->rank_count)
            if (!bootstrap_get_addresses(group->bootstrap)[peer].socket_bytes) return false;
        return true;
    }
    return false;
}

static ferryResult_t wait_for_admission(struct group *group) {
    int64_t timeout_ms = get_collective_timeout_ms(group), deadline_ms = get_time_ms() + timeout_ms;
    struct rank_set *masked = &group->elastic->membership.masked;
    uint64_t generation;
    for (struct backoff backoff = BOOTSTRAP_BACKOFF;; sleep_with_backoff(&backoff)) {
        TRY(bootstrap_receive(group->bootstrap));
        if (find_admission(group, &generation, masked)) break;
        if (get_time_ms() > deadline_ms)
            return FAIL(ferryTimeout,
                        "the members have not called ferryGroupAdmit for rank %d within %" PRId64
                        " ms, or id is not of their group",
                        group->rank, timeout_ms);
    }
    bootstrap_enter_generation(group->bootstrap, generation, masked, timeout_ms);
    return ferrySuccess;
}

static ferryResult_t join_group(struct group *group, const struct group_id *id) {
    struct bootstrap_address address = {};
    group->elastic->limits = id->limits;
    TRY(start_monitor(group->monitor)); /* the clock of the bootstrap's timeouts */
    TRY(open_bootstrap(group, id->address.socket.any.sa_family != AF_UNIX, &address));
    bootstrap_get_addresses(group->bootstrap)[group->rank] = address;
    TRY(bootstrap_request_join(group->bootstrap, &id->address));
    TRY(wait_for_admission(group));
    return connect_elastic_group(group, "extend");
}

ferryResult_t ferryGroupJoin(const ferryGroupId_t *id, int rank, const ferryConfig_t *config,
                             ferryGroup_t *group) {
    struct group_id contents;
    TRY(check_not_null("group", group));
    TRY(parse_id(id, &contents));
    TRY(check_range("rank", rank, 0, contents.config.maxRanks - 1));
    TRY(merge_config(config, &contents.config));
    struct group_setup setup = {.rank = rank, .rank_count = contents.config.maxRanks};
    ferryResult_t result = init_local_state(&setup, -1, &contents.config);
    if (result == ferrySuccess) {
        lock_membership(setup.group);
        result = join_group(setup.group, &contents);
        unlock_membership(setup.group);
    }
    if (result == ferrySuccess)
        *group = setup.group->handle;
    else
        group_free(setup.group);
    return result;
}
