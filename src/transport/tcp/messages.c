/* Messages over TCP.
 *
 * The sender does not wait for a receive. Every header is sent on the first lane, followed by its
 * payload if that is small; the calling thread does this I/O. A large payload is split into
 * fragments, which are assigned to the stripes round-robin. Both sides track the round-robin index,
 * so fragments need no headers.
 *
 * The receiver reads a header only while it has an unmatched posted buffer. If no posted buffer has
 * the header's tag, the expected message must be later in the stream, so this one is copied to a
 * heap buffer as an unexpected message. While a tag has unexpected messages, the sender is asked to
 * pause that tag, which bounds their memory. With a single tag, there are no unexpected messages
 * and no pause requests. */
#include <inttypes.h>
#include <stdlib.h>

#include "tcp.h"

enum {
    /* Smaller messages may be deferred to the next net_test, to be sent together. */
    COALESCE_THRESHOLD = 16 << 10,
    /* With nothing in flight, copying this many bytes takes as long as waking the I/O threads. */
    IDLE_UNSTRIPED_MAX = 256 << 10,
    MIN_FRAGMENT_BYTES = 128 << 10,
    MAX_IO_BYTES = 1 << 20,
    PAUSE_POLL_BYTES = 4 << 20,
    MIN_ACCOUNTED_BYTES = PAUSE_POLL_BYTES / 256, /* so that empty messages also count */
};

#define MAX_UNEXPECTED_BYTES ((size_t)4 << 30)

static void queue_fragments(struct tcp_connection *conn, struct net_subrequest *subrequest,
                            int fragment_count) {
    subrequest->pending_count += fragment_count;
    for (int i = 0; i < fragment_count; i++) {
        size_t start = get_fragment_offset(subrequest->message_bytes, fragment_count, i);
        stripe_push_chunk(conn->stripes[conn->next_stripe], (char *)subrequest->buffer.data + start,
                          get_fragment_offset(subrequest->message_bytes, fragment_count, i + 1) -
                              start,
                          subrequest);
        conn->next_stripe = (conn->next_stripe + 1) % conn->stripe_count;
    }
}

static bool has_stripe_capacity(const struct tcp_connection *conn) {
    for (int i = 0; i < conn->stripe_count; i++)
        if (!stripe_has_capacity(conn->stripes[i])) return false;
    return true;
}

/* Sending */

static int *find_paused_tag(struct tcp_connection *conn, int tag) {
    for (int i = 0; i < conn->paused_tag_count; i++)
        if (conn->paused_tags[i] == tag) return &conn->paused_tags[i];
    return nullptr;
}

static ferryResult_t poll_pause_requests(struct tcp_connection *conn) {
    conn->bytes_since_pause_poll = 0;
    conn->recv_buffer.is_drained = false;
    for (;;) {
        struct pause_request request;
        bool is_found;
        TRY(tcp_check_error(conn, read_frame_header(&conn->recv_buffer, conn->recv_fd, &request,
                                                    sizeof request, &is_found)));
        if (!is_found) return ferrySuccess;
        int *paused_tag = find_paused_tag(conn, request.tag);
        if (paused_tag && !request.is_paused)
            *paused_tag = conn->paused_tags[--conn->paused_tag_count];
        if (!paused_tag && request.is_paused && conn->paused_tag_count < NET_SENDS_MAX)
            conn->paused_tags[conn->paused_tag_count++] = request.tag;
    }
}

static int count_fragments(const struct tcp_connection *conn, size_t bytes) {
    if (!conn->stripe_count || bytes < get_tcp_transport(conn->base.nic)->stripe_bytes) return 0;
    if (!conn->base.in_flight_count && bytes <= IDLE_UNSTRIPED_MAX) return 0;
    return (int)MIN(MAX(bytes / MIN_FRAGMENT_BYTES, 1), (size_t)conn->stripe_count);
}

static ferryResult_t progress_sends(struct tcp_connection *conn) {
    TRY(tcp_check_error(conn, frame_queue_flush(&conn->send_queue, conn->send_fd, MAX_IO_BYTES)));
    return tcp_check_error(conn, conn->stripe_error);
}

ferryResult_t tcp_send(struct net_connection *base, struct net_request *request,
                       bool *is_accepted) {
    struct tcp_connection *conn = get_tcp_connection(base);
    struct net_subrequest *subrequest = request->subrequests;
    const struct net_buffer *buffer = &subrequest->buffer;
    if (conn->bytes_since_pause_poll >= PAUSE_POLL_BYTES || find_paused_tag(conn, buffer->tag))
        TRY(poll_pause_requests(conn));
    int fragment_count = count_fragments(conn, buffer->bytes);
    *is_accepted =
        !find_paused_tag(conn, buffer->tag) && (!fragment_count || has_stripe_capacity(conn));
    if (!*is_accepted) return progress_sends(conn);

    conn->bytes_since_pause_poll += MAX(buffer->bytes, MIN_ACCOUNTED_BYTES);
    queue_fragments(conn, subrequest, fragment_count);
    struct message_header header = {buffer->bytes, buffer->tag, fragment_count};
    frame_queue_push(&conn->send_queue, &header, sizeof header, buffer->data,
                     fragment_count ? 0 : buffer->bytes, subrequest);
    return base->in_flight_count && buffer->bytes < COALESCE_THRESHOLD ? ferrySuccess
                                                                       : progress_sends(conn);
}

/* Receiving */

/* The sender reads these long before the socket can fill. Errors are ignored: a sender that has
 * exited needs no request. */
static void send_pause_request(struct tcp_connection *conn, int tag, bool is_paused) {
    struct pause_request request = {tag, is_paused};
    socket_send(conn->send_fd, &request, sizeof request, &(size_t){0});
}

static struct unexpected_message *find_unmatched_message(struct tcp_connection *conn, int tag) {
    struct unexpected_message *message = TAILQ_FIRST(&conn->unexpected_messages);
    while (message && (message->matched_recv || message->staging.buffer.tag != tag))
        message = TAILQ_NEXT(message, list_entry);
    return message;
}

static ferryResult_t add_unexpected_message(struct tcp_connection *conn,
                                            const struct message_header *header,
                                            struct net_subrequest **out) {
    size_t size = sizeof(struct unexpected_message) + header->bytes;
    if (conn->unexpected_bytes + size > MAX_UNEXPECTED_BYTES)
        return FAIL(
            ferryInvalidUsage,
            "the peer at %s sent more than 4 GiB of unexpected messages; no receive has tag=%d",
            conn->base.peer_name, header->tag);
    struct unexpected_message *message = malloc(size);
    if (!message) return OUT_OF_MEMORY();
    if (!find_unmatched_message(conn, header->tag)) send_pause_request(conn, header->tag, true);
    *message = (struct unexpected_message){
        .staging = {.buffer = {message->data, header->bytes, header->tag, nullptr},
                    .message_bytes = header->bytes,
                    .pending_count = 1}};
    TAILQ_INSERT_TAIL(&conn->unexpected_messages, message, list_entry);
    conn->unexpected_bytes += size;
    *out = &message->staging;
    return ferrySuccess;
}

static void complete_unexpected_messages(struct tcp_connection *conn) {
    for (struct unexpected_message *message = TAILQ_FIRST(&conn->unexpected_messages), *next;
         message; message = next) {
        next = TAILQ_NEXT(message, list_entry);
        if (!message->matched_recv || message->staging.pending_count) continue;
        copy_in_order(message->matched_recv->buffer.data, message->data,
                      message->staging.message_bytes);
        message->matched_recv->pending_count--;
        conn->unexpected_bytes -= sizeof *message + message->staging.message_bytes;
        TAILQ_REMOVE(&conn->unexpected_messages, message, list_entry);
        free(message);
    }
}

ferryResult_t tcp_receive(struct net_connection *base, struct net_request *request,
                          bool *is_accepted) {
    struct tcp_connection *conn = get_tcp_connection(base);
    *is_accepted = true;
    tcp_refresh_delayed_acks(conn);
    connection_post_recv(base, request);
    for (struct net_subrequest *subrequest = request->subrequests;
         subrequest < request->subrequests + request->subrequest_count; subrequest++) {
        struct unexpected_message *message = find_unmatched_message(conn, subrequest->buffer.tag);
        if (!message) continue;
        TRY(connection_match_recv(base, subrequest, message->staging.message_bytes));
        message->matched_recv = subrequest;
        if (!find_unmatched_message(conn, subrequest->buffer.tag))
            send_pause_request(conn, subrequest->buffer.tag, false);
    }
    complete_unexpected_messages(conn);
    return ferrySuccess;
}

static ferryResult_t begin_message(struct tcp_connection *conn,
                                   const struct message_header *header) {
    if (header->bytes > NET_MESSAGE_MAX || header->fragment_count > (uint32_t)conn->stripe_count ||
        header->fragment_count > header->bytes)
        return connection_report_protocol_error(
            &conn->base,
            "message header has bytes=%" PRIu64
            " (maximum %d) and fragment_count=%u (maximum %d, and at most bytes)",
            header->bytes, NET_MESSAGE_MAX, header->fragment_count, conn->stripe_count);
    struct net_subrequest *subrequest = connection_find_recv(&conn->base, header->tag, nullptr);
    TRY(subrequest ? connection_match_recv(&conn->base, subrequest, header->bytes)
                   : add_unexpected_message(conn, header, &subrequest));
    if (header->fragment_count) {
        queue_fragments(conn, subrequest, (int)header->fragment_count);
        subrequest->pending_count--;
    } else {
        conn->current_recv = subrequest;
        conn->payload_offset = 0;
    }
    return ferrySuccess;
}

/* Reads until the socket is drained or no posted buffer is unmatched. */
static ferryResult_t read_messages(struct tcp_connection *conn, int *error) {
    conn->recv_buffer.is_drained = false;
    for (int i = 0; !*error && i < NET_SENDS_MAX; i++) {
        struct net_subrequest *subrequest = conn->current_recv;
        if (subrequest) {
            *error = read_frame_payload(&conn->recv_buffer, conn->recv_fd, subrequest->buffer.data,
                                        subrequest->message_bytes, &conn->payload_offset);
            if (conn->payload_offset < subrequest->message_bytes) break;
            conn->current_recv = nullptr;
            subrequest->pending_count--;
        }
        if (TAILQ_EMPTY(&conn->base.posted_recvs) || !has_stripe_capacity(conn)) break;
        struct message_header header;
        bool is_found;
        *error =
            read_frame_header(&conn->recv_buffer, conn->recv_fd, &header, sizeof header, &is_found);
        if (!is_found) break;
        TRY(begin_message(conn, &header));
    }
    return ferrySuccess;
}

static bool has_busy_stripe(const struct tcp_connection *conn) {
    for (int i = 0; i < conn->stripe_count; i++)
        if (stripe_is_busy(conn->stripes[i])) return true;
    return false;
}

static ferryResult_t progress_receives(struct tcp_connection *conn) {
    int error = 0;
    TRY(read_messages(conn, &error));
    /* Fragments may still be in transit after the sender has completed and closed. */
    if (error == EPIPE && has_busy_stripe(conn)) error = 0;
    complete_unexpected_messages(conn);
    return tcp_check_error(conn, error ? error : conn->stripe_error);
}

ferryResult_t tcp_progress(struct net_connection *base) {
    return base->is_connector ? progress_sends(get_tcp_connection(base))
                              : progress_receives(get_tcp_connection(base));
}
