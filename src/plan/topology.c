/* See topology.h. */
#include "topology.h"

static void assign_local_ranks(struct topology *topology) {
    FOR_EACH_UNMASKED (rank, &topology->masked, topology->rank_count)
        topology->local_rank_by_rank[rank] =
            topology->first_rank_index[topology->node_by_rank[rank] + 1]++;
    for (int node = 0; node < topology->node_count; node++)
        topology->first_rank_index[node + 1] += topology->first_rank_index[node];
    FOR_EACH_UNMASKED (rank, &topology->masked, topology->rank_count)
        topology->ranks_by_node[topology->first_rank_index[topology->node_by_rank[rank]] +
                                topology->local_rank_by_rank[rank]] = rank;
}

enum { MAX_RAILS = MAX_LOCAL_RANKS };

/* `rails` may be null. */
static void assign_rails(struct topology *topology, const int *rails, int node) {
    const uint16_t *ranks = get_node_ranks(topology, node);
    int rank_count = get_node_rank_count(topology, node);
    bool has_rails = rails;
    for (int i = 0; has_rails && i < rank_count; i++)
        has_rails = rails[ranks[i]] >= 0 && rails[ranks[i]] < MAX_RAILS;
    uint8_t rail_sizes[MAX_RAILS] = {};
    for (int local_rank = 0; local_rank < rank_count; local_rank++) {
        int rank = ranks[local_rank];
        topology->rail_by_rank[rank] = has_rails ? rails[rank] : local_rank;
        topology->index_in_rail_by_rank[rank] = rail_sizes[topology->rail_by_rank[rank]]++;
    }
}

void build_topology(struct topology *topology, const struct rank_set *p2p_masks, const int *rails,
                    int rank_count, const struct rank_set *masked) {
    *topology = (struct topology){.rank_count = rank_count, .masked = *masked};
    for (int rank = 0; rank < rank_count; rank++) topology->node_by_rank[rank] = INVALID_NODE;
    uint8_t node_sizes[MAX_RANKS] = {};
    FOR_EACH_UNMASKED (rank, masked, rank_count) {
        uint8_t accessible_counts[MAX_RANKS] = {};
        FOR_EACH_UNMASKED (other, masked, rank)
            accessible_counts[topology->node_by_rank[other]] +=
                has_rank(&p2p_masks[rank], other) && has_rank(&p2p_masks[other], rank);
        int node = 0;
        while (accessible_counts[node] < node_sizes[node] || node_sizes[node] == MAX_LOCAL_RANKS)
            node++;
        topology->node_by_rank[rank] = node;
        topology->node_count += !node_sizes[node]++;
    }
    assign_local_ranks(topology);
    for (int node = 0; node < topology->node_count; node++) assign_rails(topology, rails, node);
}

void mask_topology(struct topology *topology, const struct topology *base,
                   const struct rank_set *masked) {
    *topology = (struct topology){
        .rank_count = base->rank_count, .limits = base->limits, .masked = *masked};
    int rails[MAX_RANKS];
    uint16_t node_numbers[MAX_RANKS] = {}; /* 1 + the new number of each node of `base` */
    for (int rank = 0; rank < base->rank_count; rank++) {
        rails[rank] = base->rail_by_rank[rank];
        topology->node_by_rank[rank] = INVALID_NODE;
        if (has_rank(masked, rank)) continue;
        uint16_t *number = &node_numbers[base->node_by_rank[rank]];
        if (!*number) *number = ++topology->node_count;
        topology->node_by_rank[rank] = *number - 1;
    }
    assign_local_ranks(topology);
    for (int node = 0; node < topology->node_count; node++) assign_rails(topology, rails, node);
}

void build_uniform_topology(struct topology *topology, int node_count, int local_rank_count) {
    *topology =
        (struct topology){.rank_count = node_count * local_rank_count, .node_count = node_count};
    for (int rank = 0; rank < topology->rank_count; rank++)
        topology->node_by_rank[rank] = rank / local_rank_count;
    assign_local_ranks(topology);
    for (int node = 0; node < node_count; node++) assign_rails(topology, nullptr, node);
}

/* The ranks of one node, in order of rail and then of rank. */
struct rail_order {
    uint8_t rail_sizes[MAX_RAILS], first_indices[MAX_RAILS];
    uint16_t ranks[MAX_LOCAL_RANKS];
};

static struct rail_order sort_by_rail(const struct topology *topology, int node) {
    struct rail_order order = {};
    const uint16_t *ranks = get_node_ranks(topology, node);
    int rank_count = get_node_rank_count(topology, node);
    for (int i = 0; i < rank_count; i++) order.rail_sizes[topology->rail_by_rank[ranks[i]]]++;
    for (int rail = 1; rail < MAX_RAILS; rail++)
        order.first_indices[rail] = order.first_indices[rail - 1] + order.rail_sizes[rail - 1];
    for (int i = 0; i < rank_count; i++)
        order.ranks[order.first_indices[topology->rail_by_rank[ranks[i]]] +
                    topology->index_in_rail_by_rank[ranks[i]]] = ranks[i];
    return order;
}

/* Sources whose rail is missing on `node` take its idle ranks in order, and then all cyclically. */
static int get_cross_rail_ingress_rank(const struct topology *topology, int src_rank, int node,
                                       const struct rail_order *dst) {
    struct rail_order src = sort_by_rail(topology, topology->node_by_rank[src_rank]);
    int index = topology->index_in_rail_by_rank[src_rank];
    for (int rail = 0; rail < topology->rail_by_rank[src_rank]; rail++)
        if (!dst->rail_sizes[rail]) index += src.rail_sizes[rail];
    int rank_count = get_node_rank_count(topology, node);
    for (int i = 0; i < rank_count; i++) {
        int rank = dst->ranks[i];
        bool is_idle =
            topology->index_in_rail_by_rank[rank] >= src.rail_sizes[topology->rail_by_rank[rank]];
        if (is_idle && !index--) return rank;
    }
    return dst->ranks[index % rank_count];
}

int get_ingress_rank(const struct topology *topology, int src_rank, int node) {
    int rail = topology->rail_by_rank[src_rank], index = topology->index_in_rail_by_rank[src_rank];
    const uint16_t *ranks = get_node_ranks(topology, node);
    for (int i = 0; i < get_node_rank_count(topology, node); i++)
        if (topology->rail_by_rank[ranks[i]] == rail &&
            topology->index_in_rail_by_rank[ranks[i]] == index)
            return ranks[i];
    struct rail_order dst = sort_by_rail(topology, node);
    if (!dst.rail_sizes[rail]) return get_cross_rail_ingress_rank(topology, src_rank, node, &dst);
    return dst.ranks[dst.first_indices[rail] + index % dst.rail_sizes[rail]];
}

void find_net_peers(const struct topology *topology, int rank, struct net_peer_list *peers) {
    int self_node = topology->node_by_rank[rank];
    peers->count = 0;
    FOR_EACH_UNMASKED (src_rank, &topology->masked, topology->rank_count)
        if (topology->node_by_rank[src_rank] != self_node &&
            get_ingress_rank(topology, src_rank, self_node) == rank)
            peers->ranks[peers->count++] = src_rank;
    peers->remote_src_count = peers->count;
    for (int node = 0; node < topology->node_count; node++) {
        int forwarder = get_ingress_rank(topology, rank, node);
        if (get_ingress_rank(topology, forwarder, self_node) != rank)
            peers->ranks[peers->count++] = forwarder;
    }
}

int get_max_remote_src_count(const struct topology *topology, int node) {
    int counts[MAX_LOCAL_RANKS] = {}, max_count = 0;
    FOR_EACH_UNMASKED (src_rank, &topology->masked, topology->rank_count) {
        if (topology->node_by_rank[src_rank] == node) continue;
        int local_rank = topology->local_rank_by_rank[get_ingress_rank(topology, src_rank, node)];
        if (++counts[local_rank] > max_count) max_count++;
    }
    return max_count;
}

int find_net_peer_index(const struct net_peer_list *peers, int rank) {
    int index = peers->count - 1;
    while (index >= 0 && peers->ranks[index] != rank) index--;
    return index;
}
