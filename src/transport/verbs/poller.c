/* The poller of RMA connections. They share one completion queue per port, so the cost of polling
 * is independent of the number of peers. */
#include <stdlib.h>

#include "stripes.h"

/* A queue pair's id is its connection's index, followed by its own in this many bits. */
enum { QP_INDEX_BITS = 8 };
static_assert(NET_LANES_MAX + NET_MEMBERS_MAX <= 1 << QP_INDEX_BITS);

ferryResult_t verbs_poller_open(struct net_poller *base) {
    struct verbs_poller *poller = get_verbs_poller(base);
    return is_poller_striped(base) ? open_stripe_poller(poller) : open_ordered_poller(poller);
}

void verbs_poller_close(struct net_poller *base) {
    struct verbs_poller *poller = get_verbs_poller(base);
    for (int member = 0; member < NET_MEMBERS_MAX; member++)
        if (poller->cqs[member]) verbs.ibv_destroy_cq(poller->cqs[member]);
    free_registered_pages(poller->scratch);
    free(poller->connections);
}

ferryResult_t verbs_poller_add(struct verbs_connection *conn) {
    struct verbs_poller *poller = get_verbs_poller(conn->base.poller);
    bool is_striped = is_poller_striped(&poller->base);
    if (is_striped && (int)poller->connection_count == poller->base.stripe_options.connection_count)
        return FAIL(ferryInvalidUsage, "the poller was opened for connection_count=%u",
                    poller->connection_count);
    void *connections =
        reallocarray(poller->connections, poller->connection_count + 1, sizeof(void *));
    if (!connections) return OUT_OF_MEMORY();
    poller->connections = connections;
    for (int i = 0; i < get_qp_count(&conn->base); i++)
        conn->qps[i].id = poller->connection_count << QP_INDEX_BITS | i;
    poller->connections[poller->connection_count++] = conn;
    return is_striped ? open_stripe_queues(get_striped_connection(conn)) : open_ordered_queue(conn);
}

/* Some providers keep the completions of a destroyed queue pair. The next poll removes them. */
void verbs_poller_remove(struct verbs_connection *conn) {
    struct verbs_poller *poller = get_verbs_poller(conn->base.poller);
    uint32_t index = conn->qps->id >> QP_INDEX_BITS;
    if (index >= poller->connection_count || poller->connections[index] != conn) return;
    poller->connections[index] = nullptr;
    if (conn->is_started && !is_poller_striped(&poller->base))
        poller->reclaimable_wr_count += SEND_DEPTH - conn->qps->free_wr_count;
}

ferryResult_t verbs_post_puts(struct net_connection *base, const struct net_put *puts, int count,
                              int *posted_count) {
    struct verbs_connection *conn = get_verbs_connection(base);
    return is_poller_striped(base->poller)
               ? post_striped_puts(get_striped_connection(conn), puts, count, posted_count)
               : post_ordered_operations(conn, IBV_WR_RDMA_WRITE, puts, count, posted_count);
}

ferryResult_t verbs_post_gets(struct net_connection *base, const struct net_put *gets, int count,
                              int *posted_count) {
    return post_ordered_operations(get_verbs_connection(base), IBV_WR_RDMA_READ, gets, count,
                                   posted_count);
}

static void handle_completion(struct verbs_poller *poller, const struct ibv_wc *completion) {
    uint32_t qp_id = get_completion_qp_id(completion);
    struct verbs_connection *conn = poller->connections[qp_id >> QP_INDEX_BITS];
    if (!conn) return;
    connection_set_fatal_error(
        &conn->base, is_poller_striped(&poller->base)
                         ? handle_stripe_completion(get_striped_connection(conn),
                                                    (int)(qp_id % (1 << QP_INDEX_BITS)), completion)
                         : handle_ordered_completion(conn, completion));
}

ferryResult_t verbs_poll(struct net_poller *base) {
    struct verbs_poller *poller = get_verbs_poller(base);
    int reclaimed_count = poller->reclaimable_wr_count;
    for (int member = 0; member < NET_MEMBERS_MAX && poller->cqs[member]; member++)
        for (int count = POLL_BATCH_SIZE; count == POLL_BATCH_SIZE;) {
            struct ibv_wc completions[POLL_BATCH_SIZE];
            TRY(poll_cq(poller->cqs[member], completions, &count));
            for (int i = 0; i < count; i++) handle_completion(poller, &completions[i]);
        }
    poller->free_wr_count += reclaimed_count;
    poller->reclaimable_wr_count -= reclaimed_count;
    if (!poller->connection_count) return ferrySuccess;

    struct verbs_connection *conn =
        poller->connections[poller->next_check_index++ % poller->connection_count];
    if (conn && conn->is_started && !conn->base.fatal_error)
        connection_set_fatal_error(&conn->base, check_connection_alive(conn));
    return ferrySuccess;
}
