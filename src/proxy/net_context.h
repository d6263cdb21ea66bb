/* A rank's network state in a group of several nodes: its NIC, buffers, connections and proxy. */
#pragma once
#include "proxy.h"
#include "transport/connection_setup.h"

/* All pointers must outlive the context. */
struct net_context_params {
    int rank;
    const struct topology *topology;
    const struct net_layout *layout;
    const struct backend *backend;
    void *backend_state;
    const struct device *device;
    struct host_status *host_status;
    uint64_t *sent_bytes; /* by rank; the proxy adds to them atomically */
    bool is_synchronous;  /* as in proxy_params */
    int timeout_ms;
};

struct net_context {
    struct net_context_params params;
    struct net_peer_list peer_ranks;
    struct transport *transport;
    struct nic_affinity affinity;  /* its NIC is the fusion of all ports that this rank uses */
    struct net_poller *poller;     /* NULL with LINK_MEMORY_SHARED */
    struct connection_setup setup; /* until the proxy starts */
    struct net_buffers buffers;
    struct proxy_peer *peers;
    struct shared_mapping *(*peer_mappings)[2]; /* the peers' buffers, with LINK_MEMORY_SHARED */
    struct proxy *proxy;
};

/* What peers need in order to connect. Plain data. */
struct net_address_info {
    enum link_memory memory_kind;
    struct net_handle handle;
    struct net_window windows[WINDOW_COUNT];
    uint64_t mapping_keys[2]; /* of the data and the control mapping */
};

/* Call these five in this order, and net_context_close even on failure. *opened is NULL, or a
 * context whose buffers are suspended. `address_infos` is indexed by rank. Repeat
 * net_context_wait_connected until it sets `*pending_rank`, a peer that is not yet connected, to
 * -1.
 */
ferryResult_t net_context_open(const struct net_context_params *params,
                               struct net_context **opened);
ferryResult_t net_context_listen(struct net_context *context,
                                 struct net_address_info *address_info);
ferryResult_t net_context_connect(struct net_context *context,
                                  const struct net_address_info *address_infos);
ferryResult_t net_context_wait_connected(struct net_context *context, int64_t deadline_ms,
                                         int *pending_rank);
ferryResult_t net_context_start_proxy(struct net_context *context);

/* Undoes the steps from net_context_listen on, and clears the signals and the FIFO. No peer can
 * write to the buffers afterwards. It makes no CUDA call, and neither do those steps over a
 * transport. */
void net_context_disconnect(struct net_context *context);

/* Accepts NULL. */
void net_context_close(struct net_context *context);
