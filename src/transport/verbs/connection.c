/* Setup and teardown of verbs connections, and the backend's transport_ops. */
#include <stdlib.h>

#include "messages.h"
#include "stripes.h"

struct verbs_connect_info {
    uint64_t control_address;
    uint32_t control_keys[NET_MEMBERS_MAX], data_keys[NET_MEMBERS_MAX];
    uint32_t member_count;
    struct port_address members[NET_MEMBERS_MAX];
    struct lane_info {
        uint32_t qp_number;
        struct ibv_ece ece; /* vendor_id is 0 if there are no options */
    } lanes[NET_LANES_MAX];
};

static ferryResult_t open_message_queues(struct verbs_connection *conn) {
    const struct net_nic *nic = conn->base.nic;
    bool is_sender = conn->base.is_connector;
    struct queue_pair_config config = {.send_depth = is_sender ? SEND_DEPTH : CTS_SEND_DEPTH,
                                       .recv_depth =
                                           is_sender ? SENDER_RECV_DEPTH : RECEIVER_RECV_DEPTH,
                                       .access = IBV_ACCESS_REMOTE_WRITE};
    int depth =
        howmany(conn->base.lane_count, nic->member_count) * (config.send_depth + config.recv_depth);
    TRY(allocate_registered_pages(nic, sizeof(struct verbs_control_buffer), NET_ORDERED_TARGET,
                                  &conn->control_region));
    for (int i = 0; i < nic->member_count; i++)
        TRY(create_cq(get_member_port(nic, i), depth + LOOPBACK_DEPTH, &conn->cqs[i]));
    for (struct queue_pair *qp = conn->qps; qp < conn->qps + conn->base.lane_count; qp++) {
        config.cq = conn->cqs[qp->member];
        TRY(qp_create(qp, &config));
    }
    return ferrySuccess;
}

static ferryResult_t verbs_open_connection(struct net_connection *base) {
    struct verbs_connection *conn = get_verbs_connection(base);
    const struct net_nic *nic = base->nic;
    conn->qps = calloc(get_qp_count(base), sizeof *conn->qps);
    if (!conn->qps) return OUT_OF_MEMORY();
    for (int i = 0; i < get_qp_count(base); i++)
        conn->qps[i] = (struct queue_pair){.connection = conn,
                                           .id = i,
                                           .member = i < base->lane_count ? i % nic->member_count
                                                                          : i - base->lane_count};
    for (int i = 0; i < nic->member_count; i++)
        TRY(port_choose_gid(get_verbs_transport(nic), get_member_port(nic, i), &conn->gids[i]));
    TRY(fill_random_bytes(&conn->psn, sizeof conn->psn));
    return base->poller ? verbs_poller_add(conn) : open_message_queues(conn);
}

static void verbs_get_connect_info(struct net_connection *base, void *payload) {
    struct verbs_connection *conn = get_verbs_connection(base);
    struct verbs_connect_info *info = payload;
    if (conn->control_region) {
        info->control_address = (uintptr_t)conn->control_region->memory.base;
        memcpy(info->control_keys, get_verbs_region(conn->control_region)->remote_keys,
               sizeof info->control_keys);
    }
    if (is_poller_striped(base->poller))
        memcpy(info->data_keys,
               get_verbs_region(base->poller->stripe_options.data_region)->remote_keys,
               sizeof info->data_keys);
    info->member_count = base->nic->member_count;
    for (int i = 0; i < base->nic->member_count; i++) info->members[i] = get_port_address(conn, i);
    for (int i = 0; i < base->lane_count; i++) {
        struct lane_info *lane = &info->lanes[i];
        lane->qp_number = conn->qps[i].ibv_qp->qp_num;
        if (!conn->qps[i].use_ece || verbs.ibv_query_ece(conn->qps[i].ibv_qp, &lane->ece))
            lane->ece = (struct ibv_ece){};
    }
}

/* The listener intersects the connector's ECE options with its own, and the connector applies the
 * result. */
static ferryResult_t verbs_apply_connect_info(struct net_connection *base, const void *payload) {
    struct verbs_connection *conn = get_verbs_connection(base);
    const struct verbs_connect_info *info = payload;
    if (info->member_count < 1 || info->member_count > NET_MEMBERS_MAX)
        return connection_report_protocol_error(
            base, "connect info has member_count=%u; the range is 1 to %d", info->member_count,
            NET_MEMBERS_MAX);
    if (!info->control_address != !conn->control_region)
        return connection_report_protocol_error(base, "only one of the two pollers is striped");
    memcpy(conn->peer_data_keys, info->data_keys, sizeof info->data_keys);
    conn->peer_member_count = (int)info->member_count;
    conn->peer_control_address = info->control_address;
    memcpy(conn->peer_control_keys, info->control_keys, sizeof info->control_keys);
    for (int i = 0; i < base->lane_count; i++) {
        struct queue_pair *qp = &conn->qps[i];
        struct lane_info lane = info->lanes[i];
        if (qp->is_connected) continue;
        qp->peer_member = i % conn->peer_member_count;
        qp->use_ece =
            qp->use_ece && lane.ece.vendor_id && !verbs.ibv_set_ece(qp->ibv_qp, &lane.ece);
        TRY(qp_connect(qp, &info->members[qp->peer_member], lane.qp_number));
        qp->is_connected = true;
    }
    return ferrySuccess;
}

static ferryResult_t verbs_start_connection(struct net_connection *base) {
    get_verbs_connection(base)->is_started = true;
    return ferrySuccess;
}

/* A striped connection still flushes and retires the stripes that have arrived: the peer may have
 * exited right after it sent them. */
static void verbs_abort_connection(struct net_connection *base) {
    struct verbs_connection *conn = get_verbs_connection(base);
    bool is_striped = is_poller_striped(base->poller);
    for (int i = 0; i < (is_striped ? base->lane_count : get_qp_count(base)); i++)
        qp_abort(&conn->qps[i]);
    if (base->poller && !is_striped) verbs_poller_remove(conn);
}

static void verbs_close_connection(struct net_connection *base) {
    struct verbs_connection *conn = get_verbs_connection(base);
    if (!conn->qps) return;
    for (int i = 0; i < get_qp_count(base); i++) qp_destroy(&conn->qps[i]);
    if (base->poller) verbs_poller_remove(conn);
    for (int i = 0; i < NET_MEMBERS_MAX; i++)
        if (conn->cqs[i]) verbs.ibv_destroy_cq(conn->cqs[i]);
    free_registered_pages(conn->control_region);
    free(conn->qps);
}

static ferryResult_t verbs_progress(struct net_connection *base) {
    return poll_message_completions(get_message_connection(base), base->is_connector
                                                                      ? sender_handle_cts
                                                                      : receiver_handle_message);
}

const struct transport_ops verbs_ops = {
    .name = "verbs",
    .protocol = 0x5602,
    .is_rdma = true,
    .transport_size = sizeof(struct verbs_transport),
    .region_size = sizeof(struct verbs_region),
    .connection_size = MAX(sizeof(struct message_connection), sizeof(struct striped_connection)),
    .poller_size = sizeof(struct verbs_poller),
    .connect_info_size = sizeof(struct verbs_connect_info),
    .open = verbs_open,
    .close = verbs_close,
    .register_memory = verbs_register_memory,
    .deregister_memory = verbs_deregister_memory,
    .open_connection = verbs_open_connection,
    .get_connect_info = verbs_get_connect_info,
    .apply_connect_info = verbs_apply_connect_info,
    .start_connection = verbs_start_connection,
    .abort_connection = verbs_abort_connection,
    .close_connection = verbs_close_connection,
    .send = verbs_send,
    .receive = verbs_receive,
    .flush = verbs_flush,
    .progress = verbs_progress,
    .open_poller = verbs_poller_open,
    .close_poller = verbs_poller_close,
    .put = verbs_post_puts,
    .get = verbs_post_gets,
    .poll = verbs_poll,
};
