/* See elastic_limits.h. */
#include "elastic_limits.h"

#include <sys/param.h>

#include "util/log.h"

enum { SMALL_GROUP_SIZE = 8, TYPICAL_NODE_SIZE = 8 };

static int get_unmasked_count(const struct topology *topology) {
    return topology->first_rank_index[topology->node_count];
}

void set_topology_limits(struct topology *topology, ferryConfig_t *config) {
    int node_size = get_max_local_rank_count(topology);
    if (!config->maxNodes)
        config->maxNodes = topology->node_count +
                           howmany(topology->rank_count - get_unmasked_count(topology), node_size);
    topology->limits = (struct topology_limits){config->maxNodes, node_size};
}

/* The last rank of a node forwards for all ranks of the other nodes. Forwarders have unequal
 * numbers of sources, so a node can have more rings than the group has ranks. */
struct peer_counts compute_peer_limits(const struct topology *topology) {
    enum { MAX_RINGS_PER_RANK = 4 };
    int rank_count = topology->rank_count, other_node_count = topology->limits.node_count - 1;
    int remote_src_count =
        MIN(rank_count - 1, other_node_count * MAX(topology->limits.node_size, TYPICAL_NODE_SIZE));
    return (struct peer_counts){MIN(rank_count, MAX_LOCAL_RANKS), remote_src_count,
                                MIN(rank_count - 1, remote_src_count + other_node_count),
                                MAX_RINGS_PER_RANK * rank_count};
}

struct peer_counts compute_peer_capacities(const struct topology *topology, int node) {
    struct peer_counts limits = compute_peer_limits(topology);
    int local_rank_count = get_node_rank_count(topology, node),
        remote_rank_count = get_unmasked_count(topology) - local_rank_count;
    int remote_src_count = get_unmasked_count(topology) <= SMALL_GROUP_SIZE
                               ? remote_rank_count
                               : 2 * get_max_remote_src_count(topology, node);
    remote_src_count = MIN(MIN(remote_src_count, remote_rank_count), limits.remote_src_count);
    return (struct peer_counts){local_rank_count, remote_src_count,
                                MIN(remote_rank_count, remote_src_count + topology->node_count - 1),
                                limits.ring_count};
}

ferryResult_t check_peer_counts(const struct topology *topology, int rank,
                                struct peer_counts counts, const char *remedy) {
    struct net_peer_list peers;
    find_net_peers(topology, rank, &peers);
    int local_rank_count = get_node_rank_count(topology, topology->node_by_rank[rank]);
    int max_src_count = MIN(counts.remote_src_count, counts.ring_count / local_rank_count - 1);
    if (peers.remote_src_count <= max_src_count && peers.count <= counts.net_peer_count)
        return ferrySuccess;
    return FAIL(
        ferryUnsupported,
        "rank %d would forward for %d ranks and have %d network peers, but has capacity for %d "
        "and %d; %s",
        rank, peers.remote_src_count, peers.count, max_src_count, counts.net_peer_count, remedy);
}
