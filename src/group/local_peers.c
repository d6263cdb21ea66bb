/* The intranode step of group creation: the ranks of a node map each other's regions, and divide
 * the SMs of a GPU that they share. */
#include <unistd.h>

#include "monitor.h"
#include "plan/defaults.h"
#include "setup.h"
#include "util/check.h"
#include "util/settings.h"

static int get_global_rank(const struct group_setup *setup, int local_rank) {
    return get_node_ranks(&setup->group->topology, setup->group->internode.node)[local_rank];
}

static bool is_same_process(const struct group_setup *setup, int rank) {
    return setup->peer_infos[rank].process_key == setup->self_info.process_key;
}

static bool is_on_other_host(const struct group_setup *setup, int rank) {
    return !is_same_host(&setup->self_info, &setup->peer_infos[rank]);
}

static struct mapping get_peer_mapping(const struct group_setup *setup, int peer) {
    const struct group *group = setup->group;
    return prepare_mapping(group->mappings[group->topology.local_rank_by_rank[peer]],
                           get_region_bytes(&group->layout, &setup->peer_infos[peer].config));
}

static ferryResult_t register_peer_mapping(struct group *group, int peer, struct mapping mapping) {
    return mapping_update(group->backend->unmap, mapping, 0,
                          &group->mappings[group->topology.local_rank_by_rank[peer]]);
}

static ferryResult_t import_fabric_region(const struct group_setup *setup, int peer) {
    struct group *group = setup->group;
    struct mapping mapping = get_peer_mapping(setup, peer);
    TRY(group->backend->import_fabric_region(group->backend_state,
                                             &setup->fabric_infos[peer].handle, &mapping));
    return register_peer_mapping(group, peer, mapping);
}

static ferryResult_t import_region(const struct group_setup *setup) {
    struct group *group = setup->group;
    int peer = 0;
    struct rank_descriptors descriptors;
    TRY(ipc_receive_descriptors(setup->ipc_listen_fd, setup->self_info.ipc_address, &peer,
                                &descriptors));
    add_monitored_rank(group->monitor, peer, descriptors.liveness);
    struct mapping mapping = get_peer_mapping(setup, peer);
    ferryResult_t result =
        group->backend->import_region(group->backend_state, descriptors.region, &mapping);
    close(descriptors.region);
    TRY(result);
    return register_peer_mapping(group, peer, mapping);
}

/* Exports the region to the local ranks at distances [first_distance, end_distance) after this
 * rank, cyclically. import_regions imports from the same distances before it. */
static ferryResult_t export_region(const struct group_setup *setup, int first_distance,
                                   int end_distance) {
    struct group *group = setup->group;
    struct rank_descriptors descriptors = {setup->region_fd,
                                           get_liveness_descriptor(group->monitor)};
    for (int distance = first_distance;
         distance < end_distance && distance < group->local_rank_count; distance++) {
        int local_rank = (group->local_rank + distance) % group->local_rank_count,
            dst_rank = get_global_rank(setup, local_rank);
        if (is_on_other_host(setup, dst_rank)) continue;
        if (!is_same_process(setup, dst_rank))
            TRY(ipc_send_descriptors(setup->peer_infos[dst_rank].ipc_address, dst_rank, group->rank,
                                     descriptors));
        else if (!group->mappings[local_rank])
            group->mappings[local_rank] = mapping_retain(setup->peer_infos[dst_rank].region_key);
    }
    return ferrySuccess;
}

static ferryResult_t import_regions(const struct group_setup *setup, int first_distance,
                                    int end_distance) {
    struct group *group = setup->group;
    for (int distance = first_distance;
         distance < end_distance && distance < group->local_rank_count; distance++) {
        int src_rank =
            get_global_rank(setup, (group->local_rank + group->local_rank_count - distance) %
                                       group->local_rank_count);
        if (is_on_other_host(setup, src_rank))
            TRY(import_fabric_region(setup, src_rank));
        else if (!is_same_process(setup, src_rank))
            TRY(import_region(setup));
    }
    return ferrySuccess;
}

static ferryResult_t enable_local_peer(const struct group_setup *setup, int local_rank) {
    struct group *group = setup->group;
    int peer = get_global_rank(setup, local_rank);
    if (!group->mappings[local_rank])
        return FAIL(ferryRemoteError, "rank %d has released its region during group creation",
                    peer);
    group->regions[local_rank] = group->mappings[local_rank]->mapping.base;
    if (peer == group->rank) return ferrySuccess;
    ferryResult_t result = group->backend->enable_peer_access(
        group->backend_state, &group->mappings[local_rank]->mapping);
    if (result != ferrySuccess)
        return FAIL(result,
                    "rank %d has no peer access to rank %d; give them different FERRY_NODE_IDs: %s",
                    group->rank, peer, ferryGetLastError());
    log_info("rank %d is connected to rank %d via %s", group->rank, peer,
             ferryGetLinkString(group->links[peer]));
    return ferrySuccess;
}

static ferryLink_t find_slowest_local_link(const struct group *group) {
    ferryLink_t slowest_link = ferryLinkSelf;
    for (int peer = 0; peer < group->rank_count; peer++)
        if (group->links[peer] > slowest_link && group->links[peer] < ferryLinkNetwork)
            slowest_link = group->links[peer];
    return slowest_link;
}

/* All ranks must select the same protocol for a combine, so they use the lowest rate of any. */
static ferryResult_t agree_on_link_model(const struct group_setup *setup) {
    struct group *group = setup->group;
    if (needs_topology_table(&group->topology)) return ferrySuccess;
    struct link_model *model = &group->link_model, peer_models[MAX_LOCAL_RANKS];
    /* Both are 0 for "auto". Low-latency kernels use bulk copies wherever the GPU has them. */
    if (!setting_get_or_default(SETTING_PROTOCOL) && !setting_get_or_default(SETTING_MOVERS))
        model->gb_per_s = get_link_gb_per_s(find_slowest_local_link(group), &group->device);
    TRY(setup_allgather(setup, model, peer_models, sizeof *model));
    for (int peer = 0; peer < group->rank_count; peer++)
        model->gb_per_s = min_u32(model->gb_per_s, peer_models[peer].gb_per_s);
    return ferrySuccess;
}

/* Kernels wait for each other, so the kernels of all ranks on one GPU must be resident at once. */
static ferryResult_t select_sm_count(const struct group_setup *setup) {
    enum { RESERVED_SM_COUNT = 4 };
    struct group *group = setup->group;
    int gpu_rank_count = 1, process_rank_count = 1;
    FOR_EACH_UNMASKED (peer, &setup->masked, group->rank_count) {
        bool is_on_same_gpu =
            peer != group->rank && is_same_gpu(&setup->self_info, &setup->peer_infos[peer]);
        gpu_rank_count += is_on_same_gpu;
        process_rank_count += is_on_same_gpu && is_same_process(setup, peer);
    }
    int preferred_sm_count =
        min_u32(compute_default_sm_count(find_slowest_local_link(group), &group->device),
                group->device.max_block_count);
    group->max_sm_count = min_u32(group->device.sm_count / process_rank_count, MAX_BLOCKS);
    if (!group->config.sms)
        group->config.sms =
            max_u32(min_u32(preferred_sm_count,
                            (group->device.sm_count - RESERVED_SM_COUNT) / gpu_rank_count),
                    1);
    REQUIRE(group->config.sms <= group->max_sm_count,
            "config.sms is %d, but the GPU has %d SMs for %d ranks", group->config.sms,
            group->device.sm_count, process_rank_count);
    return ferrySuccess;
}

/* Alternating between export and import bounds the number of descriptors in flight. The status
 * exchange between the two ensures that an import never blocks. */
ferryResult_t connect_local_ranks(struct group_setup *setup) {
    struct group *group = setup->group;
    enum { EXPORT_BATCH_SIZE = 8 };
    int max_local_rank_count = 0;
    for (int node = 0; node < group->topology.node_count; node++)
        max_local_rank_count =
            max_u32(max_local_rank_count, get_node_rank_count(&group->topology, node));
    ferryResult_t result = ferrySuccess;
    for (int distance = 1; distance < max_local_rank_count; distance += EXPORT_BATCH_SIZE) {
        TRY(exchange_status(
            setup, result ? result : export_region(setup, distance, distance + EXPORT_BATCH_SIZE)));
        result = import_regions(setup, distance, distance + EXPORT_BATCH_SIZE);
    }
    for (int local_rank = 0; !result && local_rank < group->local_rank_count; local_rank++)
        result = enable_local_peer(setup, local_rank);
    if (!result) result = select_sm_count(setup);
    TRY(exchange_status(setup, result ? result : start_monitor(group->monitor)));
    return agree_on_link_model(setup);
}
