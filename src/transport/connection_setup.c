/* Drives a listener and a set of connectors until all connections are established. */
#include "connection_setup.h"

#include <stdlib.h>

#include "util/backoff.h"
#include "util/clock.h"
#include "util/log.h"

ferryResult_t connection_setup_listen(struct connection_setup *setup, const struct net_nic *nic,
                                      struct net_poller *poller, struct net_handle *handle) {
    *setup = (struct connection_setup){.nic = nic, .poller = poller};
    return net_listen(nic, poller, handle, &setup->listener);
}

ferryResult_t connection_setup_reserve(struct connection_setup *setup, int rank, int capacity) {
    setup->rank = rank;
    setup->endpoints = calloc(capacity, sizeof *setup->endpoints);
    if (setup->endpoints) return ferrySuccess;
    return FAIL(ferryOutOfMemory, "cannot allocate the setup state of %d connections", capacity);
}

void connection_setup_accept(struct connection_setup *setup, int peer_rank,
                             struct net_connection **connection) {
    setup->endpoints[setup->endpoint_count++] =
        (struct setup_endpoint){.peer_rank = peer_rank, .connection = connection};
}

ferryResult_t connection_setup_connect(struct connection_setup *setup, int peer_rank,
                                       const struct net_handle *handle,
                                       struct net_connection **connection) {
    const struct net_connect_options options = {setup->poller, NET_NO_TRAFFIC_CLASS, setup->rank};
    struct setup_endpoint *endpoint = &setup->endpoints[setup->endpoint_count++];
    *endpoint = (struct setup_endpoint){.peer_rank = peer_rank, .connection = connection};
    return net_connect(setup->nic, handle, &options, &endpoint->connector);
}

/* The label of an accepted connection is the rank of its connector. */
static ferryResult_t assign_accepted(const struct connection_setup *setup,
                                     struct net_connection *accepted) {
    uint32_t peer_rank = net_connection_get_label(accepted);
    for (int i = 0; i < setup->endpoint_count; i++) {
        const struct setup_endpoint *endpoint = &setup->endpoints[i];
        if ((uint32_t)endpoint->peer_rank != peer_rank || endpoint->connector ||
            *endpoint->connection)
            continue;
        *endpoint->connection = accepted;
        return ferrySuccess;
    }
    net_connection_close(accepted);
    return FAIL(ferryInvalidUsage, "rank %d did not expect a connection from rank %u", setup->rank,
                peer_rank);
}

static ferryResult_t poll_connector(const struct connection_setup *setup,
                                    const struct setup_endpoint *endpoint) {
    ferryResult_t result = net_connector_poll(endpoint->connector, endpoint->connection);
    if (result == ferrySuccess) return result;
    return FAIL(result, "rank %d cannot connect to rank %d: %s", setup->rank, endpoint->peer_rank,
                ferryGetLastError());
}

static ferryResult_t poll_endpoints(const struct connection_setup *setup, bool *has_progressed,
                                    int *pending_rank) {
    struct net_connection *accepted = nullptr;
    TRY(net_listener_poll(setup->listener, &accepted));
    *has_progressed = accepted;
    if (accepted) TRY(assign_accepted(setup, accepted));
    *pending_rank = -1;
    for (int i = 0; i < setup->endpoint_count; i++) {
        const struct setup_endpoint *endpoint = &setup->endpoints[i];
        if (*endpoint->connection) continue;
        if (endpoint->connector) TRY(poll_connector(setup, endpoint));
        if (*endpoint->connection)
            *has_progressed = true;
        else if (*pending_rank < 0)
            *pending_rank = endpoint->peer_rank;
    }
    return ferrySuccess;
}

ferryResult_t connection_setup_wait(struct connection_setup *setup, int64_t deadline_ms,
                                    uint32_t max_delay_us, int *pending_rank) {
    enum { MIN_DELAY_US = 50 };
    struct backoff backoff = {MIN_DELAY_US, max_delay_us};
    *pending_rank = -1;
    while (setup->endpoint_count) {
        bool has_progressed;
        TRY(poll_endpoints(setup, &has_progressed, pending_rank));
        if (*pending_rank < 0) break;
        if (has_progressed) continue;
        if (get_time_ms() > deadline_ms) break;
        sleep_with_backoff(&backoff);
    }
    return ferrySuccess;
}

void connection_setup_close(struct connection_setup *setup) {
    for (int i = 0; i < setup->endpoint_count; i++)
        net_connector_close(setup->endpoints[i].connector);
    free(setup->endpoints);
    net_listener_close(setup->listener);
    *setup = (struct connection_setup){};
}
