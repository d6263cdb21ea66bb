/* Code common to both sides of a message connection: control buffer writes and completion
 * polling. */
#include "messages.h"

#include <endian.h>

struct ibv_send_wr *wr_list_add_control_write(struct wr_list *wr_list, const void *data,
                                              size_t bytes) {
    const struct queue_pair *qp = wr_list->qp;
    const struct verbs_connection *conn = qp->connection;
    size_t offset = (const char *)data - (const char *)conn->control_region->memory.base;
    return wr_list_add_write(wr_list, make_local_buffer(qp, conn->control_region, data, bytes),
                             get_peer_control_address(qp, offset));
}

static ferryResult_t handle_completion(struct message_connection *conn,
                                       const struct ibv_wc *completion, imm_handler *handle_imm) {
    struct net_connection *base = &conn->verbs.base;
    uint16_t wr_context;
    TRY(qp_handle_completion(&conn->verbs.qps[get_completion_qp_id(completion)], completion,
                             &wr_context));
    if (completion->opcode & IBV_WC_RECV) {
        if (completion->opcode != IBV_WC_RECV_RDMA_WITH_IMM)
            return connection_report_protocol_error(
                base, "completion has opcode=%d; expected an RDMA write with immediate data",
                completion->opcode);
        return handle_imm(conn, be32toh(completion->imm_data));
    }
    if (wr_context)
        connection_get_subrequest(base, wr_context % (1 << WR_CONTEXT_SLOT_SHIFT) - 1)
            ->pending_count--;
    if (wr_context >> WR_CONTEXT_SLOT_SHIFT)
        conn->receiver.freed_slot_mask |= 1U << ((wr_context >> WR_CONTEXT_SLOT_SHIFT) - 1);
    return ferrySuccess;
}

/* Soft-RoCE, and any NIC with NCCL_IB_TIMEOUT=0, retransmits indefinitely, and a side that only
 * waits has nothing to retransmit. A zero-byte write gives check_connection_alive a completion that
 * can time out. */
static ferryResult_t send_heartbeat(struct message_connection *conn) {
    enum { HEARTBEAT_MS = 1000 };
    struct queue_pair *qp = conn->verbs.qps;
    int64_t now_ms = get_time_ms();
    if (now_ms < conn->next_heartbeat_ms) return ferrySuccess;
    bool was_waiting = now_ms - conn->next_heartbeat_ms < HEARTBEAT_MS;
    conn->next_heartbeat_ms = now_ms + HEARTBEAT_MS;
    if (!was_waiting || conn->verbs.pending_cqe_count || !qp->free_wr_count) return ferrySuccess;
    struct wr_list wr_list;
    wr_list_init(&wr_list, qp);
    wr_list_add_control_write(&wr_list, get_control_buffer(conn), 0);
    return wr_list_post(&wr_list, true, 0);
}

ferryResult_t poll_message_completions(struct message_connection *conn, imm_handler *handle_imm) {
    int completion_count = 0;
    for (int member = 0; member < conn->verbs.base.nic->member_count; member++) {
        struct ibv_wc completions[POLL_BATCH_SIZE];
        int count;
        TRY(poll_cq(conn->verbs.cqs[member], completions, &count));
        for (int i = 0; i < count; i++) TRY(handle_completion(conn, &completions[i], handle_imm));
        completion_count += count;
    }
    if (completion_count) return ferrySuccess;
    TRY(check_connection_alive(&conn->verbs));
    return send_heartbeat(conn);
}
