/* Fuzzes a listener on the loopback interface with connect requests and connect info. Only a client
 * with the token may get a connection or cause an error, and a valid connector must succeed after
 * any input from clients without it. */
#include <unistd.h>

#include "fuzz.h"
#include "transport/handshake.h"

enum { MAX_CLIENTS = 8 };

static struct byte_stream stream;

/* Returns whether the generated request has the valid token. */
static bool generate_handshake(struct fuzz_input *input, const struct net_handle *handle,
                               bool is_rma, int socket_index) {
    struct connect_request request = {.label = 7};
    uint8_t choice = consume_byte(input);
    memcpy(request.token, handle->token, sizeof request.token);
    request.token[choice % sizeof request.token] ^= consume_value_near(input, 0);
    request.connection_id = consume_value_near(input, 0);
    request.traffic_class = consume_value_near(input, NET_NO_TRAFFIC_CLASS);
    request.protocol = consume_value_near(input, handle->protocol);
    request.lane_count = consume_value_near(input, 1 + choice / 64);
    request.socket_index = consume_value_near(input, socket_index);
    request.is_rma = consume_value_near(input, is_rma);
    uint64_t magic = consume_value_near(input, CONNECTOR_MAGIC);
    stream.length = stream.sent_bytes = 0;
    stream_append(&stream, &request, sizeof request);
    stream_append(&stream, &magic, sizeof magic);
    stream_append_filler(&stream, 1);
    size_t truncated_length = consume_value_near(input, stream.length);
    stream.length = MIN(stream.length, truncated_length);
    return stream.length >= sizeof request &&
           !memcmp(request.token, handle->token, sizeof request.token);
}

static int connect_client(const struct net_handle *handle) {
    int fd = socket(handle->address.any.sa_family, SOCK_STREAM, 0);
    enable_reset_on_close(fd);
    CHECK_OK(fd < 0 ||
             connect(fd, &handle->address.any, socket_get_address_size(&handle->address)));
    return fd;
}

static void poll_listener(struct net_listener *listener, bool is_rma, bool has_sent_token) {
    struct net_connection *conn;
    ferryResult_t result = net_listener_poll(listener, &conn);
    CHECK(has_sent_token || (!conn && !result));
    CHECK(result == ferrySuccess || (result == ferryRemoteError && !conn));
    if (!conn) return;
    CHECK(conn->lane_count >= 1 &&
          conn->lane_count <= (is_rma ? 1 : get_loopback_nic()->lane_count));
    CHECK(net_connection_get_label(conn) == 7);
    for (int i = 0; i < conn->socket_count; i++) CHECK(conn->sockets[i] >= 0);
    net_connection_close(conn);
}

static void expect_connect_succeeds(struct net_listener *listener, struct net_poller *poller,
                                    const struct net_handle *handle) {
    struct net_connector *connector;
    struct net_connection *connected = nullptr, *accepted = nullptr;
    CHECK_OK(net_connect(get_loopback_nic(), handle, &(struct net_connect_options){poller, 0, 9},
                         &connector));
    while (!connected || !accepted) {
        if (!connected) CHECK_OK(net_connector_poll(connector, &connected));
        if (!accepted) CHECK_OK(net_listener_poll(listener, &accepted));
    }
    CHECK(net_connection_get_label(accepted) == 9);
    for (int i = 0; i < connected->socket_count; i++) enable_reset_on_close(connected->sockets[i]);
    net_connection_close(connected);
    net_connection_close(accepted);
    net_connector_close(connector);
}

void run_fuzz_target(struct fuzz_input *input) {
    struct net_poller *poller = nullptr;
    struct net_listener *listener;
    struct net_handle handle;
    if (consume_byte(input) % 2) CHECK_OK(net_poller_open(get_loopback_nic(), &poller));
    CHECK_OK(net_listen(get_loopback_nic(), poller, &handle, &listener));

    int client_fds[MAX_CLIENTS], count = consume_byte(input) % (MAX_CLIENTS + 1);
    bool has_sent_token = false;
    for (int i = 0; i < count; i++) {
        has_sent_token |= generate_handshake(input, &handle, poller, i);
        client_fds[i] = connect_client(&handle);
        while (stream_send(&stream, client_fds[i], consume_burst_size(input)))
            poll_listener(listener, poller, has_sent_token);
        if (consume_byte(input) >= 224) socket_close(&client_fds[i]);
        poll_listener(listener, poller, has_sent_token);
    }
    if (!has_sent_token) expect_connect_succeeds(listener, poller, &handle);

    for (int i = 0; i < count; i++)
        if (client_fds[i] >= 0) close(client_fds[i]);
    net_listener_close(listener);
    net_poller_close(poller);
}
