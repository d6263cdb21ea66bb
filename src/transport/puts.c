/* RMA connections: bounds checks of puts and gets, and the poller that reports their
 * completions. */
#include <inttypes.h>
#include <stdlib.h>

#include "ops.h"

static ferryResult_t open_poller(const struct net_nic *nic, struct net_stripe_options options,
                                 struct net_poller **out) {
    const struct transport_ops *ops = nic->transport->ops;
    struct net_poller *poller = calloc(1, ops->poller_size);
    if (!poller) return OUT_OF_MEMORY();
    transport_retain(nic->transport);
    poller->nic = nic;
    poller->fd = -1;
    poller->lane_count = 1;
    poller->stripe_options = options;
    TAILQ_INIT(&poller->ready_connections);

    ferryResult_t result = ops->open_poller(poller);
    if (result == ferrySuccess)
        *out = poller;
    else
        net_poller_close(poller);
    return result;
}

ferryResult_t net_poller_open(const struct net_nic *nic, struct net_poller **out) {
    return open_poller(nic, (struct net_stripe_options){}, out);
}

ferryResult_t net_poller_open_striped(const struct net_nic *nic,
                                      const struct net_stripe_options *options,
                                      struct net_poller **out) {
    return open_poller(nic, *options, out);
}

void net_poller_close(struct net_poller *poller) {
    if (!poller) return;
    struct transport *transport = poller->nic->transport;
    transport->ops->close_poller(poller);
    free(poller);
    transport_release(transport);
}

int net_poller_get_fd(const struct net_poller *poller) {
    return poller->fd;
}

static ferryResult_t check_data(const struct net_connection *conn, const struct net_put *put) {
    if (put->bytes > NET_MESSAGE_MAX || !put->region || put->region->nic != conn->nic ||
        !region_contains(put->region, (uintptr_t)put->source, put->bytes))
        return FAIL(
            ferryInvalidArgument,
            "cannot put %zu bytes from %p: the source must be under 2 GiB and registered on %s",
            put->bytes, put->source, conn->nic->name);
    if (!put->window || put->window->access == NET_SOURCE_ONLY ||
        !is_range_inside(put->offset, put->bytes, 0, put->window->bytes))
        return FAIL(ferryInvalidArgument,
                    "cannot put %zu bytes at offset %" PRIu64
                    ": the range is not inside a writable window",
                    put->bytes, put->offset);
    return ferrySuccess;
}

static ferryResult_t check_signal(const struct net_put *put) {
    const struct net_window *window = put->signal_window;
    if (put->signal > NET_SIGNAL_REPLACE || !window || window->access != NET_SIGNAL_TARGET ||
        !is_range_inside(put->signal_offset, sizeof(uint64_t), 0, window->bytes) ||
        (window->address + put->signal_offset) % sizeof(uint64_t))
        return FAIL(ferryInvalidArgument,
                    "cannot signal at offset %" PRIu64
                    ": it is not an aligned 64-bit word of a signal window",
                    put->signal_offset);
    return ferrySuccess;
}

ferryResult_t net_post_puts(struct net_connection *conn, const struct net_put *puts, int count,
                            int *posted_count) {
    *posted_count = 0;
    if (!conn->poller) return FAIL(ferryInvalidUsage, "a message connection does not support puts");
    if (conn->fatal_error || count <= 0) return conn->fatal_error;
    for (const struct net_put *put = puts; put < puts + count; put++) {
        if (put->bytes) TRY(check_data(conn, put));
        if (put->signal) TRY(check_signal(put));
    }
    return connection_set_fatal_error(conn, conn->ops->put(conn, puts, count, posted_count));
}

ferryResult_t net_post_gets(struct net_connection *conn, const struct net_put *gets, int count,
                            int *posted_count) {
    *posted_count = 0;
    if (!conn->poller || !conn->ops->get || is_poller_striped(conn->poller))
        return FAIL(ferryUnsupported, "gets require an unstriped RMA connection over verbs");
    if (conn->fatal_error || count <= 0) return conn->fatal_error;
    for (const struct net_put *get = gets; get < gets + count; get++) {
        TRY(check_data(conn, get));
        if (get->signal || !get->bytes || get->region->memory.access == NET_SOURCE_ONLY)
            return FAIL(ferryInvalidArgument,
                        "invalid get (bytes=%zu, signal=%d, access=%d): it requires bytes > 0, no "
                        "signal and a writable region",
                        get->bytes, get->signal, get->region->memory.access);
    }
    return connection_set_fatal_error(conn, conn->ops->get(conn, gets, count, posted_count));
}

ferryResult_t net_poll(struct net_poller *poller, struct net_completion *completions, int capacity,
                       int *count) {
    *count = 0;
    TRY(poller->nic->transport->ops->poll(poller));
    while (*count < capacity && !TAILQ_EMPTY(&poller->ready_connections)) {
        struct net_connection *conn = TAILQ_FIRST(&poller->ready_connections);
        TAILQ_REMOVE(&poller->ready_connections, conn, ready_entry);
        conn->is_ready = false;
        completions[(*count)++] =
            (struct net_completion){conn, conn->completed_put_count, conn->fatal_error};
    }
    return ferrySuccess;
}
