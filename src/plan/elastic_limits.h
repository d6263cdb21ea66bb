/* The sizes that an elastic group plans for. *Limits* hold for the group's whole life, since graphs
 * freeze shared-memory and route layouts. *Capacities* size the memory that the ranks allocate when
 * they connect, and hold for the masks that need no allocation. */
#pragma once
#include "topology.h"

/* Sets topology->limits and config->maxNodes from the topology at creation. */
void set_topology_limits(struct topology *topology, ferryConfig_t *config);

struct peer_counts {
    int local_rank_count, remote_src_count, net_peer_count;
    int ring_count; /* of served sources times local ranks */
};

struct peer_counts compute_peer_limits(const struct topology *topology);

/* For the ranks of `node`. They suffice if each node keeps half of its ranks, and for any mask in a
 * group of up to 8 ranks. */
struct peer_counts compute_peer_capacities(const struct topology *topology, int node);

/* Fails unless `rank` has at most these counts in `topology`. */
ferryResult_t check_peer_counts(const struct topology *topology, int rank,
                                struct peer_counts counts, const char *remedy);
