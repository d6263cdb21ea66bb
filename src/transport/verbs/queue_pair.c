/* Queue pairs: state transitions, and posting of work requests.
 *
 * A wr_id holds the queue pair's id (32 bits), the number of work requests that the completion
 * covers (16), and the caller's wr_context (16). */
#include <endian.h>

#include "gid.h"
#include "verbs.h"

static const struct verbs_port *get_qp_port(const struct queue_pair *qp) {
    return get_member_port(qp->connection->base.nic, qp->member);
}

static ferryResult_t report_verbs_error(const struct verbs_port *port, const char *action,
                                        int error) {
    return FAIL(ferrySystemError, "cannot %s on %s: %s%s", action, port->name, strerror(error),
                error == ENOMEM ? "; check the limit on locked memory (ulimit -l)" : "");
}

ferryResult_t create_cq(const struct verbs_port *port, int depth, struct ibv_cq **out) {
    const struct verbs_device *device = port->device;
    *out = verbs.ibv_create_cq(device->context, MIN(depth, device->attributes.max_cqe), nullptr,
                               nullptr, 0);
    return *out ? ferrySuccess : report_verbs_error(port, "create a completion queue", errno);
}

ferryResult_t poll_cq(struct ibv_cq *cq, struct ibv_wc completions[POLL_BATCH_SIZE], int *count) {
    *count = ibv_poll_cq(cq, POLL_BATCH_SIZE, completions);
    if (*count >= 0) return ferrySuccess;
    return FAIL(ferrySystemError, "cannot poll completions on %s", cq->context->device->name);
}

static ferryResult_t modify_qp(struct queue_pair *qp, const char *action,
                               struct ibv_qp_attr *attributes, int mask) {
    int error = verbs.ibv_modify_qp(qp->ibv_qp, attributes, IBV_QP_STATE | mask);
    if (!error) return ferrySuccess;
    ferryResult_t result = report_verbs_error(get_qp_port(qp), action, error);
    return error == ETIMEDOUT && attributes->qp_state == IBV_QPS_RTR ? ferryTimeout : result;
}

ferryResult_t qp_create(struct queue_pair *qp, const struct queue_pair_config *config) {
    const struct verbs_port *port = get_qp_port(qp);
    if (port->pkey_index < 0)
        return FAIL(ferryInvalidUsage,
                    "NCCL_IB_PKEY_VALUE is %#x, but port %d of %s is not in that partition",
                    (unsigned)qp->connection->base.nic->transport->nccl_values[IB_PKEY_VALUE],
                    port->number, port->name);
    struct ibv_qp_init_attr init_attributes = {
        .qp_context = qp->connection,
        .send_cq = config->cq,
        .recv_cq = config->cq,
        .cap = {.max_send_wr = config->send_depth,
                .max_recv_wr = MAX(config->recv_depth, 1),
                .max_send_sge = 2,
                .max_recv_sge = 1,
                .max_inline_data = INLINE_BYTES},
        .qp_type = IBV_QPT_RC,
    };
    qp->ibv_qp = verbs.ibv_create_qp(port->device->pd, &init_attributes);
    if (!qp->ibv_qp) return report_verbs_error(port, "create a queue pair", errno);
    qp->free_wr_count = config->send_depth;
    qp->max_wr_bytes = port->attributes.max_msg_sz;
    qp->use_ece = qp->connection->base.nic->transport->nccl_values[IB_ECE_ENABLE];

    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_INIT,
                                     .pkey_index = port->pkey_index,
                                     .port_num = port->number,
                                     .qp_access_flags = config->access};
    TRY(modify_qp(qp, "move a queue pair to INIT (check NCCL_IB_PKEY)", &attributes,
                  IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    return qp_post_receives(qp, config->recv_depth);
}

struct port_address get_port_address(const struct verbs_connection *conn, int member) {
    const struct verbs_port *port = get_member_port(conn->base.nic, member);
    const struct ibv_device_attr *attributes = &port->device->attributes;
    return (struct port_address){
        .gid = conn->gids[member].gid,
        .psn = conn->psn % (1 << 24),
        .lid = port->attributes.lid,
        .mtu = port->attributes.active_mtu,
        .link_layer = port->attributes.link_layer,
        .max_rd_atomic = MIN(MIN(attributes->max_qp_rd_atom, attributes->max_qp_init_rd_atom), 16),
    };
}

/* A non-negative `setting` overrides the communicator's traffic class. */
static int resolve_traffic_class(int64_t setting, const struct net_connection *conn) {
    return setting >= 0 ? (int)setting : MAX(conn->traffic_class, 0);
}

static struct ibv_ah_attr make_address_vector(const struct queue_pair *qp,
                                              const struct port_address *peer) {
    const struct net_connection *conn = &qp->connection->base;
    const int64_t *nccl_values = conn->nic->transport->nccl_values;
    const struct ibv_gid_entry *self_gid = &qp->connection->gids[qp->member];
    bool is_cts_only = !conn->is_connector && !conn->poller;
    int64_t traffic_class =
        is_cts_only && nccl_values[IB_FIFO_TC] >= 0 ? nccl_values[IB_FIFO_TC] : nccl_values[IB_TC];

    struct ibv_ah_attr ah_attr = {
        .grh = {.dgid = peer->gid,
                .sgid_index = self_gid->gid_index,
                .hop_limit = 255,
                .traffic_class = resolve_traffic_class(traffic_class, conn)},
        .sl = resolve_traffic_class(nccl_values[IB_SL], conn) % 16,
        .is_global = true,
        .port_num = get_qp_port(qp)->number};
    if (self_gid->gid_type == IBV_GID_TYPE_IB) {
        bool is_routed = gid_get_subnet(&self_gid->gid) != gid_get_subnet(&peer->gid);
        uint16_t routable_lid = gid_get_routable_lid(&peer->gid);
        ah_attr.dlid = is_routed && routable_lid ? routable_lid : peer->lid;
        ah_attr.is_global = is_routed || get_qp_port(qp)->attributes.flags & IBV_QPF_GRH_REQUIRED;
    }
    return ah_attr;
}

ferryResult_t qp_connect(struct queue_pair *qp, const struct port_address *peer,
                         uint32_t peer_qp_number) {
    enum { RNR_RETRY_INFINITE = 7, RNR_TIMER_640_US = 12 };
    const struct verbs_port *port = get_qp_port(qp);
    const int64_t *nccl_values = qp->connection->base.nic->transport->nccl_values;
    struct port_address self_address = get_port_address(qp->connection, qp->member);
    if (peer->link_layer != self_address.link_layer)
        return FAIL(ferryInvalidUsage,
                    "%s and the port of the peer at %s have different link layers (InfiniBand and "
                    "RoCE); select one with NCCL_IB_HCA",
                    port->name, qp->connection->base.peer_name);

    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_RTR,
                                     .path_mtu = MIN(self_address.mtu, peer->mtu),
                                     .dest_qp_num = peer_qp_number,
                                     .rq_psn = peer->psn,
                                     .sq_psn = self_address.psn,
                                     .ah_attr = make_address_vector(qp, peer),
                                     .max_dest_rd_atomic = self_address.max_rd_atomic,
                                     .max_rd_atomic =
                                         MIN(self_address.max_rd_atomic, peer->max_rd_atomic),
                                     .min_rnr_timer = RNR_TIMER_640_US,
                                     .timeout = nccl_values[IB_TIMEOUT],
                                     .retry_cnt = nccl_values[IB_RETRY_CNT],
                                     .rnr_retry = RNR_RETRY_INFINITE};
    TRY(modify_qp(qp, "reach the peer's port (compare the GIDs in ferry-info)", &attributes,
                  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attributes.qp_state = IBV_QPS_RTS;
    return modify_qp(qp, "move a queue pair to RTS", &attributes,
                     IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_MAX_QP_RD_ATOMIC);
}

ferryResult_t qp_open_loopback(struct queue_pair *qp, struct ibv_cq *cq, int send_depth) {
    TRY(qp_create(qp, &(struct queue_pair_config){
                          cq, send_depth, 0, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ}));
    struct port_address self_address = get_port_address(qp->connection, qp->member);
    return qp_connect(qp, &self_address, qp->ibv_qp->qp_num);
}

void qp_abort(struct queue_pair *qp) {
    if (qp->ibv_qp)
        verbs.ibv_modify_qp(qp->ibv_qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR},
                            IBV_QP_STATE);
}

void qp_destroy(struct queue_pair *qp) {
    if (qp->ibv_qp) verbs.ibv_destroy_qp(qp->ibv_qp);
}

ferryResult_t qp_post_receives(struct queue_pair *qp, int count) {
    struct ibv_recv_wr wrs[WR_LIST_CAPACITY], *bad_wr;
    for (int length; count; count -= length) {
        length = MIN(count, WR_LIST_CAPACITY);
        for (int i = 0; i < length; i++)
            wrs[i] = (struct ibv_recv_wr){.wr_id = (uint64_t)qp->id << 32,
                                          .next = i + 1 < length ? &wrs[i + 1] : nullptr};
        int error = ibv_post_recv(qp->ibv_qp, wrs, &bad_wr);
        if (error) return report_verbs_error(get_qp_port(qp), "post receives", error);
    }
    return ferrySuccess;
}

ferryResult_t qp_handle_completion(struct queue_pair *qp, const struct ibv_wc *completion,
                                   uint16_t *wr_context) {
    struct verbs_connection *conn = qp->connection;
    if (completion->status != IBV_WC_SUCCESS && has_peer_disconnected(&conn->base))
        return ferryRemoteError;
    if (completion->status != IBV_WC_SUCCESS)
        return FAIL(ferryRemoteError,
                    "a transfer with the peer at %s on %s failed: %s (vendor %u)%s",
                    conn->base.peer_name, get_qp_port(qp)->name,
                    verbs.ibv_wc_status_str(completion->status), completion->vendor_err,
                    completion->status == IBV_WC_RETRY_EXC_ERR
                        ? "; the peer has exited or is unreachable, or NCCL_IB_TIMEOUT is too short"
                        : "");
    *wr_context = (uint16_t)completion->wr_id;
    if (completion->opcode & IBV_WC_RECV) {
        if (++qp->consumed_recv_count < RECV_BATCH_SIZE) return ferrySuccess;
        qp->consumed_recv_count = 0;
        return qp_post_receives(qp, RECV_BATCH_SIZE);
    }
    qp->free_wr_count += (uint16_t)(completion->wr_id >> 16);
    conn->pending_cqe_count--;
    conn->has_progress = true;
    return ferrySuccess;
}

struct local_buffer make_local_buffer(const struct queue_pair *qp,
                                      const struct memory_region *region, const void *data,
                                      size_t bytes) {
    if (!bytes) return (struct local_buffer){};
    return (struct local_buffer){data, bytes, get_verbs_region(region)->local_keys[qp->member],
                                 !region->memory.is_on_gpu &&
                                     region->nic->transport->nccl_values[IB_USE_INLINE]};
}

void set_imm_data(struct ibv_send_wr *wr, uint32_t imm_data) {
    wr->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    wr->imm_data = htobe32(imm_data);
}

static void ring_doorbell(struct wr_list *wr_list) {
    struct ibv_send_wr *bad_wr;
    wr_list->wrs[wr_list->wr_count - 1].next = nullptr;
    if (!wr_list->error) wr_list->error = ibv_post_send(wr_list->qp->ibv_qp, wr_list->wrs, &bad_wr);
    wr_list->wr_count = 0;
}

/* Sets only the fields that a write uses: clearing all 128 bytes would double the cost. */
struct ibv_send_wr *wr_list_add(struct wr_list *wr_list, enum ibv_wr_opcode opcode,
                                struct local_buffer local, struct remote_address remote) {
    struct queue_pair *qp = wr_list->qp;
    for (size_t offset = 0;;) {
        if (wr_list->wr_count == WR_LIST_CAPACITY) ring_doorbell(wr_list);
        uint32_t bytes = MIN(local.bytes - offset, qp->max_wr_bytes);
        struct ibv_send_wr *wr = &wr_list->wrs[wr_list->wr_count];
        wr->wr_id = (uint64_t)qp->id << 32;
        wr->next = wr + 1;
        wr->sg_list = wr_list->sges[wr_list->wr_count++];
        wr->sg_list[0] = (struct ibv_sge){(uintptr_t)local.data + offset, bytes, local.key};
        wr->num_sge = bytes > 0; /* to some NICs, a length of 0 means 2 GiB */
        wr->opcode = opcode;
        wr->send_flags = local.may_inline && bytes && bytes <= INLINE_BYTES ? IBV_SEND_INLINE : 0;
        wr->wr.rdma.remote_addr = remote.address + offset;
        wr->wr.rdma.rkey = remote.key;
        qp->free_wr_count--;
        qp->unsignaled_count++;
        offset += bytes;
        if (offset == local.bytes) return wr;
    }
}

ferryResult_t wr_list_post(struct wr_list *wr_list, bool is_signaled, uint16_t wr_context) {
    struct queue_pair *qp = wr_list->qp;
    if (is_signaled) {
        struct ibv_send_wr *last_wr = &wr_list->wrs[wr_list->wr_count - 1];
        last_wr->send_flags |= IBV_SEND_SIGNALED;
        last_wr->wr_id |= (uint64_t)qp->unsignaled_count << 16 | wr_context;
        qp->unsignaled_count = 0;
        if (!qp->connection->pending_cqe_count++) qp->connection->has_progress = true;
    }
    ring_doorbell(wr_list);
    return wr_list->error
               ? report_verbs_error(get_qp_port(qp), "post work requests", wr_list->error)
               : ferrySuccess;
}

ferryResult_t qp_post_flush(struct queue_pair *loopback_qp, const struct memory_region *region,
                            const void *address, char *flush_target, uint16_t wr_context) {
    struct local_buffer local =
        make_local_buffer(loopback_qp, loopback_qp->connection->control_region, flush_target, 1);
    local.may_inline = false;
    struct wr_list wr_list;
    wr_list_init(&wr_list, loopback_qp);
    wr_list_add(&wr_list, IBV_WR_RDMA_READ, local,
                get_loopback_address(loopback_qp, region, address));
    return wr_list_post(&wr_list, true, wr_context);
}
