/* The receiving half of a striped connection: steps 3 and 4 of stripes.h. */
#include <inttypes.h>

#include "stripes.h"

static struct stripe_control_buffer *get_stripe_control(const struct striped_connection *conn) {
    return conn->verbs.control_region->memory.base;
}

ferryResult_t handle_stripe_arrival(struct striped_connection *conn, int member,
                                    uint32_t imm_data) {
    struct stripe_receiver *receiver = &conn->receiver;
    struct received_stripe *stripe = &receiver->stripes[imm_data % STRIPE_WINDOW];
    if (((imm_data - receiver->retired_count) & STRIPE_COUNT_MASK) >= STRIPE_WINDOW ||
        stripe->has_arrived)
        return connection_report_protocol_error(
            &conn->verbs.base, "stripe %u is a duplicate, or not among the %d from stripe %u",
            imm_data & STRIPE_COUNT_MASK, STRIPE_WINDOW,
            receiver->retired_count & STRIPE_COUNT_MASK);
    *stripe = (struct received_stripe){true, imm_data & STRIPE_HAS_SIGNAL};
    if (imm_data & STRIPE_HAS_DATA && conn->verbs.base.poller->stripe_options.needs_flush)
        receiver->unflushed_port_mask |= 1u << member;
    return ferrySuccess;
}

static ferryResult_t store_signal(const struct net_connection *conn, struct signal_record record) {
    if (record.address % sizeof(uint64_t) ||
        !region_contains(conn->poller->stripe_options.signal_region, record.address,
                         sizeof(uint64_t)))
        return connection_report_protocol_error(
            conn, "signal_address=%#" PRIx64 " is not an aligned word of the signal region",
            record.address);
    __atomic_store_n((uint64_t *)record.address, record.value, __ATOMIC_RELEASE);
    return ferrySuccess;
}

static ferryResult_t retire_ready_stripes(struct striped_connection *conn) {
    struct stripe_receiver *receiver = &conn->receiver;
    while (receiver->retired_count != receiver->ready_count) {
        uint32_t slot = receiver->retired_count++ % STRIPE_WINDOW;
        receiver->stripes[slot].has_arrived = false;
        if (receiver->stripes[slot].has_signal)
            TRY(store_signal(&conn->verbs.base, get_stripe_control(conn)->records[slot]));
    }
    return ferrySuccess;
}

static ferryResult_t start_flush(struct striped_connection *conn) {
    const struct net_connection *base = &conn->verbs.base;
    const struct memory_region *data_region = base->poller->stripe_options.data_region;
    struct stripe_receiver *receiver = &conn->receiver;
    for (int member = 0; member < base->nic->member_count; member++) {
        if (!(receiver->unflushed_port_mask >> member & 1)) continue;
        receiver->flush_read_count++;
        TRY(qp_post_flush(&conn->verbs.qps[base->lane_count + member], data_region,
                          data_region->memory.base, &get_stripe_control(conn)->flush_target, 0));
    }
    receiver->unflushed_port_mask = 0;
    return ferrySuccess;
}

/* If all lanes are full, their next completion retries. */
static ferryResult_t send_credit(struct striped_connection *conn) {
    struct stripe_receiver *receiver = &conn->receiver;
    if (receiver->retired_count - receiver->credited_count < STRIPES_PER_CREDIT ||
        conn->verbs.base.fatal_error)
        return ferrySuccess;
    struct queue_pair *qp = select_lane(conn, 1);
    if (!qp) return ferrySuccess;
    receiver->credited_count = receiver->retired_count;
    struct wr_list wr_list;
    wr_list_init(&wr_list, qp);
    set_imm_data(
        wr_list_add_write(&wr_list, (struct local_buffer){}, get_peer_control_address(qp, 0)),
        STRIPE_IS_CREDIT | (receiver->credited_count & STRIPE_COUNT_MASK));
    return wr_list_post(&wr_list, true, 0);
}

ferryResult_t progress_stripe_receiver(struct striped_connection *conn) {
    struct stripe_receiver *receiver = &conn->receiver;
    while (!receiver->flush_read_count) {
        TRY(retire_ready_stripes(conn));
        while (receiver->ready_count - receiver->retired_count < STRIPE_WINDOW &&
               receiver->stripes[receiver->ready_count % STRIPE_WINDOW].has_arrived)
            receiver->ready_count++;
        if (receiver->ready_count == receiver->retired_count) break;
        TRY(start_flush(conn));
    }
    return send_credit(conn);
}
