/* The proxy thread, which turns a rank's proxy ops into puts, and polls the transport so that it
 * stores the peers' signals. It makes no CUDA calls.
 *
 * It also propagates failures between nodes, and records in host_status which peers have
 * disconnected. A disconnection is not a failure by itself, since the peer may have completed
 * all its calls and exited. */
#pragma once
#include "send_queues.h"

struct proxy_params {
    const struct net_layout *layout;
    const struct net_buffers *buffers;
    struct net_poller *poller; /* NULL with LINK_MEMORY_SHARED */
    struct proxy_peer *peers;
    int peer_count;
    struct host_status *host_status;
    bool is_synchronous; /* ops arrive only between proxy_begin_call and proxy_end_call */
    int timeout_ms;
};

struct proxy;

/* The thread owns the poller and the peers until proxy_stop. */
ferryResult_t proxy_start(const struct proxy_params *params, const cpu_set_t *cores,
                          struct proxy **started);

/* First sends the pending ops, for at most timeout_ms. Accepts NULL. */
void proxy_stop(struct proxy *proxy);

/* Wakes the proxy before a call. Graph replays omit this, and wait for at most one sleep period. */
void proxy_begin_call(struct proxy *proxy);
void proxy_end_call(struct proxy *proxy);
