/* Striped RMA connections: puts over several queue pairs (lanes) and ports, without atomics.
 *
 * Writes on different lanes pass each other, and under adaptive routing so do those of one lane.
 * The protocol relies on one guarantee only: a receive completion follows the data of its write,
 * and of all earlier writes on its lane.
 *
 * 1. The sender groups consecutive puts into a stripe, which ends at a signal or after
 *    NET_STRIPE_BYTES, and posts it on the lane with the fewest unacknowledged bytes.
 * 2. A stripe's last write has its sequence number as immediate data. If the stripe has a signal,
 *    that write is a signal record, into the receiver's ring in host memory.
 * 3. The receiver retires stripes in sequence, and stores their signals with the CPU. If the poller
 *    needs a flush, it first reads the data region through every port that has received data.
 * 4. It returns its count of retired stripes as a credit. The sender stays within STRIPE_WINDOW of
 *    that count, so it overwrites no record, and each of its writes finds a posted receive. */
#pragma once
#include "verbs.h"

enum {
    STRIPE_WINDOW = 128,
    STRIPES_PER_CREDIT = STRIPE_WINDOW / 4,
    MAX_CREDITS_IN_FLIGHT = STRIPE_WINDOW / STRIPES_PER_CREDIT,
    STRIPE_SEND_DEPTH = 64,
    STRIPE_RECV_DEPTH = STRIPE_WINDOW + MAX_CREDITS_IN_FLIGHT + RECV_BATCH_SIZE,
    STRIPE_FLUSH_DEPTH = 1,
};

/* Immediate data holds a sequence number or a credit in its low bits, and these flags. */
enum {
    STRIPE_COUNT_MASK = (1 << 28) - 1,
    STRIPE_HAS_DATA = 1 << 28,
    STRIPE_HAS_SIGNAL = 1 << 29,
    STRIPE_IS_CREDIT = 1 << 30,
};

struct signal_record {
    uint64_t address, value;
};

/* The memory of control_region. */
struct stripe_control_buffer {
    struct signal_record records[STRIPE_WINDOW];
    char flush_target;
};

/* The arrays of STRIPE_WINDOW elements are indexed by sequence number, modulo that size. */
struct stripe_sender {
    uint32_t posted_count, completed_count, credited_count; /* stripes */
    struct sent_stripe {
        uint32_t put_count, bytes;
        bool is_in_flight;
    } stripes[STRIPE_WINDOW];
    struct lane_load {
        uint64_t in_flight_bytes, total_bytes;
    } lanes[NET_LANES_MAX];
};

struct stripe_receiver {
    /* Stripes. All before ready_count have arrived, and wait at most for the flush in flight. */
    uint32_t ready_count, retired_count, credited_count;
    uint32_t unflushed_port_mask;
    int flush_read_count; /* in flight */
    struct received_stripe {
        bool has_arrived, has_signal;
    } stripes[STRIPE_WINDOW];
};

struct striped_connection {
    struct verbs_connection verbs;
    struct stripe_sender sender;
    struct stripe_receiver receiver;
};

static inline struct striped_connection *get_striped_connection(struct verbs_connection *conn) {
    return (struct striped_connection *)conn;
}

/* stripes.c */

/* Returns the queue pairs of one connection on each port, by default. */
int compute_stripe_qps_per_port(int port_count, int connection_count);

/* Sets the lane count, and creates a completion queue for each port. */
ferryResult_t open_stripe_poller(struct verbs_poller *poller);
ferryResult_t open_stripe_queues(struct striped_connection *conn);

/* Also call it after the connection has failed: data that arrived before then is valid. */
ferryResult_t handle_stripe_completion(struct striped_connection *conn, int qp_index,
                                       const struct ibv_wc *completion);

/* stripe_sender.c */

ferryResult_t post_striped_puts(struct striped_connection *conn, const struct net_put *puts,
                                int count, int *posted_count);

/* Returns the least loaded lane that has `wr_count` free work requests, or nullptr. */
struct queue_pair *select_lane(struct striped_connection *conn, int wr_count);

void handle_stripe_sent(struct striped_connection *conn, int lane, uint16_t wr_context);
void handle_stripe_credit(struct stripe_sender *sender, uint32_t imm_data);

/* stripe_receiver.c */

ferryResult_t handle_stripe_arrival(struct striped_connection *conn, int member, uint32_t imm_data);

/* Steps 3 and 4, as far as they can proceed. */
ferryResult_t progress_stripe_receiver(struct striped_connection *conn);
