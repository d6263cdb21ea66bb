/* The queues of striped connections (stripes.h), and the dispatch of their completions. */
#include "stripes.h"

#include <endian.h>

/* An adapter that routes writes adaptively holds a lane's next immediate data back for a round
 * trip, so a lane may carry only one stripe at a time. Twice the minimum number of lanes allows for
 * stripes that are not full. Two per port give ECMP a second path. */
int compute_stripe_qps_per_port(int port_count, int connection_count) {
    enum {
        MIN_QPS_PER_PORT = 2,
        POLLER_LANES = 2 * howmany(NET_BYTES_IN_FLIGHT, NET_STRIPE_BYTES)
    };
    static_assert((STRIPE_WINDOW - STRIPES_PER_CREDIT) / 2 >= POLLER_LANES,
                  "half of the window must fill the lanes; the rest is for signals without data");
    return MAX(howmany(POLLER_LANES, port_count * connection_count), MIN_QPS_PER_PORT);
}

ferryResult_t open_stripe_poller(struct verbs_poller *poller) {
    const struct net_nic *nic = poller->base.nic;
    int connection_count = poller->base.stripe_options.connection_count;
    int qps_per_port = (int)setting_get_or_default(SETTING_IB_QPS_PER_PORT);
    if (!qps_per_port)
        qps_per_port = MAX(compute_stripe_qps_per_port(nic->member_count, connection_count),
                           nic->lane_count / nic->member_count);
    qps_per_port = MIN(qps_per_port, NET_LANES_MAX / nic->member_count);
    poller->base.lane_count = qps_per_port * nic->member_count;

    int depth = connection_count *
                (qps_per_port * (STRIPE_SEND_DEPTH + STRIPE_RECV_DEPTH) + STRIPE_FLUSH_DEPTH);
    for (int member = 0; member < nic->member_count; member++) {
        const struct verbs_port *port = get_member_port(nic, member);
        if (depth > port->device->attributes.max_cqe)
            return FAIL(ferryUnsupported,
                        "%d peers with %d queue pairs each need %d completion queue entries on %s; "
                        "the maximum is %d, so lower FERRY_IB_QPS_PER_PORT",
                        connection_count, qps_per_port, depth, port->name,
                        port->device->attributes.max_cqe);
        TRY(create_cq(port, depth, &poller->cqs[member]));
    }
    return ferrySuccess;
}

ferryResult_t open_stripe_queues(struct striped_connection *conn) {
    const struct net_connection *base = &conn->verbs.base;
    const struct verbs_poller *poller = get_verbs_poller(base->poller);
    TRY(allocate_registered_pages(base->nic, sizeof(struct stripe_control_buffer),
                                  NET_ORDERED_TARGET, &conn->verbs.control_region));
    struct queue_pair *qp = conn->verbs.qps;
    for (int lane = 0; lane < base->lane_count; lane++, qp++)
        TRY(qp_create(qp, &(struct queue_pair_config){poller->cqs[qp->member], STRIPE_SEND_DEPTH,
                                                      STRIPE_RECV_DEPTH, IBV_ACCESS_REMOTE_WRITE}));
    if (!poller->base.stripe_options.needs_flush) return ferrySuccess;
    for (int member = 0; member < base->nic->member_count; member++, qp++)
        TRY(qp_open_loopback(qp, poller->cqs[member], STRIPE_FLUSH_DEPTH));
    return ferrySuccess;
}

ferryResult_t handle_stripe_completion(struct striped_connection *conn, int qp_index,
                                       const struct ibv_wc *completion) {
    struct net_connection *base = &conn->verbs.base;
    struct queue_pair *qp = &conn->verbs.qps[qp_index];
    if (base->fatal_error && completion->status != IBV_WC_SUCCESS) return ferrySuccess;
    uint16_t wr_context;
    TRY(qp_handle_completion(qp, completion, &wr_context));
    if (qp_index >= base->lane_count) {
        conn->receiver.flush_read_count--;
    } else if (!(completion->opcode & IBV_WC_RECV)) {
        if (wr_context) handle_stripe_sent(conn, qp_index, wr_context);
    } else if (be32toh(completion->imm_data) & STRIPE_IS_CREDIT) {
        handle_stripe_credit(&conn->sender, be32toh(completion->imm_data));
    } else {
        TRY(handle_stripe_arrival(conn, qp->member, be32toh(completion->imm_data)));
    }
    if (!base->fatal_error) connection_mark_ready(base);
    return progress_stripe_receiver(conn);
}
