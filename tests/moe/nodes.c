/* Tests specific to groups of several nodes. The other suites also run internode (fixture.h). */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cases.h"

static int get_node_count(const struct rank *rank) {
    int node_count = 1;
    for (int peer = 0; peer < rank->rank_count; peer++)
        node_count = MAX(node_count, rank->rank_nodes[peer] + 1);
    return node_count;
}

static void expect_nodes(const struct rank *rank, const uint16_t *rank_nodes) {
    for (int peer = 0; peer < rank->rank_count; peer++) {
        int node = -1;
        ferryLink_t link;
        CHECK_SUCCESS(ferryGroupGetNode(rank->group, peer, &node));
        CHECK_SUCCESS(ferryGroupGetLink(rank->group, peer, &link));
        EXPECT(node == rank_nodes[peer]);
        EXPECT((link == ferryLinkNetwork) == (node != rank_nodes[rank->id]));
    }
    EXPECT(get_group_info(rank).node == rank_nodes[rank->id]);
}

/* With the smallest rings every ring wraps around, and most token metadata is sent again. */
static void test_internode_smoke(struct rank *rank) {
    choose_soft_roce_port(rank);
    create_test_group(rank, (ferryConfig_t){.sms = 1});
    expect_nodes(rank, rank->rank_nodes);
    EXPECT(get_group_info(rank).nodes == get_node_count(rank));
    rank_destroy_group(rank);

    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.calls_count = workload.sum_weights = workload.bias[0] = workload.has_duplicates =
        workload.has_uneven_tokens = true;
    workload.expert_count = 240;
    workload.topk = 8;
    workload.token_count = 90;
    add_workload_variants(&workloads, workload);

    add_backward_and_quantized_workloads(&workloads, get_default_workload());
    run_unsplit_and_split(rank, workloads, 3);
}

static const struct test_case topologies[] = {
    TEST_CASE(test_internode_smoke, 2, .ranks_per_node = 1),
    TEST_CASE(test_internode_smoke, 8, .ranks_per_node = 4),
    TEST_CASE(test_internode_smoke, 8, .ranks_per_node = 2),
    TEST_CASE(test_internode_smoke, 8, .nodes = "aaabbbbb"),
    TEST_CASE(test_internode_smoke, 7, .nodes = "abbcbbb"),
    TEST_CASE(test_internode_smoke, 4, .ranks_per_node = 2, .backend_mask = BACKEND_host),
    TEST_CASE(test_internode_smoke, 3, .ranks_per_node = 3, .backend_mask = BACKEND_host),
};

RUN_ON(host, topologies)
RUN_ON(cuda, topologies)
RUN_ON(vector, topologies)

/* Rings of the default size wrap around several times. */
static void test_long_batches(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.token_count = 1500;
    workload.hidden = 3584;
    workload.routing = ROUTING_SKEWED;
    add_workload(&workloads, workload);
    workload.memory = MEMORY_USER;
    add_workload(&workloads, apply_layout(workload, 1));
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_slow_rank_loses_no_data(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){.mailboxBytes = (size_t)16 * KIB});
    struct workload workload = get_default_workload();
    workload.token_count = 400;
    for (int slow_rank = 0; slow_rank < rank->rank_count; slow_rank++, workload.seed++) {
        workload.memory = slow_rank % 3;
        struct batch *batch = begin_batch(rank, apply_layout(workload, slow_rank));
        if (rank->id == slow_rank) delay_stream(rank, 20);
        CHECK_SUCCESS(batch_dispatch(batch));
        if (rank->id == slow_rank) delay_stream(rank, 20);
        CHECK_SUCCESS(batch_combine(batch));
        end_batch(batch, ALL_ARRAYS);
    }
    rank_destroy_group(rank);
}

/* The last rank's capacity is one row too small, while the other nodes receive rows. */
static void test_overflow_on_one_node(struct rank *rank) {
    ferryConfig_t config = {.mailboxBytes = (size_t)16 * KIB};
    struct workload workload = get_default_workload();
    workload_configure_split(&workload, 1, &config);
    create_test_group(rank, config);
    for (int i = 0; i < 2 * LAYOUT_COUNT; i++) {
        struct plan last_rank_plan;
        workload = apply_layout(get_default_workload(), i);
        plan_create(&last_rank_plan, &workload, rank->rank_count - 1, rank->rank_count,
                    rank->rank_nodes);
        char message[64];
        snprintf(message, sizeof message, "rank %d needs a route.capacity of %d ",
                 last_rank_plan.rank, (int)last_rank_plan.min_capacity);
        workload.capacity = rank->id == last_rank_plan.rank ? last_rank_plan.min_capacity - 1 : 0;
        plan_destroy(&last_rank_plan);

        struct batch *batch = begin_batch(rank, workload);
        ferryBatch_t sent = 0;
        if (i >= LAYOUT_COUNT) CHECK_SUCCESS(send_dispatch(batch, &sent));
        EXPECT_ERROR(
            wait_for_result(rank, sent ? finish_split_call(rank, sent) : batch_dispatch(batch)),
            ferryOverflow, message);
        EXPECT_ERROR(wait_for_result(rank, batch_combine(batch)), ferryOverflow, message);
        plan_expect_failure(&batch->reference.plan);
        bool is_on_other_node =
            rank->rank_nodes[rank->id] != rank->rank_nodes[rank->rank_count - 1];
        for (int id = RECV_ROWS; is_on_other_node && id <= RECV_SOURCES; id++)
            batch->buffers[id].array.write_expected = nullptr;
        end_batch(batch, DISPATCH_OUTPUTS);
        run_round_trip(rank, apply_layout(get_default_workload(), i));
    }
    rank_destroy_group(rank);
}

static void test_token_is_sent_once_per_node(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct workload workload = apply_layout(get_default_workload(), 1);
    workload.hidden = 4096;
    workload.topk = 8;
    struct batch *batch = begin_batch(rank, workload);
    const struct plan *plan = &batch->reference.plan;
    uint64_t row_bytes = workload_get_payload_bytes(&workload), totals[3] = {},
             gathered[rank->rank_count][3];
    run_calls(batch, false);
    synchronize_ranks(rank);
    int64_t rows[FERRY_MAX_RANKS] = {};
    for (int peer = 0; peer < rank->rank_count; peer++) {
        ferryCounters_t counters = rank_get_counters(rank, peer);
        uint64_t rank_token_count = plan->sent_per_rank[peer] + plan->received_per_rank[peer];
        EXPECT(counters.sentBytes == rank_token_count * row_bytes &&
               counters.receivedBytes == rank_token_count * row_bytes);
        rows[rank->rank_nodes[peer]] += counters.networkRows;
        totals[0] += counters.networkRows;
        totals[1] += counters.networkBytes;
    }
    for (int node = 0; node < plan->node_count; node++)
        EXPECT(rows[node] == (node == rank->rank_nodes[rank->id] ? 0 : plan->sent_per_node[node]));
    /* The proxies sent those rows in both directions, with at most 5% overhead. */
    rank_allgather(rank, totals, gathered, sizeof totals);
    for (int peer = 0; peer < rank->rank_count; peer++)
        if (peer != rank->id) totals[0] += gathered[peer][0], totals[1] += gathered[peer][1];
    EXPECT(totals[1] >= 2 * totals[0] * row_bytes && totals[1] <= 2.1 * totals[0] * row_bytes);
    end_batch(batch, ALL_ARRAYS);
    rank_destroy_group(rank);
}

/* Wait times have no upper bound, since any rank can be descheduled. */
static void test_counters_identify_slow_rank(struct rank *rank) {
    enum { SLOW_RANK = 1, DELAY_MS = 300 };
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, get_default_workload());
    uint64_t before = rank_get_counters(rank, SLOW_RANK).waitedNs;
    rank_barrier(rank);
    if (rank->id == SLOW_RANK) delay_stream(rank, DELAY_MS);
    run_calls(batch, false);
    end_batch(batch, ALL_ARRAYS);
    uint64_t waited_ns = rank_get_counters(rank, SLOW_RANK).waitedNs - before,
             gathered[rank->rank_count], max_waited_ns = 0;
    rank_allgather(rank, &waited_ns, gathered, sizeof waited_ns);
    for (int peer = 0; peer < rank->rank_count; peer++)
        max_waited_ns = MAX(max_waited_ns, peer == SLOW_RANK ? 0 : gathered[peer]);
    EXPECT(max_waited_ns > DELAY_MS * 1000000ull / 10);
    rank_destroy_group(rank);
}

/* The peers of a rank that destroys its group still receive all its pending data. */
static void test_destroy_right_after_combine(struct rank *rank) {
    struct workload workload = get_default_workload();
    workload.memory = MEMORY_USER;
    workload.hidden = 7168;
    for (int round = 0; round < 4; round++, workload.seed++) {
        create_test_group(rank, (ferryConfig_t){});
        struct batch *batch = begin_batch(rank, workload);
        CHECK_SUCCESS(batch_dispatch(batch));
        if (rank->id == round) delay_stream(rank, 30);
        CHECK_SUCCESS(batch_combine(batch));
        CHECK_SUCCESS(ferryGroupDestroy(rank->group));
        batch_check(batch, ALL_ARRAYS);
        batch_destroy(batch);
    }
}

static void test_peer_destroyed_its_group(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    synchronize_ranks(rank);
    if (rank->id == 1) CHECK_SUCCESS(ferryGroupDestroy(rank->group));
    rank_barrier(rank);
    if (rank->id != 1)
        EXPECT_ERROR(wait_for_result(rank, ferryBarrier(rank->group, 1, nullptr, rank->stream)),
                     ferryRemoteError, "lost its link to rank 1");
    rank_barrier(rank);
    if (rank->id != 1) CHECK_SUCCESS(ferryGroupDestroy(rank->group));
}

static void test_memory_matches_query(struct rank *rank) {
    ferryConfig_t config = {.size = sizeof config, .arenaBytes = MIB};
    struct workload workload = get_default_workload();
    workload_configure_split(&workload, 2, &config);
    size_t bytes = 0;
    CHECK_SUCCESS(ferryGroupGetBytesOnNodes(&config, get_node_count(rank),
                                            rank->rank_count / get_node_count(rank), &bytes));
    create_test_group(rank, config);
    EXPECT(get_group_info(rank).memoryBytes == bytes);
    rank_destroy_group(rank);
}

static const struct test_case nodes[] = {
    TEST_CASE(test_long_batches, 4, .ranks_per_node = 2),
    TEST_CASE(test_slow_rank_loses_no_data, 5, .nodes = "aabbc"),
    TEST_CASE(test_overflow_on_one_node, 5, .nodes = "abcbb"),
    TEST_CASE(test_token_is_sent_once_per_node, 6, .nodes = "aabbbc"),
    TEST_CASE(test_counters_identify_slow_rank, 4, .ranks_per_node = 2),
    TEST_CASE(test_counters_identify_slow_rank, 2),
    TEST_CASE(test_destroy_right_after_combine, 4, .nodes = "abbc", .backend_mask = HOST_BACKENDS),
    TEST_CASE(test_peer_destroyed_its_group, 3, .nodes = "aba"),
    TEST_CASE(test_memory_matches_query, 6, .ranks_per_node = 2),
};

RUN_ON(host, nodes)
RUN_ON(cuda, nodes)

static void expect_named_nodes(struct rank *rank, const char *node_id, const uint16_t *rank_nodes) {
    create_test_group(rank, (ferryConfig_t){.nodeId = node_id});
    expect_nodes(rank, rank_nodes);
    run_round_trip(rank, get_default_workload());
    rank_destroy_group(rank);
}

/* Each source of the node ID overrides the previous ones. Ranks are processes, so each has its own
 * environment. */
static void test_node_id_precedence(struct rank *rank) {
    unsetenv("FERRY_NODE_ID");
    unsetenv("NCCL_HOSTID");
    expect_named_nodes(rank, nullptr, (uint16_t[]){0, 0, 0, 0});
    setenv("NCCL_HOSTID", (const char *[]){"d", "c", "b", "a"}[rank->id], 1);
    expect_named_nodes(rank, nullptr, (uint16_t[]){0, 1, 2, 3});
    setenv("FERRY_NODE_ID", rank->id % 2 ? "odd" : "even", 1);
    expect_named_nodes(rank, "", (uint16_t[]){0, 1, 0, 1});
    expect_named_nodes(rank, rank->id ? "the rest" : "the first", (uint16_t[]){0, 1, 1, 1});
}

static void test_transport_missing_on_one_rank(struct rank *rank) {
    if (rank->id == 1) setenv("NCCL_SOCKET_IFNAME", "nonesuch", 1);
    EXPECT(rank_create_group(rank, (ferryConfig_t){}) != ferrySuccess);
    EXPECT(strstr(ferryGetLastError(), "NCCL_SOCKET_IFNAME"));
}

static const struct test_case identity[] = {
    TEST_CASE(test_node_id_precedence, 4),
    TEST_CASE(test_transport_missing_on_one_rank, 3, .nodes = "abb"),
};

RUN_ON(shm, identity)

static void test_small_rows(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.token_count = rank->rank_count > 200 ? 2 : 12;
    workload.hidden = 64;
    workload.topk = 8;
    workload.expert_count = rank->rank_count == 24 ? 240 : 2 * rank->rank_count + 3;
    workload.calls_count = workload.sum_weights = true;
    add_workload(&workloads, workload);
    workload.memory = MEMORY_USER;
    add_workload(&workloads, apply_layout(workload, 1));
    ferryConfig_t config = {.timeoutMs = 200000};
    /* The VM has little memory, and registration commits a connection's whole buffer. */
    if (choose_soft_roce_port(rank)) config.mailboxBytes = (size_t)16 * KIB;
    run_workloads(rank, config, &workloads);
}

#define NODES_OF_8(count) TEST_CASE(test_small_rows, 8 * (count), .ranks_per_node = 8)
static const struct test_case many_nodes[] = {
    NODES_OF_8(2),  NODES_OF_8(3),
    NODES_OF_8(4),  NODES_OF_8(8),
    NODES_OF_8(16), NODES_OF_8(18),
    NODES_OF_8(20), TEST_CASE(test_small_rows, FERRY_MAX_NODE_RANKS + 6), /* exceeds one node */
};

static const struct test_case most_ranks[] = {
    TEST_CASE(test_small_rows, FERRY_MAX_RANKS, .ranks_per_node = 64)};

/* Ranks are processes, since one process would exceed the descriptor limit. */
Test(shm, many_nodes) {
    assert_suite_passes(SUITE(shm, many_nodes));
}

Test(shm, most_ranks) {
#ifdef __SANITIZE_ADDRESS__
    skip_test("FERRY_MAX_RANKS processes with AddressSanitizer need too much memory");
#endif
    assert_suite_passes(SUITE(shm, most_ranks));
}

Test(verbs, smoke) {
    static const struct test_case smoke_tests[] = {
        TEST_CASE(test_internode_smoke, 4, .ranks_per_node = 2),
        TEST_CASE(test_internode_smoke, 4, .nodes = "abcb")};
    skip_unless_on_soft_roce();
    assert_suite_passes(SUITE(shm, smoke_tests));
}

Test(verbs, many_ranks) {
    static const struct test_case four_nodes[] = {NODES_OF_8(4)};
    skip_unless_on_soft_roce();
    assert_suite_passes(SUITE(shm, four_nodes));
}

/* NCCL fails if it cannot use the network that is named. */
Test(nccl, plugin_loaded) {
    static const struct test_case smoke_tests[] = {
        TEST_CASE(test_internode_smoke, 4, .ranks_per_node = 2, .bootstrap = BOOTSTRAP_NCCL)};
    setenv("NCCL_NET_PLUGIN", "ferry", 1);
    setenv("NCCL_NET", "ferry", 1);
    assert_suite_passes(SUITE(nccl, smoke_tests));
}
