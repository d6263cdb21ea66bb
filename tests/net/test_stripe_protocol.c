/* Tests of the striped put protocol on a simulated fabric, which reorders what Soft-RoCE cannot.
 *
 * The fabric executes the writes of a queue pair in any order, and delays only their completions
 * until all earlier writes are done. If a flush is needed, data then stays invisible until a read
 * through the same port. */
#include "fixture.h"

#if FERRY_VERBS
#include <endian.h>

#include "plan/region_layout.h"
#include "transport/verbs/stripes.h"

enum {
    PORT_COUNT = 2,
    LANE_COUNT = 6,
    QP_COUNT = LANE_COUNT + PORT_COUNT,
    ROW_COUNT = 3000,
    ROW_BYTES = 4096,
    CQ_DEPTH = LANE_COUNT / PORT_COUNT * (STRIPE_SEND_DEPTH + STRIPE_RECV_DEPTH) + 1,
    ROW_STATE_VISIBLE = PORT_COUNT + 1, /* 0 is not received; others are the port's index plus 1 */
};

struct mock_qp {
    struct ibv_qp base;
    struct mock_wr {
        struct ibv_send_wr wr;
        struct ibv_sge sge;
        struct signal_record inline_data;
        bool is_executed;
    } wrs[STRIPE_SEND_DEPTH];
    int wr_count, posted_recv_count;
};

/* Rows are not copied: the fabric records their state by their address. */
static struct endpoint {
    struct striped_connection conn;
    struct net_poller poller;
    struct queue_pair qps[QP_COUNT];
    struct mock_qp mock_qps[QP_COUNT];
    struct mock_cq {
        struct ibv_wc completions[CQ_DEPTH];
        int count;
    } cqs[PORT_COUNT];
    struct stripe_control_buffer control;
    uint64_t signal, checked_signal, posted_row_count, port_bytes[PORT_COUNT];
    uint8_t row_states[ROW_COUNT];
    struct verbs_region control_region, signal_region;
    struct net_window signal_window;
} endpoints[2];

static struct verbs_transport mock_transport;
static struct verbs_region data_region;
static const struct net_window data_window;
static unsigned random_state = 1;

static int generate_random_index(int count) {
    return rand_r(&random_state) % count;
}

static int post_mock_send(struct ibv_qp *ibv_qp, struct ibv_send_wr *wr, struct ibv_send_wr **) {
    struct mock_qp *qp = (struct mock_qp *)ibv_qp;
    for (; wr; wr = wr->next) {
        CHECK(qp->wr_count < STRIPE_SEND_DEPTH && wr->opcode != IBV_WR_ATOMIC_FETCH_AND_ADD);
        struct mock_wr *mock_wr = &qp->wrs[qp->wr_count++];
        *mock_wr = (struct mock_wr){.wr = *wr, .sge = *wr->sg_list};
        if (wr->send_flags & IBV_SEND_INLINE)
            memcpy(&mock_wr->inline_data, (void *)wr->sg_list->addr, sizeof mock_wr->inline_data);
    }
    return 0;
}

static int post_mock_recv(struct ibv_qp *ibv_qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **) {
    for (; wr; wr = wr->next)
        CHECK(++((struct mock_qp *)ibv_qp)->posted_recv_count <= STRIPE_RECV_DEPTH);
    return 0;
}

static struct endpoint *get_peer(const struct endpoint *endpoint) {
    return &endpoints[endpoint == endpoints];
}

/* The counters start shortly before they wrap around. */
static void open_endpoint(struct endpoint *endpoint, bool needs_flush) {
    static struct ibv_context context = {
        .ops = {.post_send = post_mock_send, .post_recv = post_mock_recv}};
    const struct net_nic *nic = mock_transport.base.nics;
    const uint32_t first_count = UINT32_MAX - 300;
    endpoint->control_region.base =
        (struct memory_region){.nic = nic, .memory.base = &endpoint->control};
    endpoint->signal_region.base.memory =
        (struct net_memory){.base = &endpoint->signal, .bytes = sizeof endpoint->signal};
    endpoint->signal_window = net_get_window(&endpoint->signal_region.base);
    endpoint->poller.stripe_options = (struct net_stripe_options){
        1, &data_region.base, &endpoint->signal_region.base, needs_flush};
    endpoint->conn = (struct striped_connection){
        .verbs = {.base = {.nic = nic, .lane_count = LANE_COUNT, .poller = &endpoint->poller},
                  .qps = endpoint->qps,
                  .control_region = &endpoint->control_region.base,
                  .peer_control_address = (uintptr_t)&get_peer(endpoint)->control},
        .sender = {.posted_count = first_count,
                   .completed_count = first_count,
                   .credited_count = first_count},
        .receiver = {.ready_count = first_count,
                     .retired_count = first_count,
                     .credited_count = first_count}};
    TAILQ_INIT(&endpoint->poller.ready_connections);
    for (int i = 0; i < QP_COUNT; i++) {
        endpoint->mock_qps[i] =
            (struct mock_qp){.base.context = &context, .posted_recv_count = STRIPE_RECV_DEPTH};
        endpoint->qps[i] = (struct queue_pair){
            .connection = &endpoint->conn.verbs,
            .ibv_qp = &endpoint->mock_qps[i].base,
            .id = i,
            .member = i % PORT_COUNT,
            .max_wr_bytes = ROW_BYTES,
            .free_wr_count = i < LANE_COUNT ? STRIPE_SEND_DEPTH : STRIPE_FLUSH_DEPTH};
    }
}

static void open_endpoints(bool use_adaptive_routing, bool needs_flush) {
    memset(endpoints, 0, sizeof endpoints);
    mock_transport.base.nics[0] = (struct net_nic){
        .transport = &mock_transport.base, .member_count = PORT_COUNT, .members = {0, 1}};
    mock_transport.base.nccl_values[IB_AR_THRESHOLD] = 2 * ROW_BYTES;
    for (int i = 0; i < PORT_COUNT; i++)
        mock_transport.ports[i].use_adaptive_routing = use_adaptive_routing;
    data_region.base.nic = mock_transport.base.nics;
    for (int i = 0; i < 2; i++) open_endpoint(&endpoints[i], needs_flush);
}

static void execute_wr(struct endpoint *endpoint, int port, struct mock_wr *wr) {
    struct endpoint *peer = get_peer(endpoint);
    uint64_t address = wr->wr.wr.rdma.remote_addr;
    wr->is_executed = true;
    if (wr->wr.opcode == IBV_WR_RDMA_READ) {
        for (int row = 0; row < ROW_COUNT; row++)
            if (endpoint->row_states[row] == 1 + port)
                endpoint->row_states[row] = ROW_STATE_VISIBLE;
    } else if (wr->wr.send_flags & IBV_SEND_INLINE) {
        memcpy((void *)address, &wr->inline_data, sizeof wr->inline_data);
    } else if (wr->sge.length) {
        endpoint->port_bytes[port] += wr->sge.length;
        peer->row_states[address / ROW_BYTES] =
            peer->poller.stripe_options.needs_flush ? 1 + port : ROW_STATE_VISIBLE;
    }
}

static void push_completion(struct endpoint *endpoint, int qp_index, struct ibv_wc completion) {
    struct mock_cq *cq = &endpoint->cqs[qp_index % PORT_COUNT];
    CHECK(cq->count < CQ_DEPTH);
    cq->completions[cq->count++] = completion;
}

/* Executes a random work request, and completes those that are then in order. */
static void progress_qp(struct endpoint *endpoint, int qp_index) {
    struct mock_qp *qp = &endpoint->mock_qps[qp_index];
    if (!qp->wr_count) return;
    int index = generate_random_index(qp->wr_count);
    while (qp->wrs[index].is_executed) index = (index + 1) % qp->wr_count;
    execute_wr(endpoint, qp_index % PORT_COUNT, &qp->wrs[index]);
    while (qp->wr_count && qp->wrs->is_executed) {
        const struct ibv_send_wr *wr = &qp->wrs->wr;
        if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
            CHECK(get_peer(endpoint)->mock_qps[qp_index].posted_recv_count-- > 0);
            push_completion(get_peer(endpoint), qp_index,
                            (struct ibv_wc){.wr_id = (uint64_t)qp_index << 32,
                                            .opcode = IBV_WC_RECV_RDMA_WITH_IMM,
                                            .imm_data = wr->imm_data});
        }
        if (wr->send_flags & IBV_SEND_SIGNALED)
            push_completion(endpoint, qp_index, (struct ibv_wc){.wr_id = wr->wr_id});
        memmove(qp->wrs, qp->wrs + 1, --qp->wr_count * sizeof *qp->wrs);
    }
}

/* Handles one completion, and checks that neither the signal nor the put count is early. */
static void poll_port(struct endpoint *endpoint, int port) {
    struct mock_cq *cq = &endpoint->cqs[port];
    if (!cq->count) return;
    struct ibv_wc completion = cq->completions[0];
    memmove(cq->completions, cq->completions + 1, --cq->count * sizeof completion);
    uint64_t row = endpoint->conn.verbs.base.completed_put_count;
    CHECK_OK(
        handle_stripe_completion(&endpoint->conn, get_completion_qp_id(&completion), &completion));
    for (; row < endpoint->conn.verbs.base.completed_put_count; row++)
        CHECK(get_peer(endpoint)->row_states[row]);
    CHECK(endpoint->signal >= endpoint->checked_signal);
    for (; endpoint->checked_signal < endpoint->signal; endpoint->checked_signal++)
        CHECK(endpoint->row_states[endpoint->checked_signal] == ROW_STATE_VISIBLE);
}

/* Each put is a row. A signal is the number of rows up to its own. */
static void post_rows(struct endpoint *endpoint, int row_count, int rows_per_signal) {
    struct net_put puts[STRIPE_SEND_DEPTH];
    int put_count = MIN(row_count, ROW_COUNT - (int)endpoint->posted_row_count), posted_count = 0;
    for (int i = 0; i < put_count; i++) {
        uint64_t row = endpoint->posted_row_count + i;
        bool has_signal = row + 1 == ROW_COUNT || !generate_random_index(rows_per_signal);
        puts[i] = (struct net_put){.bytes = ROW_BYTES,
                                   .region = &data_region.base,
                                   .window = &data_window,
                                   .offset = row * ROW_BYTES,
                                   .signal = has_signal ? NET_SIGNAL_STORE : NET_SIGNAL_NONE,
                                   .signal_window = &get_peer(endpoint)->signal_window,
                                   .signal_value = row + 1};
    }
    CHECK_OK(post_striped_puts(&endpoint->conn, puts, put_count, &posted_count));
    endpoint->posted_row_count += posted_count;
}

static bool has_sent_all_rows(const struct endpoint *endpoint) {
    return endpoint->conn.verbs.base.completed_put_count == ROW_COUNT &&
           get_peer(endpoint)->signal == ROW_COUNT;
}

/* One queue pair or completion queue at a time is stalled, for long enough to fill the window. */
static void exchange_rows(int rows_per_signal) {
    enum { MAX_STEP_COUNT = 3000000, STALL_STEP_COUNT = 9000, QUEUE_COUNT = QP_COUNT + PORT_COUNT };
    int stalled_queue = 0;
    for (int step = 0; !has_sent_all_rows(endpoints) || !has_sent_all_rows(endpoints + 1); step++) {
        CHECK(step < MAX_STEP_COUNT);
        if (step % STALL_STEP_COUNT == 0) stalled_queue = generate_random_index(QUEUE_COUNT);
        struct endpoint *endpoint = &endpoints[generate_random_index(2)];
        int queue = generate_random_index(QUEUE_COUNT);
        if (!generate_random_index(8))
            post_rows(endpoint, 1 + generate_random_index(MIN(8 * rows_per_signal, 64)),
                      rows_per_signal);
        if (queue == stalled_queue) continue;
        if (queue < QP_COUNT)
            progress_qp(endpoint, queue);
        else
            poll_port(endpoint, queue - QP_COUNT);
    }
}

Test(stripe_protocol, signal_follows_its_data_when_writes_are_reordered) {
    for (int variant = 0; variant < 4; variant++)
        for (int rows_per_signal = 1; rows_per_signal <= 64; rows_per_signal *= 4) {
            open_endpoints(variant & 1, variant & 2);
            exchange_rows(rows_per_signal);
        }
}

static void drain_fabric(void) {
    for (int round = 0; round < 4; round++)
        for (struct endpoint *endpoint = endpoints; endpoint < endpoints + 2; endpoint++)
            for (int i = 0; i < QP_COUNT; i++) {
                progress_qp(endpoint, i);
                poll_port(endpoint, i % PORT_COUNT);
            }
}

Test(stripe_protocol, ports_are_balanced_when_every_put_finds_the_connection_idle) {
    open_endpoints(false, false);
    for (int row = 0; row < 50 * LANE_COUNT; row++) {
        post_rows(endpoints, 1, 1);
        drain_fabric();
    }
    cr_assert(endpoints->port_bytes[0] && endpoints->port_bytes[0] == endpoints->port_bytes[1]);
}

/* Immediate data after a plain write would wait for a round trip. */
Test(stripe_protocol, small_put_needs_one_crossing_and_no_plain_write_under_adaptive_routing) {
    open_endpoints(true, false);
    post_rows(endpoints, 1, 1);
    const struct mock_qp *qp = endpoints->mock_qps;
    cr_assert_eq(qp->wr_count, 2);
    for (int i = 0; i < 2; i++) cr_assert_eq(qp->wrs[i].wr.opcode, IBV_WR_RDMA_WRITE_WITH_IMM);
    for (int i = 0; i < 2; i++) progress_qp(endpoints, 0);
    for (int i = 0; i < 2; i++) poll_port(endpoints + 1, 0);
    cr_assert_eq(endpoints[1].signal, 1);
}

Test(stripe_protocol, data_that_arrived_before_a_failure_is_signaled) {
    open_endpoints(false, true);
    post_rows(endpoints, 1, 1);
    for (int i = 0; i < 2; i++) progress_qp(endpoints, 0);
    endpoints[1].conn.verbs.base.fatal_error = ferryRemoteError;
    drain_fabric();
    cr_assert_eq(endpoints[1].signal, 1);
}

Test(stripe_protocol, invalid_sequence_numbers_and_signal_addresses_are_errors) {
    open_endpoints(false, false);
    struct striped_connection *conn = &endpoints->conn;
    uint32_t next = conn->receiver.retired_count & STRIPE_COUNT_MASK;
    cr_assert_eq(handle_stripe_arrival(conn, 0, next - 1), ferryRemoteError);
    cr_assert_eq(handle_stripe_arrival(conn, 0, next + STRIPE_WINDOW), ferryRemoteError);
    CHECK_OK(handle_stripe_arrival(conn, 0, next | STRIPE_HAS_SIGNAL));
    cr_assert_eq(handle_stripe_arrival(conn, 0, next), ferryRemoteError);
    endpoints->control.records[next % STRIPE_WINDOW] =
        (struct signal_record){(uintptr_t)&endpoints->checked_signal, 1};
    cr_assert_eq(progress_stripe_receiver(conn), ferryRemoteError);
    cr_assert_eq(endpoints->checked_signal, 0);
}

Test(stripe_protocol, default_queue_pairs_hold_twice_the_bandwidth_delay_product) {
    for (int port_count = 1; port_count <= NET_MEMBERS_MAX; port_count++)
        for (int peer_count = 1; peer_count < FERRY_MAX_RANKS; peer_count++) {
            int64_t qps_per_port = compute_stripe_qps_per_port(port_count, peer_count);
            cr_assert(qps_per_port >= 2 && qps_per_port <= 16);
            cr_assert_geq(qps_per_port * port_count * peer_count * NET_STRIPE_BYTES, 2000000);
        }
}

/* Chunks fill at least half of their slots. */
Test(stripe_protocol, default_rings_hold_twice_the_bandwidth_delay_product) {
    static struct topology topology;
    for (int node_count = 2; node_count <= FERRY_MAX_RANKS; node_count += 1 + node_count / 4) {
        struct region_layout layout;
        build_uniform_topology(&topology, node_count, 1);
        CHECK_OK(compute_region_layout(&(ferryConfig_t){}, &topology, 0, &layout));
        cr_assert_geq((node_count - 1ll) << (layout.net.unsplit.ring_bytes_log2 - 1),
                      2 * NET_BYTES_IN_FLIGHT, "node_count=%d", node_count);
    }
}
#endif
