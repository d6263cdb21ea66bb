/* The TCP backend. It supports only host memory. */
#pragma once
#include "framing.h"
#include "stripes.h"

enum { TCP_STRIPES_MAX = 64 };

struct tcp_transport {
    struct transport base;
    size_t stripe_bytes;
    struct thread_pool send_pool, recv_pool;
    pthread_rwlock_t regions_lock; /* read-locked while incoming puts are written */
    LIST_HEAD(, memory_region) regions;
};

struct message_header {
    uint64_t bytes;
    int32_t tag;
    uint32_t fragment_count; /* stripes that carry the payload; 0 if it follows the header */
};

/* Flow control, from the receiver to the sender. */
struct pause_request {
    int32_t tag;
    uint32_t is_paused; /* 0 resumes the tag */
};

/* A message with no posted buffer, which preceded an expected message in the stream. */
struct unexpected_message {
    struct net_subrequest staging;
    struct net_subrequest *matched_recv;
    TAILQ_ENTRY(unexpected_message) list_entry;
    char data[];
};

struct put_header {
    uint64_t address;
    uint64_t signal_address, signal_value;
    uint32_t bytes;
    uint32_t key, signal_key;
    uint32_t signal;
};

struct tcp_connection {
    struct net_connection base;
    int send_fd, recv_fd; /* sockets of `send_queue` and `recv_buffer` */

    int stripe_count, next_stripe;
    struct stripe *stripes[TCP_STRIPES_MAX];
    atomic_int stripe_error;

    /* Sending messages */
    size_t bytes_since_pause_poll; /* bytes sent since poll_pause_requests */
    int paused_tag_count;
    int paused_tags[NET_SENDS_MAX];

    /* Receiving messages */
    struct net_subrequest *current_recv;
    size_t unexpected_bytes;
    TAILQ_HEAD(, unexpected_message) unexpected_messages;

    /* Receiving puts */
    bool has_put_header;
    struct put_header current_put;

    int64_t next_ack_refresh_ms;
    size_t payload_offset; /* in the payload that is being read */
    struct frame_queue send_queue;
    struct read_buffer recv_buffer;
};

static inline struct tcp_connection *get_tcp_connection(struct net_connection *conn) {
    return (struct tcp_connection *)conn;
}

static inline struct tcp_transport *get_tcp_transport(const struct net_nic *nic) {
    return (struct tcp_transport *)nic->transport;
}

/* Converts the errno value of a socket or framing function to a result. */
static inline ferryResult_t tcp_check_error(const struct tcp_connection *conn, int error) {
    return error ? report_connection_lost(&conn->base, error) : ferrySuccess;
}

/* Renews socket_delay_acks. Rate-limited; call it when the receiver is otherwise idle. */
static inline void tcp_refresh_delayed_acks(struct tcp_connection *conn) {
    /* Half of the idle time after which the kernel resets the option. */
    enum { REFRESH_INTERVAL_MS = 20 };
    int64_t now_ms = get_time_ms();
    if (now_ms < conn->next_ack_refresh_ms) return;
    conn->next_ack_refresh_ms = now_ms + REFRESH_INTERVAL_MS;
    socket_delay_acks(conn->recv_fd);
}

ferryResult_t tcp_send(struct net_connection *base, struct net_request *request, bool *is_accepted);
ferryResult_t tcp_receive(struct net_connection *base, struct net_request *request,
                          bool *is_accepted);
ferryResult_t tcp_progress(struct net_connection *base);

ferryResult_t tcp_poller_open(struct net_poller *poller);
void tcp_poller_close(struct net_poller *poller);
ferryResult_t tcp_poller_add(struct tcp_connection *conn);
void tcp_poller_remove(struct tcp_connection *conn);
ferryResult_t tcp_post_puts(struct net_connection *base, const struct net_put *puts, int count,
                            int *posted_count);
ferryResult_t tcp_poll(struct net_poller *poller);
