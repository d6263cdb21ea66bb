/* The sending half of a striped connection: steps 1 and 2 of stripes.h. */
#include "stripes.h"

/* A stripe may need two sequence numbers, and a work request besides those of its data. */
enum { MAX_SEQUENCE_NUMBERS = 2, TRAILER_WR_COUNT = 1 };

/* Ties go to the lane that has sent least, which also balances a connection that is mostly idle. */
static bool has_lower_load(const struct lane_load *load, const struct lane_load *other) {
    return load->in_flight_bytes != other->in_flight_bytes
               ? load->in_flight_bytes < other->in_flight_bytes
               : load->total_bytes < other->total_bytes;
}

struct queue_pair *select_lane(struct striped_connection *conn, int wr_count) {
    const struct lane_load *loads = conn->sender.lanes;
    int best_lane = -1;
    for (int lane = 0; lane < conn->verbs.base.lane_count; lane++)
        if (conn->verbs.qps[lane].free_wr_count >= wr_count &&
            (best_lane < 0 || has_lower_load(&loads[lane], &loads[best_lane])))
            best_lane = lane;
    return best_lane < 0 ? nullptr : &conn->verbs.qps[best_lane];
}

static bool has_window_capacity(const struct stripe_sender *sender) {
    uint32_t end_count = sender->posted_count + MAX_SEQUENCE_NUMBERS;
    return end_count - sender->credited_count <= STRIPE_WINDOW &&
           end_count - sender->completed_count <= STRIPE_WINDOW;
}

/* Gives `wr` the next sequence number, and returns that number's empty entry. */
static struct sent_stripe *assign_sequence_number(struct stripe_sender *sender,
                                                  struct ibv_send_wr *wr, uint32_t flags) {
    set_imm_data(wr, flags | (sender->posted_count & STRIPE_COUNT_MASK));
    struct sent_stripe *stripe = &sender->stripes[sender->posted_count++ % STRIPE_WINDOW];
    *stripe = (struct sent_stripe){};
    return stripe;
}

static struct ibv_send_wr *add_data(struct wr_list *wr_list, const struct net_put *put) {
    const struct queue_pair *qp = wr_list->qp;
    return wr_list_add_write(
        wr_list, make_local_buffer(qp, put->region, put->source, put->bytes),
        (struct remote_address){put->window->address + put->offset,
                                qp->connection->peer_data_keys[qp->peer_member]});
}

/* Writes `record` into the slot of the next sequence number. If it is nullptr, writes nothing. */
static struct ibv_send_wr *add_trailer(struct striped_connection *conn, struct wr_list *wr_list,
                                       const struct signal_record *record) {
    size_t slot = conn->sender.posted_count % STRIPE_WINDOW;
    return wr_list_add_write(wr_list,
                             (struct local_buffer){record, record ? sizeof *record : 0, 0, true},
                             get_peer_control_address(wr_list->qp, slot * sizeof *record));
}

static int count_stripe_wrs(const struct queue_pair *qp, const struct net_put *put) {
    return count_wrs(qp, put->bytes) + TRAILER_WR_COUNT;
}

/* Posts the longest prefix of `puts` that forms a stripe and fits `qp`. */
static ferryResult_t post_stripe(struct striped_connection *conn, struct queue_pair *qp,
                                 const struct net_put *puts, int count, int *put_count) {
    const struct net_nic *nic = conn->verbs.base.nic;
    struct stripe_sender *sender = &conn->sender;
    struct wr_list wr_list;
    wr_list_init(&wr_list, qp);
    struct ibv_send_wr *last_wr = nullptr;
    const struct net_put *put;
    uint32_t bytes = 0;
    *put_count = 0;
    do {
        put = &puts[(*put_count)++];
        if (put->bytes) last_wr = add_data(&wr_list, put);
        bytes += put->bytes;
    } while (*put_count < count && !put->signal && bytes < NET_STRIPE_BYTES &&
             count_stripe_wrs(qp, put + 1) <= qp->free_wr_count);

    /* Only plain writes are routed adaptively, and immediate data after one waits for its
     * acknowledgement. So large data uses a plain write, and small data avoids one. */
    bool is_adaptive = get_member_port(nic, qp->member)->use_adaptive_routing,
         is_large = bytes > nic->transport->nccl_values[IB_AR_THRESHOLD];
    uint32_t flags = bytes ? STRIPE_HAS_DATA : 0;
    struct signal_record record;
    if (put->signal) {
        if (last_wr && is_adaptive && !is_large) assign_sequence_number(sender, last_wr, flags);
        record = (struct signal_record){put->signal_window->address + put->signal_offset,
                                        put->signal_value};
        last_wr = add_trailer(conn, &wr_list, &record);
        flags |= STRIPE_HAS_SIGNAL;
        bytes += sizeof record;
    } else if (!last_wr || (is_adaptive && is_large)) {
        last_wr = add_trailer(conn, &wr_list, nullptr);
    }
    struct sent_stripe *stripe = assign_sequence_number(sender, last_wr, flags);
    *stripe = (struct sent_stripe){*put_count, bytes, true};
    struct lane_load *load = &sender->lanes[qp - conn->verbs.qps];
    load->in_flight_bytes += bytes;
    load->total_bytes += bytes;
    return wr_list_post(&wr_list, true, 1 + (stripe - sender->stripes));
}

static ferryResult_t check_puts(const struct verbs_connection *conn, const struct net_put *puts,
                                int count) {
    for (const struct net_put *put = puts; put < puts + count; put++) {
        if (put->signal == NET_SIGNAL_ADD)
            return FAIL(ferryUnsupported, "a striped connection does not support NET_SIGNAL_ADD");
        TRY(check_put_wr_count(conn, put, count_stripe_wrs(conn->qps, put), STRIPE_SEND_DEPTH));
    }
    return ferrySuccess;
}

ferryResult_t post_striped_puts(struct striped_connection *conn, const struct net_put *puts,
                                int count, int *posted_count) {
    TRY(check_puts(&conn->verbs, puts, count));
    while (*posted_count < count && has_window_capacity(&conn->sender)) {
        const struct net_put *put = &puts[*posted_count];
        struct queue_pair *qp = select_lane(conn, count_stripe_wrs(conn->verbs.qps, put));
        if (!qp) break;
        int put_count;
        TRY(post_stripe(conn, qp, put, count - *posted_count, &put_count));
        *posted_count += put_count;
    }
    return ferrySuccess;
}

void handle_stripe_sent(struct striped_connection *conn, int lane, uint16_t wr_context) {
    struct stripe_sender *sender = &conn->sender;
    struct sent_stripe *stripe = &sender->stripes[wr_context - 1];
    stripe->is_in_flight = false;
    sender->lanes[lane].in_flight_bytes -= stripe->bytes;
    for (; sender->completed_count != sender->posted_count; sender->completed_count++) {
        stripe = &sender->stripes[sender->completed_count % STRIPE_WINDOW];
        if (stripe->is_in_flight) break;
        conn->verbs.base.completed_put_count += stripe->put_count;
    }
}

/* A credit that a later one has passed is out of range, and is ignored. */
void handle_stripe_credit(struct stripe_sender *sender, uint32_t imm_data) {
    uint32_t increment = (imm_data - sender->credited_count) & STRIPE_COUNT_MASK;
    if (increment <= sender->posted_count - sender->credited_count)
        sender->credited_count += increment;
}
