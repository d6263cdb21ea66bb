/* Endpoints whose connection setup is incomplete. NCCL never closes a listener or connector that
 * did not finish, so the plugin context owns them. */
#pragma once
#include <sys/queue.h>

#include "abi.h"
#include "transport/transport.h"

struct pending_endpoint {
    const void *context;
    struct net_listener *listener;
    struct net_connector *connector;
    struct mesh *mesh;
    LIST_ENTRY(pending_endpoint) entry;
};

ferryResult_t pending_create(const void *context, struct pending_endpoint **created);

/* Closes all endpoints of `context`. Does nothing if `context` is NULL. */
void pending_close_all(const void *context);

/* These accept stale pointers, since finalizing the context may have closed the endpoint. */
bool pending_exists(const struct pending_endpoint *pending);
void pending_close(struct pending_endpoint *pending);
nccl_status close_listener(void *listener);
struct mesh *pending_detach_mesh(struct pending_endpoint *pending); /* NULL if it has none */
