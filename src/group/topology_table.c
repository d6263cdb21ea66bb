/* Builds a rank's topology table (kernels/common/topology_table.h) and copies it to its region. */
#include <stdlib.h>

#include "group.h"
#include "proxy/net_context.h"

static struct net_peer build_net_peer(struct group *group, const struct topology *topology,
                                      int peer_index) {
    const struct net_buffers *buffers = &group->net_context->buffers;
    const struct proxy_peer *peer = &group->net_context->peers[peer_index];
    size_t buffer_bytes = group->layout.net.buffer_bytes;
    int node = topology->node_by_rank[peer->rank];
    bool is_forwarder = get_ingress_rank(topology, group->rank, node) == peer->rank;
    char *send_buffer =
        buffers->memory_kind == LINK_MEMORY_SHARED
            ? (char *)peer->windows[WINDOW_RECV_BUFFERS].address + peer->remote_index * buffer_bytes
            : buffers->send_buffers + peer_index * buffer_bytes;
    return (struct net_peer){send_buffer, peer->rank, node, topology->first_rank_index[node],
                             is_forwarder ? get_node_rank_count(topology, node) : 0};
}

static void build_rank_locations(struct group *group, const struct topology *topology,
                                 const struct net_peer_list *peer_ranks,
                                 struct rank_location *locations) {
    int self_node = topology->node_by_rank[group->rank];
    uint16_t remote_src_counts[MAX_LOCAL_RANKS] = {};
    for (int rank = 0; rank < group->rank_count; rank++) locations[rank].node = INVALID_NODE;
    FOR_EACH_UNMASKED (rank, &topology->masked, group->rank_count) {
        int node = topology->node_by_rank[rank],
            ingress_local_rank =
                topology->local_rank_by_rank[get_ingress_rank(topology, rank, self_node)];
        int peer_index =
            find_net_peer_index(peer_ranks, get_ingress_rank(topology, group->rank, node));
        locations[rank] = (struct rank_location){
            node, peer_index, node == self_node ? 0 : ++remote_src_counts[ingress_local_rank],
            ingress_local_rank, topology->local_rank_by_rank[rank]};
    }
}

static void set_net_buffer_params(struct internode_params *params, const struct net_layout *layout,
                                  const struct net_buffers *buffers) {
    params->packed_buffers = buffers->recv_buffers;
    params->recv_buffers = buffers->recv_buffers + layout->packed_buffers_bytes;
    params->signals = buffers->signals;
    params->proxy_fifo = buffers->fifo;
}

void set_internode_sizes(const struct group *group, int net_peer_count, int remote_src_count,
                         struct internode_params *params) {
    const struct region_layout *layout = &group->layout;
    params->topology_table = group->region + layout->topology_table;
    params->topology_table_bytes = get_topology_table_bytes(group->rank_count, net_peer_count);
    params->net_peer_count = net_peer_count;
    params->remote_src_count = remote_src_count;
    params->remote_src_reciprocal = compute_reciprocal(remote_src_count);
    params->cached_metadata_count = layout->net.cached_metadata_count;
    params->buffer_bytes = layout->net.buffer_bytes;
    params->proxy_fifo_mask = layout->net.proxy_fifo_slot_count - 1;
    params->buffer_set_count = layout->net.buffer_set_count;
}

void fill_topology_table(struct group *group, const struct topology *topology, void *table,
                         struct internode_params *params) {
    struct net_peer_list peer_ranks;
    find_net_peers(topology, group->rank, &peer_ranks);
    params->node = topology->node_by_rank[group->rank];
    params->first_rank_index = topology->first_rank_index[params->node];
    set_internode_sizes(group, peer_ranks.count, peer_ranks.remote_src_count, params);
    if (peer_ranks.count)
        set_net_buffer_params(params, &group->layout.net, &group->net_context->buffers);

    struct net_peer *net_peers = memset(table, 0, params->topology_table_bytes);
    struct rank_location *locations = (struct rank_location *)(net_peers + peer_ranks.count);
    for (int peer_index = 0; peer_index < peer_ranks.count; peer_index++)
        net_peers[peer_index] = build_net_peer(group, topology, peer_index);
    build_rank_locations(group, topology, &peer_ranks, locations);
    memcpy(locations + group->rank_count, topology->ranks_by_node,
           group->rank_count * sizeof(uint16_t));
}

ferryResult_t build_topology_table(struct group *group) {
    size_t max_bytes = get_topology_table_bytes(group->rank_count, group->rank_count);
    void *table = malloc(max_bytes);
    if (!table)
        return FAIL(ferryOutOfMemory,
                    "cannot allocate %zu bytes of host memory for the topology table", max_bytes);
    fill_topology_table(group, &group->topology, table, &group->internode);
    ferryResult_t result =
        group->backend->copy(group->backend_state, group->region + group->layout.topology_table,
                             table, group->internode.topology_table_bytes);
    free(table);
    return result;
}
