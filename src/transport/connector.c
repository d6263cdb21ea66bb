/* The active side of connection setup (handshake.h). */
#include <stdlib.h>

#include "handshake.h"

struct connect_attempt {
    size_t sent_bytes; /* of the connect request */
    int64_t retry_count, retry_at_ms;
};

struct net_connector {
    struct handshake handshake;
    union socket_address address;
    struct connect_request request;
    struct connect_attempt attempts[1 + NET_LANES_MAX];
};

static ferryResult_t check_handle(const struct transport_ops *ops,
                                  const struct net_handle *handle) {
    int family = handle->address.any.sa_family;
    if ((family != AF_INET && family != AF_INET6) || !handle->lane_count)
        return FAIL(ferryInvalidArgument,
                    "the handle is not from a Ferry listener: address family=%d, lane_count=%d",
                    family, handle->lane_count);
    char peer[SOCKET_TEXT_BYTES];
    if (handle->protocol != ops->protocol)
        return FAIL(ferryInvalidUsage,
                    "the peer at %s uses another transport or version of Ferry: protocol=%#x, "
                    "expected %#x (%s); compare ferry-info on both hosts",
                    socket_format_address(&handle->address, peer), handle->protocol, ops->protocol,
                    ops->name);
    return ferrySuccess;
}

static ferryResult_t init_connector(struct net_connector *connector, const struct net_nic *nic,
                                    const struct net_handle *handle,
                                    const struct net_connect_options *options) {
    connector->address = handle->address;
    connector->request = (struct connect_request){
        .label = options->label,
        .traffic_class = options->traffic_class,
        .protocol = handle->protocol,
        .lane_count = MIN(get_max_lane_count(nic, options->poller), handle->lane_count),
        .is_rma = options->poller != nullptr};
    memcpy(connector->request.token, handle->token, sizeof handle->token);
    TRY(fill_random_bytes(&connector->request.connection_id,
                          sizeof connector->request.connection_id));
    TRY(handshake_open(&connector->handshake, nic, options, connector->request.lane_count, true));
    socket_format_address(&handle->address, connector->handshake.connection->peer_name);
    return ferrySuccess;
}

ferryResult_t net_connect(const struct net_nic *nic, const struct net_handle *handle,
                          const struct net_connect_options *options, struct net_connector **out) {
    TRY(check_handle(nic->transport->ops, handle));
    struct net_connector *connector = calloc(1, sizeof *connector);
    if (!connector) return OUT_OF_MEMORY();
    ferryResult_t result = init_connector(connector, nic, handle, options);
    if (result == ferrySuccess)
        *out = connector;
    else
        net_connector_close(connector);
    return result;
}

void net_connector_close(struct net_connector *connector) {
    if (!connector) return;
    handshake_close(&connector->handshake);
    free(connector);
}

static ferryResult_t schedule_retry(struct net_connector *connector, int socket_index, int error) {
    struct net_connection *conn = connector->handshake.connection;
    const int64_t *nccl_values = conn->nic->transport->nccl_values;
    struct connect_attempt *attempt = &connector->attempts[socket_index];
    bool is_transient = error == ECONNREFUSED || error == ETIMEDOUT || error == EHOSTUNREACH;
    if (!is_transient || attempt->retry_count == nccl_values[SOCKET_RETRY_CNT])
        return FAIL(ferryRemoteError, "cannot connect to %s: %s", conn->peer_name, strerror(error));
    socket_close(&conn->sockets[socket_index]);
    attempt->sent_bytes = 0;
    attempt->retry_at_ms =
        get_time_ms() + ++attempt->retry_count * nccl_values[SOCKET_RETRY_SLEEP_MSEC];
    return ferrySuccess;
}

/* On a socket that is still connecting, a send transfers nothing or returns the connect error. */
static ferryResult_t send_connect_request(struct net_connector *connector, int socket_index) {
    struct net_connection *conn = connector->handshake.connection;
    struct connect_attempt *attempt = &connector->attempts[socket_index];
    int *fd = &conn->sockets[socket_index];
    if (*fd < 0) {
        if (get_time_ms() < attempt->retry_at_ms) return ferrySuccess;
        TRY(socket_open(conn->nic->transport, connector->address.any.sa_family, fd));
        int error =
            socket_connect(*fd, connector->address, socket_get_address_size(&connector->address),
                           &conn->nic->address);
        if (error) return schedule_retry(connector, socket_index, error);
    }
    connector->request.socket_index = socket_index;
    int error =
        socket_send(*fd, &connector->request, sizeof connector->request, &attempt->sent_bytes);
    return error ? schedule_retry(connector, socket_index, error) : ferrySuccess;
}

ferryResult_t net_connector_poll(struct net_connector *connector, struct net_connection **conn) {
    *conn = nullptr;
    if (!connector->handshake.connection)
        return FAIL(ferryInvalidUsage, "the connector has already returned its connection");
    bool is_ready = true;
    for (int i = 0; i < connector->handshake.connection->socket_count; i++) {
        TRY(send_connect_request(connector, i));
        is_ready &= connector->attempts[i].sent_bytes == sizeof connector->request;
    }
    return handshake_poll(&connector->handshake, is_ready, conn);
}
