/* Establishes a rank's put connections to a set of peers, all at once.
 *
 * Call connection_setup_listen, distribute the handle, and call connection_setup_reserve. Then add
 * each connection with connection_setup_connect on one end and connection_setup_accept on the
 * other, and wait. A rank may add both ends of a connection to itself. */
#pragma once
#include "transport.h"

/* One end of a connection. */
struct setup_endpoint {
    int peer_rank;
    struct net_connector *connector; /* NULL on the accepting end */
    struct net_connection **connection;
};

struct connection_setup {
    const struct net_nic *nic;
    struct net_poller *poller;
    struct net_listener *listener;
    int rank, endpoint_count;
    struct setup_endpoint *endpoints;
};

ferryResult_t connection_setup_listen(struct connection_setup *setup, const struct net_nic *nic,
                                      struct net_poller *poller, struct net_handle *handle);

/* Sets the rank of this end, and allocates for `capacity` calls of the next two functions. */
ferryResult_t connection_setup_reserve(struct connection_setup *setup, int rank, int capacity);

/* `*connection` must be NULL. connection_setup_wait sets it, and the caller then owns it. */
ferryResult_t connection_setup_connect(struct connection_setup *setup, int peer_rank,
                                       const struct net_handle *handle,
                                       struct net_connection **connection);
void connection_setup_accept(struct connection_setup *setup, int peer_rank,
                             struct net_connection **connection);

/* Polls until all connections are established or `deadline_ms` has passed, and sleeps for at most
 * `max_delay_us` between polls. Sets `*pending_rank` to the first peer that is not connected, or to
 * -1. It may be called again. */
ferryResult_t connection_setup_wait(struct connection_setup *setup, int64_t deadline_ms,
                                    uint32_t max_delay_us, int *pending_rank);

/* Closes the listener and the connectors, and zeroes `setup`. Accepts a zeroed one. */
void connection_setup_close(struct connection_setup *setup);
