/* The receiver of a message connection. Step numbers refer to the protocol in messages.h. */
#include "messages.h"

enum { SIGNAL_INTERVAL = 16 };

/* Returns the loopback queue pair of `member`, which the first call creates. */
static ferryResult_t get_loopback_qp(struct verbs_connection *conn, int member,
                                     struct queue_pair **out) {
    struct queue_pair *qp = *out = &conn->qps[conn->base.lane_count + member];
    if (qp->ibv_qp)
        return qp->free_wr_count ? ferrySuccess
                                 : connection_report_protocol_error(
                                       &conn->base, "an eager slot was reused before it was freed");
    return qp_open_loopback(qp, conn->cqs[member], LOOPBACK_DEPTH);
}

/* Step 3. The CPU cannot write GPU memory, so the NIC copies to it over a loopback queue pair. */
static ferryResult_t copy_eager_message(struct message_connection *conn,
                                        struct unmatched_eager message,
                                        struct net_subrequest *subrequest) {
    const char *payload = get_control_buffer(conn)->eager_slots[message.slot].payload;
    size_t bytes = message.header.bytes;
    TRY(connection_match_recv(&conn->verbs.base, subrequest, bytes));
    if (!bytes || !subrequest->buffer.region->memory.is_on_gpu) {
        copy_in_order(subrequest->buffer.data, payload, bytes);
        subrequest->pending_count--;
        conn->receiver.freed_slot_mask |= 1U << message.slot;
        return ferrySuccess;
    }
    struct queue_pair *loopback_qp;
    TRY(get_loopback_qp(&conn->verbs, 0, &loopback_qp));
    struct wr_list wr_list;
    wr_list_init(&wr_list, loopback_qp);
    wr_list_add_write(
        &wr_list, make_local_buffer(loopback_qp, conn->verbs.control_region, payload, bytes),
        get_loopback_address(loopback_qp, subrequest->buffer.region, subrequest->buffer.data));
    return wr_list_post(&wr_list, true,
                        make_wr_context(subrequest) | (message.slot + 1) << WR_CONTEXT_SLOT_SHIFT);
}

static ferryResult_t handle_eager_message(struct message_connection *conn, uint32_t slot) {
    struct net_connection *base = &conn->verbs.base;
    struct receiver_state *receiver = &conn->receiver;
    if (slot >= EAGER_SLOT_COUNT || receiver->unmatched_count == EAGER_SLOT_COUNT)
        return connection_report_protocol_error(
            base, "eager message has slot=%u with %d slots in use; there are %d slots", slot,
            receiver->unmatched_count, EAGER_SLOT_COUNT);
    struct unmatched_eager message = {(int)slot,
                                      get_control_buffer(conn)->eager_slots[slot].header};
    if (message.header.bytes > EAGER_BYTES)
        return connection_report_protocol_error(base,
                                                "eager message has bytes=%u; the maximum is %d",
                                                message.header.bytes, EAGER_BYTES);
    struct net_subrequest *subrequest =
        connection_find_recv(base, message.header.tag, &message.header.cts_entry_count);
    if (subrequest) return copy_eager_message(conn, message, subrequest);
    receiver->unmatched[receiver->unmatched_count++] = message;
    return ferrySuccess;
}

ferryResult_t receiver_handle_message(struct message_connection *conn, uint32_t imm_data) {
    struct net_connection *base = &conn->verbs.base;
    uint32_t value = imm_data % (1 << IMM_VALUE_BITS);
    uint32_t id = (imm_data >> IMM_VALUE_BITS) % (1 << IMM_ID_BITS);
    uint32_t kind = imm_data >> (IMM_VALUE_BITS + IMM_ID_BITS);
    if (kind == IMM_EAGER) return handle_eager_message(conn, id);

    struct net_subrequest *subrequest = connection_get_subrequest(base, id);
    uint32_t fragment_count = kind == IMM_FRAGMENT ? value : 1;
    if (!subrequest || fragment_count < 1 || fragment_count > (uint32_t)base->lane_count ||
        !(subrequest->is_unmatched || conn->receiver.pending_fragment_counts[id]))
        return connection_report_protocol_error(
            base, "message with id=%u and fragment_count=%u (maximum %d) matches no posted buffer",
            id, fragment_count, base->lane_count);
    if (subrequest->is_unmatched) {
        TRY(connection_match_recv(base, subrequest,
                                  kind == IMM_FRAGMENT ? get_control_buffer(conn)->message_sizes[id]
                                                       : value));
        conn->receiver.pending_fragment_counts[id] = fragment_count;
    }
    if (!--conn->receiver.pending_fragment_counts[id]) subrequest->pending_count--;
    return ferrySuccess;
}

static ferryResult_t match_unmatched_eager(struct message_connection *conn,
                                           struct net_subrequest *subrequest) {
    struct receiver_state *receiver = &conn->receiver;
    for (int i = 0; i < receiver->unmatched_count; i++) {
        struct unmatched_eager message = receiver->unmatched[i];
        if (message.header.tag != subrequest->buffer.tag) continue;
        receiver->unmatched_count--;
        memmove(&receiver->unmatched[i], &receiver->unmatched[i + 1],
                (receiver->unmatched_count - i) * sizeof message);
        return copy_eager_message(conn, message, subrequest);
    }
    return ferrySuccess;
}

/* Step 1. A buffer that an eager message has filled also gets an entry: the sender counts them. */
static ferryResult_t send_cts(struct message_connection *conn, const struct net_request *request) {
    struct receiver_state *receiver = &conn->receiver;
    struct cts_message *cts =
        &get_control_buffer(conn)->cts_messages[receiver->cts_message_count++ % CTS_SLOT_COUNT];
    cts->freed_slot_mask = receiver->freed_slot_mask;
    receiver->freed_slot_mask = 0;
    for (int i = 0; i < request->subrequest_count; i++) {
        const struct net_buffer *buffer = &request->subrequests[i].buffer;
        struct cts_entry *entry = &cts->entries[i];
        *entry = (struct cts_entry){(uintptr_t)buffer->data,
                                    MIN(buffer->bytes, NET_MESSAGE_MAX),
                                    buffer->tag,
                                    request->subrequests[i].id,
                                    {0}};
        if (buffer->bytes)
            memcpy(entry->keys, get_verbs_region(buffer->region)->remote_keys, sizeof entry->keys);
    }
    struct wr_list wr_list;
    wr_list_init(&wr_list, conn->verbs.qps);
    size_t bytes = offsetof(struct cts_message, entries) +
                   request->subrequest_count * sizeof(struct cts_entry);
    set_imm_data(wr_list_add_control_write(&wr_list, cts, bytes), request->subrequest_count);
    return wr_list_post(&wr_list, wr_list.qp->unsignaled_count >= SIGNAL_INTERVAL, 0);
}

ferryResult_t verbs_receive(struct net_connection *base, struct net_request *request,
                            bool *is_accepted) {
    struct message_connection *conn = get_message_connection(base);
    *is_accepted = conn->verbs.qps->free_wr_count || base->fatal_error;
    if (!*is_accepted) return poll_message_completions(conn, receiver_handle_message);
    connection_post_recv(base, request);
    for (int i = 0; i < request->subrequest_count; i++)
        TRY(match_unmatched_eager(conn, &request->subrequests[i]));
    return base->fatal_error ? ferrySuccess : send_cts(conn, request);
}

/* Each port has a separate PCIe path. */
ferryResult_t verbs_flush(struct net_connection *base, struct net_request *request) {
    struct message_connection *conn = get_message_connection(base);
    struct net_subrequest *subrequest = request->subrequests;
    subrequest->pending_count = base->nic->member_count;
    for (int member = 0; member < base->nic->member_count; member++) {
        struct queue_pair *loopback_qp;
        TRY(get_loopback_qp(&conn->verbs, member, &loopback_qp));
        TRY(qp_post_flush(loopback_qp, subrequest->buffer.region, subrequest->buffer.data,
                          &get_control_buffer(conn)->flush_target, make_wr_context(subrequest)));
    }
    return ferrySuccess;
}
