/* Split calls: a send launch followed by ferryFinish. */
#include "cases.h"
#include "kernels.h"

enum { DEPTH = 3, MAX_SPLIT_TOKENS = 128 };

static void create_split_group(struct rank *rank) {
    ferryConfig_t config = {};
    struct workload largest = get_default_workload();
    largest.token_count = MAX_SPLIT_TOKENS;
    workload_configure_split(&largest, DEPTH, &config);
    create_test_group(rank, config);
}

static void test_split_shapes(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.topk = 8;
    workload.token_count = 1;
    add_workload_variants(&workloads, workload);
    workload.token_count = MAX_SPLIT_TOKENS;
    workload.routing = ROUTING_ONE_RANK; /* fills that rank's slots completely */
    add_workload_variants(&workloads, workload);
    workload.weighting = ferryGivenWeights;
    workload.sum_weights = true;
    add_workload_variants(&workloads, workload);
    workload.routing = ROUTING_UNIFORM;
    workload.token_count = 20;
    workload.hidden = 7168;
    workload.has_uneven_tokens = workload.has_duplicates = workload.bias[1] =
        workload.column_major_scales = true;
    workload.quantize = ferryQuantizeFp8;
    add_workload_variants(&workloads, workload);
    run_workloads(rank, (ferryConfig_t){.splitDepth = 1}, &workloads);
}

typedef ferryResult_t send_function(struct batch *batch, ferryBatch_t *sent);

static const struct {
    send_function *send;
    int outputs;
} operations[] = {{send_dispatch, DISPATCH_OUTPUTS}, {send_combine, COMBINE_OUTPUTS}};

static void finish_in_order(struct rank *rank, const int order[DEPTH], uint64_t seed) {
    struct batch *batches[DEPTH];
    ferryBatch_t sent[DEPTH];
    struct workload workload = get_default_workload();
    for (int i = 0; i < DEPTH; i++) {
        workload.seed = DEPTH * seed + i;
        workload.memory = (seed + i) % 3;
        batches[i] = begin_batch(rank, apply_layout(workload, seed + i));
    }
    for (int op = 0; op < ARRAY_SIZE(operations); op++) {
        for (int i = 0; i < DEPTH; i++) CHECK_SUCCESS(operations[op].send(batches[i], &sent[i]));
        CHECK_SUCCESS(finish_split_call(rank, sent[order[0]]));
        synchronize_ranks(rank);
        for (int i = 0; i <= order[0]; i++) batch_check(batches[i], operations[op].outputs);
        rank_barrier(rank);
        for (int i = 1; i < DEPTH; i++) CHECK_SUCCESS(finish_split_call(rank, sent[order[i]]));
    }
    for (int i = 0; i < DEPTH; i++) end_batch(batches[i], ALL_ARRAYS);
}

static void test_finish_in_every_order(struct rank *rank) {
    static const int orders[][DEPTH] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2},
                                        {1, 2, 0}, {2, 0, 1}, {2, 1, 0}};
    create_split_group(rank);
    for (int i = 0; i < ARRAY_SIZE(orders); i++)
        finish_in_order(rank, orders[i], get_test_seed() + i);
    rank_destroy_group(rank);
}

/* Keeps DEPTH calls in flight while slots and sequence numbers are reused, with skewed ranks. */
static void test_sliding_window(struct rank *rank) {
    enum { BATCH_COUNT = 40 };
    create_split_group(rank);
    struct batch *batches[BATCH_COUNT];
    ferryBatch_t sent[BATCH_COUNT];
    struct workload workload = get_default_workload();
    workload.token_count = 9;
    workload.outputs = OUTPUTS_TYPICAL;
    for (int i = 0; i < BATCH_COUNT; i++, workload.seed++)
        batches[i] = begin_batch(rank, apply_layout(workload, i));
    for (int op = 0; op < ARRAY_SIZE(operations); op++) {
        for (int i = 0; i < BATCH_COUNT; i++) {
            if (i % 11 == rank->id) delay_stream(rank, 1);
            if (i >= DEPTH) CHECK_SUCCESS(finish_split_call(rank, sent[i - DEPTH]));
            CHECK_SUCCESS(operations[op].send(batches[i], &sent[i]));
        }
        CHECK_SUCCESS(finish_split_call(rank, sent[BATCH_COUNT - 1]));
    }
    for (int i = 0; i < BATCH_COUNT; i++) end_batch(batches[i], DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
    rank_destroy_group(rank);
}

/* With several nodes, a combine's send launch waits for the ranks of its own node. */
static int get_send_step(const struct rank *rank, int op) {
    bool by_node = operations[op].send == send_combine && get_group_info(rank).nodes > 1;
    return by_node ? rank->rank_nodes[rank->id] : rank->id;
}

static void test_send_does_not_wait_for_peers(struct rank *rank) {
    create_split_group(rank);
    struct batch *batch = begin_batch(rank, apply_layout(get_default_workload(), 1));
    for (int op = 0; op < ARRAY_SIZE(operations); op++) {
        ferryBatch_t sent = 0;
        for (int step = 0; step < rank->rank_count; step++) {
            if (step == get_send_step(rank, op))
                CHECK_SUCCESS(wait_for_result(rank, operations[op].send(batch, &sent)));
            rank_barrier(rank);
        }
        CHECK_SUCCESS(finish_split_call(rank, sent));
    }
    end_batch(batch, ALL_ARRAYS);
    rank_destroy_group(rank);
}

static void test_unsplit_calls_between_send_and_finish(struct rank *rank) {
    create_split_group(rank);
    struct batch *batch = begin_batch(rank, apply_layout(get_default_workload(), 3));
    struct workload other = get_default_workload();
    other.memory = MEMORY_USER;
    for (int op = 0; op < ARRAY_SIZE(operations); op++) {
        ferryBatch_t sent;
        CHECK_SUCCESS(operations[op].send(batch, &sent));
        synchronize_ranks(rank);
        other.seed++;
        run_round_trip(rank, other);
        rank_barrier(rank);
        CHECK_SUCCESS(finish_split_call(rank, sent));
    }
    end_batch(batch, ALL_ARRAYS);
    rank_destroy_group(rank);
}

static void test_given_weights_do_not_modify_route(struct rank *rank) {
    create_split_group(rank);
    struct workload workload = apply_layout(get_default_workload(), 1);
    struct batch *later = begin_batch(rank, workload);
    workload.weighting = ferryGivenWeights;
    struct batch *batch = begin_batch(rank, workload);
    run_calls(batch, true);
    later->route = batch->route;
    CHECK_SUCCESS(batch_combine(later));
    end_batch(later, COMBINE_OUTPUTS);
    end_batch(batch, ALL_ARRAYS);
    rank_destroy_group(rank);
}

/* Overwrites every input of a send launch before its finish. */
static void test_inputs_are_free_after_send(struct rank *rank) {
    create_split_group(rank);
    struct workload workload = get_default_workload();
    for (int i = 0; i < 3 * LAYOUT_COUNT; i++, workload.seed++) {
        workload.memory = i % 3;
        workload.weighting = i < LAYOUT_COUNT ? ferryRouteWeights : ferryGivenWeights;
        workload.bias[0] = workload.sum_weights = i >= LAYOUT_COUNT;
        workload.bias[1] = i % 3;
        struct batch *batch = begin_batch(rank, apply_layout(workload, i));
        for (int op = 0; op < ARRAY_SIZE(operations); op++) {
            ferryBatch_t sent;
            CHECK_SUCCESS(operations[op].send(batch, &sent));
            for (int id = op ? EXPERT_ROWS : INDICES; id <= (op ? BIAS_1 : GLOBAL_SCALE); id++)
                copy_after_delay(rank, &batch->buffers[id], nullptr, 0, rank->stream);
            CHECK_SUCCESS(finish_split_call(rank, sent));
        }
        end_batch(batch, DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
    }
    rank_destroy_group(rank);
}

/* Each batch has the maximum token count, all for one rank. One more token is rejected. */
static void test_fewer_tokens_allow_larger_rows(struct rank *rank) {
    create_test_group(
        rank, (ferryConfig_t){
                  .splitDepth = 1, .splitTokens = 300, .splitTopk = 2, .splitRowBytes = 1024});
    static const struct {
        int topk, hidden;
    } shapes[] = {{2, 7168}, {32, 1024}, {9, 2880}};
    for (int i = 0; i < 2 * ARRAY_SIZE(shapes); i++) {
        struct workload workload = get_default_workload();
        workload.topk = shapes[i / 2].topk;
        workload.hidden = shapes[i / 2].hidden;
        workload.routing = ROUTING_ONE_RANK;
        workload.memory = MEMORY_USER;
        workload.weighting = ferryGivenWeights;
        workload.bias[0] = workload.bias[1] = workload.sum_weights = true;
        CHECK_SUCCESS(ferryGroupGetSplitTokens(rank->group, workload.topk, 2 * workload.hidden,
                                               &workload.token_count));
        EXPECT(workload.token_count > 0 &&
               rank_sum(rank, workload.token_count) == rank->rank_count * workload.token_count);
        struct batch *batch = begin_batch(rank, apply_layout(workload, i % 2));
        run_calls(batch, true);
        end_batch(batch, ALL_ARRAYS);

        workload.token_count++;
        batch = begin_batch(rank, apply_layout(workload, i % 2));
        EXPECT_ERROR(send_dispatch(batch, &(ferryBatch_t){}), ferryInvalidArgument, "at most");
        end_batch(batch, INPUTS);
    }
    rank_destroy_group(rank);
}

static void test_split_config_limits(struct rank *rank) {
    create_split_group(rank);
    struct workload workloads[] = {get_default_workload(), get_default_workload(),
                                   get_default_workload()};
    const char *limits[] = {"splitTokens", "splitTopk", "splitRowBytes"};
    workloads[0].token_count = MAX_SPLIT_TOKENS + 1;
    workloads[1].token_count = workloads[2].token_count = MAX_SPLIT_TOKENS;
    workloads[1].topk = FERRY_MAX_TOPK;
    workloads[2].hidden *= 2;
    ferryBatch_t sent;
    for (int i = 0; i < ARRAY_SIZE(workloads); i++) {
        struct batch *batch = begin_batch(rank, workloads[i]);
        EXPECT_ERROR(send_dispatch(batch, &sent), ferryInvalidArgument, limits[i]);
        end_batch(batch, INPUTS);
    }

    struct batch *batches[DEPTH + 1];
    for (int i = 0; i <= DEPTH; i++) batches[i] = begin_batch(rank, get_default_workload());
    for (int i = 0; i < DEPTH; i++) CHECK_SUCCESS(send_dispatch(batches[i], &sent));
    EXPECT_ERROR(send_dispatch(batches[DEPTH], &(ferryBatch_t){}), ferryInvalidUsage, "splitDepth");
    EXPECT_ERROR(finish_split_call(rank, sent + 1000), ferryInvalidArgument, "batch");
    CHECK_SUCCESS(finish_split_call(rank, sent));
    run_calls(batches[DEPTH], true);
    for (int i = 0; i <= DEPTH; i++) end_batch(batches[i], DISPATCH_OUTPUTS);
    rank_destroy_group(rank);
}

static void test_no_sm_is_used_between_send_and_finish(struct rank *rank) {
    const struct device *device = rank->device;
    create_split_group(rank);
    unsigned *counters = device->allocate(2 * sizeof *counters, false);
    unsigned *host_counters = device->allocate(2 * sizeof *host_counters, true);
    struct batch *batch = begin_batch(rank, apply_layout(get_default_workload(), 3));
    for (int op = 0; op < ARRAY_SIZE(operations); op++) {
        device->fill(counters, 0, 2 * sizeof *counters, rank->stream);
        synchronize_ranks(rank);
        /* Only the ranks of step 0 have sent, so a kernel that waited to receive would still
         * run. */
        ferryBatch_t sent = 0;
        if (!get_send_step(rank, op))
            CHECK_SUCCESS(wait_for_result(rank, operations[op].send(batch, &sent)));
        rank_barrier(rank);
        if (!rank->id) {
            EXPECT(launch_grid_barrier(counters, rank->stream));
            device->copy(host_counters, counters, 2 * sizeof *host_counters, rank->stream);
            device->synchronize(rank->stream);
            EXPECT(host_counters[0] && !host_counters[1]);
        }
        rank_barrier(rank);
        if (get_send_step(rank, op)) CHECK_SUCCESS(operations[op].send(batch, &sent));
        CHECK_SUCCESS(finish_split_call(rank, sent));
        synchronize_ranks(rank);
    }
    end_batch(batch, ALL_ARRAYS);
    device->release(counters, 2 * sizeof *counters, false);
    device->release(host_counters, 2 * sizeof *host_counters, true);
    rank_destroy_group(rank);
}

/* An odd number of uncaptured batches between replays moves the graph from slot to slot. */
static void test_split_graphs(struct rank *rank) {
    create_split_group(rank);
    struct workload workload = apply_layout(get_default_workload(), 3);
    workload.token_count = 8;
    workload.capacity = (int64_t)rank->rank_count * workload.token_count;
    struct batch *batch = begin_batch(rank, workload);
    graph_t graph = capture_calls(batch, true);
    for (int i = 1; i <= 3 * DEPTH; i++) {
        replay_with_seed(graph, batch, workload.seed + i);
        struct batch *uncaptured = begin_batch(rank, get_default_workload());
        ferryBatch_t sent;
        CHECK_SUCCESS(send_dispatch(uncaptured, &sent));
        CHECK_SUCCESS(finish_split_call(rank, sent));
        end_batch(uncaptured, DISPATCH_OUTPUTS);
    }
    rank->device->graph_destroy(graph);
    end_batch(batch, ALL_ARRAYS);
    rank_destroy_group(rank);
}

static void test_capturing_only_finish_is_rejected(struct rank *rank) {
    create_split_group(rank);
    struct batch *batch = begin_batch(rank, get_default_workload());
    struct buffer marker = clone_buffer(batch, TOKENS);
    ferryBatch_t sent;
    CHECK_SUCCESS(wait_for_result(rank, send_dispatch(batch, &sent)));
    rank->device->capture_begin(rank->stream);
    copy_after_delay(rank, &marker, nullptr, 0, rank->stream);
    EXPECT_ERROR(finish_split_call(rank, sent), ferryInvalidUsage, "both halves");
    rank->device->graph_destroy(rank->device->capture_end(rank->stream));
    CHECK_SUCCESS(finish_split_call(rank, sent));
    end_batch(batch, DISPATCH_OUTPUTS);
    buffer_destroy(rank, &marker);
    rank_destroy_group(rank);
}

static void test_abandoned_capture(struct rank *rank) {
    create_split_group(rank);
    struct batch *batch = begin_batch(rank, get_default_workload());
    ferryBatch_t sent;
    rank->device->capture_begin(rank->stream);
    CHECK_SUCCESS(send_dispatch(batch, &sent));
    rank->device->graph_destroy(rank->device->capture_end(rank->stream));
    EXPECT_ERROR(finish_split_call(rank, sent), ferryInvalidUsage, "both halves");
    run_calls(batch, true);
    end_batch(batch, ALL_ARRAYS);
    rank_destroy_group(rank);
}

/* The graph's finish is matched with the uncaptured send, whose rows exceed its output. */
static void test_replay_between_send_and_finish(struct rank *rank) {
    struct workload workload = get_default_workload();
    ferryConfig_t config = {.faultTolerant = true};
    workload_configure_split(&workload, DEPTH, &config);
    create_test_group(rank, config);
    struct batch *uncaptured = begin_batch(rank, workload);
    workload.token_count = 2;
    struct batch *captured = begin_batch(rank, workload);
    graph_t graph = capture_calls(captured, true);
    CHECK_SUCCESS(send_dispatch(uncaptured, &(ferryBatch_t){}));
    rank->device->graph_launch(graph, rank->stream);
    EXPECT_ERROR(wait_for_result(rank, ferrySuccess), ferryInvalidUsage, "in flight");
    rank->device->graph_destroy(graph);
    batch_destroy(captured);
    batch_destroy(uncaptured);
    CHECK_SUCCESS(ferryGroupDestroy(rank->group));
}

static void test_route_weights_are_locked_during_combine(struct rank *rank) {
    create_split_group(rank);
    struct workload workload = apply_layout(get_default_workload(), 1);
    struct batch *batch = begin_batch(rank, workload);
    workload.weighting = ferryGivenWeights;
    struct batch *other = begin_batch(rank, workload);
    other->route = batch->route;
    ferryBatch_t sent;
    CHECK_SUCCESS(batch_dispatch(batch));
    CHECK_SUCCESS(send_combine(batch, &sent));
    EXPECT_ERROR(batch_combine(other), ferryInvalidUsage, "in use");
    CHECK_SUCCESS(finish_split_call(rank, sent));
    end_batch(batch, ALL_ARRAYS);
    end_batch(other, INPUTS);
    rank_destroy_group(rank);
}

static const struct test_case split[] = {
    TEST_CASE(test_split_shapes, 4),
    TEST_CASE(test_finish_in_every_order, 3),
    TEST_CASE(test_sliding_window, 3),
    TEST_CASE(test_send_does_not_wait_for_peers, 3),
    TEST_CASE(test_unsplit_calls_between_send_and_finish, 3),
    TEST_CASE(test_given_weights_do_not_modify_route, 3),
    TEST_CASE(test_route_weights_are_locked_during_combine, 2),
    TEST_CASE(test_abandoned_capture, 1, .backend_mask = GPU_BACKENDS),
    TEST_CASE(test_replay_between_send_and_finish, 1, .backend_mask = GPU_BACKENDS),
    TEST_CASE(test_inputs_are_free_after_send, 3),
    TEST_CASE(test_fewer_tokens_allow_larger_rows, 3),
    TEST_CASE(test_split_config_limits, 2),
    TEST_CASE(test_no_sm_is_used_between_send_and_finish, 4, .backend_mask = GPU_BACKENDS),
    TEST_CASE(test_split_graphs, 4, .backend_mask = GPU_BACKENDS),
    TEST_CASE(test_capturing_only_finish_is_rejected, 1, .backend_mask = GPU_BACKENDS),
};

RUN_ON(host, split)
RUN_ON(cuda, split)
RUN_ON(vector, split)
RUN_SIMPLE(host, split)
RUN_INTERNODE(host, split)
RUN_INTERNODE(cuda, split)

/* One node sends at a time, so the rings drain with no call running on any other node. */
static void test_compact_rings_wrap(struct rank *rank) {
    struct workload workload = get_default_workload();
    workload.topk = 7;
    workload.token_count = 41;
    workload.hidden = 4104;
    workload.memory = MEMORY_USER;
    workload.unused_percent = 15;
    ferryConfig_t config = {.sms = 1 + rank->id % 2};
    workload_configure_split(&workload, 1, &config);
    create_test_group(rank, config);
    for (int i = 0; i < 7; i++, workload.seed++) {
        workload.weights_only = i == 6;
        workload.routing = i < 4 ? ROUTING_ONE_RANK : ROUTING_SKEWED;
        workload.single_reduction = i >= 2;
        workload.sum_weights = i % 3 == 0;
        workload.weighting = i == 1 ? ferryRouteWeights : ferryGivenWeights;
        struct batch *batch = begin_batch(rank, apply_layout(workload, i != 2 && i != 4));
        CHECK_SUCCESS(run_dispatch(batch, true));
        synchronize_ranks(rank);
        ferryBatch_t sent = 0;
        for (int node = 0; node < batch->reference.plan.node_count; node++) {
            if (node == rank->rank_nodes[rank->id])
                CHECK_SUCCESS(wait_for_result(rank, send_combine(batch, &sent)));
            rank_barrier(rank);
        }
        CHECK_SUCCESS(finish_split_call(rank, sent));
        end_batch(batch, ALL_ARRAYS);
    }
    rank_destroy_group(rank);
}

/* Each batch fills the limits, and goes to one rank. */
static void test_padding_of_every_format_fits(struct rank *rank) {
    static const int hidden_sizes[] = {544, 4000, 8224};
    for (int i = 0; i < ARRAY_SIZE(hidden_sizes); i++) {
        struct workload workload = get_default_workload();
        workload.hidden = hidden_sizes[i];
        workload.token_count = i ? 70 : 300;
        workload.routing = ROUTING_ONE_RANK;
        workload.memory = MEMORY_USER;
        for (workload.quantize = ferryQuantizeFp8Ue8m0; workload.quantize <= ferryQuantizeNvfp4;
             workload.quantize++) {
            create_test_group(
                rank, (ferryConfig_t){.splitDepth = 1,
                                      .splitTokens = workload.token_count,
                                      .splitTopk = workload.topk,
                                      .splitRowBytes = workload_get_payload_bytes(&workload) +
                                                       workload_get_scale_bytes(&workload)});
            struct batch *batch = begin_batch(rank, workload);
            CHECK_SUCCESS(run_dispatch(batch, true));
            end_batch(batch, DISPATCH_OUTPUTS);
            rank_destroy_group(rank);
        }
    }
}

/* From three nodes on, split buffer sets are compact (kernels/common/region.h). */
static const struct test_case compact_split[] = {
    TEST_CASE(test_compact_rings_wrap, 5, .nodes = "abacb"),
    TEST_CASE(test_padding_of_every_format_fits, 4, .nodes = "aabc"),
    TEST_CASE(test_split_shapes, 6, .nodes = "abbcbb"),
    TEST_CASE(test_finish_in_every_order, 4, .nodes = "abca"),
    TEST_CASE(test_sliding_window, 4, .nodes = "abca"),
    TEST_CASE(test_send_does_not_wait_for_peers, 4, .nodes = "abcc"),
    TEST_CASE(test_inputs_are_free_after_send, 4, .nodes = "aabc"),
    TEST_CASE(test_fewer_tokens_allow_larger_rows, 3, .nodes = "abc"),
    TEST_CASE(test_split_graphs, 4, .nodes = "abca", .backend_mask = GPU_BACKENDS),
};

RUN_ON(host, compact_split)
RUN_ON(cuda, compact_split)

/* DeepEP reserves 1.8 GiB for 128 tokens of this shape, and 14.2 GiB for 1,024. */
Test(plain, split_memory_is_below_deep_ep) {
    for (int node_count = 1; node_count <= 40; node_count++) {
        for (int token_count = 128; token_count <= 1024; token_count *= 8) {
            ferryConfig_t config = {.size = sizeof config,
                                    .splitDepth = 2,
                                    .splitTokens = token_count,
                                    .splitTopk = 8,
                                    .splitRowBytes = (size_t)2 * 7168};
            size_t bytes, max_bytes = (size_t)(token_count == 128 ? 1843 : 14540) * MIB /
                                      (node_count <= 8 ? 4 : 1);
            cr_assert_eq(ferryGroupGetBytesOnNodes(&config, node_count, 8, &bytes), ferrySuccess);
            cr_expect_lt(bytes, max_bytes, "%d tokens on %d nodes take %zu bytes", token_count,
                         node_count, bytes);
        }
    }
}
