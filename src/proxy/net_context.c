/* Opens a rank's NIC and network buffers, connects it to its network peers and starts its proxy. */
#include "net_context.h"

#include <stdlib.h>
#include <string.h>

#include "util/log.h"
#include "util/settings.h"

/* Replaces the closest NIC with the fusion of this rank's ports. */
static ferryResult_t fuse_closest_ports(struct net_context *context) {
    struct nic_affinity *affinity = &context->affinity;
    int index;
    TRY(transport_fuse_nics(context->transport, affinity->selection.ports,
                            affinity->selection.port_count, &index));
    affinity->nic = transport_get_nic(context->transport, index);
    return ferrySuccess;
}

static ferryResult_t open_nic(struct net_context *context) {
    const struct net_context_params *params = &context->params;
    int rail = params->topology->rail_by_rank[params->rank];
    TRY(transport_open(&context->transport));
    context->affinity = find_nic_affinity(context->transport, params->device, rail);
    if (transport_can_fuse(context->transport)) TRY(fuse_closest_ports(context));
    log_info("rank %d connects to other nodes via %s over %s, with its proxy on %d cores",
             params->rank, context->affinity.nic->name, transport_get_name(context->transport),
             CPU_COUNT(&context->affinity.cores));
    return ferrySuccess;
}

static ferryResult_t listen_for_peers(struct net_context *context, struct net_handle *handle) {
    const struct net_buffers *buffers = &context->buffers;
    const struct net_nic *nic = context->affinity.nic;
    const struct net_stripe_options options = {
        context->peer_ranks.count, buffers->window_regions[WINDOW_RECV_BUFFERS],
        buffers->window_regions[WINDOW_SIGNALS], buffers->needs_flush};
    TRY(net_poller_open_striped(nic, &options, &context->poller));
    TRY(connection_setup_listen(&context->setup, nic, context->poller, handle));
    return connection_setup_reserve(&context->setup, context->params.rank,
                                    context->peer_ranks.count);
}

ferryResult_t net_context_open(const struct net_context_params *params,
                               struct net_context **opened) {
    if (!*opened) {
        *opened = calloc(1, sizeof **opened);
        if (!*opened)
            return FAIL(ferryOutOfMemory, "cannot allocate %zu bytes for the network context",
                        sizeof **opened);
        (*opened)->params = *params;
        if (setting_get_or_default(SETTING_LINK_MEMORY) != LINK_MEMORY_SHARED)
            TRY(open_nic(*opened));
    }
    return net_buffers_open(&(*opened)->buffers, params->backend, params->backend_state,
                            params->device, params->layout, &(*opened)->affinity);
}

ferryResult_t net_context_listen(struct net_context *context,
                                 struct net_address_info *address_info) {
    const struct net_context_params *params = &context->params;
    struct net_buffers *buffers = &context->buffers;
    find_net_peers(params->topology, params->rank, &context->peer_ranks);
    int peer_count = context->peer_ranks.count;
    context->peers = calloc(peer_count, sizeof *context->peers);
    context->peer_mappings = calloc(peer_count, sizeof *context->peer_mappings);
    if (!context->peers || !context->peer_mappings)
        return FAIL(ferryOutOfMemory, "cannot allocate the state of %d network peers", peer_count);
    if (context->transport) TRY(listen_for_peers(context, &address_info->handle));
    address_info->memory_kind = buffers->memory_kind;
    for (int window = 0; window < WINDOW_COUNT; window++)
        address_info->windows[window] = net_buffers_get_window(buffers, params->layout, window);
    address_info->mapping_keys[0] = buffers->data_mapping->key;
    address_info->mapping_keys[1] = buffers->control_mapping->key;
    return ferrySuccess;
}

static ferryResult_t attach_peer_buffers(struct net_context *context, int peer_index,
                                         const struct net_address_info *address_info) {
    struct shared_mapping **mappings = context->peer_mappings[peer_index];
    for (int i = 0; i < 2; i++) mappings[i] = mapping_retain(address_info->mapping_keys[i]);
    if (mappings[0] && mappings[1])
        return context->params.backend->enable_peer_access(context->params.backend_state,
                                                           &mappings[0]->mapping);
    return FAIL(ferryInvalidUsage, "FERRY_LINK_MEMORY is shared, but rank %d is in another process",
                context->peer_ranks.ranks[peer_index]);
}

static ferryResult_t init_peer(struct net_context *context, int peer_index,
                               const struct net_address_info *address_infos) {
    const struct net_context_params *params = &context->params;
    struct proxy_peer *peer = &context->peers[peer_index];
    peer->rank = context->peer_ranks.ranks[peer_index];
    peer->sent_bytes = &params->sent_bytes[peer->rank];
    const struct net_address_info *address_info = &address_infos[peer->rank];
    struct net_peer_list remote_peer_ranks;
    find_net_peers(params->topology, peer->rank, &remote_peer_ranks);
    peer->remote_index = find_net_peer_index(&remote_peer_ranks, params->rank);
    memcpy(peer->windows, address_info->windows, sizeof peer->windows);
    bool is_shared = context->buffers.memory_kind == LINK_MEMORY_SHARED;
    if (is_shared != (address_info->memory_kind == LINK_MEMORY_SHARED))
        return FAIL(ferryInvalidUsage, "ranks %d and %d disagree on FERRY_LINK_MEMORY=shared",
                    params->rank, peer->rank);
    return is_shared ? attach_peer_buffers(context, peer_index, address_info) : ferrySuccess;
}

/* Of two peers, the lower rank connects and the higher accepts. */
ferryResult_t net_context_connect(struct net_context *context,
                                  const struct net_address_info *address_infos) {
    struct connection_setup *setup = &context->setup;
    int rank = context->params.rank;
    for (int i = 0; i < context->peer_ranks.count; i++) TRY(init_peer(context, i, address_infos));
    if (!context->poller) return ferrySuccess;
    for (int i = 0; i < context->peer_ranks.count; i++) {
        struct proxy_peer *peer = &context->peers[i];
        if (peer->rank < rank)
            connection_setup_accept(setup, peer->rank, &peer->connection);
        else
            TRY(connection_setup_connect(setup, peer->rank, &address_infos[peer->rank].handle,
                                         &peer->connection));
    }
    return ferrySuccess;
}

ferryResult_t net_context_wait_connected(struct net_context *context, int64_t deadline_ms,
                                         int *pending_rank) {
    enum { MAX_POLL_DELAY_US = 20000 };
    return connection_setup_wait(&context->setup, deadline_ms, MAX_POLL_DELAY_US, pending_rank);
}

ferryResult_t net_context_start_proxy(struct net_context *context) {
    connection_setup_close(&context->setup);
    if (context->transport && transport_is_rdma(context->transport))
        log_info("rank %d has %d queue pairs to rank %d", context->params.rank,
                 net_connection_get_lane_count(context->peers->connection), context->peers->rank);
    const struct proxy_params params = {.layout = context->params.layout,
                                        .buffers = &context->buffers,
                                        .poller = context->poller,
                                        .peers = context->peers,
                                        .peer_count = context->peer_ranks.count,
                                        .host_status = context->params.host_status,
                                        .is_synchronous = context->params.is_synchronous,
                                        .timeout_ms = context->params.timeout_ms};
    return proxy_start(&params, &context->affinity.cores, &context->proxy);
}

static void close_connections(struct net_context *context) {
    proxy_stop(context->proxy);
    for (int peer_index = 0; peer_index < context->peer_ranks.count; peer_index++) {
        if (context->peers) net_connection_close(context->peers[peer_index].connection);
        for (int i = 0; context->peer_mappings && i < 2; i++)
            mapping_release(context->peer_mappings[peer_index][i]);
    }
    connection_setup_close(&context->setup);
    net_poller_close(context->poller);
    free(context->peers);
    free(context->peer_mappings);
    context->proxy = nullptr, context->poller = nullptr;
    context->peers = nullptr, context->peer_mappings = nullptr;
    context->peer_ranks.count = 0;
}

void net_context_disconnect(struct net_context *context) {
    close_connections(context);
    const struct shared_mapping *control = context->buffers.control_mapping;
    if (control) memset(control->mapping.base, 0, control->mapping.bytes);
    clear_rank_bits(context->params.host_status->disconnected);
}

void net_context_close(struct net_context *context) {
    if (!context) return;
    close_connections(context);
    net_buffers_close(&context->buffers);
    transport_release(context->transport);
    free(context);
}
