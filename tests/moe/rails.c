/* Unit tests of forwarder selection (src/plan/topology.c). */
#include <criterion/criterion.h>
#include <stdlib.h>

#include "plan/topology.h"

enum { NODE_SIZE = 8 };

/* Each NODE_SIZE consecutive ranks have peer access to each other. */
static const struct topology *build_cluster(const int *rails, int rank_count, uint64_t masked) {
    static struct topology topology;
    struct rank_set p2p_masks[rank_count];
    for (int rank = 0; rank < rank_count; rank++)
        p2p_masks[rank] = (struct rank_set){{0xFFull << rank / NODE_SIZE * NODE_SIZE}};
    build_topology(&topology, p2p_masks, rails, rank_count, &(struct rank_set){{masked}});
    return &topology;
}

Test(plain, only_the_peer_of_a_masked_rank_crosses_rails) {
    const int rails[] = {0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7};
    const struct topology *topology = build_cluster(rails, 16, 1 << 2);
    FOR_EACH_UNMASKED (rank, &topology->masked, 16) {
        int forwarder = get_ingress_rank(topology, rank, rank < NODE_SIZE);
        cr_assert_eq(rails[forwarder] == rails[rank], rank != 10, "rank %d", rank);
    }
}

Test(plain, forwarders_follow_gpus_in_any_rank_order) {
    const int rails[] = {7, 6, 5, 4, 3, 2, 1, 0, 4, 5, 6, 7, 0, 1, 2, 3};
    const struct topology *topology = build_cluster(rails, 16, 0);
    for (int rank = 0; rank < 16; rank++)
        cr_assert_eq(rails[get_ingress_rank(topology, rank, rank < NODE_SIZE)], rails[rank]);
}

Test(plain, node_with_unknown_gpus_uses_local_ranks_as_rails) {
    const int rails[] = {7, 6, 5, 4, 3, 2, 1, -1, MAX_LOCAL_RANKS, 2};
    const struct topology *topology = build_cluster(rails, 10, 0);
    for (int rank = 0; rank < 10; rank++)
        cr_assert_eq(topology->rail_by_rank[rank], rank % NODE_SIZE);
}

Test(plain, ranks_that_share_a_rail_have_different_forwarders) {
    const int rails[] = {3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3};
    const struct topology *topology = build_cluster(rails, 16, 0);
    for (int rank = 0; rank < 16; rank++)
        cr_assert_eq(get_ingress_rank(topology, rank, rank < NODE_SIZE), rank ^ NODE_SIZE);
}

static bool has_rail_on_node(const struct topology *topology, int rail, int node) {
    FOR_EACH_UNMASKED (rank, &topology->masked, topology->rank_count)
        if (topology->node_by_rank[rank] == node && topology->rail_by_rank[rank] == rail)
            return true;
    return false;
}

static void check_forwarders(const struct topology *topology, int src_node, int dst_node) {
    int src_counts[MAX_RANKS] = {};
    int max_count =
        (get_node_rank_count(topology, src_node) - 1) / get_node_rank_count(topology, dst_node) + 1;
    FOR_EACH_UNMASKED (rank, &topology->masked, topology->rank_count) {
        if (topology->node_by_rank[rank] != src_node) continue;
        int forwarder = get_ingress_rank(topology, rank, dst_node),
            rail = topology->rail_by_rank[rank];
        bool has_rail = has_rail_on_node(topology, rail, dst_node);
        cr_assert(topology->node_by_rank[forwarder] == dst_node &&
                  ++src_counts[forwarder] <= max_count &&
                  has_rail == (topology->rail_by_rank[forwarder] == rail));
    }
}

Test(plain, forwarders_stay_on_their_rail_and_are_balanced_under_any_mask) {
    enum { RANK_COUNT = 3 * NODE_SIZE };
    unsigned seed = 1;
    for (int round = 0; round < 100; round++) {
        int rails[RANK_COUNT];
        for (int rank = 0; rank < RANK_COUNT; rank++)
            rails[rank] = (3 * rank + round * (rank / NODE_SIZE)) % 11;
        const struct topology *topology = build_cluster(rails, RANK_COUNT, rand_r(&seed));
        for (int dst_node = 0; dst_node < topology->node_count; dst_node++) {
            for (int src_node = 0; src_node < topology->node_count; src_node++)
                check_forwarders(topology, src_node, dst_node);
            int max_count = 0;
            FOR_EACH_UNMASKED (rank, &topology->masked, RANK_COUNT) {
                struct net_peer_list peers;
                find_net_peers(topology, rank, &peers);
                if (topology->node_by_rank[rank] == dst_node && peers.remote_src_count > max_count)
                    max_count = peers.remote_src_count;
            }
            cr_assert_eq(get_max_remote_src_count(topology, dst_node), max_count);
        }
    }
}
