/* The exchange of connect info, which both sides of connection setup run (handshake.h). */
#include "handshake.h"

#include <inttypes.h>
#include <stdlib.h>

ferryResult_t handshake_open(struct handshake *handshake, const struct net_nic *nic,
                             const struct net_connect_options *options, int lane_count,
                             bool is_connector) {
    if (options->poller && options->poller->nic != nic)
        return FAIL(ferryInvalidArgument, "the connection is on %s, but its poller is on %s",
                    nic->name, options->poller->nic->name);
    handshake->deadline_ms = get_time_ms() + nic->transport->timeout_ms;
    handshake->info_bytes = sizeof(struct connect_info) + nic->transport->ops->connect_info_size;
    handshake->self_info = calloc(1, handshake->info_bytes);
    handshake->peer_info = calloc(1, handshake->info_bytes);
    if (!handshake->self_info || !handshake->peer_info) return OUT_OF_MEMORY();
    return connection_create(nic, options, lane_count, is_connector, &handshake->connection);
}

void handshake_close(struct handshake *handshake) {
    net_connection_close(handshake->connection);
    free(handshake->self_info);
    free(handshake->peer_info);
}

static ferryResult_t send_connect_info(struct handshake *handshake) {
    struct net_connection *conn = handshake->connection;
    if (!handshake->self_info->magic) {
        handshake->self_info->magic = conn->is_connector ? CONNECTOR_MAGIC : LISTENER_MAGIC;
        if (conn->ops->connect_info_size)
            conn->ops->get_connect_info(conn, handshake->self_info->payload);
    }
    int error = socket_send(conn->sockets[0], handshake->self_info, handshake->info_bytes,
                            &handshake->sent_bytes);
    return error ? report_connection_lost(conn, error) : ferrySuccess;
}

/* On RoCE, this resolves the peer's address, which times out when many ranks do so concurrently. */
static ferryResult_t connect_to_peer(struct handshake *handshake) {
    struct net_connection *conn = handshake->connection;
    const int64_t *nccl_values = conn->nic->transport->nccl_values;
    if (get_time_ms() < handshake->retry_at_ms) return ferrySuccess;
    ferryResult_t result = conn->ops->connect_info_size
                               ? conn->ops->apply_connect_info(conn, handshake->peer_info->payload)
                               : ferrySuccess;
    handshake->is_connected = result == ferrySuccess;
    if (result != ferryTimeout || handshake->retry_count == nccl_values[IB_MQP_RETRY_CNT])
        return result;
    handshake->retry_at_ms =
        get_time_ms() + ++handshake->retry_count * nccl_values[IB_MQP_RETRY_SLEEP_MSEC];
    return ferrySuccess;
}

static ferryResult_t receive_connect_info(struct handshake *handshake) {
    struct net_connection *conn = handshake->connection;
    int error = socket_receive(conn->sockets[0], handshake->peer_info, handshake->info_bytes,
                               &handshake->received_bytes);
    if (error)
        return FAIL(ferryRemoteError, "the peer at %s disconnected during connection setup%s",
                    conn->peer_name, conn->is_connector ? ", or rejected the handle" : "");
    if (handshake->received_bytes < handshake->info_bytes) return ferrySuccess;
    if (handshake->peer_info->magic != (conn->is_connector ? LISTENER_MAGIC : CONNECTOR_MAGIC))
        return connection_report_protocol_error(conn, "connect info has invalid magic=%#" PRIx64,
                                                handshake->peer_info->magic);
    return connect_to_peer(handshake);
}

static ferryResult_t exchange_connect_info(struct handshake *handshake) {
    struct net_connection *conn = handshake->connection;
    if (conn->is_connector) TRY(send_connect_info(handshake));
    if (!handshake->is_connected) TRY(receive_connect_info(handshake));
    if (!handshake->is_connected) return ferrySuccess;
    if (!conn->is_connector) TRY(send_connect_info(handshake));

    char ack = 0;
    int error = conn->is_connector
                    ? socket_send(conn->sockets[0], &ack, 1, &handshake->ack_bytes)
                    : socket_receive(conn->sockets[0], &ack, 1, &handshake->ack_bytes);
    return error ? report_connection_lost(conn, error) : ferrySuccess;
}

ferryResult_t handshake_poll(struct handshake *handshake, bool is_ready,
                             struct net_connection **conn) {
    if (is_ready) TRY(exchange_connect_info(handshake));
    if (handshake->ack_bytes) {
        TRY(handshake->connection->ops->start_connection(handshake->connection));
        *conn = handshake->connection;
        handshake->connection = nullptr;
    } else if (!is_ready && get_time_ms() > handshake->deadline_ms) {
        return FAIL(ferryTimeout,
                    "cannot reach the peer at %s within %" PRId64
                    " ms (FERRY_TIMEOUT_MS); check NCCL_SOCKET_IFNAME and firewalls",
                    handshake->connection->peer_name,
                    handshake->connection->nic->transport->timeout_ms);
    }
    return ferrySuccess;
}
