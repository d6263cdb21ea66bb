/* The sender of a message connection. Step numbers refer to the protocol in messages.h. */
#include "messages.h"

enum { STRIPE_THRESHOLD = 32 << 10 };

static struct cts_entry *get_cts_entry(struct sender_state *sender, uint32_t index) {
    return &sender->cts_ring[(sender->ring_head + index) % NET_SENDS_MAX];
}

/* Returns the index, from `ring_head`, of the oldest CTS entry with `tag`, or -1. */
static int find_cts_entry(struct sender_state *sender, int tag) {
    for (uint32_t index = 0; index < sender->ring_count; index++)
        if (get_cts_entry(sender, index)->tag == tag) return (int)index;
    return -1;
}

static void remove_cts_entry(struct sender_state *sender, int index) {
    for (; index; index--) *get_cts_entry(sender, index) = *get_cts_entry(sender, index - 1);
    sender->ring_head++;
    sender->ring_count--;
}

static bool consume_discard_tag(struct sender_state *sender, int tag) {
    for (int i = 0; i < sender->discard_count; i++)
        if (sender->tags_to_discard[i] == tag) {
            sender->tags_to_discard[i] = sender->tags_to_discard[--sender->discard_count];
            return true;
        }
    return false;
}

ferryResult_t sender_handle_cts(struct message_connection *conn, uint32_t imm_data) {
    struct sender_state *sender = &conn->sender;
    const struct cts_message *cts =
        &get_control_buffer(conn)->cts_messages[sender->cts_message_count++ % CTS_SLOT_COUNT];
    if (imm_data > NET_RECV_BUFFERS_MAX)
        return connection_report_protocol_error(&conn->verbs.base,
                                                "CTS message has entry_count=%u; the maximum is %d",
                                                imm_data, NET_RECV_BUFFERS_MAX);
    sender->busy_slot_mask &= ~cts->freed_slot_mask;
    for (uint32_t i = 0; i < imm_data; i++) {
        struct cts_entry entry = cts->entries[i];
        sender->cts_entry_count++;
        if (consume_discard_tag(sender, entry.tag)) continue;
        if (entry.id >= NET_SUBREQUESTS_MAX || sender->ring_count == NET_SENDS_MAX)
            return connection_report_protocol_error(
                &conn->verbs.base,
                "CTS entry has id=%u (maximum %d) with %u entries queued (capacity %d)", entry.id,
                NET_SUBREQUESTS_MAX - 1, sender->ring_count, NET_SENDS_MAX);
        *get_cts_entry(sender, sender->ring_count++) = entry;
    }
    return ferrySuccess;
}

static uint32_t encode_imm_data(enum imm_kind kind, uint32_t id, uint32_t value) {
    return ((uint32_t)kind << IMM_ID_BITS | id) << IMM_VALUE_BITS | value;
}

static bool can_send_eager(const struct message_connection *conn, size_t bytes) {
    return bytes < get_verbs_transport(conn->verbs.base.nic)->eager_threshold &&
           conn->sender.busy_slot_mask != (1U << EAGER_SLOT_COUNT) - 1 &&
           conn->sender.discard_count < EAGER_SLOT_COUNT && conn->verbs.qps->free_wr_count;
}

/* Step 3. The NIC gathers header and payload, so the payload may be in GPU memory. */
static ferryResult_t send_eager(struct message_connection *conn,
                                const struct net_subrequest *subrequest) {
    struct sender_state *sender = &conn->sender;
    const struct net_buffer *buffer = &subrequest->buffer;
    int slot = __builtin_ctz(~sender->busy_slot_mask);
    sender->busy_slot_mask |= 1U << slot;
    sender->tags_to_discard[sender->discard_count++] = buffer->tag;
    struct eager_header *header = &get_control_buffer(conn)->eager_slots[slot].header;
    *header = (struct eager_header){buffer->tag, buffer->bytes, sender->cts_entry_count, 0};

    struct wr_list wr_list;
    wr_list_init(&wr_list, conn->verbs.qps);
    struct ibv_send_wr *wr = wr_list_add_control_write(&wr_list, header, sizeof *header);
    set_imm_data(wr, encode_imm_data(IMM_EAGER, slot, 0));
    if (buffer->bytes) {
        struct local_buffer payload =
            make_local_buffer(wr_list.qp, buffer->region, buffer->data, buffer->bytes);
        wr->sg_list[wr->num_sge++] =
            (struct ibv_sge){(uintptr_t)payload.data, payload.bytes, payload.key};
        if (!payload.may_inline || sizeof *header + payload.bytes > INLINE_BYTES)
            wr->send_flags &= ~IBV_SEND_INLINE;
    }
    return wr_list_post(&wr_list, true, make_wr_context(subrequest));
}

static int count_fragments(const struct verbs_connection *conn, size_t bytes) {
    const struct net_nic *nic = conn->base.nic;
    if (bytes < STRIPE_THRESHOLD) return 1;
    if (nic->transport->nccl_values[IB_SPLIT_DATA_ON_QPS]) return conn->base.lane_count;
    return MIN(MAX(nic->member_count, conn->peer_member_count), conn->base.lane_count);
}

static struct queue_pair *get_lane_qp(struct message_connection *conn, int lane_offset) {
    return &conn->verbs.qps[(conn->sender.next_lane + lane_offset) % conn->verbs.base.lane_count];
}

/* Switches route plain writes adaptively, but not those with immediate data. */
static bool fits_one_write(const struct queue_pair *qp, size_t bytes) {
    const struct net_nic *nic = qp->connection->base.nic;
    return bytes < 1 << IMM_VALUE_BITS && bytes <= qp->max_wr_bytes &&
           !(get_member_port(nic, qp->member)->use_adaptive_routing &&
             (int64_t)bytes > nic->transport->nccl_values[IB_AR_THRESHOLD]);
}

static struct ibv_send_wr *write_range(struct wr_list *wr_list, const struct net_buffer *buffer,
                                       const struct cts_entry *entry, size_t start, size_t end) {
    const struct queue_pair *qp = wr_list->qp;
    const char *data = end > start ? (const char *)buffer->data + start : nullptr;
    return wr_list_add_write(
        wr_list, make_local_buffer(qp, buffer->region, data, end - start),
        (struct remote_address){entry->address + start, entry->keys[qp->peer_member]});
}

/* Step 2. For a message that exceeds the buffer, sends only the trailer, so that the receiver
 * reports the error. */
static ferryResult_t send_rendezvous(struct message_connection *conn,
                                     struct net_subrequest *subrequest,
                                     const struct cts_entry *entry, bool *is_accepted) {
    const struct net_buffer *buffer = &subrequest->buffer;
    bool fits_buffer = buffer->bytes <= entry->capacity;
    size_t bytes = fits_buffer ? buffer->bytes : 0;
    int fragment_count = count_fragments(&conn->verbs, bytes);
    for (int i = 0; i < fragment_count; i++) {
        int wr_count =
            count_wrs(get_lane_qp(conn, i), get_fragment_offset(bytes, fragment_count, 1)) + 1;
        if (wr_count > SEND_DEPTH)
            return FAIL(ferryUnsupported,
                        "a message of %zu bytes needs %d work requests on %s; the maximum is %d",
                        bytes, wr_count, conn->verbs.base.nic->name, SEND_DEPTH);
        *is_accepted &= wr_count <= get_lane_qp(conn, i)->free_wr_count;
    }
    if (!*is_accepted) return ferrySuccess;

    uint64_t *size = &get_control_buffer(conn)->message_sizes[entry->id];
    *size = buffer->bytes;
    subrequest->pending_count = fragment_count;
    for (int i = 0; i < fragment_count; i++) {
        struct wr_list wr_list;
        wr_list_init(&wr_list, get_lane_qp(conn, i));
        if (fits_buffer && fragment_count == 1 && fits_one_write(wr_list.qp, bytes)) {
            set_imm_data(write_range(&wr_list, buffer, entry, 0, bytes),
                         encode_imm_data(IMM_SINGLE_WRITE, entry->id, bytes));
        } else {
            write_range(&wr_list, buffer, entry, get_fragment_offset(bytes, fragment_count, i),
                        get_fragment_offset(bytes, fragment_count, i + 1));
            set_imm_data(wr_list_add_control_write(&wr_list, size, sizeof *size),
                         encode_imm_data(IMM_FRAGMENT, entry->id, fragment_count));
        }
        TRY(wr_list_post(&wr_list, true, make_wr_context(subrequest)));
    }
    conn->sender.next_lane =
        (conn->sender.next_lane + fragment_count) % conn->verbs.base.lane_count;
    return ferrySuccess;
}

ferryResult_t verbs_send(struct net_connection *base, struct net_request *request,
                         bool *is_accepted) {
    struct message_connection *conn = get_message_connection(base);
    struct net_subrequest *subrequest = request->subrequests;
    if (find_cts_entry(&conn->sender, subrequest->buffer.tag) < 0)
        TRY(poll_message_completions(conn, sender_handle_cts));
    int index = find_cts_entry(&conn->sender, subrequest->buffer.tag);
    if (index < 0) {
        *is_accepted = can_send_eager(conn, subrequest->buffer.bytes);
        return *is_accepted ? send_eager(conn, subrequest) : ferrySuccess;
    }
    TRY(send_rendezvous(conn, subrequest, get_cts_entry(&conn->sender, index), is_accepted));
    if (!*is_accepted) return poll_message_completions(conn, sender_handle_cts);
    remove_cts_entry(&conn->sender, index);
    return ferrySuccess;
}
