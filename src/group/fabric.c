/* Multi-node NVLink: the GPUs of one clique map each other's regions across hosts, through fabric
 * handles. That needs NVIDIA's IMEX service on both hosts, so before the topology is built each
 * rank exports a small allocation, and imports one from every other host of its clique. */
#include <stdio.h>

#include "bootstrap/peer_links.h"
#include "setup.h"
#include "util/settings.h"

enum { PROBE_BYTES = 2 << 20 };

static const struct clique no_clique;

static bool is_same_clique(const struct clique *clique, const struct clique *other) {
    return !memcmp(clique->cluster_uuid, other->cluster_uuid, sizeof clique->cluster_uuid) &&
           clique->id == other->id;
}

static bool is_valid_clique(const struct clique *clique) {
    return memcmp(clique->cluster_uuid, no_clique.cluster_uuid, sizeof clique->cluster_uuid) != 0;
}

bool is_remote_clique_peer(const struct group_setup *setup, int peer) {
    const struct clique *clique = &setup->fabric_infos[setup->rank].clique;
    return is_valid_clique(clique) && is_same_clique(clique, &setup->fabric_infos[peer].clique) &&
           !is_same_host(&setup->self_info, &setup->peer_infos[peer]);
}

/* Host names differ within a clique, so only a name that the user gave separates nodes. */
static bool is_fabric_candidate(const struct group_setup *setup, int peer) {
    struct node_name name = setup->self_info.node_name,
                     peer_name = setup->peer_infos[peer].node_name;
    return is_remote_clique_peer(setup, peer) && setup->fabric_infos[setup->rank].is_enabled &&
           setup->fabric_infos[peer].is_enabled &&
           (name.hash == peer_name.hash || (!name.is_explicit && !peer_name.is_explicit));
}

static bool has_several_hosts(const struct group_setup *setup) {
    FOR_EACH_UNMASKED (rank, &setup->masked, setup->rank_count)
        if (!is_same_host(&setup->self_info, &setup->peer_infos[rank])) return true;
    return false;
}

static struct fabric_info query_fabric_info(const struct group *group) {
    struct fabric_info info = {.clique = group->backend->get_clique(group->backend_state),
                               .is_enabled =
                                   setting_get_or_default(SETTING_MNNVL_ENABLE) &&
                                   read_max_p2p_distance(DISTANCE_NVLINK) >= DISTANCE_NVLINK};
    int64_t clique_id = setting_get_or_default(SETTING_MNNVL_CLIQUE_ID);
    if (clique_id >= 0) info.clique.id = clique_id;
    return info;
}

static void warn_of_unusable_fabric(const struct group_setup *setup, int peer, const char *cause) {
    LOG_WARN_ONCE(
        "ranks %d and %d use the slower network although NVLink connects their hosts. Run "
        "nvidia-imex on both, and give both access to one channel in "
        "/dev/nvidia-caps-imex-channels; or set NCCL_MNNVL_ENABLE=0. The cause: %s",
        setup->rank, peer, cause);
}

static void export_probe(struct group_setup *setup, struct mapping *probe) {
    struct group *group = setup->group;
    FOR_EACH_UNMASKED (peer, &setup->masked, setup->rank_count) {
        if (!is_fabric_candidate(setup, peer)) continue;
        setup->fabric_info.has_handle = !group->backend->create_fabric_region(
            group->backend_state, 0, probe, nullptr, &setup->fabric_info.handle);
        if (!setup->fabric_info.has_handle)
            warn_of_unusable_fabric(setup, peer, ferryGetLastError());
        return;
    }
}

static bool can_import_probe(const struct group_setup *setup, int peer) {
    const struct group *group = setup->group;
    struct mapping mapping = {.bytes = PROBE_BYTES};
    ferryResult_t result = group->backend->import_fabric_region(
        group->backend_state, &setup->fabric_infos[peer].handle, &mapping);
    if (result == ferrySuccess) {
        result = group->backend->enable_peer_access(group->backend_state, &mapping);
        group->backend->unmap(&mapping);
    }
    if (result != ferrySuccess) warn_of_unusable_fabric(setup, peer, ferryGetLastError());
    return result == ferrySuccess;
}

/* Returns a lower rank on the host of `peer` whose probe this rank has imported, or -1. */
static int find_linked_rank_on_host(const struct group_setup *setup, int peer) {
    FOR_EACH_UNMASKED (rank, &setup->masked, peer)
        if (has_rank(&setup->p2p_mask, rank) &&
            is_same_host(&setup->peer_infos[rank], &setup->peer_infos[peer]))
            return rank;
    return -1;
}

static void import_probes(struct group_setup *setup) {
    FOR_EACH_UNMASKED (peer, &setup->masked, setup->rank_count) {
        if (!setup->fabric_info.has_handle || !is_fabric_candidate(setup, peer)) continue;
        if (!setup->fabric_infos[peer].has_handle) {
            warn_of_unusable_fabric(setup, peer, "that rank cannot export a fabric handle");
        } else if (find_linked_rank_on_host(setup, peer) >= 0 || can_import_probe(setup, peer)) {
            setup->group->links[peer] = ferryLinkNvlink;
            add_rank(&setup->p2p_mask, peer);
        }
    }
}

static ferryResult_t exchange_fabric_infos(struct group_setup *setup) {
    return setup_allgather(setup, &setup->fabric_info, setup->fabric_infos,
                           sizeof setup->fabric_info);
}

static ferryResult_t probe_fabric(struct group_setup *setup) {
    struct mapping probe = {.bytes = PROBE_BYTES};
    log_expect_failures();
    export_probe(setup, &probe);
    ferryResult_t result = exchange_fabric_infos(setup);
    if (result == ferrySuccess) import_probes(setup);
    log_warn_of_failures();
    /* A probe must exist until every peer has imported it. */
    if (result == ferrySuccess) result = exchange_status(setup, ferrySuccess);
    if (setup->fabric_info.has_handle) setup->group->backend->unmap(&probe);
    return result;
}

ferryResult_t find_fabric_links(struct group_setup *setup) {
    if (!setup->group->backend->get_clique || !has_several_hosts(setup)) return ferrySuccess;
    setup->fabric_info = query_fabric_info(setup->group);
    TRY(exchange_fabric_infos(setup));
    FOR_EACH_UNMASKED (rank, &setup->masked, setup->rank_count)
        if (is_valid_clique(&setup->fabric_infos[rank].clique)) return probe_fabric(setup);
    return ferrySuccess;
}

bool is_multi_host_node(const struct group_setup *setup, int node) {
    const struct topology *topology = &setup->group->topology;
    const uint16_t *ranks = get_node_ranks(topology, node);
    for (int i = 1; i < get_node_rank_count(topology, node); i++)
        if (!is_same_host(&setup->peer_infos[*ranks], &setup->peer_infos[ranks[i]])) return true;
    return false;
}

ferryResult_t exchange_fabric_handles(struct group_setup *setup) {
    for (int node = 0; node < setup->group->topology.node_count; node++)
        if (is_multi_host_node(setup, node)) return exchange_fabric_infos(setup);
    return ferrySuccess;
}
