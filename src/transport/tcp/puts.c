/* Puts over TCP: headers and payloads share one socket, so a signal cannot pass its data. The
 * target's poller emulates the NIC: it validates every header against the registered regions. */
#include <inttypes.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "tcp.h"

enum { EVENTS_PER_POLL = 64, MAX_IO_BYTES = 4 << 20, MAX_PUTS_PER_POLL = 4096 };

ferryResult_t tcp_poller_open(struct net_poller *poller) {
    poller->fd = epoll_create1(EPOLL_CLOEXEC);
    return poller->fd < 0 ? SYSTEM_FAILURE("epoll_create1") : ferrySuccess;
}

void tcp_poller_close(struct net_poller *poller) {
    if (poller->fd >= 0) close(poller->fd);
}

static ferryResult_t update_epoll(struct tcp_connection *conn, int operation, int fd,
                                  uint32_t events) {
    struct epoll_event event = {events, {.ptr = conn}};
    return epoll_ctl(conn->base.poller->fd, operation, fd, &event) ? SYSTEM_FAILURE("epoll_ctl")
                                                                   : ferrySuccess;
}

ferryResult_t tcp_poller_add(struct tcp_connection *conn) {
    TRY(update_epoll(conn, EPOLL_CTL_ADD, conn->recv_fd, EPOLLIN));
    return update_epoll(conn, EPOLL_CTL_ADD, conn->send_fd, EPOLLONESHOT);
}

void tcp_poller_remove(struct tcp_connection *conn) {
    epoll_ctl(conn->base.poller->fd, EPOLL_CTL_DEL, conn->recv_fd, nullptr);
    epoll_ctl(conn->base.poller->fd, EPOLL_CTL_DEL, conn->send_fd, nullptr);
}

static ferryResult_t send_puts(struct tcp_connection *conn) {
    struct frame_queue *send_queue = &conn->send_queue;
    int error = frame_queue_flush(send_queue, conn->send_fd, MAX_IO_BYTES);
    if (conn->base.completed_put_count != send_queue->sent_count)
        connection_mark_ready(&conn->base);
    conn->base.completed_put_count = send_queue->sent_count;
    TRY(tcp_check_error(conn, error));
    if (send_queue->sent_count == send_queue->queued_count) return ferrySuccess;
    return update_epoll(conn, EPOLL_CTL_MOD, conn->send_fd, EPOLLOUT | EPOLLONESHOT);
}

ferryResult_t tcp_post_puts(struct net_connection *base, const struct net_put *puts, int count,
                            int *posted_count) {
    struct tcp_connection *conn = get_tcp_connection(base);
    bool was_idle = frame_queue_get_free_count(&conn->send_queue) == FRAME_QUEUE_CAPACITY;
    *posted_count = MIN(count, frame_queue_get_free_count(&conn->send_queue));
    for (const struct net_put *put = puts; put < puts + *posted_count; put++) {
        struct put_header header = {.bytes = put->bytes,
                                    .signal = put->signal == NET_SIGNAL_REPLACE ? NET_SIGNAL_STORE
                                                                                : put->signal};
        if (put->bytes) {
            header.address = put->window->address + put->offset;
            header.key = put->window->key;
        }
        if (put->signal) {
            header.signal_address = put->signal_window->address + put->signal_offset;
            header.signal_key = put->signal_window->key;
            header.signal_value = put->signal_value;
        }
        frame_queue_push(&conn->send_queue, &header, sizeof header, put->source, put->bytes,
                         nullptr);
    }
    return was_idle ? send_puts(conn) : ferrySuccess;
}

static bool is_writable(const struct tcp_connection *conn, uint32_t key, uint64_t address,
                        uint64_t bytes, enum net_access required_access) {
    const struct memory_region *region = LIST_FIRST(&get_tcp_transport(conn->base.nic)->regions);
    for (; region; region = LIST_NEXT(region, list_entry))
        if (region->key == key && region->memory.access >= required_access &&
            region_contains(region, address, bytes))
            return true;
    return false;
}

/* Called again whenever a put is resumed, since its region may have been deregistered. */
static bool is_put_allowed(const struct tcp_connection *conn, const struct put_header *put) {
    if (put->bytes && !is_writable(conn, put->key, put->address, put->bytes, NET_TARGET))
        return false;
    return put->signal == NET_SIGNAL_NONE ||
           (put->signal <= NET_SIGNAL_ADD && put->signal_address % sizeof(uint64_t) == 0 &&
            is_writable(conn, put->signal_key, put->signal_address, sizeof(uint64_t),
                        NET_SIGNAL_TARGET));
}

static void apply_signal(const struct put_header *put) {
    uint64_t *word = (uint64_t *)put->signal_address;
    if (put->signal == NET_SIGNAL_STORE)
        __atomic_store_n(word, put->signal_value, __ATOMIC_RELEASE);
    if (put->signal == NET_SIGNAL_ADD)
        __atomic_fetch_add(word, put->signal_value, __ATOMIC_RELEASE);
}

/* Leaves no complete put in `recv_buffer`, where epoll would not detect it. */
static ferryResult_t receive_puts(struct tcp_connection *conn) {
    struct read_buffer *recv_buffer = &conn->recv_buffer;
    struct put_header *put = &conn->current_put;
    recv_buffer->is_drained = false;
    for (int put_count = 0;; put_count++) {
        if (put_count == MAX_PUTS_PER_POLL) recv_buffer->is_drained = true;
        if (!conn->has_put_header) {
            TRY(tcp_check_error(conn, read_frame_header(recv_buffer, conn->recv_fd, put,
                                                        sizeof *put, &conn->has_put_header)));
            if (!conn->has_put_header) break;
            conn->payload_offset = 0;
        }
        if (!is_put_allowed(conn, put))
            return connection_report_protocol_error(
                &conn->base,
                "a put (address=%#" PRIx64 ", bytes=%u, signal=%u, signal_address=%#" PRIx64
                ") is outside the registered memory",
                put->address, put->bytes, put->signal, put->signal_address);
        TRY(tcp_check_error(conn,
                            read_frame_payload(recv_buffer, conn->recv_fd, (char *)put->address,
                                               put->bytes, &conn->payload_offset)));
        if (conn->payload_offset < put->bytes) break;
        apply_signal(put);
        conn->has_put_header = false;
    }
    tcp_refresh_delayed_acks(conn);
    return ferrySuccess;
}

ferryResult_t tcp_poll(struct net_poller *poller) {
    struct epoll_event events[EVENTS_PER_POLL];
    int count = epoll_wait(poller->fd, events, EVENTS_PER_POLL, 0);
    if (count <= 0) return count && errno != EINTR ? SYSTEM_FAILURE("epoll_wait") : ferrySuccess;

    pthread_rwlock_t *regions_lock = &get_tcp_transport(poller->nic)->regions_lock;
    pthread_rwlock_rdlock(regions_lock);
    for (int i = 0; i < count; i++) {
        struct tcp_connection *conn = events[i].data.ptr;
        if (conn->base.fatal_error) continue;
        connection_set_fatal_error(&conn->base, events[i].events & EPOLLOUT ? send_puts(conn)
                                                                            : receive_puts(conn));
    }
    pthread_rwlock_unlock(regions_lock);
    return ferrySuccess;
}
