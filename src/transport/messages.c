/* Message connections: the request pool, and tag matching of messages to posted buffers. */
#include <inttypes.h>
#include <stdlib.h>

#include "ops.h"

static int get_max_subrequests(const struct net_connection *conn) {
    return conn->is_connector ? 1 : NET_RECV_BUFFERS_MAX;
}

static ferryResult_t grow_request_pool(struct net_connection *conn) {
    int subrequest_count = get_max_subrequests(conn);
    struct net_request *request =
        calloc(1, sizeof *request + subrequest_count * sizeof *request->subrequests);
    if (!request) return OUT_OF_MEMORY();
    request->connection = conn;
    for (int i = 0; i < subrequest_count; i++)
        request->subrequests[i].id = conn->request_count * subrequest_count + i;
    conn->requests[conn->request_count++] = request;
    SLIST_INSERT_HEAD(&conn->free_requests, request, list_entry);
    return ferrySuccess;
}

static ferryResult_t allocate_request(struct net_connection *conn, const struct net_buffer *buffers,
                                      int count, bool is_flush, struct net_request **out) {
    if (SLIST_EMPTY(&conn->free_requests)) TRY(grow_request_pool(conn));
    struct net_request *request = *out = SLIST_FIRST(&conn->free_requests);
    SLIST_REMOVE_HEAD(&conn->free_requests, list_entry);
    request->subrequest_count = count;
    request->is_flush = is_flush;
    for (int i = 0; i < count; i++) {
        request->subrequests[i].buffer = buffers[i];
        request->subrequests[i].message_bytes = buffers[i].bytes;
        atomic_store_explicit(&request->subrequests[i].pending_count, 1, memory_order_relaxed);
    }
    return ferrySuccess;
}

static void free_request(struct net_request *request) {
    request->subrequest_count = 0;
    SLIST_INSERT_HEAD(&request->connection->free_requests, request, list_entry);
}

static ferryResult_t check_buffer(const struct net_connection *conn,
                                  const struct net_buffer *buffer) {
    const struct memory_region *region = buffer->region;
    if (!buffer->bytes) return ferrySuccess;
    if (conn->is_connector && buffer->bytes > NET_MESSAGE_MAX)
        return FAIL(ferryInvalidArgument, "cannot send %zu bytes; the maximum is %d", buffer->bytes,
                    NET_MESSAGE_MAX);
    if (!region || !region_contains(region, (uintptr_t)buffer->data, buffer->bytes))
        return FAIL(ferryInvalidArgument, "%zu bytes at %p are not inside the registered memory",
                    buffer->bytes, buffer->data);
    if (region->nic != conn->nic)
        return FAIL(ferryInvalidArgument, "memory registered on %s is used on %s",
                    region->nic->name, conn->nic->name);
    if (!conn->is_connector && region->memory.access == NET_SOURCE_ONLY)
        return FAIL(ferryInvalidArgument,
                    "the receive buffer at %p is registered with NET_SOURCE_ONLY", buffer->data);
    return ferrySuccess;
}

static ferryResult_t check_arguments(const struct net_connection *conn, bool is_sender,
                                     const struct net_buffer *buffers, int count) {
    if (conn->poller || conn->is_connector != is_sender)
        return FAIL(ferryInvalidUsage, "this side of the connection cannot %s messages",
                    is_sender ? "send" : "receive");
    if (count < 1 || count > NET_RECV_BUFFERS_MAX)
        return FAIL(ferryInvalidArgument, "a receive has count=%d buffers; the range is 1 to %d",
                    count, NET_RECV_BUFFERS_MAX);
    for (int i = 0; i < count; i++) TRY(check_buffer(conn, &buffers[i]));
    return ferrySuccess;
}

/* A connection that the peer has closed still accepts receives: messages may have arrived before
 * the sender exited. */
static ferryResult_t post_transfer_locked(struct net_connection *conn,
                                          const struct net_buffer *buffers, int count,
                                          struct net_request **out) {
    if (conn->fatal_error && (conn->is_connector || conn->fatal_error != ferryRemoteError))
        return conn->fatal_error;
    if (conn->in_flight_count == (conn->is_connector ? NET_SENDS_MAX : NET_RECEIVES_MAX))
        return conn->fatal_error;
    struct net_request *request;
    TRY(allocate_request(conn, buffers, count, false, &request));
    bool is_accepted = true;
    ferryResult_t result =
        (conn->is_connector ? conn->ops->send : conn->ops->receive)(conn, request, &is_accepted);
    /* The latest error overrides: a message that one receive rejected must not match the next. */
    if (connection_set_fatal_error(conn, result)) return conn->fatal_error = result;
    if (is_accepted) {
        conn->in_flight_count++;
        *out = request;
    } else {
        free_request(request);
    }
    return ferrySuccess;
}

static ferryResult_t post_flush_locked(struct net_connection *conn,
                                       const struct net_buffer *buffers, int count,
                                       struct net_request **out) {
    /* One read of GPU memory flushes every earlier write. */
    const struct net_buffer *last_gpu_buffer = nullptr;
    for (int i = 0; i < count; i++)
        if (buffers[i].bytes && buffers[i].region->memory.is_on_gpu) last_gpu_buffer = &buffers[i];
    if (!last_gpu_buffer || conn->nic->transport->nccl_values[GDR_FLUSH_DISABLE])
        return ferrySuccess;
    if (conn->fatal_error) return conn->fatal_error;
    if (conn->flush_count == NET_RECEIVES_MAX)
        return FAIL(ferryInvalidUsage, "more than %d flushes are in flight", NET_RECEIVES_MAX);

    struct net_request *request;
    TRY(allocate_request(conn, last_gpu_buffer, 1, true, &request));
    TRY(connection_set_fatal_error(conn, conn->ops->flush(conn, request)));
    conn->flush_count++;
    *out = request;
    return ferrySuccess;
}

typedef ferryResult_t locked_post_function(struct net_connection *, const struct net_buffer *, int,
                                           struct net_request **);

static ferryResult_t post_request(locked_post_function *post_function, struct net_connection *conn,
                                  bool is_sender, const struct net_buffer *buffers, int count,
                                  struct net_request **request) {
    *request = nullptr;
    TRY(check_arguments(conn, is_sender, buffers, count));
    pthread_mutex_lock(&conn->lock);
    ferryResult_t result = post_function(conn, buffers, count, request);
    pthread_mutex_unlock(&conn->lock);
    return result;
}

ferryResult_t net_send(struct net_connection *conn, const struct net_buffer *buffer,
                       struct net_request **request) {
    return post_request(post_transfer_locked, conn, true, buffer, 1, request);
}

ferryResult_t net_receive(struct net_connection *conn, const struct net_buffer *buffers, int count,
                          struct net_request **request) {
    return post_request(post_transfer_locked, conn, false, buffers, count, request);
}

ferryResult_t net_flush(struct net_connection *conn, const struct net_buffer *buffers, int count,
                        struct net_request **request) {
    return post_request(post_flush_locked, conn, false, buffers, count, request);
}

static bool is_request_done(const struct net_request *request) {
    for (int i = 0; i < request->subrequest_count; i++)
        if (atomic_load_explicit(&request->subrequests[i].pending_count, memory_order_acquire))
            return false;
    return true;
}

/* Testing a completed request makes no progress, so that small sends can be coalesced. */
ferryResult_t net_test(struct net_request *request, bool *is_done, int *sizes) {
    struct net_connection *conn = request->connection;
    pthread_mutex_lock(&conn->lock);
    if (!conn->fatal_error && !is_request_done(request))
        connection_set_fatal_error(conn, conn->ops->progress(conn));
    *is_done = is_request_done(request);
    ferryResult_t result = *is_done ? ferrySuccess : conn->fatal_error;
    if (*is_done && request->subrequest_count) {
        for (int i = 0; sizes && !request->is_flush && i < request->subrequest_count; i++)
            sizes[i] = (int)request->subrequests[i].message_bytes;
        --*(request->is_flush ? &conn->flush_count : &conn->in_flight_count);
        free_request(request);
    }
    pthread_mutex_unlock(&conn->lock);
    return result;
}

static bool is_region_in_use(const struct net_connection *conn,
                             const struct memory_region *region) {
    for (int request_index = 0; request_index < conn->request_count; request_index++)
        for (int i = 0; i < conn->requests[request_index]->subrequest_count; i++) {
            const struct net_subrequest *subrequest =
                &conn->requests[request_index]->subrequests[i];
            if (subrequest->buffer.region == region && subrequest->pending_count) return true;
        }
    return false;
}

/* Logs no warning, since NCCL aborts a communicator this way. */
void net_connection_release_region(struct net_connection *conn,
                                   const struct memory_region *region) {
    pthread_mutex_lock(&conn->lock);
    if (!conn->fatal_error && is_region_in_use(conn, region)) {
        log_info("aborting the connection to %s: memory in use was deregistered", conn->peer_name);
        connection_set_fatal_error(conn, ferryInvalidUsage);
    }
    pthread_mutex_unlock(&conn->lock);
}

void connection_post_recv(struct net_connection *conn, struct net_request *request) {
    for (struct net_subrequest *subrequest = request->subrequests;
         subrequest < request->subrequests + request->subrequest_count; subrequest++) {
        subrequest->is_unmatched = true;
        subrequest->sequence_number = conn->posted_buffer_count++;
        TAILQ_INSERT_TAIL(&conn->posted_recvs, subrequest, list_entry);
    }
}

struct net_subrequest *connection_find_recv(struct net_connection *conn, int tag,
                                            const uint32_t *sequence_number) {
    for (struct net_subrequest *subrequest = TAILQ_FIRST(&conn->posted_recvs); subrequest;
         subrequest = TAILQ_NEXT(subrequest, list_entry))
        if (subrequest->buffer.tag == tag &&
            (!sequence_number || (int32_t)(subrequest->sequence_number - *sequence_number) >= 0))
            return subrequest;
    return nullptr;
}

ferryResult_t connection_match_recv(struct net_connection *conn, struct net_subrequest *subrequest,
                                    uint64_t bytes) {
    if (bytes > subrequest->buffer.bytes)
        return FAIL(ferryInvalidUsage,
                    "the peer at %s sent %" PRIu64 " bytes for a buffer of %zu; ranks may disagree "
                    "on a collective's size, or on NCCL_PROTO or NCCL_ALGO",
                    conn->peer_name, bytes, subrequest->buffer.bytes);
    TAILQ_REMOVE(&conn->posted_recvs, subrequest, list_entry);
    subrequest->is_unmatched = false;
    subrequest->message_bytes = bytes;
    return ferrySuccess;
}

struct net_subrequest *connection_get_subrequest(struct net_connection *conn, uint32_t id) {
    uint32_t subrequest_count = get_max_subrequests(conn);
    if (id / subrequest_count >= (uint32_t)conn->request_count) return nullptr;
    struct net_request *request = conn->requests[id / subrequest_count];
    return id % subrequest_count < (uint32_t)request->subrequest_count
               ? &request->subrequests[id % subrequest_count]
               : nullptr;
}
