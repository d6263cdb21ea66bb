/* Group queries and destruction. */
#include "group.h"

#include <stdlib.h>

#include "backend/ipc.h"
#include "bootstrap/socket_bootstrap.h"
#include "elastic.h"
#include "monitor.h"
#include "proxy/net_context.h"
#include "supervisor.h"
#include "util/check.h"

int ferryGetVersion(void) {
    return FERRY_VERSION;
}

ferryResult_t lock_group(struct group *group) {
    if (!pthread_mutex_lock(&group->lock)) return ferrySuccess;
    return FAIL(ferryInvalidUsage, "group is in use by an interrupted call of this thread");
}

void group_free(struct group *group) {
    if (!group) return;
    unregister_group(group->handle);
    stop_supervisor(group);
    net_context_close(group->net_context);
    destroy_monitor(group->monitor);
    bootstrap_close(group->bootstrap);
    for (int local_rank = 0; local_rank < group->local_rank_count; local_rank++)
        mapping_release(group->mappings[local_rank]);
    close_elastic(group);
    if (group->backend_state) group->backend->close(group->backend_state);
    arena_destroy(&group->arena);
    pthread_mutex_destroy(&group->lock);
    free(group);
}

ferryResult_t ferryGroupDestroy(ferryGroup_t handle) {
    /* The parent process still owns an inherited group's sockets and memory. */
    if (!handle || is_inherited_handle(handle)) return ferrySuccess;
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(lock_group(group));
    ferryResult_t result = group->backend->synchronize_device(group->backend_state);
    /* The group's error takes precedence: after a trap, it is the cause of the CUDA error. */
    ferryResult_t error =
        group->errors.was_failure_returned ? ferrySuccess : collect_error(&group->errors);
    if (error == ferryMaskChanged) error = ferrySuccess;
    pthread_mutex_unlock(&group->lock);
    group_free(group);
    return error ? error : result;
}

ferryResult_t ferryGroupGetAsyncError(ferryGroup_t handle) {
    struct group *group;
    TRY(get_group(handle, &group));
    return collect_error(&group->errors);
}

/* -1 for a masked rank. */
static int get_node(const struct group *group, int rank) {
    if (group->elastic) return group->elastic->nodes[rank];
    return has_rank(&group->topology.masked, rank) ? -1 : group->topology.node_by_rank[rank];
}

ferryResult_t ferryGroupGetInfo(ferryGroup_t handle, ferryGroupInfo_t *info) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(CHECK_STRUCT("info", info));
    *info = (ferryGroupInfo_t){
        .size = info->size,
        .rank = group->rank,
        .ranks = group->rank_count,
        .node = get_node(group, group->rank),
        .nodes = group->internode.node_count,
        .backend = group->config.backend,
        .device = group->device.ordinal,
        .sms = group->config.sms,
        .bulkCopies = group->device.has_bulk_copies,
        .timeoutMs = group->config.timeoutMs,
        .memoryBytes = get_memory_bytes(&group->layout),
        .arenaFreeBytes = arena_get_free_bytes(&group->arena),
    };
    return ferrySuccess;
}

static ferryResult_t get_group_with_peer(ferryGroup_t handle, int peer, struct group **group) {
    TRY(get_group(handle, group));
    return check_range("peer", peer, 0, (*group)->rank_count - 1);
}

ferryResult_t ferryGroupGetLink(ferryGroup_t handle, int peer, ferryLink_t *link) {
    struct group *group;
    TRY(get_group_with_peer(handle, peer, &group));
    TRY(check_not_null("link", link));
    *link = get_node(group, peer) < 0 ? ferryLinkMasked : group->links[peer];
    return ferrySuccess;
}

ferryResult_t ferryGroupGetSlowPaths(ferryGroup_t handle, int *paths) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(check_not_null("paths", paths));
    *paths = group->slow_paths;
    return ferrySuccess;
}

ferryResult_t ferryGroupGetNode(ferryGroup_t handle, int peer, int *node) {
    struct group *group;
    TRY(get_group_with_peer(handle, peer, &group));
    TRY(check_not_null("node", node));
    *node = get_node(group, peer);
    return ferrySuccess;
}

ferryResult_t ferryGroupGetSplitTokens(ferryGroup_t handle, int topk, size_t rowBytes,
                                       int *tokens) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(check_range("topk", topk, 1, FERRY_MAX_TOPK));
    TRY(check_range("rowBytes", rowBytes, 0, FERRY_MAX_ROW_BYTES));
    TRY(check_not_null("tokens", tokens));
    *tokens =
        compute_max_split_tokens(&group->config, &group->layout.split_capacity, topk, rowBytes);
    return ferrySuccess;
}
