/* Options, connection and I/O of non-blocking TCP sockets. */
#include "socket.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <unistd.h>

#include "ops.h"

socklen_t socket_get_address_size(const union socket_address *address) {
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

const char *socket_format_address(const union socket_address *address,
                                  char text[SOCKET_TEXT_BYTES]) {
    bool is_v4 = address->any.sa_family == AF_INET;
    const void *raw = is_v4 ? (const void *)&address->v4.sin_addr : &address->v6.sin6_addr;
    char host[INET6_ADDRSTRLEN];
    inet_ntop(is_v4 ? AF_INET : AF_INET6, raw, host, sizeof host);
    int port = ntohs(is_v4 ? address->v4.sin_port : address->v6.sin6_port);
    if (port)
        snprintf(text, SOCKET_TEXT_BYTES, is_v4 ? "%s:%d" : "[%s]:%d", host, port);
    else
        snprintf(text, SOCKET_TEXT_BYTES, "%s", host);
    return text;
}

static void set_option(int fd, int level, int name, int64_t value) {
    setsockopt(fd, level, name, &(int){(int)value}, sizeof(int));
}

ferryResult_t socket_open(const struct transport *transport, int family, int *fd) {
    *fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*fd < 0) return SYSTEM_FAILURE("socket");
    set_option(*fd, IPPROTO_TCP, TCP_NODELAY, 1);
    const int64_t *nccl_values = transport->nccl_values;
    if (nccl_values[SOCKET_SNDBUF] > 0)
        set_option(*fd, SOL_SOCKET, SO_SNDBUF, nccl_values[SOCKET_SNDBUF]);
    if (nccl_values[SOCKET_RCVBUF] > 0)
        set_option(*fd, SOL_SOCKET, SO_RCVBUF, nccl_values[SOCKET_RCVBUF]);

    /* A sender that copies megabytes ahead of transmission evicts them from the cache. Unlike a
     * small send buffer, this option does not limit the bytes in flight. */
    set_option(*fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 256 << 10);

    /* A host that crashes sends no reset. Keepalive probes detect that in about `timeout_ms`. */
    enum { PROBE_COUNT = 4, MAX_INTERVAL_S = 32767 };
    int64_t interval_s =
        MIN(MAX(transport->timeout_ms / 1000 / (1 + PROBE_COUNT), 1), MAX_INTERVAL_S);
    set_option(*fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(*fd, IPPROTO_TCP, TCP_KEEPIDLE, interval_s);
    set_option(*fd, IPPROTO_TCP, TCP_KEEPINTVL, interval_s);
    set_option(*fd, IPPROTO_TCP, TCP_KEEPCNT, PROBE_COUNT);
    return ferrySuccess;
}

/* The scope of a link-local address is an interface of this host, not of the peer's. */
int socket_connect(int fd, union socket_address peer_address, socklen_t size,
                   const union socket_address *self_address) {
    if (peer_address.any.sa_family == AF_INET6 && self_address->any.sa_family == AF_INET6)
        peer_address.v6.sin6_scope_id = self_address->v6.sin6_scope_id;
    return connect(fd, &peer_address.any, size) && errno != EINPROGRESS ? errno : 0;
}

void socket_delay_acks(int fd) {
    set_option(fd, IPPROTO_TCP, TCP_QUICKACK, 0);
}

void socket_close(int *fd) {
    if (*fd < 0) return;
    shutdown(*fd, SHUT_RDWR);
    close(*fd);
    *fd = -1;
}

static int convert_io_result(ssize_t return_value, size_t *transferred_bytes) {
    *transferred_bytes = MAX(return_value, 0);
    return return_value >= 0 || errno == EAGAIN || errno == EINTR ? 0 : errno;
}

/* send and recv save the kernel two argument copies over sendmsg and recvmsg. */
int socket_send_iov(int fd, struct iovec *iov, int iov_count, size_t *sent_bytes) {
    if (iov_count == 1)
        return convert_io_result(send(fd, iov->iov_base, iov->iov_len, MSG_NOSIGNAL), sent_bytes);
    struct msghdr message = {.msg_iov = iov, .msg_iovlen = iov_count};
    return convert_io_result(sendmsg(fd, &message, MSG_NOSIGNAL), sent_bytes);
}

int socket_receive_iov(int fd, struct iovec *iov, int iov_count, size_t *received_bytes) {
    struct msghdr message = {.msg_iov = iov, .msg_iovlen = iov_count};
    ssize_t return_value =
        iov_count == 1 ? recv(fd, iov->iov_base, iov->iov_len, 0) : recvmsg(fd, &message, 0);
    int error = convert_io_result(return_value, received_bytes);
    return return_value ? error : EPIPE;
}

static int transfer_remainder(int (*transfer)(int, struct iovec *, int, size_t *), int fd,
                              char *data, size_t bytes, size_t *offset) {
    if (*offset == bytes) return 0;
    size_t transferred_bytes;
    int error =
        transfer(fd, &(struct iovec){data + *offset, bytes - *offset}, 1, &transferred_bytes);
    *offset += transferred_bytes;
    return error;
}

int socket_send(int fd, const void *data, size_t bytes, size_t *offset) {
    return transfer_remainder(socket_send_iov, fd, (char *)data, bytes, offset);
}

int socket_receive(int fd, void *data, size_t bytes, size_t *offset) {
    return transfer_remainder(socket_receive_iov, fd, data, bytes, offset);
}
