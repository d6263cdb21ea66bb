/* Non-blocking TCP sockets. I/O functions return 0 or an errno value: a full or empty socket is not
 * an error, and the end of the stream is EPIPE. */
#pragma once
#include <netinet/in.h>
#include <sys/uio.h>

#include "ferry.h"

struct transport;

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

enum { SOCKET_TEXT_BYTES = 64 };

socklen_t socket_get_address_size(const union socket_address *address);

/* Includes the port, unless it is 0. Returns `text`. */
const char *socket_format_address(const union socket_address *address,
                                  char text[SOCKET_TEXT_BYTES]);

/* Sockets accepted from `*fd` inherit its options. */
ferryResult_t socket_open(const struct transport *transport, int family, int *fd);

/* Starts to connect, and returns 0 or an errno value. `self_address` is an address of the outgoing
 * interface. */
int socket_connect(int fd, union socket_address peer_address, socklen_t size,
                   const union socket_address *self_address);

/* On a receive-only socket, Linux acknowledges each small message before delivering it, which costs
 * microseconds. This makes it acknowledge every second message, until the socket is next idle. */
void socket_delay_acks(int fd);

/* Ends the stream even if a forked child also holds the descriptor, and sets `*fd` to -1. Does
 * nothing if `*fd` is -1. */
void socket_close(int *fd);

int socket_send_iov(int fd, struct iovec *iov, int iov_count, size_t *sent_bytes);
int socket_receive_iov(int fd, struct iovec *iov, int iov_count, size_t *received_bytes);

/* These resume at byte `*offset`, and advance it. */
int socket_send(int fd, const void *data, size_t bytes, size_t *offset);
int socket_receive(int fd, void *data, size_t bytes, size_t *offset);
