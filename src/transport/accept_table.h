/* Accepts sockets and reads one message of a fixed size from each, without blocking.
 *
 * A socket is unauthenticated until its message is complete. The table has a fixed capacity and the
 * newest socket evicts the oldest, so stalled connections cannot exhaust the file descriptors. */
#pragma once
#include <stddef.h>

#include "socket.h"

struct accepted_socket {
    int fd; /* -1 in a free slot */
    union socket_address address;
    size_t received_bytes;
};

/* `message` is NULL if the socket failed before the message was complete. The table then closes the
 * socket, unless the handler takes ownership by setting accepted->fd to -1. */
typedef ferryResult_t accept_handler(void *context, struct accepted_socket *accepted,
                                     const void *message);

struct accept_options {
    int listen_fd;
    int capacity;   /* of sockets whose message is incomplete */
    int batch_size; /* the maximum number of sockets accepted in one poll */
    size_t message_bytes;
    bool retries_when_exhausted; /* running out of descriptors or memory is not an error */
    accept_handler *handle_message;
    void *context;
};

struct accept_table {
    struct accept_options options;
    size_t insert_count;
    /* capacity + 1 of each; the last is for the socket that has just been accepted. */
    struct accepted_socket *sockets;
    char *messages;
};

/* Leaves `table` unchanged on failure. */
ferryResult_t accept_table_open(struct accept_table *table, const struct accept_options *options);

/* Accepts a zeroed table. Does not close listen_fd. */
void accept_table_close(struct accept_table *table);

/* Calls the handler for each socket whose message has completed or failed. */
ferryResult_t accept_table_poll(struct accept_table *table);
