/* Fills in and compares the peer_info of the ranks. */
#include "peer_info.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "util/environment.h"
#include "util/system.h"

static uint64_t process_nonce;

static void generate_process_nonce(void) {
    fill_random_bytes(&process_nonce, sizeof process_nonce);
}

static uint64_t hash_name(const char *name) {
    uint64_t hash = 0xCBF29CE484222325;
    while (*name) hash = (hash ^ (unsigned char)*name++) * 0x100000001B3;
    return hash;
}

struct node_name compute_node_name(const char *node_id) {
    char hostname[HOST_NAME_MAX + 1] = "";
    gethostname(hostname, sizeof hostname - 1);
    const char *const names[] = {node_id, get_environment_value("FERRY_NODE_ID")};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (names[i] && *names[i]) return (struct node_name){hash_name(names[i]), true};
    const char *host_id = get_environment_value("NCCL_HOSTID");
    return (struct node_name){hash_name(host_id && *host_id ? host_id : hostname), false};
}

/* Containers can have the same process ID and forked processes the same nonce, but no two
 * processes have both in common. */
uint64_t get_process_key(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, generate_process_nonce);
    return process_nonce + getpid();
}

ferryResult_t peer_info_init(struct peer_info *info, int rank, const ferryConfig_t *config,
                             const struct device *device, struct node_name node_name, int rail) {
    info->version = FERRY_VERSION;
    info->rank = rank;
    info->config = *config;
    info->device = *device;
    info->node_name = node_name;
    info->rail = rail;
    info->process_key = get_process_key();
    TRY(fill_random_bytes(&info->region_key, sizeof info->region_key));
    TRY(fill_random_bytes(&info->ipc_address, sizeof info->ipc_address));
    bool has_boot_id =
        read_first_line(info->boot_id, sizeof info->boot_id, "/proc/sys/kernel/random/boot_id");
    return has_boot_id ? ferrySuccess
                       : FAIL(ferrySystemError, "cannot read this host's boot_id: %m");
}

static ferryResult_t compare_peer_info(const struct peer_info *first, const struct peer_info *info,
                                       int rank) {
#define REQUIRE_EQUAL(member)                                                              \
    if (info->member != first->member)                                                     \
    return FAIL(ferryInvalidUsage, "ranks %d and %d disagree on " #member ": %zu and %zu", \
                first->rank, rank, (size_t)first->member, (size_t)info->member)
    REQUIRE_EQUAL(version);
    REQUIRE_EQUAL(config.backend);
    REQUIRE_EQUAL(config.mailboxBytes);
    REQUIRE_EQUAL(config.splitDepth);
    REQUIRE_EQUAL(config.splitTokens);
    REQUIRE_EQUAL(config.splitTopk);
    REQUIRE_EQUAL(config.splitRowBytes);
    REQUIRE_EQUAL(config.elasticity);
    REQUIRE_EQUAL(config.maxRanks);
    REQUIRE_EQUAL(config.maxNodes);
    if (info->rank == rank) return ferrySuccess;
    return FAIL(ferryInvalidUsage, "the allgather stored the data of rank %d at index %d",
                info->rank, rank);
}

ferryResult_t check_peer_infos(const struct peer_info *infos, int rank_count,
                               const struct rank_set *masked) {
    const struct peer_info *first = nullptr;
    FOR_EACH_UNMASKED (rank, masked, rank_count) {
        if (!first) first = &infos[rank];
        TRY(compare_peer_info(first, &infos[rank], rank));
    }
    return ferrySuccess;
}

bool is_same_host(const struct peer_info *info, const struct peer_info *other) {
    return !memcmp(info->boot_id, other->boot_id, sizeof info->boot_id);
}

bool is_same_gpu(const struct peer_info *info, const struct peer_info *other) {
    return info->device.ordinal >= 0 && is_same_host(info, other) &&
           !memcmp(info->device.uuid, other->device.uuid, sizeof info->device.uuid);
}
