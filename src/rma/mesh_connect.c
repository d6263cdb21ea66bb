/* Creates, connects and closes a mesh. */
#include <inttypes.h>
#include <stdlib.h>

#include "control_window.h"
#include "util/check.h"

static ferryResult_t start_listening(struct mesh *mesh, struct mesh_handle *handle) {
    TRY(net_poller_open(mesh->nic, &mesh->poller));
    TRY(control_window_open(mesh));
    handle->control_window = net_get_window(mesh->control_region);
    handle->capabilities = mesh->capabilities;
    return connection_setup_listen(&mesh->setup, mesh->nic, mesh->poller, &handle->net);
}

ferryResult_t mesh_listen(const struct net_nic *nic, uint32_t capabilities,
                          struct mesh_handle *handle, struct mesh **opened) {
    struct mesh *mesh = malloc(sizeof *mesh);
    if (!mesh) return OUT_OF_MEMORY();
    *mesh =
        (struct mesh){.lock = PTHREAD_MUTEX_INITIALIZER, .nic = nic, .capabilities = capabilities};
    ferryResult_t result = start_listening(mesh, handle);
    if (result == ferrySuccess)
        *opened = mesh;
    else
        mesh_close(mesh);
    return result;
}

/* Each rank connects to itself and to the lower ranks, and accepts the higher ranks. */
static ferryResult_t add_endpoints(struct mesh *mesh, void *const *handles) {
    TRY(connection_setup_reserve(&mesh->setup, mesh->rank, mesh->rank_count + 1));
    for (int rank = 0; rank < mesh->rank_count; rank++) {
        struct mesh_peer *peer = &mesh->peers[rank];
        struct mesh_handle handle;
        memcpy(&handle, handles[rank], sizeof handle);
        peer->control_window = handle.control_window;
        mesh->capabilities &= handle.capabilities;
        if (rank <= mesh->rank)
            TRY(connection_setup_connect(&mesh->setup, rank, &handle.net, &peer->connection));
        else
            connection_setup_accept(&mesh->setup, rank, &peer->connection);
    }
    connection_setup_accept(&mesh->setup, mesh->rank, &mesh->peers[mesh->rank_count].connection);
    return ferrySuccess;
}

static ferryResult_t wait_for_peers(struct mesh *mesh, const volatile uint32_t *abort_flag) {
    enum { MAX_POLL_DELAY_US = 200, ABORT_CHECK_INTERVAL_MS = 10 };
    int64_t timeout_ms = mesh->nic->transport->timeout_ms, deadline_ms = get_time_ms() + timeout_ms;
    for (int pending_rank;;) {
        TRY(connection_setup_wait(&mesh->setup, get_time_ms() + ABORT_CHECK_INTERVAL_MS,
                                  MAX_POLL_DELAY_US, &pending_rank));
        if (pending_rank < 0) return ferrySuccess;
        if (abort_flag && __atomic_load_n(abort_flag, __ATOMIC_ACQUIRE))
            return FAIL(ferryRemoteError,
                        "the communicator was aborted before rank %d connected to rank %d",
                        pending_rank, mesh->rank);
        if (get_time_ms() > deadline_ms)
            return FAIL(ferryTimeout,
                        "rank %d has not connected to rank %d within %" PRId64
                        " ms (FERRY_TIMEOUT_MS)",
                        pending_rank, mesh->rank, timeout_ms);
    }
}

static ferryResult_t connect_peers(struct mesh *mesh, void *const *handles,
                                   const volatile uint32_t *abort_flag) {
    TRY(add_endpoints(mesh, handles));
    TRY(wait_for_peers(mesh, abort_flag));
    /* From here on, the label of a connection is its index in `peers`. */
    for (int index = 0; index <= mesh->rank_count; index++) {
        struct net_connection *connection = mesh->peers[index].connection;
        connection->label = index;
        connection->disconnect_flag = control_window_get_disconnect_flag(
            mesh, index == mesh->rank_count ? mesh->rank : index);
    }
    return ferrySuccess;
}

ferryResult_t mesh_connect(struct mesh *mesh, void *const *handles, int rank_count, int rank,
                           const volatile uint32_t *abort_flag) {
    TRY(check_range("the number of ranks", rank_count, 1, MESH_RANKS_MAX));
    TRY(check_range("the rank", rank, 0, rank_count - 1));
    mesh->peers = calloc(rank_count + 1, sizeof *mesh->peers);
    if (!mesh->peers) return OUT_OF_MEMORY();
    mesh->rank_count = rank_count;
    mesh->rank = rank;
    ferryResult_t result = connect_peers(mesh, handles, abort_flag);
    connection_setup_close(&mesh->setup);
    mesh->is_connected = result == ferrySuccess;
    return result;
}

void mesh_close(struct mesh *mesh) {
    if (!mesh) return;
    if (mesh->is_connected) control_window_send_disconnect(mesh);
    for (int index = 0; mesh->peers && index <= mesh->rank_count; index++) {
        net_connection_close(mesh->peers[index].connection);
        free(mesh->peers[index].backlog.puts);
        free(mesh->peers[index].backlog.is_get);
    }
    connection_setup_close(&mesh->setup);
    free_registered_pages(mesh->control_region);
    net_poller_close(mesh->poller);
    pthread_mutex_destroy(&mesh->lock);
    free(mesh->peers);
    free(mesh);
}
