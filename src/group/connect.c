/* Connects the ranks of a group. They exchange their peer_info, compute the topology, allocate
 * their memory, connect to their peers and verify the connections. After each step they exchange
 * their status, so that an error on one rank fails all ranks and none blocks. */
#include <stdlib.h>
#include <unistd.h>

#include "bootstrap/peer_links.h"
#include "elastic.h"
#include "launch.h"
#include "setup.h"
#include "util/check.h"
#include "util/clock.h"

ferryResult_t open_setup(struct group_setup *setup) {
    setup->ipc_listen_fd = setup->region_fd = -1;
    setup->peer_infos = calloc(setup->rank_count, sizeof *setup->peer_infos);
    setup->p2p_masks = calloc(setup->rank_count, sizeof *setup->p2p_masks);
    setup->fabric_infos = calloc(setup->rank_count, sizeof *setup->fabric_infos);
    setup->net_infos = calloc(setup->rank_count, sizeof *setup->net_infos);
    setup->error_messages = calloc(setup->rank_count, sizeof *setup->error_messages);
    if (setup->peer_infos && setup->p2p_masks && setup->fabric_infos && setup->net_infos &&
        setup->error_messages)
        return ferrySuccess;
    return FAIL(ferryOutOfMemory, "cannot allocate host memory for a group of %d ranks",
                setup->rank_count);
}

void close_setup(struct group_setup *setup) {
    if (setup->ipc_listen_fd >= 0) close(setup->ipc_listen_fd);
    if (setup->region_fd >= 0) close(setup->region_fd);
    free(setup->peer_infos);
    free(setup->p2p_masks);
    free(setup->fabric_infos);
    free(setup->net_infos);
    free(setup->error_messages);
}

static ferryResult_t init_self_info(struct group_setup *setup) {
    const struct group *group = setup->group;
    TRY(peer_info_init(&setup->self_info, group->rank, &group->config, &group->device,
                       group->node_name, group->rail));
    return ipc_listen(setup->self_info.ipc_address, &setup->ipc_listen_fd);
}

static ferryResult_t process_peer_infos(struct group_setup *setup) {
    TRY(check_peer_infos(setup->peer_infos, setup->rank_count, &setup->masked));
    struct group *group = setup->group;
    TRY(find_peer_links(get_host_description(), group->backend, group->backend_state,
                        &setup->self_info, setup->peer_infos, group->rank_count, &setup->masked,
                        group->links));
    FOR_EACH_UNMASKED (peer, &setup->masked, group->rank_count)
        if (group->links[peer] != ferryLinkNetwork) add_rank(&setup->p2p_mask, peer);
    return ferrySuccess;
}

static void assign_nodes(const struct group_setup *setup) {
    struct group *group = setup->group;
    const struct topology *topology = &group->topology;
    int rails[MAX_RANKS];
    for (int rank = 0; rank < group->rank_count; rank++) rails[rank] = setup->peer_infos[rank].rail;
    build_topology(&group->topology, setup->p2p_masks, rails, group->rank_count, &setup->masked);
    int node = topology->node_by_rank[group->rank];
    group->local_rank = topology->local_rank_by_rank[group->rank];
    group->local_rank_count = get_node_rank_count(topology, node);
    group->internode =
        (struct internode_params){.node = node,
                                  .node_count = topology->node_count,
                                  .first_rank_index = topology->first_rank_index[node]};
    for (int peer = 0; peer < group->rank_count; peer++)
        if (topology->node_by_rank[peer] != node)
            group->links[peer] =
                has_rank(&setup->masked, peer) ? ferryLinkMasked : ferryLinkNetwork;
    log_info("rank %d is on node %d of %d, which has %d ranks", group->rank, node,
             topology->node_count, group->local_rank_count);
}

static ferryResult_t open_net_context(struct group *group) {
    const struct net_context_params params = {
        .rank = group->rank,
        .topology = group->elastic ? &group->elastic->topology : &group->topology,
        .is_synchronous = group->backend->is_synchronous && !group->elastic,
        .layout = &group->layout.net,
        .backend = group->backend,
        .backend_state = group->backend_state,
        .device = &group->device,
        .host_status = group->host_status,
        .sent_bytes = group->network_bytes,
        .timeout_ms = group->config.timeoutMs};
    return net_context_open(&params, &group->net_context);
}

ferryResult_t open_bootstrap(struct group *group, bool needs_network,
                             struct bootstrap_address *address) {
    const struct net_nic *nic = group->net_context ? group->net_context->affinity.nic : nullptr;
    struct transport *transport = nullptr;
    if (!nic && needs_network) {
        TRY(transport_open(&transport));
        nic = transport_get_nic(transport, 0);
    }
    ferryResult_t result =
        bootstrap_open(group->rank, group->rank_count, nic ? &nic->address : nullptr,
                       group->host_status, &group->bootstrap, address);
    transport_release(transport);
    return result;
}

/* A single node has no network context, but needs a network address if it has several hosts or if
 * other nodes may join it. */
static bool needs_network_bootstrap(const struct group_setup *setup) {
    const struct group *group = setup->group;
    return is_multi_host_node(setup, group->internode.node) ||
           group->topology.limits.node_count > 1;
}

static ferryResult_t allocate_resources(struct group_setup *setup) {
    struct group *group = setup->group;
    struct shared_mapping **shared = &group->mappings[group->local_rank];
    if (group->elastic) TRY(plan_elastic_topology(group));
    if (!setup->keeps_topology)
        TRY(compute_region_layout(&group->config, &group->topology, group->rank, &group->layout));
    struct mapping mapping =
        prepare_mapping(*shared, get_region_bytes(&group->layout, &group->config));
    size_t zeroed_bytes = group->elastic ? mapping.bytes : group->layout.arena;
    if (is_multi_host_node(setup, group->internode.node))
        TRY(group->backend->create_fabric_region(group->backend_state, zeroed_bytes, &mapping,
                                                 &setup->region_fd, &setup->fabric_info.handle));
    else
        TRY(group->backend->create_region(group->backend_state, zeroed_bytes, &mapping,
                                          &setup->region_fd));
    TRY(mapping_update(group->backend->unmap, mapping, setup->self_info.region_key, shared));
    group->regions[group->local_rank] = mapping.base;
    attach_counters(group);
    if (group->elastic) {
        TRY(map_private_region(group));
    } else {
        group->region = mapping.base;
        group->backend->set_completion_counter(group->backend_state,
                                               &get_control_block(group)->completed_launch_count);
    }
    if (group->topology.node_count > 1) {
        TRY(open_net_context(group));
        TRY(net_context_listen(group->net_context, &setup->net_info));
    }
    return group->bootstrap
               ? ferrySuccess
               : open_bootstrap(group, needs_network_bootstrap(setup), &setup->bootstrap_address);
}

/* Ranks exchange their status periodically, so that no rank waits long for a peer that has
 * failed. */
ferryResult_t connect_nodes(struct group_setup *setup) {
    enum { MIN_INTERVAL_MS = 50 };
    struct group *group = setup->group;
    TRY(setup_allgather(setup, &setup->net_info, setup->net_infos, sizeof setup->net_info));
    TRY(exchange_status(setup, net_context_connect(group->net_context, setup->net_infos)));
    int64_t start_ms = get_time_ms(),
            deadline_ms = start_ms + get_creation_timeout_ms(&group->config);
    do {
        int pending_rank;
        int64_t now_ms = get_time_ms(),
                interval_end_ms = now_ms + MIN_INTERVAL_MS + (now_ms - start_ms) / 4;
        ferryResult_t result = net_context_wait_connected(
            group->net_context, interval_end_ms < deadline_ms ? interval_end_ms : deadline_ms,
            &pending_rank);
        if (!result && pending_rank >= 0 && get_time_ms() > deadline_ms)
            result = FAIL(ferryTimeout,
                          "rank %d could not connect with rank %d over %s within %" PRId64 " ms",
                          group->rank, pending_rank, group->net_context->affinity.nic->name,
                          deadline_ms - start_ms);
        TRY(exchange_busy_status(setup, result, pending_rank >= 0));
    } while (setup->is_any_rank_busy);
    return ferrySuccess;
}

static ferryResult_t start_network(struct group *group) {
    if (group->net_context) TRY(net_context_start_proxy(group->net_context));
    if (!group->elastic) return build_topology_table(group);
    publish_first_view(group);
    return ferrySuccess;
}

/* Runs a barrier, since some PCIe systems enable peer access and then drop the stores. */
static ferryResult_t verify_connectivity(struct group *group) {
    struct request request;
    init_request(&request, group->backend->get_internal_stream(group->backend_state));
    TRY(add_barrier_launch(&request, group));
    request.launches[0].params.group.timeout_ms = get_creation_timeout_ms(&group->config);
    request.launches[0].params.elastic.timeout_ms = 0; /* the supervisor is not watching yet */
    request.is_blocking = true;
    ferryResult_t result = enqueue_request(&request, group, 0);
    if (result == ferrySuccess)
        result = report_failure_word(
            &group->errors, __atomic_load_n(&group->host_status->failure, __ATOMIC_ACQUIRE));
    if (result != ferryTimeout) return result;
    return FAIL(
        result,
        "the ranks do not see each other's stores, or cannot run at once (threads on one GPU need "
        "CUDA_DEVICE_MAX_CONNECTIONS=32 and no CUDA_LAUNCH_BLOCKING): %s",
        ferryGetLastError());
}

static ferryResult_t discover_topology(struct group_setup *setup) {
    TRY(exchange_status(setup, process_peer_infos(setup)));
    TRY(find_fabric_links(setup));
    TRY(setup_allgather(setup, &setup->p2p_mask, setup->p2p_masks, sizeof setup->p2p_mask));
    assign_nodes(setup);
    return ferrySuccess;
}

ferryResult_t connect_group(struct group_setup *setup, ferryResult_t local_result) {
    TRY(exchange_status(setup, local_result ? local_result : init_self_info(setup)));
    bool has_bootstrap = setup->group->bootstrap;
    TRY(setup_allgather(setup, &setup->self_info, setup->peer_infos, sizeof setup->self_info));
    if (!setup->keeps_topology) TRY(discover_topology(setup));
    TRY(exchange_status(setup, allocate_resources(setup)));
    TRY(exchange_fabric_handles(setup));
    TRY(connect_local_ranks(setup));
    if (!setup->keeps_topology) setup->group->slow_paths = find_slow_paths(setup);
    if (!has_bootstrap)
        TRY(setup_allgather(setup, &setup->bootstrap_address,
                            bootstrap_get_addresses(setup->group->bootstrap),
                            sizeof setup->bootstrap_address));
    if (setup->group->net_context) TRY(connect_nodes(setup));
    if (needs_topology_table(&setup->group->topology))
        TRY(exchange_status(setup, start_network(setup->group)));
    return exchange_status(setup, verify_connectivity(setup->group));
}
