/* In an automatic group, the call that finds a rank missing is exact without it, or is discarded.
 */
#include "layer.h"
#include "plugin/torch/ferry_torch.h"
#include "tests/support/placement.h"

enum { WORKLOAD_COUNT = 6, EXPERT_COUNT = 23 };

static struct workload make_workload(int index) {
    struct workload workload = get_default_workload();
    workload.seed += index;
    workload.token_count = index % 3 ? 21 : 2;
    workload.expert_count = EXPERT_COUNT;
    workload.capacity = (int64_t)workload.token_count * workload.topk * 6;
    workload.unused_percent = 10;
    workload.has_duplicates = true;
    workload.memory = MEMORY_USER;
    workload.clear_unused = ferryClearAll; /* a failed attempt may have written any row */
    switch (index) {
    case 0: /* as DeepEP's low-latency calls */
        workload.token_count = 9;
        workload.capacity = 54;
        workload.merges_duplicates = workload.column_major_scales = workload.skips_entries = true;
        workload.quantize = ferryQuantizeFp8;
        workload.weighting = ferryGivenWeights;
        return apply_layout(workload, 3);
    case 1:
        workload.sum_weights = workload.bias[0] = workload.sends_scale_columns = true;
        workload.scale_bytes = 8;
        return apply_layout(workload, 0);
    case 2:
        workload.has_uneven_tokens = workload.backward = workload.sum_weights = true;
        workload.alignment = 4;
        return apply_layout(workload, 1);
    case 3:
        workload.quantize = ferryQuantizeNvfp4;
        workload.global_scale = workload.single_reduction = true;
        workload.index_type = ferryInt32;
        return apply_layout(workload, 2);
    default:
        workload.combine_quantize = index == 4 ? ferryQuantizeFp8 : ferryQuantizeNone;
        workload.scale_bytes = 3;
        workload.weighting = ferryGivenWeights;
        return apply_layout(workload, 1);
    }
}

/* The order of args.forwardRows would depend on the mask. */
static struct batch *begin_batch_without_gradients(struct rank *rank, struct workload workload) {
    struct batch *batch = begin_batch(rank, workload);
    buffer_destroy(rank, &batch->buffers[WEIGHT_GRADS]);
    batch->dispatch.weightGrads = nullptr;
    rank_barrier(rank);
    return batch;
}

static struct batch *create_group_and_batch(struct rank *rank, struct workload workload,
                                            int split_depth) {
    ferryConfig_t config = {.elasticity = ferryElasticAutomatic, .mailboxBytes = (size_t)16 * KIB};
    if (is_on_gpu(rank)) config.timeoutMs = 300; /* only that detects the exit of a thread */
    if (split_depth) workload_configure_split(&workload, split_depth, &config);
    workload.is_combine_split = split_depth;
    create_test_group(rank, config);
    return begin_batch_without_gradients(rank, workload);
}

/* Returns true on the rank that has destroyed its group. */
static bool exit_rank(struct rank *rank, int exiting_rank) {
    synchronize_ranks(rank);
    if (rank->id == exiting_rank) {
        ferryGroupDestroy(rank->group);
        rank->group = nullptr;
    }
    rank_barrier(rank);
    return rank->id == exiting_rank;
}

static void expect_mask_change(struct rank *rank, ferryResult_t result, uint64_t expected_mask) {
    EXPECT_ERROR(wait_for_result(rank, result), ferryMaskChanged, "mask");
    EXPECT(read_mask(rank) == expected_mask);
    rank_query_nodes(rank);
    synchronize_ranks(rank);
}

/* They depend on the mask with which the batch was dispatched. */
static void regenerate_expert_rows(struct batch *batch) {
    batch_reseed(batch, batch->reference.plan.workload.seed);
    rank_barrier(batch->rank);
}

static void poison_inputs(struct batch *batch) {
    for (int id = INDICES; id <= PLACEMENT_TABLE; id++)
        copy_after_delay(batch->rank, &batch->buffers[id], nullptr, 0, batch->rank->stream);
}

static graph_t capture_call(struct batch *batch, ferryResult_t run_call(struct batch *, bool),
                            bool is_split) {
    struct rank *rank = batch->rank;
    enable_graphs(rank);
    rank->device->capture_begin(rank->stream);
    CHECK_SUCCESS(run_call(batch, is_split));
    return rank->device->capture_end(rank->stream);
}

/* Rank 0 exits before the call or, on one node, after its send launch. Other nodes could complete
 * the call then. */
static bool dispatch_without_first_rank(struct batch *batch, bool is_split) {
    struct rank *rank = batch->rank;
    ferryBatch_t sent = 0;
    if (is_split && (rank->id || !rank->job->rank_nodes)) {
        CHECK_SUCCESS(send_dispatch(batch, &sent));
        poison_inputs(batch);
    }
    if (exit_rank(rank, 0)) return false;
    expect_mask_change(rank, is_split ? finish_split_call(rank, sent) : batch_dispatch(batch), 1);
    check_for_current_mask(batch, DISPATCH_OUTPUTS);
    regenerate_expert_rows(batch);
    return true;
}

/* Ranks 1 and 3 each exit before a replay of the same combine. */
static void combine_without_further_ranks(struct batch *batch, graph_t graph) {
    struct rank *rank = batch->rank;
    for (int exiting_rank = 1; exiting_rank <= 3; exiting_rank += 2) {
        uint64_t expected_mask = read_mask(rank) | 1u << exiting_rank;
        batch_reset(batch, COMBINE_OUTPUTS);
        if (exit_rank(rank, exiting_rank)) return;
        rank->device->graph_launch(graph, rank->stream);
        expect_mask_change(rank, ferrySuccess, expected_mask);
        check_for_current_mask(batch, COMBINE_OUTPUTS);
    }
}

/* Every rank calls this, even one that has exited. It can then create another group. */
static void finish_test(struct batch *batch) {
    struct rank *rank = batch->rank;
    if (rank->group) CHECK_SUCCESS(wait_for_result(rank, ferrySuccess));
    wait_for_all_ranks(rank);
    batch_destroy(batch);
    rank->masked_count = 0;
    for (int peer = 0; peer < rank->rank_count; peer++)
        rank->rank_nodes[peer] = rank->job->rank_nodes ? rank->job->rank_nodes[peer] : 0;
    rank_destroy_group(rank);
}

static void run_with_exits(struct rank *rank, int workload_index, bool is_split) {
    struct batch *batch = create_group_and_batch(rank, make_workload(workload_index), is_split);
    graph_t graph = capture_call(batch, run_combine, is_split);
    if (dispatch_without_first_rank(batch, is_split)) combine_without_further_ranks(batch, graph);
    wait_for_all_ranks(rank);
    rank->device->graph_destroy(graph);
    finish_test(batch);
}

/* The emulator runs only these. */
static void test_first_workloads_are_exact(struct rank *rank) {
    for (int i = 0; i < 4; i++) run_with_exits(rank, i / 2, i % 2);
}

static void test_other_workloads_are_exact(struct rank *rank) {
    for (int i = 4; i < 2 * WORKLOAD_COUNT; i++) run_with_exits(rank, i / 2, i % 2);
}

static void test_resent_dispatch_selects_other_replicas(struct rank *rank) {
    struct placement placement;
    struct workload workload = make_workload(1);
    apply_planned_placement(&workload, rank->rank_count, 13, &placement);
    struct batch *batch = create_group_and_batch(rank, workload, 1);
    dispatch_without_first_rank(batch, true);
    finish_test(batch);
}

/* Rank 1 sends only after the change. Rank 2 has completed that launch by then, so it is discarded,
 * and with it the route of the earlier batch. */
static void test_discarded_launch_invalidates_routes(struct rank *rank) {
    struct batch *earlier = create_group_and_batch(rank, make_workload(2), 1),
                 *batch = begin_batch_without_gradients(rank, earlier->reference.plan.workload);
    CHECK_SUCCESS(batch_dispatch(earlier));
    if (!exit_rank(rank, 0)) {
        ferryBatch_t sent = 0;
        if (rank->id == 1) wait_for_mask(rank, 1);
        ferryResult_t result = send_dispatch(batch, &sent);
        poison_inputs(batch);
        ferryResult_t finish_result = wait_for_result(rank, finish_split_call(rank, sent));
        EXPECT(result == ferryMaskChanged || finish_result == ferryMaskChanged);
        rank_query_nodes(rank);
        synchronize_ranks(rank);
        check_for_current_mask(batch, DISPATCH_OUTPUTS);
        expect_mask_change(rank, batch_combine(earlier), 1);
        expect_invalidated(earlier, COMBINED);
    }
    wait_for_all_ranks(rank);
    batch_destroy(earlier);
    finish_test(batch);
}

/* The rows of that combine are no longer available, but its route still is. */
static void test_combine_in_flight_is_discarded(struct rank *rank) {
    struct batch *batch = create_group_and_batch(rank, make_workload(0), 1);
    ferryBatch_t sent = 0;
    CHECK_SUCCESS(batch_dispatch(batch));
    CHECK_SUCCESS(send_combine(batch, &sent));
    if (!exit_rank(rank, 0)) {
        expect_mask_change(rank, ferryBarrier(rank->group, true, nullptr, rank->stream), 1);
        expect_mask_change(rank, finish_split_call(rank, sent), 1);
        expect_invalidated(batch, COMBINED);
        CHECK_SUCCESS(run_combine(batch, true));
        synchronize_ranks(rank);
        check_for_current_mask(batch, COMBINE_OUTPUTS);
    }
    finish_test(batch);
}

/* The route has rows of rank 0, which nothing would write, even after a combine has repaired it. */
static void test_kept_route_dispatch_is_discarded(struct rank *rank) {
    for (int is_repaired = 0; is_repaired < 2; is_repaired++) {
        struct batch *batch = create_group_and_batch(rank, make_workload(1), 0);
        CHECK_SUCCESS(batch_dispatch(batch));
        reuse_route(batch, batch);
        if (!exit_rank(rank, 0)) {
            if (is_repaired) expect_mask_change(rank, batch_combine(batch), 1);
            expect_mask_change(rank, batch_dispatch(batch), 1);
            expect_invalidated(batch, RECV_COUNTS);
        }
        finish_test(batch);
    }
}

/* Only rank 0 has too little capacity, but the others have received no rows either. */
static void test_overflowed_route_is_discarded(struct rank *rank) {
    struct workload workload = make_workload(1);
    if (!rank->id) workload.capacity = 1;
    struct batch *batch = create_group_and_batch(rank, workload, 0);
    EXPECT_ERROR(wait_for_result(rank, batch_dispatch(batch)), ferryOverflow, "rank 0");
    if (!exit_rank(rank, 0)) {
        expect_mask_change(rank, batch_combine(batch), 1);
        expect_invalidated(batch, COMBINED);
    }
    finish_test(batch);
}

static thread_local bool is_interrupted;

static int check_interrupt(void) {
    return is_interrupted;
}

/* Rank 0 leaves the closed gate, so its next launch must not be taken for the one that it missed.
 */
static void test_interrupted_rank_runs_no_further_launch(struct rank *rank) {
    struct batch *batch = create_group_and_batch(rank, make_workload(1), 0);
    ferryTorchSetInterruptCheck(rank->group, check_interrupt);
    CHECK_SUCCESS(set_mask(rank, 0));
    is_interrupted = !rank->id;
    if (!rank->id) EXPECT_ERROR(batch_dispatch(batch), ferryRemoteError, "interrupted");
    is_interrupted = false;
    rank_barrier(rank);
    batch_reset(batch, DISPATCH_OUTPUTS);
    ferryResult_t result = batch_dispatch(batch);
    if (rank->id) EXPECT_ERROR(result, ferryMaskChanged, "mask");
    if (!rank->id) expect_invalidated(batch, RECV_COUNTS);
    if (!rank->id) ferryGroupDestroy(rank->group), rank->group = nullptr;
    finish_test(batch);
}

static void test_count_is_exact(struct rank *rank) {
    struct workload workload = make_workload(5);
    workload.calls_count = true;
    struct batch *batch = create_group_and_batch(rank, workload, 0);
    if (!exit_rank(rank, 0)) {
        expect_mask_change(rank, batch_count(batch), 1);
        check_for_current_mask(batch, COUNT_OUTPUTS);
    }
    finish_test(batch);
}

static void write_zero(struct reference *, int64_t, void *out) {
    *(uint32_t *)out = 0;
}

/* The rows never become ready, so each attempt times out, and no rank is masked. */
static void test_retries_are_limited(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){.elasticity = ferryElasticAutomatic, .timeoutMs = 100});
    struct batch *batch = begin_batch(rank, make_workload(0));
    struct buffer counters =
        buffer_create(rank,
                      (struct array){"readyCounters", EXPERT_COUNT, 4, 4, .alignment = 4,
                                     .write_initial = write_zero},
                      MEMORY_KIND_USER, false);
    buffer_reset(rank, &counters, &batch->reference);
    CHECK_SUCCESS(batch_dispatch(batch));
    batch->combine.readyCounters = counters.data;
    batch->combine.readyValue = 1;
    expect_mask_change(rank, batch_combine(batch), 0);
    expect_invalidated(batch, COMBINED);
    buffer_destroy(rank, &counters);
    finish_test(batch);
}

static const struct test_case retries[] = {
    TEST_CASE(test_first_workloads_are_exact, 5),
    TEST_CASE(test_first_workloads_are_exact, 6, .nodes = "abcacc"),
    TEST_CASE(test_other_workloads_are_exact, 6, .nodes = "aabbab"),
    TEST_CASE(test_resent_dispatch_selects_other_replicas, 3),
    TEST_CASE(test_discarded_launch_invalidates_routes, 3),
    TEST_CASE(test_combine_in_flight_is_discarded, 3, .nodes = "aab"),
    TEST_CASE(test_kept_route_dispatch_is_discarded, 3),
    TEST_CASE(test_overflowed_route_is_discarded, 3),
    TEST_CASE(test_interrupted_rank_runs_no_further_launch, 2, .backend_mask = HOST_BACKENDS),
    TEST_CASE(test_count_is_exact, 3),
    TEST_CASE(test_retries_are_limited, 1),
};

RUN_ON(shm, retries)
RUN_ON(cuda, retries)
