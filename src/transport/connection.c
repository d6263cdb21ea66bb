/* Creation, destruction and error state of a connection. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "ops.h"

ferryResult_t connection_create(const struct net_nic *nic,
                                const struct net_connect_options *options, int lane_count,
                                bool is_connector, struct net_connection **out) {
    const struct transport_ops *ops = nic->transport->ops;
    struct net_connection *conn = calloc(1, ops->connection_size);
    if (!conn) return OUT_OF_MEMORY();
    transport_retain(nic->transport);
    conn->ops = ops;
    conn->nic = nic;
    conn->is_connector = is_connector;
    conn->label = options->label;
    conn->traffic_class = options->traffic_class;
    conn->poller = options->poller;
    conn->lane_count = lane_count;
    conn->socket_count = ops->is_rdma ? 1 : 1 + lane_count;
    for (int i = 0; i < conn->socket_count; i++) conn->sockets[i] = -1;
    pthread_mutex_init(&conn->lock, nullptr);
    TAILQ_INIT(&conn->posted_recvs);

    ferryResult_t result = ops->open_connection(conn);
    if (result == ferrySuccess)
        *out = conn;
    else
        net_connection_close(conn);
    return result;
}

void net_connection_close(struct net_connection *conn) {
    if (!conn) return;
    struct transport *transport = conn->nic->transport;
    conn->ops->close_connection(conn);
    if (conn->is_ready) TAILQ_REMOVE(&conn->poller->ready_connections, conn, ready_entry);
    for (int i = 0; i < conn->socket_count; i++) socket_close(&conn->sockets[i]);
    for (int i = 0; i < conn->request_count; i++) free(conn->requests[i]);
    pthread_mutex_destroy(&conn->lock);
    free(conn);
    transport_release(transport);
}

const struct net_nic *net_connection_get_nic(const struct net_connection *conn) {
    return conn->nic;
}

int net_connection_get_lane_count(const struct net_connection *conn) {
    return conn->lane_count;
}

uint32_t net_connection_get_label(const struct net_connection *conn) {
    return conn->label;
}

bool net_connection_is_connector(const struct net_connection *conn) {
    return conn->is_connector;
}

void connection_mark_ready(struct net_connection *conn) {
    if (conn->is_ready) return;
    conn->is_ready = true;
    TAILQ_INSERT_TAIL(&conn->poller->ready_connections, conn, ready_entry);
}

ferryResult_t connection_set_fatal_error(struct net_connection *conn, ferryResult_t result) {
    if (result == ferrySuccess || conn->fatal_error) return result;
    conn->fatal_error = result;
    conn->ops->abort_connection(conn);
    for (int i = 0; i < conn->socket_count; i++) shutdown(conn->sockets[i], SHUT_RDWR);
    if (conn->poller) connection_mark_ready(conn);
    return result;
}

ferryResult_t report_connection_lost(const struct net_connection *conn, int error) {
    if (has_peer_disconnected(conn)) return ferryRemoteError;
    return FAIL(ferryRemoteError, "lost the connection to the peer at %s on %s: %s",
                conn->peer_name, conn->nic->name,
                error == EPIPE ? "it closed the connection" : strerror(error));
}

ferryResult_t connection_report_protocol_error(const struct net_connection *conn,
                                               const char *format, ...) {
    char reason[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    return FAIL(ferryRemoteError, "the peer at %s broke the protocol: %s", conn->peer_name, reason);
}
