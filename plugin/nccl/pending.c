/* The process-wide list of pending endpoints. */
#include "pending.h"

#include <stdlib.h>

#include "rma/mesh.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, pending_endpoint) endpoints;

static void close_endpoint_locked(struct pending_endpoint *pending) {
    LIST_REMOVE(pending, entry);
    net_listener_close(pending->listener);
    net_connector_close(pending->connector);
    mesh_close(pending->mesh);
    free(pending);
}

void pending_close_all(const void *context) {
    if (!context) return;
    pthread_mutex_lock(&lock);
    for (struct pending_endpoint *pending = LIST_FIRST(&endpoints), *next; pending;
         pending = next) {
        next = LIST_NEXT(pending, entry);
        if (pending->context == context) close_endpoint_locked(pending);
    }
    pthread_mutex_unlock(&lock);
}

ferryResult_t pending_create(const void *context, struct pending_endpoint **created) {
    struct pending_endpoint *pending = malloc(sizeof *pending);
    if (!pending) return OUT_OF_MEMORY();
    *pending = (struct pending_endpoint){.context = context};
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&endpoints, pending, entry);
    pthread_mutex_unlock(&lock);
    *created = pending;
    return ferrySuccess;
}

/* Does not dereference `pending`, which may be stale. */
static bool is_listed_locked(const struct pending_endpoint *pending) {
    const struct pending_endpoint *listed = LIST_FIRST(&endpoints);
    while (listed && listed != pending) listed = LIST_NEXT(listed, entry);
    return listed != nullptr;
}

bool pending_exists(const struct pending_endpoint *pending) {
    pthread_mutex_lock(&lock);
    bool exists = is_listed_locked(pending);
    pthread_mutex_unlock(&lock);
    return exists;
}

void pending_close(struct pending_endpoint *pending) {
    pthread_mutex_lock(&lock);
    if (is_listed_locked(pending)) close_endpoint_locked(pending);
    pthread_mutex_unlock(&lock);
}

nccl_status close_listener(void *listener) {
    pending_close(listener);
    return NCCL_OK;
}

struct mesh *pending_detach_mesh(struct pending_endpoint *pending) {
    pthread_mutex_lock(&lock);
    struct mesh *mesh = is_listed_locked(pending) ? pending->mesh : nullptr;
    if (mesh) pending->mesh = nullptr;
    pthread_mutex_unlock(&lock);
    return mesh;
}
