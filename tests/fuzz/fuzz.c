/* The libFuzzer entry point, input decoding, and fixtures of the fuzz targets. */
#include "fuzz.h"

#include <stdio.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    setenv("FERRY_DEBUG", "none", 0);
    setenv("FERRY_TRANSPORT", "tcp", 0);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    run_fuzz_target(&(struct fuzz_input){data, size});
    return 0;
}

/* A header can request 2 GiB for an unexpected message. These options make that allocation fail. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
const char *__asan_default_options(void) {
    return "allocator_may_return_null=1:max_allocation_size_mb=64";
}

void abort_test(void) {
    fprintf(stderr, "last error: %s\n", ferryGetLastError());
    abort();
}

void consume_bytes(struct fuzz_input *input, void *dst, size_t bytes) {
    size_t available_bytes = MIN(bytes, input->remaining_bytes);
    memset(dst, 0, bytes);
    memcpy(dst, input->data, available_bytes);
    input->data += available_bytes;
    input->remaining_bytes -= available_bytes;
}

uint8_t consume_byte(struct fuzz_input *input) {
    uint8_t byte;
    consume_bytes(input, &byte, 1);
    return byte;
}

uint64_t consume_value_near(struct fuzz_input *input, uint64_t typical) {
    uint8_t kind = consume_byte(input);
    if (kind < 192) return typical;
    if (kind < 240) return typical + kind - 216;
    if (kind < 248) return typical ^ 1ull << consume_byte(input) % 64;
    consume_bytes(input, &typical, sizeof typical);
    return typical;
}

const struct net_nic *get_loopback_nic(void) {
    static struct transport *transport;
    if (!transport) {
        setenv("NCCL_SOCKET_NTHREADS", "1", 1);
        setenv("NCCL_NSOCKS_PERTHREAD", "2", 1);
        setenv("FERRY_TCP_SPIN_US", "0", 1);
        CHECK_OK(transport_open(&transport));
    }
    return transport_get_nic(transport, 0);
}

void enable_reset_on_close(int fd) {
    CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
}

struct net_connection *open_socketpair_connection(struct net_poller *poller, int lane_count,
                                                  bool is_connector, int *peer_fds) {
    struct net_connection *conn;
    CHECK_OK(connection_create(get_loopback_nic(), &(struct net_connect_options){.poller = poller},
                               lane_count, is_connector, &conn));
    for (int i = 0; i < conn->socket_count; i++) {
        int pair[2];
        CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair));
        conn->sockets[i] = pair[0];
        peer_fds[i] = pair[1];
    }
    CHECK_OK(conn->ops->start_connection(conn));
    return conn;
}

void close_socketpair_connection(struct net_connection *conn, int *peer_fds) {
    int count = conn->socket_count;
    net_connection_close(conn);
    for (int i = 0; i < count; i++) socket_close(&peer_fds[i]);
}

void stream_append(struct byte_stream *stream, const void *data, size_t bytes) {
    bytes = MIN(bytes, STREAM_CAPACITY - stream->length);
    memcpy(stream->data + stream->length, data, bytes);
    stream->length += bytes;
}

void stream_append_filler(struct byte_stream *stream, size_t bytes) {
    static uint8_t filler[STREAM_CAPACITY];
    static size_t generated_bytes;
    for (; generated_bytes < STREAM_CAPACITY; generated_bytes++)
        filler[generated_bytes] = (generated_bytes + 1) * 2654435761u >> 13;
    stream_append(stream, filler + stream->length, bytes);
}

bool stream_send(struct byte_stream *stream, int fd, size_t max_bytes) {
    size_t end = MIN(stream->length, stream->sent_bytes + max_bytes);
    return stream->sent_bytes < stream->length &&
           !socket_send(fd, stream->data, end, &stream->sent_bytes);
}

size_t consume_burst_size(struct fuzz_input *input) {
    uint8_t size = consume_byte(input);
    return !size ? STREAM_CAPACITY : size < 128 ? size : (size - 127) * 331;
}
