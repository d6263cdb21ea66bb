/* Which ranks share a node, and which forward for which (kernels/common/topology_table.h). */
#pragma once
#include "kernels/common/region.h"
#include "kernels/common/topology_table.h"

struct rank_set {
    uint64_t bits[MAX_RANKS / 64];
};

static inline void add_rank(struct rank_set *set, int rank) {
    set->bits[rank / 64] |= 1ull << rank % 64;
}

static inline bool has_rank(const struct rank_set *set, int rank) {
    return set->bits[rank / 64] >> rank % 64 & 1;
}

/* `flags` has an element for each rank, or is NULL. */
static inline struct rank_set make_rank_set(const uint8_t *flags, int rank_count) {
    struct rank_set set = {};
    for (int rank = 0; flags && rank < rank_count; rank++)
        if (flags[rank]) add_rank(&set, rank);
    return set;
}

static inline void add_ranks(struct rank_set *set, const struct rank_set *other) {
    for (int i = 0; i < MAX_RANKS / 64; i++) set->bits[i] |= other->bits[i];
}

static inline void remove_ranks(struct rank_set *set, const struct rank_set *other) {
    for (int i = 0; i < MAX_RANKS / 64; i++) set->bits[i] &= ~other->bits[i];
}

static inline bool is_same_set(const struct rank_set *set, const struct rank_set *other) {
    return !memcmp(set, other, sizeof *set);
}

#define FOR_EACH_UNMASKED(rank, masked, rank_count) \
    for (int rank = 0; rank < (rank_count); rank++) \
        if (!has_rank(masked, rank))

/* What the launches of an elastic group are planned for. It never changes; zero in other groups. */
struct topology_limits {
    int node_count;
    int node_size; /* of the largest node at creation; sizes the rings of split calls */
};

/* Nodes are numbered by their lowest rank. A masked rank is on INVALID_NODE, and is absent from
 * ranks_by_node.
 *
 * A rank's rail is the index of its GPU among all GPUs of the host, whichever of those are in the
 * group. A rail-optimized fabric connects the NICs of equal rails most directly, and a rail-only
 * fabric connects no others. A node that spans hosts has several ranks on each rail. */
struct topology {
    int rank_count, node_count;
    struct topology_limits limits;
    struct rank_set masked;
    uint16_t node_by_rank[MAX_RANKS], local_rank_by_rank[MAX_RANKS];
    uint16_t ranks_by_node[MAX_RANKS];
    uint16_t first_rank_index[MAX_RANKS + 1]; /* of each node in ranks_by_node */
    uint8_t rail_by_rank[MAX_RANKS];
    uint8_t index_in_rail_by_rank[MAX_RANKS]; /* among the ranks of its node and rail */
};

/* p2p_masks[rank] has the ranks whose memory that rank can access. A rank joins the first node that
 * is not full, and with all of whose ranks it has peer access in both directions. A node uses its
 * local ranks as rails unless its `rails` are all in [0, MAX_LOCAL_RANKS). */
void build_topology(struct topology *topology, const struct rank_set *p2p_masks, const int *rails,
                    int rank_count, const struct rank_set *masked);

/* `base` without the `masked` ranks, which include its own masked ones. Rails are unchanged. */
void mask_topology(struct topology *topology, const struct topology *base,
                   const struct rank_set *masked);

void build_uniform_topology(struct topology *topology, int node_count, int local_rank_count);

static inline int get_node_rank_count(const struct topology *topology, int node) {
    return topology->first_rank_index[node + 1] - topology->first_rank_index[node];
}

static inline const uint16_t *get_node_ranks(const struct topology *topology, int node) {
    return &topology->ranks_by_node[topology->first_rank_index[node]];
}

static inline int get_max_local_rank_count(const struct topology *topology) {
    int max_count = 1;
    for (int node = 0; node < topology->node_count; node++)
        max_count = max_u32(max_count, get_node_rank_count(topology, node));
    return max_count;
}

static inline bool is_elastic_topology(const struct topology *topology) {
    return topology->limits.node_count;
}

static inline int get_planned_node_count(const struct topology *topology) {
    return is_elastic_topology(topology) ? topology->limits.node_count : topology->node_count;
}

/* True unless every rank is on one node, and is never masked. */
static inline bool needs_topology_table(const struct topology *topology) {
    return is_elastic_topology(topology) || get_node_rank_count(topology, 0) < topology->rank_count;
}

/* The rank that injects a source's tokens on `node`: on the same rail, where the node has one.
 * Sources are distributed evenly over a rail's ranks, and the others over all ranks of `node`. */
int get_ingress_rank(const struct topology *topology, int src_rank, int node);

/* A rank's network peers: its remote sources in rank order, then its other forwarders. */
struct net_peer_list {
    int count, remote_src_count;
    uint16_t ranks[MAX_RANKS];
};

void find_net_peers(const struct topology *topology, int rank, struct net_peer_list *peers);

/* The most remote sources that any rank of `node` has. */
int get_max_remote_src_count(const struct topology *topology, int node);

/* -1 if `rank` is not in the list. */
int find_net_peer_index(const struct net_peer_list *peers, int rank);
