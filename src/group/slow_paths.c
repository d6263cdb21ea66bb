/* Finds the paths of a group that are slower than its hardware permits. The code that selects each
 * path logs the cause and the fix. */
#include "setup.h"
#include "util/system.h"

static int find_slow_network_paths(const struct net_context *context) {
    if (!context || !context->transport) return 0;
    if (transport_is_rdma(context->transport))
        return context->buffers.memory_kind == LINK_MEMORY_HOST ? ferrySlowPathHostStaging : 0;
    char device_name[NAME_MAX + 1];
    return find_rdma_device(device_name) ? ferrySlowPathTcp : 0;
}

int find_slow_paths(const struct group_setup *setup) {
    const struct group *group = setup->group;
    const struct peer_info *self = &setup->self_info;
    int paths = find_slow_network_paths(group->net_context);
    FOR_EACH_UNMASKED (peer, &setup->masked, group->rank_count) {
        const struct peer_info *info = &setup->peer_infos[peer];
        if (group->links[peer] != ferryLinkNetwork || self->device.ordinal < 0) continue;
        if (is_same_host(self, info) && !is_same_gpu(self, info))
            paths |= ferrySlowPathNetworkInHost;
        if (is_remote_clique_peer(setup, peer)) paths |= ferrySlowPathNetworkInClique;
    }
    return paths;
}
