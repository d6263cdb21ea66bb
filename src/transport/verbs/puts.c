/* Puts in order on one queue pair, with no part for the target's CPU. A signal is an atomic add,
 * which no routing mode reorders before earlier writes, to a region with strict PCIe ordering. A
 * NIC without atomics uses another write instead. A batch requests one completion, whose wr_context
 * is its put count. */
#include "verbs.h"

enum { POLLER_DEPTH = 16384 };

static struct verbs_poller *get_poller(const struct verbs_connection *conn) {
    return get_verbs_poller(conn->base.poller);
}

ferryResult_t open_ordered_poller(struct verbs_poller *poller) {
    const struct net_nic *nic = poller->base.nic;
    TRY(create_cq(get_member_port(nic, 0), POLLER_DEPTH, poller->cqs));
    poller->free_wr_count = MIN(poller->cqs[0]->cqe, POLLER_DEPTH);
    return allocate_registered_pages(nic, sizeof(uint64_t), NET_TARGET, &poller->scratch);
}

ferryResult_t open_ordered_queue(struct verbs_connection *conn) {
    unsigned access = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                      (conn->base.nic->has_atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    return qp_create(conn->qps,
                     &(struct queue_pair_config){get_poller(conn)->cqs[0], SEND_DEPTH, 0, access});
}

static void add_data(struct wr_list *wr_list, const struct net_put *put,
                     enum ibv_wr_opcode opcode) {
    struct local_buffer local = {put->source, put->bytes,
                                 get_verbs_region(put->region)->local_keys[0],
                                 opcode == IBV_WR_RDMA_WRITE && !put->region->memory.is_on_gpu};
    wr_list_add(wr_list, opcode, local,
                (struct remote_address){put->window->address + put->offset, put->window->key});
}

static void add_signal(struct wr_list *wr_list, const struct net_put *put) {
    struct remote_address remote = {put->signal_window->address + put->signal_offset,
                                    put->signal_window->key};
    bool is_replace = put->signal == NET_SIGNAL_REPLACE;
    if (put->signal == NET_SIGNAL_STORE ||
        (is_replace && !wr_list->qp->connection->base.nic->has_atomics)) {
        wr_list_add_write(
            wr_list, (struct local_buffer){&put->signal_value, sizeof(uint64_t), 0, true}, remote);
        return;
    }
    const struct verbs_region *scratch =
        get_verbs_region(get_poller(wr_list->qp->connection)->scratch);
    struct local_buffer fetch_buffer = {scratch->base.memory.base, sizeof(uint64_t),
                                        scratch->local_keys[0], false};
    struct ibv_send_wr *wr = wr_list_add_write(wr_list, fetch_buffer, remote);
    wr->opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
    wr->wr.atomic.remote_addr = remote.address;
    wr->wr.atomic.rkey = remote.key;
    wr->wr.atomic.compare_add = put->signal_value - (is_replace ? put->previous_value : 0);
    wr->wr.atomic.swap = 0;
}

ferryResult_t post_ordered_operations(struct verbs_connection *conn, enum ibv_wr_opcode opcode,
                                      const struct net_put *puts, int count, int *posted_count) {
    const struct net_connection *base = &conn->base;
    struct verbs_poller *poller = get_poller(conn);
    struct queue_pair *qp = conn->qps;
    struct wr_list wr_list;
    wr_list_init(&wr_list, qp);
    const struct net_put *put = puts;
    for (; put < puts + count; put++) {
        int wr_count = MAX((put->bytes ? count_wrs(qp, put->bytes) : 0) + !!put->signal, 1);
        TRY(check_put_wr_count(conn, put, wr_count, SEND_DEPTH));
        if (put->signal == NET_SIGNAL_ADD && !base->nic->has_atomics)
            return FAIL(ferryUnsupported, "%s cannot add to a signal: it has no atomics",
                        base->nic->name);
        if (wr_count > MIN(qp->free_wr_count, poller->free_wr_count)) break;
        poller->free_wr_count -= wr_count;
        if (put->bytes) add_data(&wr_list, put, opcode);
        if (put->signal) add_signal(&wr_list, put);
        if (!put->bytes && !put->signal)
            wr_list_add_write(&wr_list, (struct local_buffer){}, (struct remote_address){});
    }
    *posted_count = (int)(put - puts);
    return *posted_count ? wr_list_post(&wr_list, true, *posted_count) : ferrySuccess;
}

ferryResult_t handle_ordered_completion(struct verbs_connection *conn,
                                        const struct ibv_wc *completion) {
    int old_free_count = conn->qps->free_wr_count;
    uint16_t put_count = 0;
    TRY(qp_handle_completion(conn->qps, completion, &put_count));
    get_poller(conn)->free_wr_count += conn->qps->free_wr_count - old_free_count;
    conn->base.completed_put_count += put_count;
    connection_mark_ready(&conn->base);
    return ferrySuccess;
}
