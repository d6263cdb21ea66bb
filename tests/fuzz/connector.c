/* Fuzzes a connector with handles and listener replies. It must return a connection if and only if
 * both are valid. The handle's address is always that of this target's own loopback socket. */
#include <unistd.h>

#include "fuzz.h"
#include "transport/handshake.h"

static struct byte_stream stream;

static int listen_on_loopback(union socket_address *address) {
    *address = get_loopback_nic()->address;
    socklen_t size = socket_get_address_size(address);
    int fd = socket(address->any.sa_family, SOCK_STREAM, 0);
    CHECK_OK(fd < 0 || bind(fd, &address->any, size) || listen(fd, SOMAXCONN) ||
             getsockname(fd, &address->any, &size));
    enable_reset_on_close(fd);
    return fd;
}

/* Accepts the connection's sockets, and stores each at the index in its connect request. */
static void accept_connect_requests(int listener, struct net_connector *connector,
                                    const struct net_handle *handle, int lane_count, int *sockets) {
    for (int i = 0; i <= lane_count; i++) {
        struct net_connection *conn;
        struct connect_request request;
        CHECK_OK(net_connector_poll(connector, &conn) || conn);
        int fd = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK);
        for (size_t received_bytes = 0; received_bytes < sizeof request;)
            CHECK_OK(net_connector_poll(connector, &conn) || conn ||
                     socket_receive(fd, &request, sizeof request, &received_bytes));
        CHECK(!memcmp(request.token, handle->token, sizeof request.token));
        CHECK(request.lane_count == lane_count && request.socket_index <= lane_count);
        sockets[request.socket_index] = fd;
    }
}

static void send_reply(struct fuzz_input *input, struct net_connector *connector, int fd) {
    uint64_t magic =
        consume_value_near(input, consume_byte(input) < 224 ? LISTENER_MAGIC : CONNECTOR_MAGIC);
    size_t bytes = consume_value_near(input, sizeof magic);
    stream.length = stream.sent_bytes = 0;
    stream_append(&stream, &magic, MIN(bytes, sizeof magic));
    bool is_valid = bytes >= sizeof magic && magic == LISTENER_MAGIC;

    struct net_connection *conn = nullptr;
    ferryResult_t result = ferrySuccess;
    while (!conn && !result) {
        if (!stream_send(&stream, fd, consume_burst_size(input))) shutdown(fd, SHUT_WR);
        result = net_connector_poll(connector, &conn);
    }
    CHECK(is_valid ? conn && !result : !conn && result == ferryRemoteError);
    net_connection_close(conn);
}

void run_fuzz_target(struct fuzz_input *input) {
    struct net_handle handle;
    int listener = listen_on_loopback(&handle.address), family = handle.address.any.sa_family;
    consume_bytes(input, handle.token, sizeof handle.token);
    handle.protocol = consume_value_near(input, tcp_ops.protocol);
    handle.lane_count = consume_value_near(input, 1);
    int other_family = (sa_family_t)consume_value_near(input, family);
    if (other_family != AF_INET && other_family != AF_INET6)
        handle.address.any.sa_family = other_family;

    struct net_connector *connector = nullptr;
    ferryResult_t result =
        net_connect(get_loopback_nic(), &handle, &(struct net_connect_options){}, &connector);
    CHECK(!result == (handle.protocol == tcp_ops.protocol && handle.lane_count &&
                      handle.address.any.sa_family == family));
    if (connector) {
        int sockets[1 + NET_LANES_MAX] = {},
                        lane_count = MIN(handle.lane_count, get_loopback_nic()->lane_count);
        accept_connect_requests(listener, connector, &handle, lane_count, sockets);
        send_reply(input, connector, sockets[0]);
        for (int i = 0; i <= lane_count; i++) close(sockets[i]);
    }
    net_connector_close(connector);
    close(listener);
}
