/* The accepting side of the connection handshake (handshake.h). */
#include <netinet/tcp.h>
#include <stdlib.h>

#include "accept_table.h"
#include "handshake.h"

enum { MAX_UNAUTHENTICATED_SOCKETS = 32, ACCEPT_BATCH_SIZE = 256 };

/* A connection whose handshake is in progress. */
struct pending_connection {
    uint64_t connection_id;
    int socket_count;
    struct handshake handshake;
    LIST_ENTRY(pending_connection) list_entry;
};

struct net_listener {
    const struct net_nic *nic;
    struct net_poller *poller;
    struct net_handle handle;
    int fd;
    struct accept_table unauthenticated_sockets;
    LIST_HEAD(, pending_connection) pending_connections;
};

static void free_pending_connection(struct pending_connection *pending) {
    LIST_REMOVE(pending, list_entry);
    handshake_close(&pending->handshake);
    free(pending);
}

/* The token is compared in constant time. */
static bool is_valid_request(const struct net_listener *listener,
                             const struct connect_request *request) {
    uint8_t difference = 0;
    for (size_t i = 0; i < sizeof request->token; i++)
        difference |= request->token[i] ^ listener->handle.token[i];
    return !difference && request->protocol == listener->handle.protocol &&
           request->lane_count >= 1 && request->lane_count <= listener->handle.lane_count &&
           request->is_rma == (listener->poller != nullptr);
}

/* Finds the connection that `request` belongs to, or creates it. */
static ferryResult_t get_pending_connection(struct net_listener *listener,
                                            const struct accepted_socket *accepted,
                                            const struct connect_request *request,
                                            struct pending_connection **found) {
    for (*found = LIST_FIRST(&listener->pending_connections); *found;
         *found = LIST_NEXT(*found, list_entry))
        if ((*found)->connection_id == request->connection_id) return ferrySuccess;

    struct pending_connection *pending = calloc(1, sizeof *pending);
    if (!pending) return OUT_OF_MEMORY();
    pending->connection_id = request->connection_id;
    LIST_INSERT_HEAD(&listener->pending_connections, pending, list_entry);
    struct net_connect_options options = {listener->poller, request->traffic_class, request->label};
    ferryResult_t result =
        handshake_open(&pending->handshake, listener->nic, &options, request->lane_count, false);
    if (result != ferrySuccess) {
        free_pending_connection(pending);
        return result;
    }
    socket_format_address(&accepted->address, pending->handshake.connection->peer_name);
    *found = pending;
    return ferrySuccess;
}

static ferryResult_t attach_socket(struct net_listener *listener, struct accepted_socket *accepted,
                                   const struct connect_request *request) {
    struct pending_connection *pending;
    TRY(get_pending_connection(listener, accepted, request, &pending));
    struct net_connection *connection = pending->handshake.connection;
    int index = request->socket_index;
    if (index >= connection->socket_count || connection->sockets[index] >= 0)
        return connection_report_protocol_error(
            connection, "the socket index of a connect request is duplicate or out of range");
    connection->sockets[index] = accepted->fd;
    accepted->fd = -1;
    pending->socket_count++;
    return ferrySuccess;
}

static ferryResult_t handle_request(void *listener, struct accepted_socket *accepted,
                                    const void *request) {
    if (request && is_valid_request(listener, request))
        return attach_socket(listener, accepted, request);
    char address[SOCKET_TEXT_BYTES];
    log_info("dropped a stray connection from %s",
             socket_format_address(&accepted->address, address));
    return ferrySuccess;
}

static ferryResult_t start_listening(struct net_listener *listener) {
    const struct net_nic *nic = listener->nic;
    struct net_handle *handle = &listener->handle;
    handle->protocol = nic->transport->ops->protocol;
    handle->lane_count = get_max_lane_count(nic, listener->poller);
    TRY(fill_random_bytes(handle->token, sizeof handle->token));
    TRY(socket_open(nic->transport, nic->address.any.sa_family, &listener->fd));

    /* Sockets that send no data stay in the kernel, so a valid one is accepted together with its
     * connect request. */
    int defer_timeout_s = 60;
    setsockopt(listener->fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &defer_timeout_s,
               sizeof defer_timeout_s);
    socklen_t address_bytes = socket_get_address_size(&nic->address);
    char address[SOCKET_TEXT_BYTES];
    if (bind(listener->fd, &nic->address.any, address_bytes) || listen(listener->fd, SOMAXCONN) ||
        getsockname(listener->fd, &handle->address.any, &address_bytes))
        return FAIL(ferrySystemError, "cannot listen on %s: %s",
                    socket_format_address(&nic->address, address), strerror(errno));
    const struct accept_options options = {.listen_fd = listener->fd,
                                           .capacity = MAX_UNAUTHENTICATED_SOCKETS,
                                           .batch_size = ACCEPT_BATCH_SIZE,
                                           .message_bytes = sizeof(struct connect_request),
                                           .handle_message = handle_request,
                                           .context = listener};
    return accept_table_open(&listener->unauthenticated_sockets, &options);
}

ferryResult_t net_listen(const struct net_nic *nic, struct net_poller *poller,
                         struct net_handle *handle, struct net_listener **opened) {
    struct net_listener *listener = calloc(1, sizeof *listener);
    if (!listener) return OUT_OF_MEMORY();
    transport_retain(nic->transport);
    listener->nic = nic;
    listener->poller = poller;
    listener->fd = -1;

    ferryResult_t result = start_listening(listener);
    if (result == ferrySuccess) {
        *handle = listener->handle;
        *opened = listener;
    } else {
        net_listener_close(listener);
    }
    return result;
}

void net_listener_close(struct net_listener *listener) {
    if (!listener) return;
    for (struct pending_connection *pending = LIST_FIRST(&listener->pending_connections), *next;
         pending; pending = next) {
        next = LIST_NEXT(pending, list_entry);
        free_pending_connection(pending);
    }
    accept_table_close(&listener->unauthenticated_sockets);
    socket_close(&listener->fd);
    transport_release(listener->nic->transport);
    free(listener);
}

ferryResult_t net_listener_poll(struct net_listener *listener, struct net_connection **connection) {
    *connection = nullptr;
    TRY(accept_table_poll(&listener->unauthenticated_sockets));

    for (struct pending_connection *pending = LIST_FIRST(&listener->pending_connections); pending;
         pending = LIST_NEXT(pending, list_entry)) {
        bool has_all_sockets = pending->socket_count == pending->handshake.connection->socket_count;
        ferryResult_t result = handshake_poll(&pending->handshake, has_all_sockets, connection);
        if (result != ferrySuccess || *connection) {
            free_pending_connection(pending);
            return result;
        }
    }
    return ferrySuccess;
}
