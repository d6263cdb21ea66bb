/* Common code of the fuzz targets. Each simulates a peer with a byte stream generated from the
 * input, and compares Ferry's result with that of a reference implementation. */
#pragma once
#include <stdlib.h>

#include "tests/support/assertions.h"
#include "transport/tcp/tcp.h"

/* Reads past the end return zeros. */
struct fuzz_input {
    const uint8_t *data;
    size_t remaining_bytes;
};

/* Defined by each target. */
void run_fuzz_target(struct fuzz_input *input);

void consume_bytes(struct fuzz_input *input, void *dst, size_t bytes);
uint8_t consume_byte(struct fuzz_input *input);

/* Usually returns `typical` or a nearby value, and occasionally an arbitrary one. */
uint64_t consume_value_near(struct fuzz_input *input, uint64_t typical);

/* TCP on the loopback interface, with two stripes on one thread. */
const struct net_nic *get_loopback_nic(void);

/* Keeps thousands of closed connections from holding ports in TIME_WAIT. */
void enable_reset_on_close(int fd);

/* Creates a connection without a handshake. `peer_fds` receives the other end of each socket. */
struct net_connection *open_socketpair_connection(struct net_poller *poller, int lane_count,
                                                  bool is_connector, int *peer_fds);
void close_socketpair_connection(struct net_connection *conn, int *peer_fds);

enum { STREAM_CAPACITY = 96 << 10 };

/* The bytes that the simulated peer sends. Appends are truncated at STREAM_CAPACITY. */
struct byte_stream {
    size_t length, sent_bytes;
    uint8_t data[STREAM_CAPACITY];
};

void stream_append(struct byte_stream *stream, const void *data, size_t bytes);

/* Appends pseudo-random bytes that depend on their offset. */
void stream_append_filler(struct byte_stream *stream, size_t bytes);

/* Sends up to `max_bytes` more bytes. Returns false if all were already sent, or the socket is
 * closed. */
bool stream_send(struct byte_stream *stream, int fd, size_t max_bytes);

/* Returns the size of the next send: often a few bytes, so that headers arrive fragmented. */
size_t consume_burst_size(struct fuzz_input *input);
